"""The propagation stage: physics as stage 1. It has no weights; its constants are fitted beforehand."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from rme_jax.nets.registry import STAGE1, require, stored
from rme_jax.nets.stages import AHEAD, Estimate, Stage1Traits
from rme_jax.ops.chunks import map_with_branches
from rme_jax.propagation import candidates, inference
from rme_jax.propagation.constants import Constants, released_stage
from rme_jax.propagation.inference import MAX_READINGS, Inference, Task
from rme_jax.propagation.path_loss import REFERENCE_MHZ
from rme_jax.scene import Observation, Sources
from rme_jax.units import Scale

_TRAINED_CELLS = 64 * 64
_TRACES = 8  # that are held at once, for each map
_TYPICAL_LOSS_DB = 100.0
_OPTIONAL = ("sources", "power_db", "frequency_mhz", "fine_building")


@STAGE1.register("propagation", section=False)
class Propagation(nn.Module):
    """Locates the transmitters, traces paths round the buildings and fits a Gaussian process to the samples.

    It reads only differences of levels, so adding a constant to every sample and to the power adds it to the map.
    """

    constants: Mapping[str, Any] = stored(released_stage()["constants"])
    channels: tuple[str, ...] = stored(released_stage()["channels"])
    scale: Scale = Scale()

    @property
    def traits(self) -> Stage1Traits:
        later = "ensemble" in self.constants
        reads = ("cell_m", "transmitter", *_OPTIONAL * later)
        return Stage1Traits(
            self.channels, reads, gives_std=True, cheap_padding=True, works_ahead=True, least_samples=int(not later)
        )

    def check(self) -> None:
        Constants.of(self.constants)

    def __call__(self, observation: Observation, *, train: bool) -> Estimate:
        return self.estimate(observation)

    @nn.nowrap
    def estimate(self, observation: Observation) -> Estimate:
        """Its `building` may also be the probability of one."""
        if self.is_initializing():  # there are no weights to find, and tracing the physics takes seconds
            blank = jnp.zeros(observation.building.shape)
            return Estimate(blank, jnp.zeros((*blank.shape, len(self.channels))), blank, observation.transmitter)
        if self.has_variable(AHEAD, "estimate"):
            return self.get_variable(AHEAD, "estimate")[0]
        estimate = map_with_branches(self._one_map, observation, observation.building[0].size * _TRACES)
        self.sow(AHEAD, "estimate", estimate)
        return estimate

    @nn.nowrap
    def _one_map(self, observation: Observation) -> Estimate:
        constants, (task, top) = Constants.of(self.constants), task_of(observation, self.scale)
        found = (inference if constants.ensemble else candidates).infer(task, constants)
        channels, result = _channels(found, task), found.details or found.fit
        require({f"channel {name} needs a newer rme_jax": name in channels for name in self.channels})
        return Estimate(
            dense=top + result.db / self.scale.span,
            channels=jnp.stack(jnp.broadcast_arrays(*(channels[name] for name in self.channels)), -1, dtype="float32"),
            std=jnp.sqrt(result.var) / self.scale.span,
            transmitter=found.positions[0],
            sources=found.details and found.positions,
            settled=found.details and found.details.settled,
        )


def task_of(observation: Observation, scale: Scale) -> tuple[Task, Array]:
    """One map in dB, relative to a level that no order of summing can change, and that level on the 0..1 scale."""
    samples, told = observation.samples, observation.sources
    position, power_db = told or (observation.transmitter[None], jnp.full(1, jnp.nan))
    # `transmitter` is the field that a caller changes to move a lone one.
    position = position.at[0].set(jnp.where(jnp.isnan(position[1:]).all(), observation.transmitter, position[0]))
    alone = jnp.isfinite(position[0, 0]) & jnp.isfinite(power_db[0])
    # A batch's padding maps have nothing to go by; one stand-in sample keeps their numbers finite.
    samples = samples._replace(valid=samples.valid.at[0].max(~alone & ~samples.valid.any()))
    top = jnp.where(samples.valid, samples.value, -jnp.inf).max()
    top = jnp.where(samples.valid.any(), top, scale.to_unit(jnp.nan_to_num(power_db[0]) - _TYPICAL_LOSS_DB))
    samples = samples._replace(value=jnp.where(samples.valid, samples.value - top, 0.0) * scale.span)
    sources = Sources(position, jnp.where(jnp.isnan(power_db), jnp.nan, jnp.nan_to_num(power_db) - scale.to_db(top)))
    mhz = jnp.asarray(REFERENCE_MHZ) if observation.frequency_mhz is None else observation.frequency_mhz
    return Task.of(samples, observation.building, observation.cell_m, sources, mhz, observation.fine_building), top


def _channels(found: Inference, task: Task) -> dict[str, Array]:
    """What stage 2 may read, each scaled to about 1. Trained weights ask by name, so a new formula needs a new one."""
    fit, paths, db, sampled = found.fit, found.geometry, task.db, task.sampled
    std_db, count = jnp.sqrt(fit.var), sampled.sum()
    residual_db = jnp.where(sampled, db - fit.db, 0.0)
    mean_db = jnp.where(count > 0, (db * sampled).sum() / jnp.maximum(count, 1), fit.db.mean())
    likely = found.likely * min(1.0, _TRAINED_CELLS / db.size)  # a large map spreads it over more cells
    channels = {
        "building": task.building,
        "sampled": sampled,
        "residual": residual_db / 3,
        "standard_residual": jnp.tanh(residual_db / std_db / 2) * 2,
        "trend_residual": jnp.where(sampled, db - fit.trend_db, 0.0) / 3,
        "level": (fit.db - mean_db) / 15,
        "detrended": (fit.db - fit.trend_db) / 3,
        "best_fit": found.best_db / 2,
        "std": jnp.log(std_db / 3),
        "disagreement": found.disagreement_db / 2,
        "distance": jnp.minimum(paths.decades * 2 - 4, 2.6),  # this and the depth: as far as trained
        "row_direction": found.direction[0],
        "column_direction": found.direction[1],
        "excess_loss": paths.excess_db / 15,
        "excess_loss_spread": found.reweighted_db / 4,
        "nlos": paths.shadow * 2 - 1,
        "blocked_depth": jnp.minimum(paths.depth, 3.2),
        "lee": paths.lee * 2,
        "transmitter_probability": jnp.where(found.radius == 0, 0.0, jnp.log1p(likely) / 2),
        "position_std": jnp.log(0.1 + jnp.minimum(found.radius, 64.0)) / 2,
        "std_factor": jnp.log(fit.scale) * 2,
        "fading": jnp.log(0.3 + fit.fading_db),
        "sample_count": jnp.log(jnp.clip(count, 0.5, MAX_READINGS) / 40),
        "cell_size": jnp.log(jnp.clip(task.cell_m / 4, 0.5, 4.0)),
    }
    if not (details := found.details):
        return channels
    return channels | {
        "lowest_trace": jnp.arcsinh(details.extremes_db[0] / 3),
        "highest_trace": jnp.arcsinh(details.extremes_db[1] / 3),
        "partly_built": 2 * (details.built - task.building),
        "other_sources": 3 * (1 - details.share),
        "noise": jnp.log1p(details.noise_db),
        "followed": jnp.clip(jnp.log((count + 1) / MAX_READINGS), 0, 2) / 2,
        "traced_regime": fit.shares[0],
        "small_cells": jnp.clip(jnp.log(2 / task.cell_m), 0, 0.7),
    }
