"""What a model sees of a batch of maps. Values here are on the 0..1 scale; users give and get dB."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

BATCH_AXIS = "batch"  # the one mesh axis: maps are sharded over all devices


class Samples(NamedTuple):
    """Readings as padded tokens, so that maps with different counts share a batch.

    Valid tokens come first and name distinct cells. Padding is finite and lies on the map, and must have no effect.
    """

    cell: Int[Array, "*batch tokens 2"]  # row, column
    value: Float[Array, "*batch tokens"]
    valid: Bool[Array, "*batch tokens"]


class Sources(NamedTuple):
    """The transmitters whose powers add up in a map. Unknown values are NaN, and padding comes last."""

    position: Float[Array, "*batch sources 2"]  # row, column
    power_db: Float[Array, "*batch sources"]  # the level that a path loss of 0 dB would read, in dB


class Observation(NamedTuple):
    """Everything that a model may read. The last three fields may be None."""

    samples: Samples
    building: Shaped[Array, "*batch height width"]  # boolean
    cell_m: Float[Array, "*batch"]
    transmitter: Float[Array, "*batch 2"]  # (row, column), whole numbers at cell centres; NaN unless there is just one
    layers: Mapping[str, Float[Array, "*batch height width"]] = {}  # such as "height", each in its own unit
    sources: Sources | None = None
    frequency_mhz: Float[Array, "*batch"] | None = None
    fine_building: Bool[Array, "*batch rows columns"] | None = None  # finer than `building` by a whole factor

    @classmethod
    def of(cls, samples: Samples, arrays: Mapping[str, Any], layers: tuple[str, ...]) -> "Observation":
        """From the arrays of some maps by name, with these of their layers."""
        maps, xp = arrays["cell_m"].shape, arrays["cell_m"].__array_namespace__()
        unknown = xp.full((*maps, 1), xp.nan, "float32")
        position = arrays.get("transmitter", unknown.repeat(2, -1)).reshape(*maps, -1, 2)
        power_db = arrays.get("power_db", unknown).reshape(*maps, -1) + xp.zeros_like(position[..., 0])
        alone = xp.isnan(position[..., 1:, :]).all((-2, -1))[..., None]
        return cls(
            samples,
            arrays["building"],
            arrays["cell_m"],
            xp.where(alone, position[..., 0, :], unknown),
            {name: arrays[name] for name in layers},
            Sources(position, power_db),
            arrays.get("frequency_mhz"),
            arrays.get("fine_building"),
        )


class Batch(NamedTuple):
    """Observations with the truth to train or score against."""

    observation: Observation
    target: Float[Array, "batch height width"]  # NaN where unknown
    valid: Bool[Array, "batch"]  # False for the maps that pad the batch


def turned(grids: Array, choices: Bool[Array, "3"], axis: int = 0) -> Array:
    """Flip the rows, flip the columns and, if square, transpose, each where `choices` says. Rows are at `axis`."""
    grids = jnp.where(choices[0], jnp.flip(grids, axis), grids)
    grids = jnp.where(choices[1], jnp.flip(grids, axis + 1), grids)
    square = grids.shape[axis] == grids.shape[axis + 1]
    return jnp.where(choices[2], grids.swapaxes(axis, axis + 1), grids) if square else grids


def rasterize(
    samples: Samples, shape: tuple[int, ...]
) -> tuple[Float[Array, "batch height width"], Bool[Array, "batch height width"]]:
    """Each sample's value in its cell, 0 elsewhere, and the `sampled` mask, on maps of `shape` (height, width)."""
    count = len(samples.valid)
    row = jnp.where(samples.valid, samples.cell[..., 0], shape[0])  # padding falls off the map
    index = (jnp.arange(count)[:, None], row, samples.cell[..., 1])
    values = jnp.zeros((count, *shape), samples.value.dtype).at[index].set(samples.value, mode="drop")
    return values, jnp.zeros((count, *shape), bool).at[index].set(True, mode="drop")


def dilate(building: Bool[Array, "*batch height width"]) -> Bool[Array, "*batch height width"]:
    """The buildings and the cells beside them, diagonally too."""
    window = (1,) * (building.ndim - 2) + (3, 3)
    return jax.lax.reduce_window(building, False, jax.lax.bitwise_or, window, (1,) * building.ndim, "SAME")
