"""The networks: each stage 1 and stage 2, the model that joins them, and all that a stage from outside needs."""

from rme_jax.nets import interpolation, mae, propagation, unet, walls  # noqa: F401  (they register their stages)
from rme_jax.nets.layers import BatchNorm, Conv
from rme_jax.nets.model import ModelSpec, TwoStage
from rme_jax.nets.registry import STAGE1, STAGE2, require, stored
from rme_jax.nets.stages import Estimate, Prediction, Stage1Traits, Stage2Traits, published_estimate
from rme_jax.scene import Observation, Samples, rasterize

__all__ = [
    "STAGE1",
    "STAGE2",
    "BatchNorm",
    "Conv",
    "Estimate",
    "ModelSpec",
    "Observation",
    "Prediction",
    "Samples",
    "Stage1Traits",
    "Stage2Traits",
    "TwoStage",
    "published_estimate",
    "rasterize",
    "require",
    "stored",
]
