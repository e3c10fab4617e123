"""Maps that stay on disk, one record each, and are read a batch at a time."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from rme_jax.data.checks import checked_maps
from rme_jax.data.maps import FIELDS, Maps
from rme_jax.errors import InputError

Record = dict[str, Any]  # one map's arrays, named as in a maps file
_SCAN_MAPS = 64
_MASKS = ("building", "sampled", "fine_building")


class Index(NamedTuple):
    """What must be known of records without reading them all."""

    fields: Sequence[str]  # the arrays of `Maps` to read
    city: Sequence[int]
    shape: Sequence[int]
    digest: str


class RecordMaps:
    """A `MapSource` over records that were checked when `index` was made. `read` may be called from any thread."""

    def __init__(self, read_record: Callable[[int], Record], index: Index) -> None:
        self._read_record, self._index = read_record, index
        self.shape, self.city = tuple(index.shape), np.array(index.city, np.int64)

    def __len__(self) -> int:
        return len(self.city)

    def read(self, indices: Int[np.ndarray, "chosen"]) -> Maps:
        arrays = {name: np.empty((len(indices), *like.shape), like.dtype) for name, like in self._first.items()}
        for row, index in enumerate(indices.tolist()):
            record = self._read_record(index)
            for name, array in arrays.items():
                array[row] = record[name]
        for levels in (arrays[name] for name in ("db", "measured") if name in arrays):
            levels[np.isinf(levels)] = np.nan  # as in a maps file; the checks allow it only inside buildings
        return Maps.of({**arrays, "city": self.city[indices]})

    @functools.cached_property
    def _first(self) -> Record:
        record = self._read_record(0)
        return {name: np.asarray(record[name], bool if name in _MASKS else np.float32) for name in self._index.fields}

    def fingerprint(self) -> str:
        return self._index.digest


def scan_records(read_record: Callable[[int], Record], names: Sequence[str]) -> RecordMaps:
    """Check each record once, in bounded memory, so that a bad one stops a run at its start and not hours in."""
    shape = np.shape(read_record(0)["db"])
    if len(shape) != 2:
        raise InputError(f"{names[0]}: db has shape {shape}, where (height, width) is expected")
    cities: dict[Any, int] = {}
    city, digest, noisy = [], hashlib.sha256(), False
    with tqdm(total=len(names), desc="checking", unit=" maps", delay=2, leave=False, disable=None) as bar:
        for start in range(0, len(names), _SCAN_MAPS):
            chunk = names[start : start + _SCAN_MAPS]
            records = [read_record(start + offset) for offset in range(len(chunk))]
            for name, record in zip(chunk, records, strict=True):
                if np.shape(record["db"]) != shape:
                    raise InputError(f"{name} has shape {np.shape(record['db'])}, but {names[0]} has {shape}")
            arrays: dict[str, Any] = {key: [record[key] for record in records] for key in records[0]}
            layers = {key: arrays.pop(key) for key in records[0] if key not in FIELDS}
            maps = checked_maps(**arrays, layers=layers, names=chunk)
            if np.shape(records[0]["building"]) != shape:
                raise InputError(f"{names[0]}: building must be shaped like db; name a finer mask fine_building")
            for record, mask in zip(records, maps.building, strict=True):
                key = str(record["city"]) if "city" in record else hashlib.sha256(np.packbits(mask).data).digest()
                city.append(cities.setdefault(key, len(cities)))
            digest.update(maps.fingerprint().encode())
            noisy |= maps.measured is not None and not np.array_equal(maps.measured, maps.db, equal_nan=True)
            bar.update(len(chunk))
    fields = [name for name in maps.arrays() if name != "city" and (noisy or name != "measured")]
    return RecordMaps(read_record, Index(fields, city, shape, digest.hexdigest()[:16]))
