"""The contract between the stages.

A stage 1 is a Flax module with `__call__(observation, *, train) -> Estimate`, and a stage 2 one with
`__call__(estimate, *, train, valid) -> Prediction`. Either says what else must be known of it in an attribute `traits`.
Maps and deviations are float32 on the 0..1 scale, whatever precision the networks compute in.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

PUBLISHED_CHANNELS = ("dense", "unsampled", "building")
AHEAD = "ahead"  # the collection in which a stage keeps what training may compute before the step


class Stage1Traits(NamedTuple):
    """What a stage 1 reads, gives and can bear."""

    channels: tuple[str, ...] = PUBLISHED_CHANNELS  # names for the last axis of `Estimate.channels`
    reads: tuple[str, ...] = ()  # of "cell_m", "transmitter", "sources", "power_db", "frequency_mhz", "fine_building"
    gives_map: bool = True  # False if `dense` only holds the samples
    gives_std: bool = False
    most_samples: int | None = None  # in a map
    cheap_padding: bool = False  # its cost hardly grows with the tokens, so it compiles for few counts of them
    many_allocations: bool = False  # its threads would queue for a shared heap
    works_ahead: bool = False  # it sows its slowest part into `AHEAD`, and takes it from there if it is given
    least_samples: int = 1  # 0 if it stays finite without any
    radiomapseer: bool = False  # it takes only that data set's grid and levels, which must not be flipped


class Stage2Traits(NamedTuple):
    """What a stage 2 gives and can bear."""

    bounded: bool = False  # its map lies between `db_min` and `db_max`, so levels far outside are refused
    halo: int | None = None  # cells that it sees in any direction, a multiple of `stride`; None for the whole map
    stride: int = 1  # it treats a crop as it does the whole map if the crop starts on a multiple of this
    moran_scales: tuple[int, ...] = ()  # of `Prediction.moran`


class Estimate(NamedTuple):
    """What stage 1 returns."""

    dense: Float[Array, "batch height width"]
    channels: Float[Array, "batch height width channels"]
    std: Float[Array, "batch height width"] | None = None
    transmitter: Float[Array, "batch 2"] | None = None
    sources: Float[Array, "batch sources 2"] | None = None  # every transmitter, padded with NaN
    settled: Float[Array, "batch height width"] | None = None  # 1 where `dense` stands, whatever stage 2 says
    wall: Float[Array, "batch height width"] | None = None  # log odds that a cell has no signal at all


class Prediction(NamedTuple):
    """What the two stages return together. The loss is a sum of terms over the fields that are present."""

    final: Float[Array, "batch height width"]
    dense: Float[Array, "batch height width"]
    std: Float[Array, "batch height width"] | None = None
    transmitter: Float[Array, "batch 2"] | None = None
    moran: Float[Array, "batch height width scales"] | None = None
    sources: Float[Array, "batch sources 2"] | None = None
    wall: Float[Array, "batch height width"] | None = None


def published_estimate(
    dense: Float[Array, "batch height width"],
    sampled: Bool[Array, "batch height width"],
    building: Bool[Array, "batch height width"],
) -> Estimate:
    """The three channels of the published models: the dense map, not sampled, building."""
    return Estimate(dense, jnp.stack([dense, ~sampled, building], axis=-1, dtype=dense.dtype))
