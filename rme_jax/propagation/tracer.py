"""The path of least loss from a transmitter to every cell, by sweeps whose rows are data-parallel.

A cell keeps the last straight leg of its best path. A sweep offers each cell the legs of three cells in the row before,
either carried straight on or turned there. Sight needs no ray casting: a leg carries how far it may swing to each side
before it hits a building that it has passed. The work is proportional to the number of cells.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rme_jax.ops.numerics import kept, root
from rme_jax.propagation.path_loss import Number, Physics, diffraction_db, path_loss_db
from rme_jax.propagation.rays import Ray, cast, grid, over_roofs
from rme_jax.scene import dilate

_UNREACHED_DB = 1e4
_ROUNDS = 2  # each lets a path change between the rows' and the columns' direction twice more
_SAME_DB = 1e-4
_OPEN = 2.0  # radians of swing that a new leg starts with
_OPEN_GROUND_DB = 8.0  # for turning away from any building: only mends gaps that the grid leaves


class Paths(NamedTuple):
    """The best path to each cell."""

    loss_db: Float[Array, "height width"]  # beyond the first metre
    length_m: Float[Array, "height width"]
    bends_db: Float[Array, "height width"]  # 0 in line of sight
    ray: Ray


class _Leg(NamedTuple):
    """The last leg of a path. Vectors are (along, across) the sweep, in cells."""

    along: Array  # from the leg's origin to this cell
    across: Array
    heading_along: Array  # unit direction into the origin; zero at the transmitter
    heading_across: Array
    length_m: Array  # up to the origin
    bends_db: Array  # before the origin, less the loss of `turned`
    turned: Array  # recent turning that a turn at the origin would merge with
    left: Array  # radians that the leg may swing, in the sense from `across` to `along`; negative once it is blocked
    right: Array
    loss_db: Array


_NO_LEG = (0.0, 0.0, 0.0, 0.0, 1e9, _UNREACHED_DB, 0.0, -_OPEN, -_OPEN, _UNREACHED_DB)


def trace(
    roofs_m: Float[Array, "height width"],
    transmitter: Float[Array, "2"],
    cell_m: Number,
    physics: Physics,
    *,
    mast_m: Number = 0.0,
    corners_db: Float[Array, "height width"] | None = None,
    points: int = 24,
) -> Paths:
    """Trace round and over the buildings, where `roofs_m` > 0. The transmitter may be between cells or off the map.

    `points` probes go into each straight ray. `corners_db` is added to a turn made at that cell.
    """
    building = roofs_m > 0
    cells = grid(building.shape)
    source = transmitter[:, None, None]
    offset = cells - source
    distance = jnp.hypot(*offset)
    ray = cast(roofs_m, source, cells, points, mast_m)
    length_m, bends_db = over_roofs(ray, distance * cell_m, mast_m, physics)

    # Ground paths start beside the transmitter, or on the edges that face it. The rest start with the path over the
    # roofs, which may still turn a corner. That path stands unless the sweeps find a better one.
    last = jnp.array(building.shape)[:, None, None] - 1
    facing = (((cells == 0) & (source < 0)) | ((cells == last) & (source > last))).any(0)
    lit = (facing | (jnp.abs(offset) < 1.5).all(0)) & ~building
    swing = jnp.where(lit, _OPEN, -_OPEN)
    zeros = jnp.zeros_like(distance)
    # Probes can miss a thin building, so only the sweeps may call a ground path clear.
    grazed_db = jnp.where(mast_m > 0, bends_db, jnp.maximum(bends_db, 3 * physics.roof_share * physics.edge_db + 1))
    bends_db = jnp.where(lit, 0.0, grazed_db)
    extra_m = jnp.where(lit & (mast_m == 0), 0.0, length_m - distance * cell_m)
    loss_db = path_loss_db(extra_m + distance * cell_m, bends_db, physics)
    leg = _Leg(offset[0], offset[1], zeros, zeros, extra_m, bends_db, zeros, swing, swing, loss_db)

    fees_db = jnp.where(dilate(building), 0.0 if corners_db is None else corners_db, _OPEN_GROUND_DB)
    fees_db = jnp.where(building, _UNREACHED_DB, fees_db)

    def both_ways(leg: _Leg, fees_db: Array) -> tuple[_Leg, None]:
        """Sweep down and up, and transpose."""
        both = jax.tree.map(lambda *ways: jnp.stack(ways, axis=1), leg, _flip(leg))
        swept = _sweep(both, jnp.stack([fees_db, fees_db[::-1]], axis=1), cell_m, physics)
        down, up = (_Leg(*(field[:, way] for field in swept)) for way in range(2))
        return _transpose(_better(down, _flip(up))), None

    if building.shape == building.T.shape:  # rows and columns share their compiled code
        leg = jax.lax.scan(both_ways, leg, jnp.stack([fees_db, fees_db.T] * _ROUNDS))[0]
    else:
        leg = jax.lax.fori_loop(0, _ROUNDS, lambda _, leg: both_ways(both_ways(leg, fees_db)[0], fees_db.T)[0], leg)
    end = _turn_here(leg, cell_m, physics)
    return Paths(leg.loss_db, end.length_m, end.bends_db + diffraction_db(end.turned, physics), ray)


def _flip(leg: _Leg) -> _Leg:
    leg = _Leg(*(field[::-1] for field in leg))
    return leg._replace(along=-leg.along, heading_along=-leg.heading_along, left=leg.right, right=leg.left)


def _transpose(leg: _Leg) -> _Leg:
    leg = _Leg(*(field.T for field in leg))
    leg = leg._replace(along=leg.across, across=leg.along, left=leg.right, right=leg.left)
    return leg._replace(heading_along=leg.heading_across, heading_across=leg.heading_along)


def _better(held: _Leg, offered: _Leg) -> _Leg:
    gain_db = held.loss_db - offered.loss_db
    # Equal loss means the same leg by way of another neighbour, which may have passed other buildings.
    same = jnp.abs(gain_db) <= _SAME_DB
    left, right = jnp.minimum(held.left, offered.left), jnp.minimum(held.right, offered.right)
    held = held._replace(left=jnp.where(same, left, held.left), right=jnp.where(same, right, held.right))
    return jax.tree.map(lambda old, new: jnp.where(gain_db > _SAME_DB, new, old), held, offered)


def _follow(leg: _Leg, cell_m: Number, physics: Physics) -> tuple[Array, Array, Array]:
    """The inverse of the leg's length in cells, its length in metres, and the turn at its origin."""
    squared = leg.along**2 + leg.across**2 + 1e-9
    inverse = jax.lax.rsqrt(squared)
    chord = (leg.along * inverse - leg.heading_along) ** 2 + (leg.across * inverse - leg.heading_across) ** 2
    return (
        inverse,
        squared * inverse * cell_m,
        leg.turned + root(chord * (leg.heading_along**2 + leg.heading_across**2)),
    )


