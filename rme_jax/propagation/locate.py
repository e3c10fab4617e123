"""Where the transmitter is: a beam search, coarse to fine, over how well straight rays explain the readings."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from rme_jax.ops.numerics import root
from rme_jax.propagation.rays import cast, grid

_INSIDE = 16  # first candidates along each side of the map
_OUTSIDE = 2  # and beyond each edge, where they spread out to three map widths
_BEAM = 20  # candidates that are split into nine at each level
_FINEST = 0.5  # cells between the last candidates, at most
_PROBES = 12  # along each ray at the first level, and twice as many later
_CENTRE = 0.6  # of each side: maps tend to be laid round their transmitter
_START = (np.indices((_INSIDE + 2 * _OUTSIDE,) * 2, np.float32).reshape(2, -1) - _OUTSIDE + 0.5) / _INSIDE

_Weights = tuple[Array, Array, Array, Array]  # of each reading's two explanations, their divisor, and the power's


class MapSamples(NamedTuple):
    """The samples of one map, in dB."""

    cell: Float[Array, "2 readings"]
    db: Float[Array, "readings"]
    valid: Bool[Array, "readings"]


class Clues(NamedTuple):
    """What says where a transmitter is."""

    solid: Float[Array, "rows columns"]  # how surely a building is there, in half cells
    readings: MapSamples
    cell_m: Array
    near_db: Array  # the level at 1 m, or NaN

    @property
    def shape(self) -> tuple[int, int]:
        return self.solid.shape[0] // 2, self.solid.shape[1] // 2


class RayModel(NamedTuple):
    """Fitted constants of the likelihood, by level and regime.

    The levels are the first, middle and last of this search, and then the two of `reciprocity.py`.
    """

    near_m: Array  # the level stops rising this close to the transmitter
    exponent_db: Array
    exponent_std_db: Array
    clear_odds: Array  # that a reading is in line of sight, if its ray meets no building
    clear_m: Array  # blocked length that halves those odds
    stray_odds: Array  # that it is anyway
    shadow_db: Array  # loss out of sight
    depth_db: Array  # and more, per e-fold of blocked length
    depth_m: Array
    clear_var: Array  # dB squared
    shadow_var: Array
    depth_var: Array
    spacing_var: Array  # from the candidate's being up to half a spacing off
    fit: Array  # factor on each reading's likelihood, when regimes are compared
    sharpness: Array
    redundancy: Array  # readings beyond this many add little, since their errors are correlated
    odds: Array  # of the regime
    outside_odds: Array
    indoor_odds: Array
    centre_odds: Array | None = None
    benefit: Array | None = None  # log odds, divided by the number of readings and 2
    power_var: Array | None = None  # of a known power, in dB squared
    traced: Array | None = None  # for readings with a trace of their own, as `_paths` names them

    def at(self, level: int | Array) -> "RayModel":
        return jax.tree.map(lambda each: each[level], self)


class Level(NamedTuple):
    """The candidates at one level of the search, in cells."""

    position: Float[Array, "2 candidates"]
    spacing: Float[Array, "candidates"]
    log_weight: Float[Array, "candidates"]  # normalised


def search(clues: Clues, model: RayModel) -> tuple[Level, Level]:
    """The first level, which covers the map and its surroundings, and the later ones, stacked."""
    depth = max(1, math.ceil(math.log(max(clues.shape) / _INSIDE / _FINEST, 3)))

    def level(place: Array, step: float | Array, kind: int | Array, probes: int) -> tuple[Array, Level]:
        position, spacing = _stretched(place, step, clues.shape)
        scores = score(clues, position, spacing, model.at(kind), probes)
        return place[:, jax.lax.top_k(scores, _BEAM)[1]], Level(position, spacing, jax.nn.log_softmax(scores))

    def refine(best: Array, index: Array) -> tuple[Array, Level]:
        step = 1 / (_INSIDE * 3.0**index)
        place = best[:, :, None] + step * (grid((3, 3)).reshape(2, 1, 9) - 1)
        return level(place.reshape(2, -1), step, 1 + (index == depth), 2 * _PROBES)

    best, first = level(jnp.asarray(_START), 1 / _INSIDE, 0, _PROBES)
    return first, jax.lax.scan(refine, best, jnp.arange(1, depth + 1))[1]


def _stretched(place: Float[Array, "2 candidates"], step: float | Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Positions and spacings in cells. `place` runs from 0 to 1 across the map; beyond, it is stretched."""
    size, beyond = np.array(shape, np.float32)[:, None], place - jnp.clip(place, 0, 1)
    return (place + 200 * beyond * jnp.abs(beyond)) * size - 0.5, (step * (1 + 400 * jnp.abs(beyond)) * size).max(0)


