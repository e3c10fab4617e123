"""Where the transmitter is, by reciprocity: path loss is the same both ways.

One trace from a reading gives its loss to every place where the transmitter could be. A few such traces score all
cells at once, and a particle filter then narrows that down with every reading.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from rme_jax.ops.chunks import map_if
from rme_jax.propagation.geometry import trace_geometry
from rme_jax.propagation.locate import Clues, Level, MapSamples, RayModel, score, surroundings
from rme_jax.propagation.path_loss import Physics
from rme_jax.propagation.rays import grid

MOST_TRACES = 24
CELL_LEVEL, PARTICLE_LEVEL = 3, 4  # of `RayModel`
_GROUP = 4  # traces made at a time
_CELLS = 72 * 72  # at most: a larger map is traced on larger cells
_PARTICLES = 256
_NARROWING = 2.5  # of the particles' spacing, in each step
# Roberts's sequence, whose points spread evenly over a square wherever a run of them starts.
_JITTER = np.float32(np.outer([0.7548776662, 0.5698402910], np.arange(_PARTICLES)) % 1 - 0.5)


class Sketch(NamedTuple):
    """The buildings on a grid that is quick to trace."""

    building: Bool[Array, "rows columns"]
    zoom: Float[Array, "2"]  # the map's cells along each side of one of these
    cell_m: Array
    physics: Physics

    @classmethod
    def of(cls, built: Float[Array, "height width"], cell_m: Array, physics: Physics) -> "Sketch":
        """`built` is the share of each cell that buildings cover."""
        zoom = math.sqrt(built.size / 64**2) if built.size > _CELLS else 1.0
        shape = tuple(max(round(side / zoom), 1) for side in built.shape)
        building = jax.image.resize(built, shape, "linear") > 0.45
        return cls(building, jnp.array(np.divide(built.shape, shape), jnp.float32), cell_m * zoom, physics)

    def excess_db(self, position: Float[Array, "2"]) -> Float[Array, "rows columns"]:
        """The loss from there beyond a clear path's. A building's cell may be partly free, and takes a neighbour's."""
        at = (position + 0.5) / self.zoom - 0.5
        excess_db = jnp.maximum(trace_geometry(self.building, at, self.cell_m, self.physics).excess_db, 0.0)
        least_db = jax.lax.reduce_window(excess_db, jnp.inf, jax.lax.min, (3, 3), (1, 1), "SAME")
        return jax.lax.stop_gradient(jnp.where(self.building, least_db, excess_db))

    def read(self, table: Float[Array, "rows columns"], position: Float[Array, "2 places"]) -> Float[Array, "places"]:
        """A table's value at positions on the map."""
        at = (position + 0.5) / self.zoom[:, None] - 0.5
        return jax.scipy.ndimage.map_coordinates(table, list(at), order=1, mode="nearest")


class Tables(NamedTuple):
    """Traces from some of the readings."""

    reading: Int[Array, "traces"]
    valid: Bool[Array, "traces"]
    excess_db: Float[Array, "traces rows columns"]


def trace_from(sketch: Sketch, readings: MapSamples, rank: Array, count: Array) -> Tables:
    """Trace from the `count` readings of lowest `rank`."""
    chosen = jnp.resize(jnp.argsort(jnp.where(readings.valid, rank, jnp.inf)), (MOST_TRACES,))
    valid = jnp.arange(MOST_TRACES) < jnp.minimum(count, readings.valid.sum())
    groups = readings.cell.T[chosen].reshape(-1, _GROUP, 2)
    excess_db = map_if(jax.vmap(sketch.excess_db), groups, valid[::_GROUP])
    return Tables(chosen, valid, excess_db.reshape(MOST_TRACES, *sketch.building.shape))


def traced_score(
    clues: Clues, sketch: Sketch, tables: Tables, candidates: Level, model: RayModel, every_reading: bool
) -> Float[Array, "candidates"]:
    """The log posterior of each candidate, from the traced readings alone or from all."""
    position, spacing, _ = candidates
    on_map = (jnp.abs((position + 0.5) / np.array(clues.shape)[:, None] - 0.5) <= 0.5).all(0)
    traced_db = jax.vmap(sketch.read, (0, None))(tables.excess_db, position)
    traced_db, (cell, db, valid) = jnp.where(on_map & tables.valid[:, None], traced_db, jnp.nan), clues.readings
    if every_reading:
        rows = jnp.where(tables.valid, tables.reading, len(db))
        traced_db = jnp.full((len(db), len(spacing)), jnp.nan).at[rows].set(traced_db, mode="drop")
        return score(clues, position, spacing, model.at(PARTICLE_LEVEL), traced_db=traced_db)
    usable = valid[tables.reading] & tables.valid
    few = MapSamples(cell[:, tables.reading], db[tables.reading], usable.at[0].max(~usable.any()))
    return score(clues._replace(readings=few), position, spacing, model.at(CELL_LEVEL), 8, traced_db)


def every_cell(sketch: Sketch, shape: tuple[int, ...]) -> Level:
    """Candidates in each cell of the sketch and round the map, with their share of the prior."""
    position = (grid(sketch.building.shape).reshape(2, -1) + 0.5) * sketch.zoom[:, None] - 0.5
    ones = jnp.ones(sketch.building.size)
    inside = Level(position, sketch.zoom.max() * ones, -math.log(len(ones)) * ones)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=-1), inside, surroundings(shape))


def posterior(clues: Clues, sketch: Sketch, tables: Tables, model: RayModel) -> Level:
    """Weighted particles, less than half a cell apart where they are on the map."""
    cells = every_cell(sketch, clues.shape)
    scores = traced_score(clues, sketch, tables, cells, model, every_reading=False)

    def offspring(level: Level, scores: Array) -> tuple[Level, Array]:
        parent = resample(level.log_weight, (np.arange(_PARTICLES) + 0.5) / _PARTICLES)
        position, spacing = level.position[:, parent], level.spacing[parent]
        return Level(position, spacing, jnp.zeros(_PARTICLES)), scores[parent]

    def narrow(parents: tuple[Level, Array], turn: Array) -> tuple[tuple[Level, Array], Level]:
        (position, spacing, flat), before = parents
        level = Level(position + jnp.roll(_JITTER, 97 * turn, axis=1) * spacing, spacing / _NARROWING, flat)
        scores = traced_score(clues, sketch, tables, level, model, every_reading=True)
        level = level._replace(log_weight=jax.nn.log_softmax(scores - before))
        return offspring(level, scores), level

    steps = 2 + round(math.log(clues.shape[0] / len(sketch.building), _NARROWING))
    start = offspring(cells._replace(log_weight=cells.log_weight + scores), scores)
    return Level(*(field[-1] for field in jax.lax.scan(narrow, start, jnp.arange(steps))[1]))


def resample(log_weight: Float[Array, "candidates"], quantiles: np.ndarray) -> Int[Array, "chosen"]:
    """The candidates at these quantiles of the weights."""
    total = jnp.cumsum(jax.nn.softmax(log_weight))
    return jnp.minimum((total < quantiles[:, None] * total[-1]).sum(1), len(total) - 1)
