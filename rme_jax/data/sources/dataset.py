"""A TFDS dataset in ArrayRecord files as a source of maps: from `rme prepare`, or any with a maps file's features.

TFDS's own loader is not used, because it imports any module that a dataset's `features.json` names.
"""

import bisect
import contextlib
import glob
import itertools
import json
import logging
import threading
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rme_jax.data.maps import DEFAULT_CELL_M, FIELDS, require_layers
from rme_jax.data.sources.records import Index, Record, RecordMaps, scan_records
from rme_jax.data.tfds_builder import MIGRATIONS, ArrayRecordReader, Example
from rme_jax.errors import InputError
from rme_jax.files import migrate

_log = logging.getLogger(__name__)


def dataset_splits(folder: Path) -> dict[str, list[int]]:
    """The number of maps in each shard of each split that has any."""
    with _described(folder / "dataset_info.json") as info:
        if info.get("fileFormat") != "array_record":
            raise InputError("it must be built with file_format='array_record'")
        lengths = {split["name"]: list(map(int, split.get("shardLengths", ()))) for split in info["splits"]}
    return {split: shards for split, shards in lengths.items() if sum(shards)}


def open_dataset(folder: Path, split: str, layers: Sequence[str] = (), fine_building: bool = True) -> RecordMaps:
    """One split, left on disk."""
    lengths = dataset_splits(folder)[split]
    fields = [name for name in FIELDS if fine_building or name != "fine_building"]
    shards = _Shards(folder, split, lengths, fields, layers)
    if (folder / "metadata.json").exists():
        with _described(folder / "metadata.json") as metadata:
            if (version := metadata.get("rme_format_version")) is not None:
                metadata = migrate(metadata, version, MIGRATIONS)
                if metadata.get("has_wall_pixels"):
                    _log.warning(
                        "%s counts black wall pixels as levels, which inflates errors: prepare it again", folder
                    )
                index = Index(**metadata["splits"][split])
                return RecordMaps(shards.read, index._replace(fields=[name for name in index.fields if name in fields]))
    return scan_records(shards.read, [f"{folder}, {split} map {index}" for index in range(sum(lengths))])


@contextlib.contextmanager
def _described(path: Path) -> Iterator[Any]:
    try:
        yield json.loads(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path.parent}: {error}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is missing, truncated or not as TFDS writes it: {error!r}") from error


class _Shards:
    """Random access to the records of a split."""

    def __init__(self, folder: Path, split: str, lengths: list[int], fields: list[str], layers: Sequence[str]) -> None:
        self._paths = sorted(folder.absolute().glob(f"*-{glob.escape(split)}.array_record-*-of-{len(lengths):05}"))
        if len(self._paths) != len(lengths):
            raise InputError(f"{folder} has only {len(self._paths)} of the {len(lengths)} files of its {split} split")
        self._starts = list(itertools.accumulate(lengths, initial=0))
        self._readers = [_open_shard(path, length) for path, length in zip(self._paths, lengths, strict=True)]
        self._lock = threading.Lock()
        with _described(folder / "features.json") as description:
            features = description["featuresDict"]["features"]
            if not {"db", "building"} <= features.keys():
                raise InputError(f"it needs features named db and building, but has {', '.join(features)}")
            require_layers(layers, features)
            self._layouts = {name: _layout(features[name]) for name in (*fields, *layers) if name in features}

    def read(self, index: int) -> Record:
        shard = bisect.bisect_right(self._starts, index) - 1
        try:
            with self._lock:
                (content,) = self._readers[shard].read([index - self._starts[shard]])
            features = Example.FromString(content).features.feature
            record = {name: _decode(features[name], *layout) for name, layout in self._layouts.items()}
        except (RuntimeError, ValueError, IndexError, zlib.error) as error:
            raise InputError(f"{self._paths[shard]} is corrupt at map {index}: {error}") from error
        return {"cell_m": DEFAULT_CELL_M, **record}


def _open_shard(path: Path, length: int) -> Any:
    reader = ArrayRecordReader(str(path), "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=2**15)
    if not reader.ok() or reader.num_records() != length:
        raise InputError(f"{path} is truncated or corrupt: copy or prepare the dataset again")
    return reader


def _layout(feature: dict[str, Any]) -> tuple[tuple[int, ...], np.dtype | None, str]:
    """Shape, type (None for text) and encoding, from a `Tensor`, `Scalar` or `Text` entry of `features.json`."""
    if "text" in feature or feature["tensor"]["dtype"] == "string":
        return (), None, "none"
    tensor = feature["tensor"]
    return tuple(map(int, tensor["shape"].get("dimensions", ()))), np.dtype(tensor["dtype"]), tensor["encoding"]


def _decode(feature: Any, shape: tuple[int, ...], dtype: np.dtype | None, encoding: str) -> Any:
    if dtype is None:
        return feature.bytes_list.value[0]
    if encoding == "none":
        return np.array((feature.float_list.value or feature.int64_list.value)[:], dtype).reshape(shape)
    content = feature.bytes_list.value[0]
    return np.frombuffer(zlib.decompress(content) if encoding == "zlib" else content, dtype).reshape(shape)
