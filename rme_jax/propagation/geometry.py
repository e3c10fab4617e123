"""How each cell lies to a transmitter, from one trace."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rme_jax.propagation.path_loss import Physics
from rme_jax.propagation.rays import grid
from rme_jax.propagation.tracer import trace


class Geometry(NamedTuple):
    """How each cell lies to the transmitter."""

    row_m: Float[Array, "*cells"]  # offset along the rows, which run southwards
    column_m: Float[Array, "*cells"]
    decades: Float[Array, "*cells"]  # log10 of the distance in metres
    excess_db: Float[Array, "*cells"]  # traced loss beyond that of a clear path
    shadow: Float[Array, "*cells"]  # 0 in line of sight, towards 1 behind corners
    depth: Float[Array, "*cells"]  # grows with the blocked length of the straight ray
    lee: Float[Array, "*cells"]  # towards 1 close behind a building: the shadow of a mast above the roofs

    def gain_db(self, physics: Physics) -> Float[Array, "*cells"]:
        """The level, relative to that at 1 m."""
        return -physics.exponent_db * self.decades - self.excess_db


def offsets(shape: tuple[int, ...], transmitter: Float[Array, "2"], cell_m: Array) -> tuple[Array, Array, Array]:
    """The first three fields of `Geometry`, which need no trace."""
    row_m, column_m = (grid(shape) - transmitter[:, None, None]) * cell_m
    # A cell's mean level stays finite at the transmitter.
    return row_m, column_m, jnp.log10(row_m**2 + column_m**2 + 0.1 * cell_m**2) / 2


def trace_geometry(
    building: Bool[Array, "height width"], transmitter: Float[Array, "2"], cell_m: Array, physics: Physics
) -> Geometry:
    """Trace from `transmitter`."""
    paths = trace(building * physics.roof_m, transmitter, cell_m, physics, points=16)
    row_m, column_m, decades = offsets(building.shape, transmitter, cell_m)
    excess_db = paths.loss_db - physics.exponent_db * jnp.log10(jnp.maximum(row_m**2 + column_m**2, 1.0)) / 2
    distance_m = 10**decades
    depth = jnp.log(1 + paths.ray.blocked * distance_m / physics.roof_m)
    lee = paths.ray.descent / (paths.ray.descent + distance_m)
    return Geometry(row_m, column_m, decades, excess_db, paths.bends_db / (paths.bends_db + 5), depth, lee)