def surroundings(shape: tuple[int, ...]) -> Level:
    """The first level's candidates off the map. Their weight is their share of the prior, with the map's as 1."""
    position, spacing = _stretched(jnp.asarray(_START[:, (np.abs(_START - 0.5) > 0.5).any(0)]), 1 / _INSIDE, shape)
    return Level(position, spacing, jnp.full_like(spacing, -2 * math.log(_INSIDE)))


def covered_share(readings: MapSamples, shape: tuple[int, ...]) -> Float[Array, ""]:
    """About how much of the map the readings spread over, by their covariance. It is 1 for an even scattering."""
    count = jnp.maximum(readings.valid.sum(), 1)
    place = readings.cell / np.array(shape)[:, None]
    apart = (place - (place * readings.valid).sum(1, keepdims=True) / count) * readings.valid
    rows, columns, both = (12 * (a * b).sum() / count for a, b in ((apart[0],) * 2, (apart[1],) * 2, apart))
    return jnp.clip(1.2 * root(jnp.maximum(rows * columns - both**2, 0)) + 3 / count, 0.1, 1)


def solid_of(building: Shaped[Array, "height width"]) -> Float[Array, "rows columns"]:
    """How surely each half cell is in a building. The grid does not say just where a wall is, so edges are soft."""
    halves = jnp.pad(building.astype(jnp.float32).repeat(2, axis=0).repeat(2, axis=1), 1, mode="edge")
    halves = halves[:-2] + 2 * halves[1:-1] + halves[2:]
    return jnp.clip((halves[:, :-2] + 2 * halves[:, 1:-1] + halves[:, 2:]) / 10 - 0.6, 0, 1)


def on_map(first: Level, shape: tuple[int, ...]) -> Float[Array, "height width"]:
    """The first level's probability as a map, 1 where it is as for a transmitter anywhere on the map."""
    side = _INSIDE + 2 * _OUTSIDE
    inside = jnp.exp(first.log_weight).reshape(side, side)[_OUTSIDE:-_OUTSIDE, _OUTSIDE:-_OUTSIDE]
    return jax.image.resize(inside * _INSIDE**2, shape, "linear")


