"""The loss: a weighted sum of named terms, so that the train step never asks which model it has.

To add a term, write a function that gives one value a map, list it in `TERMS`, and give its weight a default under
`loss` in config.py. A term returns None for a model that lacks the output it needs.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from rme_jax.errors import InputError
from rme_jax.nets.model import ModelSpec
from rme_jax.nets.stages import Prediction
from rme_jax.scene import Batch, dilate
from rme_jax.training.moran import moran_targets
from rme_jax.units import RADIOUNET_THRESHOLD, Z90, Scale

_TYPICAL_RMS = 0.02  # about 2 dB: a map with this error weighs the same in `balanced_mse` as in `mse`
_LEAST_RMS = 0.005  # so that a map which is already right is not chased
# Adam moves a parameter by about the learning rate a step, and a log-variance must get from 0 to about -7 early on.
LOG_VARIANCE_UNIT = 30.0


@dataclasses.dataclass(frozen=True)
class Truth:
    """What the terms compare a prediction with."""

    spec: ModelSpec
    target: Float[Array, "batch height width"]  # 0 where not counted
    counted: Bool[Array, "batch height width"]
    walls: Bool[Array, "batch height width"] | None = None  # in or beside a building, with no level above the floor

    def error(self, predicted: Float[Array, "batch height width"]) -> Float[Array, "batch height width"]:
        # Mask before squaring: a NaN in an uncounted cell would otherwise reach the gradient.
        return jnp.where(self.counted, predicted - self.target, 0.0)

    def mean(self, values: Float[Array, "batch height width"]) -> Float[Array, "batch"]:
        """The mean over each map's counted cells."""
        return jnp.where(self.counted, values, 0.0).sum((1, 2)) / self.counted.sum((1, 2)).clip(1)


def mse(prediction: Prediction, truth: Truth) -> Float[Array, "batch"]:
    return truth.mean(truth.error(prediction.final) ** 2)


def balanced_mse(prediction: Prediction, truth: Truth) -> Float[Array, "batch"]:
    """Each map's squared error over its own RMS error, so that noisy maps do not drown clean ones."""
    squared = mse(prediction, truth)
    return squared * _TYPICAL_RMS / jax.lax.stop_gradient(jnp.sqrt(squared + _LEAST_RMS**2))


def radiounet_mse(prediction: Prediction, truth: Truth) -> Float[Array, "batch"]:
    """The squared error on RadioUNet's scale, walls included. A level that is too weak keeps its gradient."""
    known = truth.counted if truth.walls is None else truth.counted | truth.walls
    weak = truth.target <= RADIOUNET_THRESHOLD
    error = jnp.where(weak, jnp.maximum(prediction.final - RADIOUNET_THRESHOLD, 0), prediction.final - truth.target)
    return jnp.mean(jnp.where(known, error / (1 - RADIOUNET_THRESHOLD), 0.0) ** 2, axis=(1, 2))


def wall_entropy(prediction: Prediction, truth: Truth) -> Float[Array, "batch"] | None:
    if prediction.wall is None or truth.walls is None:
        return None
    return optax.sigmoid_binary_cross_entropy(prediction.wall, truth.walls * 1.0).mean((1, 2))


def dense_mse(prediction: Prediction, truth: Truth) -> Float[Array, "batch"]:
    return truth.mean(truth.error(prediction.dense) ** 2)


def std_nll(prediction: Prediction, truth: Truth) -> Float[Array, "batch"] | None:
    """The Gaussian negative log-likelihood, up to a constant. The error is held fixed, so the map is not pulled."""
    if prediction.std is None:
        return None
    error = jax.lax.stop_gradient(truth.error(prediction.final))
    return truth.mean(0.5 * (error / prediction.std) ** 2 + jnp.log(prediction.std / _LEAST_RMS))


def interval(prediction: Prediction, truth: Truth) -> Float[Array, "batch"] | None:
    """The quantile loss that is least when 90% of errors lie within 1.645 deviations, on a log scale.

    Errors have heavy tails, so the likelihood alone makes that interval too wide.
    """
    if prediction.std is None:
        return None
    error = jax.lax.stop_gradient(jnp.abs(truth.error(prediction.final)))
    beyond = jnp.log((error + 1e-4) / (Z90 * prediction.std))
    return truth.mean(jnp.maximum(0.9 * beyond, -0.1 * beyond))


def moran_mse(prediction: Prediction, truth: Truth) -> Float[Array, "batch"] | None:
    if prediction.moran is None:
        return None
    targets = moran_targets(truth.target, truth.counted, truth.spec.stage2.traits.moran_scales)
    return truth.mean(jnp.mean((prediction.moran - targets) ** 2, axis=-1))


TERMS: dict[str, Callable[[Prediction, Truth], Array | None]] = {
    "mse": mse,
    "balanced_mse": balanced_mse,
    "radiounet": radiounet_mse,
    "walls": wall_entropy,
    "mae_regularization": dense_mse,
    "std": std_nll,
    "interval": interval,
    "moran": moran_mse,
}


@dataclasses.dataclass(frozen=True)
class Loss:
    """The terms in use and their weights.

    A term in `learned` also has a trained log-variance s, and counts as `(exp(-s) * term + s) / 2`
    (uncertainty weighting).
    """

    spec: ModelSpec
    weights: Mapping[str, float]
    free_space_only: bool = True
    learned: tuple[str, ...] = ()

    @classmethod
    def from_config(cls, spec: ModelSpec, section: Any) -> "Loss":
        weights = {name: section[name] for name in TERMS if section[name]}
        if not {"mse", "balanced_mse", "radiounet"} & set(weights):
            raise InputError("loss.mse and loss.balanced_mse are both 0, so nothing would train the map")
        if "radiounet" in weights and (section.free_space_only or spec.scale != Scale()):
            raise InputError("loss.radiounet needs loss.free_space_only=false, and the default db_min and db_max")
        if unknown := set(section.learned) - set(weights):
            raise InputError(f"loss.learned names {unknown.pop()}, but the terms in use are {', '.join(weights)}")
        return cls(spec, weights, section.free_space_only, section.learned)

    def initial_params(self) -> dict[str, Array]:
        return {name: jnp.zeros(()) for name in self.learned}

    def __call__(self, params: Mapping[str, Array], prediction: Prediction, batch: Batch) -> dict[str, Array]:
        """Each term for each map, and their weighted sum as "loss".

        As in the published loss, building cells that are left out count as zero error and stay in the divisor. Cells
        of unknown level do not, or the loss of a sparse map would vanish.
        """
        countable = ~batch.observation.building | (not self.free_space_only)
        counted = countable & jnp.isfinite(batch.target)
        beside = dilate(batch.observation.building)
        truth = Truth(self.spec, jnp.where(counted, batch.target, 0.0), counted, beside & ~(batch.target > 1e-4))
        terms, total = {}, jnp.zeros(len(counted))
        for name, weight in self.weights.items():
            if (value := TERMS[name](prediction, truth)) is not None:
                terms[name] = value = value * countable.mean((1, 2))
                if name in params:
                    log_variance = LOG_VARIANCE_UNIT * params[name]
                    value = (jnp.exp(-log_variance) * value + log_variance) / 2
                total += weight * value
        return {"loss": total, **terms}
