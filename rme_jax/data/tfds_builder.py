"""RadioMapSeer as a TensorFlow Datasets builder that needs neither TensorFlow nor a network.

TFDS's own generators run on one core unless Apache Beam is installed, and hold a whole split in memory to order it.
This builder has a process write each shard instead.
"""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.dataset_builder import FileReaderBuilder
from tensorflow_datasets.proto import tf_example_pb2
from tqdm import tqdm

from rme_jax.data.sampling import Sampling, freeze_samples
from rme_jax.data.sources.radiomapseer import (
    PIXELS,
    SIZES,
    SPLITS,
    Archive,
    CityFiles,
    decode_city,
    open_archive,
    split_of_cities,
)
from rme_jax.data.sources.records import Index
from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.ops.processes import map_on_all_cores

try:
    from array_record.python.array_record_module import ArrayRecordReader, ArrayRecordWriter
except ModuleNotFoundError as error:
    raise InputError("datasets need the array_record package, which is missing (it runs on Linux and macOS)") from error

__all__ = ["ArrayRecordReader", "Example", "RadioMapSeer", "RadioMapSeerConfig"]

Example = tf_example_pb2.Example

MIGRATIONS: list[Callable[[Any], Any]] = [lambda metadata: metadata | {"has_wall_pixels": True}]  # of metadata.json
FORMAT_VERSION = len(MIGRATIONS) + 1
_SHARD_MAPS = 640  # about half a second of work; all of RadioMapSeer then needs under 100 open files