def spread_out(last: Level, count: int) -> tuple[Float[Array, "count 2"], Float[Array, "count"], Float[Array, ""]]:
    """A few positions that stand for the whole posterior, the weight near each, and the posterior's radius in cells."""
    weight = jnp.exp(last.log_weight)
    apart = root(((last.position[:, :, None] - last.position[:, None, :]) ** 2).sum(0))
    radius = (weight * (apart * weight).sum(1)).sum() + 0.01  # only a known position has none
    near = jnp.exp(-((apart / (0.4 + 0.3 * jnp.minimum(radius, 8.0))) ** 2))

    def take(weight: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        mass = (near * weight).sum(1)
        chosen = jnp.argmax(mass * weight**0.25)
        around = near[chosen] * (weight + 1e-12)
        return weight * (1 - near[chosen]), ((last.position * around).sum(1) / around.sum(), mass[chosen])

    positions, masses = jax.lax.scan(take, weight, length=count)[1]
    return positions, masses, radius


def score(
    clues: Clues,
    position: Float[Array, "2 candidates"],
    spacing: Float[Array, "candidates"],
    model: RayModel,
    probes: int = 2 * _PROBES,
    traced_db: Float[Array, "readings candidates"] | None = None,
) -> Float[Array, "candidates"]:
    """The log posterior of each candidate. `traced_db` is the excess loss to each reading, or NaN if not traced."""
    solid, readings, cell_m, _ = clues
    start, end = position[:, None, :], readings.cell[:, :, None]
    squared_m = ((start[0] - end[0]) ** 2 + (start[1] - end[1]) ** 2) * cell_m**2
    blocked_m = cast(solid, 2 * start + 0.5, 2 * end + 0.5, probes).blocked * jnp.sqrt(squared_m)
    place, size = jnp.floor(2 * position + 1).astype(int), np.array(solid.shape)[:, None]
    outside = ((place < 0) | (place >= size)).any(0)
    indoor = solid.at[place[0], place[1]].get(mode="clip") * ~outside
    central = jax.nn.sigmoid(80 * (_CENTRE / 2 - jnp.abs((2 * position + 1) / size - 0.5).max(0)))
    # Regimes are compared with each other, so they share the first one's temperature.
    power = model.sharpness[0] / (1 + readings.valid.sum() / model.redundancy[0])

    def regime(model: RayModel) -> Array:
        prior = jnp.log(model.odds) + outside * jnp.log(model.outside_odds) + indoor * jnp.log(model.indoor_odds)
        if model.centre_odds is not None and model.benefit is not None:
            prior += central * jnp.log(model.centre_odds) + model.benefit / (readings.valid.sum() + 2)
        return prior + power * _likelihood(clues, squared_m, _paths(blocked_m, traced_db, model), spacing, model)

    return jax.nn.logsumexp(jax.lax.map(regime, model), axis=0)


def _paths(blocked_m: Array, traced_db: Array | None, model: RayModel) -> tuple[Array, Array, Array]:
    """For each reading and candidate: the odds of line of sight, and else the mean and variance of the excess loss."""
    depth, odds = jnp.log(1 + blocked_m / model.depth_m), model.clear_odds / (1 + (blocked_m / model.clear_m) ** 2)
    by_ray = (
        model.stray_odds + odds,
        model.shadow_db + model.depth_db * depth,
        model.shadow_var + model.depth_var * depth,
    )
    if traced_db is None or model.traced is None:
        return by_ray
    clear_db, gain, stray_odds, least_db, slope, depth_db, var, slope_var = model.traced
    excess_db = jnp.nan_to_num(traced_db)
    by_trace = (
        (stray_odds + gain * odds) / (1 + (excess_db / clear_db) ** 2),
        jnp.sqrt(least_db**2 + (slope * excess_db) ** 2) + depth_db * depth,
        var + slope_var * excess_db,
    )
    return jax.tree.map(functools.partial(jnp.where, jnp.isnan(traced_db)), by_ray, by_trace)


def _likelihood(
    clues: Clues,
    squared_m: Float[Array, "readings candidates"],
    paths: tuple[Array, Array, Array],
    spacing: Float[Array, "candidates"],
    model: RayModel,
) -> Float[Array, "candidates"]:
    """Each reading is either in line of sight, close to the distance law, or NLOS and well below it.

    Both have Student's t errors with three degrees of freedom. The power and the slope are fitted by expectation
    maximisation. Readings in sight fix the position most sharply, and this finds them even on a faulty
    building map. A known power counts as one more reading, at 1 m.
    """
    valid, (odds, shadow_db, shadow_var) = clues.readings.valid[:, None], paths
    reach_m = squared_m + model.near_m**2
    decades = jnp.log10(reach_m) / 2
    y, x = clues.readings.db[:, None] + model.exponent_db * decades, model.exponent_std_db * decades
    clear_var = model.clear_var + model.spacing_var * (spacing * clues.cell_m) ** 2 / reach_m
    shadow_var = clear_var + shadow_var
    told, near_db = jnp.isfinite(clues.near_db), jnp.nan_to_num(clues.near_db)
    power_var = jnp.ones(()) if model.power_var is None else model.power_var

    def improve(weights: _Weights, slack: Array) -> tuple[_Weights, Array]:
        clear, shadow, total, anchor = weights
        weight, pull = valid * (clear + shadow) / total, valid * (clear * y + shadow * (y + shadow_db)) / total
        sums = [part.sum(0) for part in (weight, weight * x, weight * x * x, pull, pull * x)]
        sums[0], sums[3] = sums[0] + told * anchor, sums[3] + told * anchor * near_db
        centre, level = sums[1] / sums[0], sums[3] / sums[0]
        precision = 1 + jnp.maximum(sums[2] - centre * sums[1], 0)
        slope = (sums[4] - centre * sums[3]) / precision
        error = y - level - slope * (x - centre)
        clear, clear_weight = _student(error, clear_var + slack)
        shadow, shadow_weight = _student(error + shadow_db, shadow_var + slack)
        plausible, anchor = _student(near_db - level + slope * centre, power_var)
        weights = odds * clear * clear_weight, shadow * shadow_weight, odds * clear + shadow, anchor
        return weights, (slope**2 + jnp.log(sums[0] * precision)) / 2 - told * jnp.log(plausible)

    # Extra variance in the early rounds keeps a poor first guess from sticking.
    start = odds / (clear_var + 25), 1 / (shadow_var + 25), 1 + odds, jnp.ones_like(spacing) / power_var
    (_, _, total, _), penalties = jax.lax.scan(improve, start, jnp.array([4.0, 0.5, 0.0]))
    return (valid * jnp.log(model.fit * total / (1 + odds))).sum(0) - penalties[-1]


def _student(error: Array, var: Array) -> tuple[Array, Array]:
    """The density up to a factor, and the reading's weight in a least-squares fit."""
    weight = 4 / (3 * var + error**2)
    return var * jnp.sqrt(var) * weight**2, weight
