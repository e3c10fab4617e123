"""The training and validation maps that a config names."""

import dataclasses
import math
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from rme_jax.data.maps import Maps, MapSource
from rme_jax.data.sampling import Resampled, Sampling, pose_task
from rme_jax.data.simulator import Simulation, simulate
from rme_jax.data.sources import open_maps, split_names
from rme_jax.data.splits import split_by_city, subset
from rme_jax.errors import InputError

_SCAN_CELLS = 2**24  # read at a time
_SAMPLES_SEED = 0  # not the run's, so that runs with different seeds validate on the same samples


@dataclasses.dataclass(frozen=True)
class Datasets:
    train: MapSource
    validation: Maps  # with fixed samples
    more: tuple[MapSource, ...] = ()  # further training maps, of any shapes

    def fingerprint(self) -> dict[str, str]:
        parts = {"training": self.train, "validation": self.validation}
        parts |= {f"further training ({number})": maps for number, maps in enumerate(self.more, 1)}
        return {name: maps.fingerprint() for name, maps in parts.items()}


def open_datasets(config: ConfigDict) -> Datasets:
    train, held_out = open_split(config)
    validation = _with_samples(held_out, config)
    if not (np.isfinite(validation.db) & ~validation.building).any():
        raise InputError("the validation maps have nothing to predict: each knows only one cell")
    if (
        not config.loss.free_space_only
        and np.isnan(validation.db[validation.building]).all()
        and held_out.building.any()
    ):
        raise InputError("loss.free_space_only is false, but the maps have no levels inside buildings to learn from")
    return Datasets(train, validation, tuple(_open_more(config, path, held_out) for path in config.data.more))


def _open(config: ConfigDict, path: str, split: str) -> MapSource:
    """That split, if the path has it."""
    model, chosen = config.model, split if split in split_names(path) else None
    source = open_maps(path, chosen, (model.db_min, model.db_max), model.layers, config.train.fine_building)
    return Resampled(source) if config.data.resample else source


def _open_more(config: ConfigDict, path: str, held_out: Maps) -> MapSource:
    """Without the held-out cities. Each file numbers its own, so they are also recognised by their buildings."""
    source = _open(config, path, "train")
    masks = {mask.tobytes() for mask in held_out.building if mask.any() and source.shape == held_out.shape}
    firsts = np.unique(source.city, return_index=True)[1] if masks else np.zeros(0, int)
    same = [source.city[at] for at in firsts if source.read(np.array([at])).building.tobytes() in masks]
    kept = np.flatnonzero(~np.isin(source.city, [*held_out.city, *same]))
    if not len(kept):
        raise InputError(f"{path} holds only cities that are held out for validation: give its maps other numbers")
    return source if len(kept) == len(source) else subset(source, kept)


def open_split(config: ConfigDict) -> tuple[MapSource, Maps]:
    """The training maps, and at most `data.val_maps` others, spread evenly over those held out."""
    data = config.data
    if data.path:
        splits, train = split_names(data.path), _open(config, data.path, "train")
    elif config.model.layers:
        raise InputError("simulated maps have no layers: with model.layers, give a data.path")
    else:
        splits, train = (), simulate(Simulation(**data.simulation))
        train = train if config.train.fine_building else train.without("fine_building")
    if data.val_path:
        has_split = "validation" in split_names(data.val_path)
        if not has_split and data.path and Path(data.val_path).resolve() == Path(data.path).resolve():
            raise InputError("data.val_path is the training data: leave it out to hold out whole cities")
        held_out = _open(config, data.val_path, "validation")
    elif {"train", "validation"} <= set(splits):
        held_out = _open(config, data.path, "validation")
    else:
        train, held_out = split_by_city(train, data.val_share)
    count = min(len(held_out), data.val_maps)
    return train, held_out.read(np.arange(count) * len(held_out) // count)


def validation_maps(config: ConfigDict, fingerprint: str | None) -> tuple[Maps, bool]:
    """What a run with this config held out, and whether those are surely the maps that it validated on.

    Files that have changed are refused, since the split would move and hold out maps that it trained on. A simulation
    keeps its split, and may only round differently on another device. Weights files of format 1 have no fingerprint.
    """
    held_out = open_split(config)[1]
    same = _with_samples(held_out, config).fingerprint() == fingerprint
    if fingerprint and not same and (path := config.data.val_path or config.data.path):
        raise InputError(f"{path} is not what the run validated on (its fingerprint differs): give --data")
    return held_out, same


def _with_samples(held_out: Maps, config: ConfigDict) -> Maps:
    return pose_task(held_out, Sampling.of(config.train), _SAMPLES_SEED, np.arange(len(held_out)))


def most_samples(source: MapSource, sampling: Sampling) -> int:
    """How many tokens a training batch needs. Pre-sampled maps are read once to find out."""
    cells = math.prod(source.shape)
    if source.read(np.arange(1)).sampled is None:
        return min(sampling.most(source.shape), cells)
    parts = np.array_split(np.arange(len(source)), min(len(source), -(-len(source) * cells // _SCAN_CELLS)))
    return max(int(source.read(part).arrays()["sampled"].sum((1, 2)).max(initial=1)) for part in parts)
