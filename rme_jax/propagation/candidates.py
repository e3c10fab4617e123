"""The stage's first version, which `pretrained-1` and older runs rest on: a process round each of four candidates."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rme_jax.ops.chunks import map_in_chunks
from rme_jax.ops.numerics import lone_softmax, root
from rme_jax.propagation import gaussian_process, locate
from rme_jax.propagation.constants import Constants
from rme_jax.propagation.geometry import trace_geometry
from rme_jax.propagation.inference import MAX_READINGS, Inference, Task
from rme_jax.propagation.residuals import block_sums

_AROUND = 0.2 * np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]], np.float32)
_NARROWEST_BLOCK = 8  # cells


def infer(task: Task, constants: Constants) -> Inference:
    """Search along straight rays, trace and fit, and average over the likely positions."""
    physics, (rays, regimes, averaging) = constants.physics, jax.tree.map(jnp.asarray, constants[1:4])
    building, readings, cell_m = task.building, task.readings, task.cell_m
    given = jnp.where(jnp.isnan(task.sources.position[1:]).all(), task.sources.position[0], jnp.nan)
    coarse, finer = locate.search(locate.Clues(locate.solid_of(building), readings, cell_m, jnp.array(jnp.nan)), rays)
    positions, masses, radius = locate.spread_out(locate.Level(*(field[-1] for field in finer)), len(_AROUND))
    known = jnp.isfinite(given).all()
    # Tracing from round a known position softens the shadows' edges, which the grid makes too sharp.
    positions, masses = jnp.where(known, given + _AROUND, positions), jnp.where(known, 1.0, masses)
    radius = jnp.where(known, 0.0, radius)
    position_std_m = jnp.where(known, 0.0, averaging.position_std[0] + averaging.position_std[1] * radius) * cell_m

    paths = map_in_chunks(lambda at: trace_geometry(building, at, cell_m, physics), positions, building.size)
    fits = gaussian_process.fit_each(gaussian_process.Prior(paths, position_std_m), readings, regimes, physics)
    power = averaging.evidence / (1 + readings.valid.sum() / averaging.redundancy)
    weight = lone_softmax(power * fits.evidence + averaging.mass * jnp.log(masses + 1e-9))
    average = functools.partial(gaussian_process.average, weight)
    mean, geometry = jax.tree.map(average, (fits, paths))
    var = average(averaging.spread[0] * fits.var + averaging.spread[1] * (fits.db - mean.db) ** 2)
    db = _follow_the_rest(mean.db, task.db, task.sampled)
    # Candidates may stand for different transmitters, so only those near the best one are averaged with it.
    positions, best = positions + fits.shift_m / cell_m, jnp.argmax(weight)
    near = weight / (1 + ((positions - positions[best]) ** 2).sum(1) / 16) ** 2
    return Inference(
        fit=mean._replace(db=db, var=var),
        geometry=geometry,
        direction=average(jnp.stack([paths.row_m, paths.column_m], axis=1) * 10 ** -paths.decades[:, None]),
        positions=jnp.where(known, given, gaussian_process.average(near / near.sum(), positions))[None],
        radius=radius,
        likely=locate.on_map(coarse, building.shape),
        best_db=fits.db[best] - db,
        disagreement_db=root(average((fits.db - db) ** 2)),
        reweighted_db=paths.excess_db.mean(0) - geometry.excess_db,
    )


def _follow_the_rest(
    fitted_db: Float[Array, "height width"], db: Float[Array, "height width"], sampled: Bool[Array, "height width"]
) -> Float[Array, "height width"]:
    """Add the samples that the process left out, as local means of their residuals, from wide blocks to narrow ones."""
    widest = math.sqrt(db.size / MAX_READINGS)
    for side in (2**power for power in range(12, 0, -1) if _NARROWEST_BLOCK <= 2**power <= widest):
        total, count = block_sums(jnp.stack([jnp.where(sampled, db - fitted_db, 0.0), sampled * 1.0]), side)
        fitted_db += jnp.where(sampled.sum() > MAX_READINGS, total / (count + 0.5), 0.0)
    return fitted_db
