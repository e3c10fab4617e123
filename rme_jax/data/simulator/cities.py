"""Procedural cities. Each pixel finds its own district, lot and building by hashing, so all work is data-parallel."""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from rme_jax.propagation.path_loss import Number
from rme_jax.propagation.rays import grid

_DISTRICT_M = 240.0

_Dice = Callable[..., Array]


def _dice(seed: UInt32[Array, "..."], *place: Array) -> _Dice:
    """`roll(low, high)` gives a new uniform number at each call, the same for all pixels of one `place`."""

    def mix(bits: Array) -> Array:
        bits = (bits ^ (bits >> 16)) * jnp.uint32(0x7FEB352D)
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
        return bits ^ (bits >> 16)

    for index in place:
        seed = mix(seed + index.astype(jnp.int32).astype(jnp.uint32))
    rolls = itertools.count(1)

    def roll(low: int | Number = 0.0, high: int | Number = 1.0) -> Array:
        bits = mix(seed + jnp.uint32(next(rolls) * 0x9E3779B9 % 2**32))
        return low + (high - low) * (bits >> 8).astype(jnp.int32) / 2**24

    return roll


def _district(seed: Array, row_m: Array, column_m: Array) -> tuple[Array, Array, Array, Array]:
    """A Voronoi tiling: the pixel's district, its offset from the district's centre, and its distance to the border."""
    home = jnp.floor(row_m / _DISTRICT_M), jnp.floor(column_m / _DISTRICT_M)
    centres = []
    for down, right in itertools.product((0, 1), repeat=2):
        roll = _dice(seed, home[0] + down, home[1] + right)
        south = row_m - (home[0] + down + roll(-0.3, 0.3)) * _DISTRICT_M
        east = column_m - (home[1] + right + roll(-0.3, 0.3)) * _DISTRICT_M
        centres.append((jnp.sqrt(south**2 + east**2), south, east, (home[0] + down) * 1024 + home[1] + right))
    distance, south, east, name = (jnp.stack(field) for field in zip(*centres, strict=True))
    least = distance.min(0)
    nearest = distance == least
    name, row_m, column_m = (jnp.where(nearest, field, -jnp.inf).max(0) for field in (name, south, east))
    border_m = (distance**2 - least**2) / (2 * jnp.sqrt((south - row_m) ** 2 + (east - column_m) ** 2 + 1e-6))
    return name, row_m, column_m, jnp.where(nearest, jnp.inf, border_m).min(0)


def _rotate(u: Array, v: Array, tangent: Array) -> tuple[Array, Array]:
    """Rotate by twice the arctangent of `tangent`."""
    cosine, sine = (1 - tangent**2) / (1 + tangent**2), 2 * tangent / (1 + tangent**2)
    return cosine * u + sine * v, cosine * v - sine * u


def _lot(position_m: Array, lot_m: Array, lots: Array, street_m: Array) -> tuple[Array, Array]:
    """Along one axis of `lots` lots and then a street: the lot's number, and the offset from its middle."""
    block_m = lots * lot_m + street_m
    block = jnp.floor(position_m / block_m)
    within_m = position_m - block * block_m
    lot = jnp.minimum(jnp.floor(within_m / lot_m), lots - 1)
    return block * lots + lot, within_m - (lot + 0.5) * lot_m


def city(
    seed: UInt32[Array, ""], shape: tuple[int, ...], pixel_m: Number, offset: tuple[float, ...] = (0.0, 0.0)
) -> tuple[Float[Array, "height width"], Float[Array, "height width"]]:
    """Roof heights in metres, 0 on open ground, and a uniform number for each building to pick some by.

    Each pixel is looked up `offset` rows and columns from its centre.
    """
    whole = _dice(seed, jnp.array(-1))
    rows, columns = grid(shape) + jnp.array(offset)[:, None, None]
    row_m, column_m = _rotate(rows * pixel_m, columns * pixel_m, whole(-1, 1))
    district, u, v, border_m = _district(seed, row_m + whole(0, _DISTRICT_M), column_m + whole(0, _DISTRICT_M))

    style = _dice(seed + 1, district)
    u, v = _rotate(u, v, style(-1, 1))
    v += style(-1, 1) ** 3 * u**2 / 600  # curved streets
    front_m = 15 + 80 * (0.4 * whole() + 0.6 * style()) ** 3  # from houses to halls
    depth_m = (16 + 0.6 * (front_m - 15)) * style(0.9, 1.9)
    row, v = _lot(v, depth_m, jnp.floor(style(1, 3)), style(5, 28))
    u += _dice(seed + 2, district, row)(0, 200)
    front_m *= 1 + 3 * _dice(seed + 3, district, row)() ** 6  # some rows are terraces or slabs
    column, u = _lot(u, front_m, jnp.floor(style(2, 9)), style(0, 18))

    lot = _dice(seed + 4, district, row, column)
    half_u = jnp.maximum(front_m / 2 - style(0.0, 1.0) ** 2 * 3.5 - lot(-0.5, 2.0) - lot() ** 4 * front_m / 4, 2.0)
    half_v = depth_m / 2 * lot(style(0.45, 0.9), 1.0)
    v -= lot(-1, 1) * (depth_m / 2 - half_v)
    u, v = _rotate(u - lot(-1, 1) * (front_m / 2 - half_u) / 2, v, style() ** 3 * lot(-0.2, 0.2))
    inside = (jnp.abs(u) < half_u) & (jnp.abs(v) < half_v)
    for chance in (0.5, 0.3):  # notches make L and U shapes, and courtyards
        notch = jnp.abs(u - lot(-1.1, 1.1) * half_u) < lot(0.2, 0.7) * half_u
        notch &= jnp.abs(v - lot(-1.2, 1.2) * half_v) < lot(0.2, 0.7) * half_v
        inside &= ~(notch & (lot() < chance * jnp.minimum(half_u * half_v / 200, 1.5)))
    inside &= lot() > style(0, 1.1) ** 3  # from full districts to parks
    inside &= border_m > style(2, 12)
    return jnp.where(inside, (5 + 22 * style() ** 1.5) * lot(0.7, 1.4), 0.0), lot()
