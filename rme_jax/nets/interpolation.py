"""The published stage 1s without weights."""

import flax.linen as nn
import jax.numpy as jnp

from rme_jax.nets.registry import STAGE1, require_choice
from rme_jax.nets.stages import Estimate, Stage1Traits, published_estimate
from rme_jax.ops.interpolation import METHODS, interpolate
from rme_jax.scene import Observation, rasterize


@STAGE1.register("", section=False)
class InPlace(nn.Module):
    """Each sample in its cell, and 0 elsewhere."""

    traits = Stage1Traits(gives_map=False, least_samples=0)

    def __call__(self, observation: Observation, *, train: bool) -> Estimate:
        values, sampled = rasterize(observation.samples, observation.building.shape[1:])
        return published_estimate(values, sampled, observation.building)


@STAGE1.register("interpolation", section=False)
class Interpolation(nn.Module):
    """The samples, interpolated by `method`."""

    method: str = "linear"

    def check(self) -> None:
        require_choice("method", self.method, METHODS)

    def __call__(self, observation: Observation, *, train: bool) -> Estimate:
        shape = observation.building.shape[1:]
        values, sampled = rasterize(observation.samples, shape)
        dense = jnp.where(sampled, values, interpolate(observation.samples, shape, self.method))
        return published_estimate(dense, sampled, observation.building)
