"""Traces for several likely positions and building outlines, as one prior for the Gaussian process.

A grid does not say just where a wall stands, nor whether a narrow gap is open. So each member traces on a grid that is
shifted by part of a cell, with buildings that are a little thicker or thinner. Their mean is closer to the truth than
any one trace, and their differences show which cells a reading speaks for.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from rme_jax.ops.chunks import map_in_chunks, run_if
from rme_jax.propagation.constants import Ensemble
from rme_jax.propagation.gaussian_process import Prior
from rme_jax.propagation.geometry import Geometry, offsets, trace_geometry
from rme_jax.propagation.locate import MapSamples
from rme_jax.propagation.path_loss import Physics
from rme_jax.propagation.rays import pooled, shifted
from rme_jax.propagation.sources import Place, fit_powers, in_doubt, summed

# Up to so many traced cells: the groups of members for a sure position, for one in doubt, and for all transmitters.
_GROUPS = {96**2: (2, 4, 6), 128**2: (1, 3, 3), 512**2: (1, 2, 3), 2**30: (1, 1, 3)}
_USUAL_SIZE = 4  # of a group. Smaller ones save time only where the position is sure
_ALONE = 8  # members that are also kept by themselves
_FINE_CELLS = 256**2  # a larger map is traced on its own cells, even if its mask is finer
_EXACT_MASK = 0.12  # more of a cell must be built to block it, where the mask says how much is


class Traces(NamedTuple):
    """What the members say."""

    prior: Prior
    share: Float[Array, "sources height width"]  # of the level, by transmitter
    first: Geometry | None  # of the first members, each by itself; None on a map too large to trace them all


def built_shares(
    building: Shaped[Array, "height width"], fine: Bool[Array, "rows columns"] | None, halves: bool
) -> Float[Array, "_rows _columns"]:
    """The share that buildings cover of each cell, or of each half cell."""
    if fine is None:
        return building.astype(jnp.float32)
    factor, built = len(fine) // len(building), fine.astype(jnp.float32)
    if halves and factor % 2:
        return pooled(built.repeat(2, 0).repeat(2, 1), factor)
    return pooled(built, factor // 2 if halves else factor)


def trace_members(
    building: Shaped[Array, "height width"],
    fine: Bool[Array, "rows columns"] | None,
    cell_m: Array,
    places: Place,
    readings: MapSamples,
    told_db: Float[Array, "sources"],
    physics: Physics,
    ensemble: Ensemble,
) -> Traces:
    """`told_db` is each one's level at 1 m, or NaN."""
    built = built_shares(building, fine, building.size <= _FINE_CELLS)
    zoom, on = len(built) // len(building), jnp.isfinite(places.best[:, 0])
    sure, unsure, slots = next(groups for cells, groups in _GROUPS.items() if built.size <= cells)
    if fine is not None:  # a wall that is thinner than a cell must block it too
        densest = jax.lax.reduce_window(built, 0.0, jax.lax.max, (3, 3), (1, 1), "SAME")
        built /= jnp.maximum(densest, len(built) / len(fine))
    size = ensemble.members.shape[1]
    unsure = min(unsure * _USUAL_SIZE // size, len(ensemble.members))
    slots = max(slots, unsure, len(on))
    groups = jnp.where(in_doubt(places.radius.max(), cell_m, ensemble.doubt), unsure, sure)
    groups = jnp.clip(slots // jnp.maximum(on.sum(), 1), 1, groups)
    source, group = jnp.divmod(jnp.arange(slots), groups)

    def member(arguments: tuple[Array, Array]) -> Geometry:
        position, shift, limit = arguments[0], arguments[1][:2], arguments[1][2]
        solid = shifted(built, -shift) > limit + (0.0 if fine is None else _EXACT_MASK)
        traced = trace_geometry(solid, (position + 0.5) * zoom - 0.5 - shift, cell_m / zoom, physics)
        free = 1.01 - solid
        fields = shifted(jnp.stack([free, *(free * field for field in traced[3:])]), shift)
        fields = pooled(fields / fields[0] * (1.01 - built), zoom)
        row_m, column_m, decades = offsets(building.shape, position, cell_m)
        return Geometry(row_m, column_m, jnp.maximum(decades, 0.0), *(fields[1:] / fields[0]))

    def trace_group(held: tuple[Geometry, Geometry], slot: tuple[Array, Array]) -> tuple[tuple, Array]:
        (sums, first), (source, group) = held, slot

        def run() -> tuple[tuple, Array]:
            draws = places.draws[source].reshape(-1, size, 2)[group]
            members = map_in_chunks(member, (draws, ensemble.members[group]), built.size)
            added = jax.tree.map(lambda total, each: total.at[source].add(each.mean(0) / groups), sums, members)
            kept = (
                jax.tree.map(lambda old, new: old.at[group].set(new, mode="drop"), first, members) if alone else first
            )
            return (added, kept), members.gain_db(physics)

        return run_if(source < on.sum(), run, (held, jnp.zeros((size, *building.shape))))

    alone = _ALONE // size * (unsure * size >= _ALONE)
    blanks = (
        Geometry(*[jnp.zeros((*axes, *building.shape))] * len(Geometry._fields)) for axes in ([len(on)], [alone, size])
    )
    (means, first), gain_db = jax.lax.stop_gradient(jax.lax.scan(trace_group, tuple(blanks), (source, group)))
    mean_db, (row, column) = means.gain_db(physics), readings.cell.astype(int)
    near_db, weight, _ = fit_powers(mean_db[:, row, column], means.excess_db[:, row, column], on, readings, told_db)
    total_db, share = summed(near_db[:, None, None] + mean_db, on)

    # Where the power is unknown, each member has its own: that which brings it closest to the readings.
    owner = jnp.minimum(source, len(on) - 1)
    apart_db, weight = gain_db - mean_db[owner, None], (weight * share[:, row, column])[owner, None]
    level_db = (apart_db[..., row, column] * weight).sum(-1) / (weight.sum(-1) + 1e-6)
    apart_db -= jnp.where(jnp.isnan(told_db[owner, None]), level_db, 0.0)[..., None, None]
    apart_db *= (share[owner] * (source < on.sum())[:, None, None])[:, None] / jnp.sqrt(groups * size - 1)

    geometry = jax.tree.map(lambda field: (field * share).sum(0), means)
    radius = (places.radius * share.mean((1, 2))).sum()
    position_std = jnp.where(radius > 0, ensemble.position_std[0] + ensemble.position_std[1] * radius, 0.0)
    prior = Prior(
        geometry,
        position_std_m=position_std * cell_m,
        spread_m=radius * cell_m,
        power_db=total_db - geometry.gain_db(physics),
        deviations=jnp.moveaxis(apart_db.reshape(-1, *building.shape), 0, -1),
        anchored=(jnp.isfinite(told_db) | ~on).all(),
    )
    first = jax.tree.map(lambda field: field.reshape(-1, *building.shape), first)
    return Traces(prior, share, first if alone else None)