def _turn_here(leg: _Leg, cell_m: Number, physics: Physics) -> _Leg:
    """The leg of no length that starts where `leg` ends."""
    inverse, leg_m, turned = _follow(leg, cell_m, physics)
    merged = turned / (1 + (leg_m / (physics.merge_m + cell_m)) ** 4)
    bends_db = leg.bends_db + diffraction_db(turned, physics) - diffraction_db(merged, physics)
    zeros = jnp.zeros_like(leg_m)
    heading = (leg.along * inverse, leg.across * inverse)
    return _Leg(zeros, zeros, *heading, leg.length_m + leg_m, bends_db, merged, zeros + _OPEN, zeros + _OPEN, zeros)


def _angle(leg: _Leg, step_along: float, step_across: float) -> Array:
    """How far a leg swings when its end moves by a step: an arcsine series, as XLA's arctangent is slow on CPUs."""
    squared = (leg.along**2 + leg.across**2) * ((leg.along + step_along) ** 2 + (leg.across + step_across) ** 2)
    sine = (leg.along * step_across - leg.across * step_along) * jax.lax.rsqrt(squared + 1e-9)
    return sine * (1 + sine**2 * (1 / 6 + sine**2 * 0.11))


def _pad(leg: _Leg) -> _Leg:
    """Add a cell with no path at each end of a row. XLA keeps a concatenation's result, where it would redo a pad's."""
    ends = (jnp.full_like(field[:, :1], value) for field, value in zip(leg, _NO_LEG, strict=True))
    return _Leg(*(jnp.concatenate([end, field, end], axis=1) for end, field in zip(ends, leg, strict=True)))


