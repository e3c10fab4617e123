"""Refit the propagation stage's constants on simulated maps, starting from the newest, and write them as JSON.

    python -m benchmarks.fit_stage --out=stage.json main.npz fine.npz      # files from `rme simulate --scenario=broad`

The search's constants maximise the posterior of the true transmitter, and the rest the likelihood of the true map.
The result is a new version of `rme_jax/propagation/stage-N.json`. Trained models keep the constants that they had.
"""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from rme_jax.data.maps import Maps
from rme_jax.data.maps_file import load_maps
from rme_jax.data.sampling import Sampling, freeze_samples
from rme_jax.data.tokens import observe
from rme_jax.nets.propagation import task_of
from rme_jax.propagation import gaussian_process, locate, reciprocity
from rme_jax.propagation.constants import Constants, released_stage
from rme_jax.propagation.inference import MAX_READINGS, Task, clues_of, trace_prior
from rme_jax.propagation.locate import Level, RayModel
from rme_jax.runtime import keep_compiled_code, use_cpu_devices
from rme_jax.units import Scale

_KNOWN_POWER, _KNOWN_TRANSMITTER = 0.4, 0.3
_ROUNDING_DB = 0.1  # as of levels that are stored in 8 bits
_EXAMPLES = 700  # for the process, each traced once and used several times


def tasks(files: list[Maps], sampling: Sampling, located: float) -> Iterator[tuple[Task, Array, Array]]:
    """Random maps with their true levels and transmitters. Some are told the power, and a share `located` the place."""
    rng, scale = np.random.default_rng(0), Scale()
    prepare = jax.jit(lambda batch: task_of(jax.tree.map(lambda x: x[0], batch), scale))
    while True:
        maps = files[rng.choice(len(files), p=np.divide([*map(len, files)], sum(map(len, files))))]
        index = rng.integers(len(maps), size=1)
        if not np.isfinite((maps := maps.read(index)).arrays()["measured"]).any():
            continue
        truth = freeze_samples(maps, sampling, int(rng.integers(2**31)), index)
        hidden = {"power_db": _KNOWN_POWER, "transmitter": located}
        hidden = {
            name: truth.arrays()[name] * (1 if rng.random() < share else np.nan) for name, share in hidden.items()
        }
        task, top = prepare(observe(dataclasses.replace(truth, **hidden), scale, sampling.max_samples))
        rounded = task.readings.db + np.float32(rng.normal(0, _ROUNDING_DB, len(task.readings.db)))
        yield (
            task._replace(readings=task.readings._replace(db=rounded)),
            truth.db[0] - scale.to_db(top),
            truth.sources()[0],
        )


def search_loss(rays: RayModel, constants: Constants, task: Task, true: Array, jitter: Array) -> Array:
    """Minus the log posterior of the true position, at each level of both searches.

    Straight rays spread each candidate over its spacing. Among the particles, the truth is compared with the
    posterior's own (contrastive divergence), which gives the right gradient and a value that means little.
    """
    (clues, sketch), fixed = clues_of(task, constants), jax.lax.stop_gradient(rays)

    def log_density(level: Level) -> Array:
        off = ((level.position - true[:, None]) ** 2).sum(0) / level.spacing**2
        return jax.nn.logsumexp(level.log_weight - 3 * jnp.log1p(off) - 2 * jnp.log(level.spacing))

    coarse, finer = locate.search(clues, rays)
    tables, cells = (
        reciprocity.trace_from(sketch, task.readings, -task.readings.db, 16),
        reciprocity.every_cell(sketch, clues.shape),
    )
    scores = jax.nn.log_softmax(reciprocity.traced_score(clues, sketch, tables, cells, rays, False) + cells.log_weight)
    home = jnp.argmin(((cells.position - true[:, None]) ** 2).sum(0))

    particles = reciprocity.posterior(clues, sketch, tables, fixed)
    spacing = jnp.full(jitter.shape[1], cells.spacing[home] / 6)
    near = Level(true[:, None] + jitter * spacing, spacing, -jnp.ones_like(spacing) / len(spacing))
    both = jax.tree.map(
        lambda *parts: jnp.concatenate(parts, -1), near, particles._replace(log_weight=jnp.exp(particles.log_weight))
    )
    traced = scores[home] - reciprocity.traced_score(clues, sketch, tables, both, rays, True) @ both.log_weight
    return -(log_density(coarse) + jax.vmap(log_density)(finer).sum() + traced)