@dataclasses.dataclass
class RadioMapSeerConfig(tfds.core.BuilderConfig):
    """What to build. With `sampling`, every split but `train` is frozen as a pre-sampled set."""

    name: str = ""
    simulation: str = "DPM"
    size: int = 64
    sampling: Sampling | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.size not in SIZES:
            raise InputError(f"the size must be one of {', '.join(map(str, SIZES))}, not {self.size}")
        if not self.simulation.replace("_", "").isalnum():
            raise InputError(f"the simulation must be a folder of gain/, such as DPM, not {self.simulation!r}")
        if self.seed < 0:
            raise InputError(f"the seed must not be negative, but is {self.seed}")
        frozen = hashlib.sha256(repr((self.sampling, self.seed)).encode()).hexdigest()[:6]
        self.name = self.name or f"{self.simulation.lower()}_{self.size}{f'_frozen_{frozen}' if self.sampling else ''}"


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Do not ask Google Cloud Storage whether it has this dataset."""


class RadioMapSeer(FileReaderBuilder):
    """`RadioMapSeer(source=zip_or_folder, config="dpm_64", data_dir=...).download_and_prepare()`."""

    VERSION = tfds.core.Version(f"{FORMAT_VERSION}.0.0")
    BUILDER_CONFIGS = [  # noqa: RUF012
        RadioMapSeerConfig(simulation=f"{cars}{simulation}", size=size)
        for cars in ("", "cars")
        for simulation in ("DPM", "IRT2", "IRT4")
        for size in SIZES
    ]
    DEFAULT_BUILDER_CONFIG_NAME = "dpm_64"

    def __init__(self, *, source: StrPath = "RadioMapSeer.zip", **kwargs: Any) -> None:
        self._source = Path(source).expanduser()
        super().__init__(**{**kwargs, "file_format": "array_record"})

    def download_and_prepare(self, **kwargs: Any) -> None:
        """Prepare from `source`. Nothing is downloaded."""
        config = dataclasses.replace(kwargs.pop("download_config", None) or tfds.download.DownloadConfig())
        config.try_download_gcs = False
        super().download_and_prepare(download_config=config, **kwargs)

    def _create_builder_config(self, config: Any, version: Any) -> Any:
        """Take any config of ours: TFDS would warn of one that is not listed, and refuse a copy of one that is."""
        return config if isinstance(config, RadioMapSeerConfig) else super()._create_builder_config(config, version)

    def _log_download_bytes(self) -> None:
        """Do not announce a download."""

    _log_download_done = _log_download_bytes

    def _info(self) -> tfds.core.DatasetInfo:
        return _LocalInfo(
            builder=self,
            description="Simulated path gain in dB, at 5.9 GHz, in cities from OpenStreetMap, split as by RadioUNet.",
            features=_features(self.builder_config),
            homepage="https://radiomapseer.github.io/",
            citation="Yapar, Levie, Kutyniok and Caire: RadioMapSeer. DOI 10.21227/0gtx-6v30",
            license="CC BY 4.0",
            disable_shuffling=True,
            metadata=tfds.core.MetadataDict(),
        )

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        config = self.builder_config
        with open_archive(self._source, config.simulation) as archive:
            shards = _plan_shards(archive)
            total = sum(map(len, archive.cities.values()))
            with tqdm(total=total, desc="preparing", unit=" maps", disable=None) as bar:
                splits = [split for split, plan in shards.items() for _ in plan]
                written: dict[str, list[_Written]] = {split: [] for split in shards}
                jobs = self._jobs(archive, shards)
                with map_on_all_cores(_write_shard, jobs, in_process=total <= 2 * _SHARD_MAPS) as results:
                    for split, shard in zip(splits, results, strict=True):
                        written[split].append(shard)
                        bar.update(len(shard.city))
        self.info.set_splits(tfds.core.SplitDict([self._split_info(*item) for item in written.items()]))
        self.info.metadata.update(
            rme_format_version=FORMAT_VERSION,
            splits={split: _index(config, split, parts)._asdict() for split, parts in written.items()},
            sampling=config.sampling and {**dataclasses.asdict(config.sampling), "seed": config.seed},
            cities_without_buildings=archive.without_buildings,
            cities_without_antennas=archive.without_antennas,
        )

    def _jobs(self, archive: Archive, shards: dict[str, list[list[int]]]) -> Iterator["_Job"]:
        for split, plan in shards.items():
            template = self._get_filename_template(split)
            for number, cities in enumerate(plan):
                path = template.sharded_filepath(shard_index=number, num_shards=len(plan))
                yield _Job(Path(path), split, [archive.files(city) for city in cities], self.builder_config)

    def _split_info(self, split: str, shards: list["_Written"]) -> tfds.core.SplitInfo:
        return tfds.core.SplitInfo(
            name=split,
            shard_lengths=[len(shard.city) for shard in shards],
            num_bytes=sum(shard.file_bytes for shard in shards),
            filename_template=self._get_filename_template(split),
        )


@dataclasses.dataclass
class _Job:
    path: Path
    split: str
    cities: list[CityFiles]
    config: RadioMapSeerConfig


@dataclasses.dataclass
class _Written:
    city: list[int]  # of each map
    digest: str
    file_bytes: int


def _features(config: RadioMapSeerConfig) -> tfds.features.FeaturesDict:
    def grid(dtype: type, doc: str, size: int = config.size) -> tfds.features.Tensor:
        return tfds.features.Tensor(shape=(size, size), dtype=dtype, encoding="bytes", doc=doc)

    features = {
        "db": grid(np.float32, "Path gain in dB; NaN in wall pixels"),
        "building": grid(np.bool_, "True in buildings"),
        "transmitter": tfds.features.Tensor(shape=(2,), dtype=np.float32, doc="Row and column, in cells"),
        "cell_m": np.float32,
        "city": np.int64,
        "power_db": np.float32,
        "frequency_mhz": np.float32,
    }
    if config.size < PIXELS:
        features["fine_building"] = grid(np.bool_, "The building image, at 1 m", PIXELS)
    if config.sampling:
        features["sampled"] = grid(np.bool_, "True at the frozen samples; the train split has none")
    return tfds.features.FeaturesDict(features)


def _plan_shards(archive: Archive) -> dict[str, list[list[int]]]:
    """The cities of each shard of each split that has any."""
    split_of = split_of_cities()
    step = max(1, _SHARD_MAPS // max(map(len, archive.cities.values())))
    members = {split: [c for c in archive.cities if split_of.get(c, "unassigned") == split] for split in SPLITS}
    return {
        split: [cities[start : start + step] for start in range(0, len(cities), step)]
        for split, cities in members.items()
        if cities
    }


@contextlib.contextmanager
def _record_writer(path: Path) -> Iterator[Any]:
    try:
        with contextlib.closing(ArrayRecordWriter(str(path), "group_size:1,zstd:1,max_parallelism:1")) as writer:
            yield writer
    except RuntimeError as error:  # how ArrayRecord reports a full disk
        raise OSError(str(error)) from error


def _write_shard(job: _Job) -> _Written:
    config, features = job.config, _features(job.config)
    city, digest = [], hashlib.sha256()
    with _record_writer(job.path) as writer:
        for files in job.cities:
            maps = decode_city(files, config.size)
            if config.sampling and job.split != "train":
                # Numbered by city and transmitter, so that a partial copy gets the samples that a whole one does.
                numbers = 1000 * files.city + np.array(list(files.gains))
                try:
                    maps = freeze_samples(maps, config.sampling, config.seed, numbers)
                except InputError as error:
                    raise InputError(f"city {files.city}: {error}") from None
            elif config.sampling:
                maps = dataclasses.replace(maps, sampled=np.zeros_like(maps.building))
            arrays = maps.arrays()
            for row in range(len(maps)):
                writer.write(features.serialize_example({name: arrays[name][row] for name in features}))
            city += maps.city.tolist()
            digest.update(maps.without("fine_building").fingerprint().encode() + files.buildings.content)
    return _Written(city, digest.hexdigest(), job.path.stat().st_size)


def _index(config: RadioMapSeerConfig, split: str, shards: list[_Written]) -> Index:
    absent = ("city", "sampled") if split == "train" else ("city",)
    return Index(
        fields=[name for name in _features(config) if name not in absent],
        city=list(itertools.chain.from_iterable(shard.city for shard in shards)),
        shape=(config.size, config.size),
        digest=hashlib.sha256("".join(shard.digest for shard in shards).encode()).hexdigest()[:16],
    )