def _shift(padded: _Leg, step: int) -> _Leg:
    """Move a padded row `step` cells across."""
    return _Leg(*(field[:, 1 - step : field.shape[1] - 1 - step] for field in padded))


def _narrow(leg: _Leg, walls: Float[Array, "ways padded"]) -> _Leg:
    """Limit each leg's swing by the buildings beside its cell."""
    left = jnp.where((walls[:, :-2] > 0) & _onward(leg), -_angle(leg, 0.0, -0.5), _OPEN)
    right = jnp.where((walls[:, 2:] > 0) & _onward(leg), _angle(leg, 0.0, 0.5), _OPEN)
    return leg._replace(left=kept(jnp.minimum(leg.left, left)), right=kept(jnp.minimum(leg.right, right)))


def _onward(leg: _Leg) -> Array:
    """Whether the leg runs within 45 degrees of the sweep; the other legs are for the other sweeps."""
    return (jnp.abs(leg.across) <= leg.along + 0.5) & (leg.along >= 0.5)


def _sweep(legs: _Leg, fees_db: Float[Array, "along ways across"], cell_m: Number, physics: Physics) -> _Leg:
    """Improve each row from the one before, for opposite ways side by side. `fees_db` is for turning at a cell."""
    walls = jnp.pad((fees_db == _UNREACHED_DB).astype(jnp.float32), ((0, 0), (0, 0), (1, 1)))

    def advance(before: tuple[_Leg, _Leg], row: tuple[_Leg, Array, Array]) -> tuple[tuple[_Leg, _Leg], _Leg]:
        best, walls, fee_db = row
        for step in (0, -1, 1):
            leg = _shift(before[0], step)
            swing = _angle(leg, 1.0, float(step))
            # A cell level with the origin has no direction that says anything of the next row's.
            swing = jnp.where(leg.along >= 0.5, swing, 2 * _OPEN)
            straight = leg._replace(
                along=leg.along + 1, across=leg.across + step, left=leg.left + swing, right=leg.right - swing
            )
            ones = jnp.ones_like(swing)
            turned = _shift(before[1], step)._replace(
                along=ones, across=step * ones, left=_OPEN * ones, right=_OPEN * ones
            )
            for offer in (straight, turned):
                _, leg_m, angle = _follow(offer, cell_m, physics)
                loss_db = path_loss_db(offer.length_m + leg_m, offer.bends_db + diffraction_db(angle, physics), physics)
                clear = (jnp.minimum(offer.left, offer.right) >= 0) & _onward(offer) & (walls[:, 1:-1] == 0)
                clear &= step * offer.across >= 0  # only a neighbour beside the leg knows its shadows
                best = _better(best, offer._replace(loss_db=kept(jnp.where(clear, loss_db, _UNREACHED_DB))))
        best = _narrow(best, walls)
        turn = _turn_here(best, cell_m, physics)
        return (
            _pad(best),
            _pad(turn._replace(bends_db=jnp.maximum(turn.bends_db + fee_db, -diffraction_db(turn.turned, physics)))),
        ), best

    nothing = _pad(_Leg(*(jnp.full_like(field[0], value) for field, value in zip(legs, _NO_LEG, strict=True))))
    return jax.lax.scan(advance, (nothing, nothing), (legs, walls, fees_db))[1]