def map_loss(
    regimes: gaussian_process.Regime, constants: Constants, prior: gaussian_process.Prior, task: Task, db: Array
) -> Array:
    """The map's error, and a little of minus its log likelihood."""
    out = gaussian_process.fit(prior, task.readings, regimes, constants.physics)
    counted, var = jnp.isfinite(db), out.var
    squared = jnp.where(counted, out.db - db, 0.0) ** 2
    likelihood = (
        (3 * jnp.log1p(squared / var / 3.3) + jnp.log(var) / 2) * counted
    ).sum() / counted.sum()  # Student's t
    return likelihood / 5 + jnp.sqrt(squared.sum() / counted.sum() + 0.25)


def minimise(loss: Callable[..., Array], start: Any, examples: Iterator[tuple], steps: int, batch_size: int) -> Any:
    """Adam on the logarithms of the constants' sizes. Each keeps its sign, and 0 stays 0."""
    optimizer = optax.adam(optax.cosine_decay_schedule(0.025, steps), b2=0.98)

    def scaled(logs: Any) -> Any:
        return jax.tree.map(lambda value, log: value * jnp.exp(log), start, logs)

    @jax.jit
    def gradient(logs: Any, example: tuple) -> tuple:
        value, slopes = jax.value_and_grad(lambda logs: loss(scaled(logs), *example))(logs)
        return value, jax.tree.map(lambda x: jnp.nan_to_num(x / jnp.maximum(optax.tree.norm(slopes) / 20, 1)), slopes)

    @jax.jit
    def update(logs: Any, state: optax.OptState, gradients: tuple) -> tuple:
        change, state = optimizer.update(jax.tree.map(lambda *parts: sum(parts) / batch_size, *gradients), state)
        return optax.apply_updates(logs, change), state

    logs, recent = jax.tree.map(jnp.zeros_like, start), []
    state = optimizer.init(logs)
    for step in range(1, steps + 1):
        values, gradients = zip(*(gradient(logs, next(examples)) for _ in range(batch_size)), strict=True)
        logs, state = update(logs, state, gradients)
        recent += values
        if step % 100 == 0:
            print(f"step {step}: {np.nanmean(recent):.3f}", flush=True)
            recent = []
    return scaled(logs)


def fit_search(constants: Constants, files: list[Maps]) -> Constants:
    rng = np.random.default_rng(0)
    examples = (
        (task, true[0], np.float32(rng.random((2, 8)) - 0.5))
        for task, _, true in tasks(files[:1], Sampling(3, 64, log_uniform=True), 0.0)
        if np.isnan(true[1:]).all()
    )
    rays = minimise(lambda rays, *rest: search_loss(rays, constants, *rest), constants.rays, examples, 300, 8)
    return constants._replace(rays=rays)


def fit_process(constants: Constants, files: list[Maps]) -> Constants:
    """Only the first regime, which is for maps that the traces explain, on such maps. The others gain nothing by it."""
    assert constants.ensemble is not None
    prior_of = jax.jit(lambda task: trace_prior(task, constants)[0].prior)
    clean = [
        maps.read(
            np.flatnonzero(
                np.isclose(maps.arrays()["measured"], maps.db, 0, 0, True).all((1, 2)) & (maps.power_db[:, 0] == 0)
            )
        )
        for maps in files
    ]
    drawn = tasks(clean, Sampling(3, MAX_READINGS * 3 // 4), _KNOWN_TRANSMITTER)
    kept = [
        (prior_of(task), task._replace(fine_building=None), db)
        for (task, db, _), _ in zip(drawn, range(_EXAMPLES), strict=False)
    ]
    rng = np.random.default_rng(0)
    examples = iter(lambda: kept[rng.integers(len(kept))], None)

    def whole(fitted: gaussian_process.Regime) -> gaussian_process.Regime:
        fitted = fitted._replace(
            **{name: getattr(start, name) for name in ("odds", "benefit", "power_slope", "fading_db")}
        )
        return jax.tree.map(lambda old, new: old.at[:1].set(new), constants.regimes, fitted)

    start = jax.tree.map(lambda field: field[:1], constants.regimes)
    return constants._replace(
        regimes=whole(minimise(lambda x, *rest: map_loss(x, constants, *rest), start, examples, 400, 8))
    )


def main() -> None:
    """Fit the search, and then the process."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("maps", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", choices=["search", "process"])
    flags = parser.parse_args()
    use_cpu_devices(1)
    keep_compiled_code()
    files, stage = [load_maps(path) for path in flags.maps], released_stage()
    constants = Constants.of(stage["constants"])
    constants = Constants(constants.physics, *jax.tree.map(jnp.asarray, constants[1:]))
    for name, fit in (("search", fit_search), ("process", fit_process)):
        constants = fit(constants, files) if flags.only in (None, name) else constants

    for name, part in stage["constants"].items():
        for key in part:
            part[key] = np.vectorize(lambda x: float(f"{x:.4g}"))(getattr(getattr(constants, name), key)).tolist()
    flags.out.write_text(json.dumps(stage, indent=1) + "\n")


if __name__ == "__main__":
    main()
