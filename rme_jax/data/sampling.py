"""How many samples a map gets, and seeded samples that stay fixed for validation and evaluation."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Int

from rme_jax.data.maps import Maps, MapSource
from rme_jax.errors import InputError

_LOG_OFFSET = 4  # a log-uniform range that starts at 0 is uniform in log(count + this)
HIDDEN_SHARE = 0.3  # of the samples of a sparse map, which has no other truth to predict


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The range of sample counts: shares of a map's free cells if they are given, and counts otherwise.

    The methods take NumPy or JAX arrays, so that fixed samples and those drawn on the device follow one rule.
    """

    min_samples: int = 42
    max_samples: int = 82
    min_share: float | None = None
    max_share: float | None = None
    log_uniform: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.min_samples <= self.max_samples:
            raise InputError(f"need 0 <= min_samples <= max_samples, not {self.min_samples} and {self.max_samples}")
        if (self.min_share, self.max_share) != (None, None) and not (
            self.min_share and self.max_share and 0 < self.min_share <= self.max_share <= 1
        ):
            raise InputError(f"need 0 < min_share <= max_share <= 1, not {self.min_share} and {self.max_share}")

    @classmethod
    def of(cls, section: Any) -> "Sampling":
        """From the `train` section of a config."""
        return cls(**{field.name: section[field.name] for field in dataclasses.fields(cls)})

    def __str__(self) -> str:
        if self.min_share and self.max_share:
            return f"{100 * self.min_share:g}-{100 * self.max_share:g}%"
        return "-".join(dict.fromkeys(map(str, (self.min_samples, self.max_samples))))

    @property
    def may_be_empty(self) -> bool:
        return not (self.min_samples or self.min_share)

    def most(self, shape: tuple[int, ...]) -> int:
        """No map of this shape gets more samples."""
        return math.ceil(self.max_share * math.prod(shape)) if self.max_share else max(self.max_samples, 1)

    def count(self, uniform: Any, free_cells: Any) -> Any:
        """The number of samples for a draw `uniform` from [0, 1), on a map with so many free cells."""
        low, high = self.min_samples, self.max_samples
        if self.min_share and self.max_share:
            low, high = ((share * free_cells).round().clip(1) for share in (self.min_share, self.max_share))
        offset = _LOG_OFFSET * self.may_be_empty
        count = low + (high + 1 - low) * uniform
        if self.log_uniform:
            count = (low + offset) * ((high + 1 + offset) / (low + offset)) ** uniform - offset
        return count.clip(low, high).astype("int32")

    def check(self, maps: Maps, indices: Int[np.ndarray, "maps"]) -> None:
        """Refuse more samples than free cells. A map with `measured` gives the readings that it has instead."""
        if maps.sampled is not None or maps.measured is not None or self.max_share:
            return
        causes = {
            "it has only {} free cells": ~maps.building,
            "only {} of its free cells have a level (if those are its samples, mark them in a `sampled` array)": (
                ~maps.building & np.isfinite(maps.db)
            ),
        }
        for cause, cells in causes.items():
            counts = np.count_nonzero(cells, axis=(1, 2))
            if len(short := np.flatnonzero(counts < self.max_samples)):
                number, cause = indices[short[0]], cause.format(counts[short[0]])
                raise InputError(f"map {number}: {self.max_samples} samples were asked for, but {cause}")


class Resampled:
    """Pre-sampled maps without their samples, so that fresh ones are drawn."""

    def __init__(self, source: MapSource) -> None:
        self._source, self.shape, self.city = source, source.shape, source.city

    def __len__(self) -> int:
        return len(self._source)

    def read(self, indices: Int[np.ndarray, "chosen"]) -> Maps:
        return dataclasses.replace(self._source.read(indices), sampled=None)

    def fingerprint(self) -> str:
        return self._source.fingerprint()


def is_sparse(db: Any, sampled: Any, building: Any) -> Any:
    """Whether a map has no known level in free cells outside its samples, as in a drive test."""
    return ~((db == db) & ~sampled & ~building).any(axis=(-2, -1))


def needs_samples(arrays: Mapping[str, Any]) -> Any:
    """Whether one map's transmitter or power is NaN, so that it must get a sample. `x != x` suits NumPy and JAX."""
    firsts = [arrays[name].ravel()[0] for name in ("transmitter", "power_db") if name in arrays]
    return sum(first != first for first in firsts) > 0


def shown_count(samples: Any) -> Any:
    """How many of a sparse map's samples a model is shown: at least one, and all but one at most."""
    return (samples - (HIDDEN_SHARE * samples).round().clip(1)).clip(1).astype("int32")


def readings(maps: Maps) -> np.ndarray:
    """The level that a sample in each cell would report."""
    return maps.db if maps.measured is None else maps.measured


def freeze_samples(maps: Maps, sampling: Sampling, seed: int, indices: Int[np.ndarray, "maps"]) -> Maps:
    """`maps` with fresh samples. A map's samples depend only on the seed and on its number in `indices`."""
    sampling.check(dataclasses.replace(maps, sampled=None), indices)
    sampled = np.zeros(maps.db.shape, bool)
    for row, (mask, levels, building, index) in enumerate(
        zip(sampled, readings(maps), maps.building, indices, strict=True)
    ):
        allowed = np.flatnonzero(~building & np.isfinite(levels))
        if not len(allowed) and not sampling.may_be_empty:
            raise InputError(f"map {index}: no free cell has a reading, so no sample can be drawn")
        rng = np.random.default_rng([seed, index])
        count = sampling.count(np.float64(rng.random()), np.sum(~building))
        if sampling.max_samples and needs_samples({name: array[row] for name, array in maps.arrays().items()}):
            count = max(count, 1)
        mask.flat[rng.choice(allowed, min(count, len(allowed)), replace=False)] = True
    return dataclasses.replace(maps, sampled=sampled)


def pose_task(maps: Maps, sampling: Sampling, seed: int, indices: Int[np.ndarray, "maps"]) -> Maps:
    """Pre-sampled maps whose `db` is what a prediction is scored against.

    Complete maps get seeded samples. A sparse map hides some of its samples and is scored on those alone.
    """
    if maps.sampled is None:
        return freeze_samples(maps, sampling, seed, indices)
    sparse = np.flatnonzero(is_sparse(maps.db, maps.sampled, maps.building))
    if not len(sparse):
        return maps
    sampled, db = maps.sampled.copy(), maps.db.copy()
    for row in sparse:
        cells = np.random.default_rng([seed, indices[row]]).permutation(np.flatnonzero(sampled[row]))
        shown, hidden = np.split(cells, [shown_count(np.int64(len(cells)))])
        sampled[row].flat[hidden] = False
        db[row].flat[shown] = np.nan
    return dataclasses.replace(maps, db=db, sampled=sampled, measured=readings(maps))
