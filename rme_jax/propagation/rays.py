"""What a straight ray meets, and the path over the roofs that it implies."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rme_jax.ops.numerics import kept
from rme_jax.propagation.path_loss import Number, Physics, diffraction_db


class Ray(NamedTuple):
    """Obstacles between a transmitter and a receiver. Slopes are in metres per length of the ray."""

    blocked: Float[Array, "*rays"]  # share of the ray that runs through buildings
    climb: Float[Array, "*rays"]  # steepest slope from the transmitter to a roof
    descent: Float[Array, "*rays"]  # steepest slope from the receiver to a roof
    crossings: Float[Array, "*rays"]  # buildings that it runs through


def grid(shape: tuple[int, ...]) -> Float[Array, "2 height width"]:
    """The row and column of every cell."""
    return jnp.indices(shape, dtype=jnp.float32)


def shifted(values: Float[Array, "... height width"], shift: Float[Array, "2"]) -> Float[Array, "... height width"]:
    """A map moved by less than a cell along its rows and columns, interpolated linearly. Its edges are repeated."""
    for axis, step in ((-2, shift[0]), (-1, shift[1])):
        part = functools.partial(jax.lax.slice_in_dim, values, axis=axis)
        before, after = (
            jnp.concatenate(ends, axis) for ends in ((part(0, 1), part(0, -1)), (part(1, None), part(-1, None)))
        )
        values = kept(values + jnp.abs(step) * (jnp.where(step > 0, before, after) - values))
    return values


def pooled(pixels: Array, factor: int) -> Float[Array, "... height width"]:
    """The mean of each square of `factor` by `factor` pixels."""
    return pixels.reshape(*pixels.shape[:-2], -1, factor, pixels.shape[-1] // factor, factor).mean((-3, -1))


def cast(
    roofs_m: Float[Array, "height width"],
    start: Float[Array, "2 ..."],
    end: Float[Array, "2 ..."],
    points: int,
    mast_m: Number = 0.0,
) -> Ray:
    """Probe the rays from `start` to `end`, which broadcast. Heights are above the receiver.

    Off the map is open ground. The probes crowd towards both ends, where a building matters most.
    """
    edges = (1 - np.cos(np.linspace(0, np.pi, points + 1, dtype=np.float32))) / 2
    padded = jnp.pad(roofs_m, 1)
    height, width = padded.shape

    def probe(before: tuple[Ray, Array], step: tuple[Array, Array]) -> tuple[tuple[Ray, Array], None]:
        (ray, was_inside), (share, weight) = before, step
        row = jnp.clip(start[0] + share * (end[0] - start[0]) + 1.5, 0, height - 1).astype(jnp.int32)
        column = jnp.clip(start[1] + share * (end[1] - start[1]) + 1.5, 0, width - 1).astype(jnp.int32)
        roof = padded.ravel().at[row * width + column].get(mode="promise_in_bounds", wrap_negative_indices=False)
        above = roof - mast_m * (1 - share)  # over the straight line between the antennas
        inside = jnp.clip(above, 0, 1)
        slopes = jnp.maximum(ray.climb, above / share), jnp.maximum(ray.descent, above / (1 - share))
        return (Ray(ray.blocked + weight * inside, *slopes, ray.crossings + inside * (1 - was_inside)), inside), None

    zeros = jnp.zeros_like(start[0] + end[0] + padded[0, 0])
    steps = (edges[1:] + edges[:-1]) / 2, np.diff(edges)
    return jax.lax.scan(probe, (Ray(zeros, zeros, zeros, zeros), zeros), steps, unroll=4)[0][0]


def over_roofs(
    ray: Ray, distance_m: Float[Array, "*rays"], mast_m: Number, physics: Physics
) -> tuple[Float[Array, "*rays"], Float[Array, "*rays"]]:
    """Length and summed turn loss of a string pulled tight over the first and the last roof.

    The two steepest slopes stand for all obstacles, as in Bullington's method (ITU-R P.526).
    """
    direct_m = jnp.maximum(jnp.hypot(distance_m, mast_m), 1e-3)
    under_db = physics.blocked_db * ray.blocked * distance_m + physics.crossing_db * ray.crossings
    length_m, bends_db = direct_m, jnp.where(ray.descent > 0, physics.roof_db + under_db, 0.0)
    for slope in (ray.climb / direct_m, ray.descent / direct_m):
        secant = jnp.sqrt(1 + slope**2)
        length_m += physics.roof_m * slope / (1 + secant)
        bends_db += physics.roof_share * diffraction_db(slope * jnp.sqrt(2 / (secant * (1 + secant))), physics)
    return length_m, bends_db
