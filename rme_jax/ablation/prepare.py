"""Settle an ablation's plan: check its settings, and fix the maps and samples that every row is scored on."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rme_jax.ablation.plan import PLAN, Plan
from rme_jax.ablation.rows import PUBLISHED_RANGES, Row
from rme_jax.config import checked, defaults, flatten, load_config, update
from rme_jax.data.maps_file import save_maps
from rme_jax.data.sampling import Sampling, freeze_samples
from rme_jax.data.sources import open_maps
from rme_jax.errors import InputError
from rme_jax.training.datasets import open_datasets

_CURVE_POINTS = 8
_HELD_OUT = "rows/.maps"  # out of the way of a user's own validation.npz
# Not train.steps: a lengthened run has had another schedule than one that starts afresh.
_MAY_CHANGE = ("train.eval_every", "train.log_every", "data.path", "data.val_path")


def row_config(settings: dict[str, Any], row: Row) -> ConfigDict:
    config = update(update(defaults(), settings), row.changes or {})
    config.seed += row.repeat
    return checked(config)


def make_plan(workdir: Path, base: str, overrides: Sequence[str], data: Sequence[str], seeds: int = 0) -> Plan:
    """Write the plan, unless the folder holds rows that were trained another way."""
    config = checked(load_config(base, overrides))
    given = {argument.removeprefix("--config.").partition("=")[0] for argument in overrides}
    if refused := given & {"model.name", "init_from"}:
        raise InputError(f"an ablation trains every model afresh, so {refused.pop()} does not apply: see --rows")
    settings = {key: value for key, value in flatten(config).items() if key in given}
    interval = max(1, row_config(settings, Row(base, "")).train.steps // _CURVE_POINTS)
    settings = json.loads(json.dumps({"train.eval_every": interval, "train.log_every": interval} | settings))
    config = row_config(settings, Row(base, ""))
    earlier = Plan.load(workdir) if (workdir / PLAN).exists() else None
    if earlier:
        _check_same(workdir, row_config(earlier.settings, Row(base, "")), config)

    db_range = config.model.db_min, config.model.db_max
    tests = [
        {
            "label": _label(path, data),
            "path": path,
            "fingerprint": open_maps(path, None, db_range, config.model.layers, False).fingerprint(),
        }
        for path in dict.fromkeys(data)
    ]
    datasets = open_datasets(config)  # simulated maps are made here once, and the rows find them cached
    training = datasets.fingerprint()
    if earlier and not (config.data.path or earlier.settings.get("data.path")):
        training = earlier.training  # a simulation is known by its settings, and may round differently
    if earlier and earlier.training != training:
        raise InputError(f"{workdir} holds an ablation on other training maps: choose another --workdir")
    held_out = {"validation": datasets.validation}
    if not data and datasets.train.read(np.arange(1)).sampled is None:
        complete, indices = dataclasses.replace(datasets.validation, sampled=None), np.arange(len(datasets.validation))
        room = (~complete.building).sum((1, 2)).min()
        for sampling in (Sampling(*counts) for counts in PUBLISHED_RANGES):
            if sampling != Sampling.of(config.train) and sampling.max_samples <= room:
                held_out[f"validation-{sampling}"] = freeze_samples(complete, sampling, 0, indices)
    for label, maps in reversed(held_out.items()):
        path = workdir.absolute() / _HELD_OUT / f"{label}.npz"
        save_maps(path, maps)
        tests.insert(0, {"label": label, "path": str(path), "fingerprint": maps.fingerprint()})

    train, (height, width) = config.train, datasets.train.shape
    origin = f"maps of {config.data.path}" if config.data.path else "simulated maps"
    budget = (
        f"{train.steps:,} steps of batch {train.batch_size} on {len(datasets.train):,} {origin} ({height}x{width}) "
        f"with {Sampling.of(train)} samples, in {config.model.dtype}, on {jax.devices()[0].device_kind}"
    )
    plan = Plan(base, settings, budget, training, tests, seeds)
    plan.save(workdir)
    return plan


def _label(path: str, data: Sequence[str]) -> str:
    """A column's heading: the file's stem, or its path where another column could have that heading."""
    stem = Path(path).stem
    if stem.partition("-")[0] == "validation":
        return path if path != stem else f"./{path}"
    return stem if [Path(other).stem for other in data].count(stem) == 1 else path


def _check_same(workdir: Path, earlier: ConfigDict, config: ConfigDict) -> None:
    there = flatten(earlier)
    for key, value in flatten(config).items():
        if value != there[key] and key not in _MAY_CHANGE:
            raise InputError(
                f"{workdir} holds an ablation with {key}={there[key]!r}, not {value!r}: choose another --workdir"
            )
