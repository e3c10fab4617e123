"""Turn maps into a training batch on the device: flip them, draw their samples, and put them on the 0..1 scale."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from rme_jax.data.maps import FIELDS
from rme_jax.data.sampling import Sampling, is_sparse, needs_samples, shown_count
from rme_jax.scene import Batch, Observation, Samples, turned
from rme_jax.units import Scale


@dataclasses.dataclass(frozen=True)
class Drawing:
    """Everything that decides a batch, apart from its maps and keys."""

    sampling: Sampling
    scale: Scale
    tokens: int  # at least the largest sample count
    augment: bool = True
    known_transmitter_share: float = 0.0
    known_power_share: float = 0.0

    def __call__(self, maps: Mapping[str, Array], keys: Array, valid: Bool[Array, "batch"]) -> Batch:
        """`maps` holds the arrays of `Maps` by name. Each map has its own key, so sharding changes no draw."""
        observation, target = jax.vmap(self._draw)(dict(maps), keys)
        # A map with no sample and no transmitter gets one dummy token, to keep attention finite, and is not counted.
        assert observation.sources is not None
        told = jnp.isfinite(observation.sources.position[:, 0, 0]) & self.sampling.may_be_empty
        usable = observation.samples.valid[:, 0] | told
        samples = observation.samples._replace(valid=observation.samples.valid.at[:, 0].max(~usable))
        return Batch(observation._replace(samples=samples), target, valid & usable)

    def _draw(self, arrays: dict[str, Array], key: Array) -> tuple[Observation, Float[Array, "height width"]]:
        uniform = jax.random.uniform(key, (5 + self.tokens,))
        for_count, for_transmitter, for_turns, for_cells = uniform[0], uniform[1], uniform[2:5], uniform[5:]
        least = needs_samples(arrays)
        arrays = {"transmitter": jnp.full(2, jnp.nan), "power_db": jnp.array(jnp.nan), **arrays}
        if self.augment:
            arrays = turn(arrays, for_turns < 0.5)
        db, building = arrays["db"], arrays["building"]
        readings = arrays.get("measured", db)

        if "sampled" in arrays:
            allowed = arrays["sampled"]
            sparse = is_sparse(db, allowed, building)
            count = jnp.where(sparse, shown_count(allowed.sum()), allowed.sum())
        else:
            allowed = ~building & jnp.isfinite(readings)
            count = jnp.maximum(self.sampling.count(for_count, jnp.sum(~building)), least)
        index, valid = choose(allowed.ravel(), count, for_cells)
        if "sampled" in arrays:
            db = db.ravel().at[jnp.where(valid & sparse, index, db.size)].set(jnp.nan, mode="drop").reshape(db.shape)

        value = jnp.where(valid, self.scale.to_unit(readings.ravel()[index]), 0.5)
        samples = Samples(jnp.stack(jnp.divmod(index, db.shape[1]), axis=-1), value, valid)
        for_power = jax.random.uniform(jax.random.fold_in(key, 1))
        empty = (count == 0) & self.sampling.may_be_empty  # it then always gets its transmitter and power
        arrays["transmitter"] += jnp.where(empty | (for_transmitter < self.known_transmitter_share), 0.0, jnp.nan)
        arrays["power_db"] += jnp.where(empty | (for_power < self.known_power_share), 0.0, jnp.nan)
        return Observation.of(samples, arrays, tuple(arrays.keys() - FIELDS)), self.scale.to_unit(db)


def turn(arrays: dict[str, Array], choices: Bool[Array, "3"]) -> dict[str, Array]:
    """Flip and transpose one map's grids as `turned` does, and move its transmitters with them."""
    height, width = arrays["db"].shape
    position = arrays["transmitter"]
    position = jnp.where(choices[:2], jnp.array([height - 1, width - 1]) - position, position)
    position = jnp.where(choices[2] & (height == width), position[..., ::-1], position)
    grids = {
        name: turned(array, choices) for name, array in arrays.items() if array.ndim == 2 and name != "transmitter"
    }
    return arrays | grids | {"transmitter": position}


def choose(
    allowed: Bool[Array, "cells"], count: Int[Array, ""], uniform: Float[Array, "tokens"]
) -> tuple[Int[Array, "tokens"], Bool[Array, "tokens"]]:
    """`count` distinct allowed cells (all of them, if there are fewer), with every such set equally likely.

    This is Floyd's algorithm (Bentley and Floyd, 1987), which needs one random number a sample where sorting needs one
    a cell. To choose k of n, turn i picks a rank up to `last[i] = n - k + i`, and takes `last[i]` instead if its pick
    is taken. A pick is taken if an earlier turn picked it too, or if it is the `last` of an earlier turn that fell
    back. Following those chains by pointer doubling lets all turns run at once.
    """
    rank_after = jnp.cumsum(allowed)
    count = jnp.minimum(count, rank_after[-1])
    turns = jnp.arange(len(uniform))
    valid = turns < count
    first_last = rank_after[-1] - count
    last = first_last + turns
    pick = jnp.minimum((uniform * (last + 1)).astype(last.dtype), last)

    first_picker = jnp.full(len(allowed), len(turns)).at[pick].min(turns, mode="drop")
    taken = first_picker[pick] < turns
    depends_on = jnp.where(pick >= first_last, pick - first_last, turns)
    for _ in range(len(turns).bit_length()):
        taken, depends_on = taken | taken[depends_on], depends_on[depends_on]

    index = jnp.searchsorted(rank_after, jnp.where(taken, last, pick), side="right", method="scan_unrolled")
    return jnp.where(valid, index, 0), valid
