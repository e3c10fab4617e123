"""How many transmitters add up in a map, where and how strong. Traces are spent only while that is in doubt."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from rme_jax.ops.chunks import run_if
from rme_jax.propagation import locate, reciprocity
from rme_jax.propagation.constants import Ensemble
from rme_jax.propagation.locate import Clues, Level, MapSamples, RayModel
from rme_jax.propagation.reciprocity import Sketch

MOST_FOUND = 3
DRAWS = 16
NEPERS = np.float32(np.log(10) / 10)  # in a dB
# Quantiles in van der Corput's order, so that the first 4 or 8 also spread over the whole posterior.
_QUANTILES = np.array([int(f"{index:04b}"[::-1], 2) + 0.5 for index in range(DRAWS)]) / DRAWS
_TURNS = np.array([0, 0, 1, 0, 1, 0, 2])  # which transmitter is placed next, given the others; the first is alone
_MIXED_VAR = np.array([0, 0.3, 0.3, 0.1, 0.1, 0.05, 0.3])  # that the others add to a reading, in each turn
_DISBELIEF_DB = 8.0  # a told power that many readings put further off than this is not started from
_POWERS_VAR = 2.0
_HOPE = 0.3  # of misfit for each reading, that further turns may yet remove
_TRACES_IN_DOUBT = 16
_CLOSE = 0.003  # a squared distance, as a share of the map's area
_FEWEST_FOR_TWO = 12  # readings
_OWN_DB = 2.5  # above the other transmitters, a reading says where one more is
_UNEXPLAINED_DB = 2.3  # root mean square of the readings' excess over the traces, from which one more is sought
_PRICE = (6.0, 0.12)  # in misfit, of one more transmitter: fixed, and for each reading


class Place(NamedTuple):
    """The posterior of a transmitter's position, in cells."""

    best: Float[Array, "*sources 2"]
    draws: Float[Array, "*sources draws 2"]
    radius: Float[Array, "*sources"]

    @classmethod
    def of(cls, level: Level) -> "Place":
        best, _, radius = locate.spread_out(level, 1)
        return cls(best[0], level.position.T[reciprocity.resample(level.log_weight, _QUANTILES)], radius)

    @classmethod
    def known(cls, position: Float[Array, "sources 2"]) -> "Place":
        return cls(position, position[:, None].repeat(DRAWS, 1), jnp.zeros(len(position)))


class _Guess(NamedTuple):
    """Some transmitters, and how well one trace from each explains the readings."""

    places: Place  # NaN for those that are not there
    gain_db: Float[Array, "sources readings"]
    excess_db: Float[Array, "sources readings"]
    near_db: Float[Array, "sources"]  # the level at 1 m
    misfit: Array


def summed(db: Float[Array, "sources *shape"], on: Bool[Array, "sources"]) -> tuple[Array, Array]:
    """The level of the transmitters that are `on`, added in linear power, and each one's share of it."""
    nepers = jnp.where(on.reshape(-1, *[1] * (db.ndim - 1)), NEPERS * db, -1e3)
    return jax.nn.logsumexp(nepers, axis=0) / NEPERS, jax.nn.softmax(nepers, axis=0)


def fit_powers(
    gain_db: Float[Array, "sources readings"],
    excess_db: Float[Array, "sources readings"],
    on: Bool[Array, "sources"],
    readings: MapSamples,
    told_db: Float[Array, "sources"],
) -> tuple[Float[Array, "sources"], Float[Array, "readings"], Array]:
    """Each transmitter's level at 1 m, each reading's weight in that fit, and minus the log likelihood.

    Errors follow Student's t, and grow in the shadows. A level that is told counts as a very good reading.
    """
    told, told_db = jnp.isfinite(told_db), jnp.nan_to_num(told_db)

    def explain(near_db: Array) -> tuple[Array, Array, Array]:
        total_db, share = summed(near_db[:, None] + gain_db, on)
        shadow_db = (share * excess_db).sum(0)
        return readings.db - total_db, share, 0.6 + 9 * shadow_db / (shadow_db + 10)

    def improve(near_db: Array, slack: Array) -> tuple[Array, None]:
        error, share, var = explain(near_db)
        weight = share * readings.valid * 4 / (3 * (var + slack) + error**2)
        anchor = told * 4 / (0.03 + (told_db - near_db) ** 2)
        pull = (weight * error).sum(1) + anchor * (told_db - near_db)
        return near_db + pull / (weight.sum(1) + anchor + 1e-6), None

    start = (explain(jnp.zeros(len(on)))[0] * readings.valid).sum() / jnp.maximum(readings.valid.sum(), 1)
    believed = told & (
        jnp.abs(start - told_db) * readings.valid.sum() ** 0.5 < _DISBELIEF_DB * (3 + readings.valid.sum() ** 0.5)
    )
    near_db = jax.lax.scan(improve, jnp.where(believed, told_db, start), jnp.array([30.0, 10, 3, 1, 0, 0, 0, 0]))[0]
    error, _, var = explain(near_db)
    scaled = var * jnp.array([1.0, 3.0, 9.0])[:, None]  # for maps that the physics fits less well
    misfit = (readings.valid * (2 * jnp.log1p(error**2 / scaled / 3) + jnp.log(scaled) / 2)).sum(1).min()
    return near_db, readings.valid * 4 / (3 * var + error**2), misfit


def in_doubt(radius: Array, cell_m: Array, limits: Array) -> Array:
    return (radius > limits[0]) & (radius * cell_m > limits[1])


def find(clues: Clues, sketch: Sketch, rays: RayModel, ensemble: Ensemble) -> tuple[Place, Level]:
    """`MOST_FOUND` places, NaN where there are fewer transmitters, and the search's first level.

    Straight rays come first. Reciprocity follows if they leave the position in doubt or the readings unexplained. If
    that still explains them poorly, transmitters are placed in turn, each from the readings that exceed the others.
    """
    readings, count = clues.readings, clues.readings.valid.sum()
    price = _PRICE[0] + _PRICE[1] * count

    def placed(guess: _Guess, index: int | Array, place: Place) -> _Guess:
        places = jax.tree.map(lambda old, new: old.at[index].set(new), guess.places, place)
        excess_db = guess.excess_db.at[index].set(sketch.read(sketch.excess_db(place.best), readings.cell))
        squared = ((readings.cell - place.best[:, None]) ** 2).sum(0) + 0.1
        decades = jnp.log10(squared * clues.cell_m**2) / 2
        gain_db = guess.gain_db.at[index].set(-sketch.physics.exponent_db * decades - excess_db[index])
        on = jnp.isfinite(places.best[:, 0])
        near_db, _, misfit = fit_powers(gain_db, excess_db, on, readings, jnp.full(MOST_FOUND, clues.near_db))
        return _Guess(places, gain_db, excess_db, near_db, misfit + (on.sum() - 1) * price)

    def above_db(guess: _Guess, others: Bool[Array, "sources"]) -> Float[Array, "readings"]:
        on = others & jnp.isfinite(guess.places.best[:, 0])
        return readings.db - summed(guess.near_db[:, None] + guess.gain_db, on)[0]

    def is_poor(guess: _Guess) -> Array:
        over_db = jnp.maximum(above_db(guess, jnp.ones(MOST_FOUND, bool)), 0) * readings.valid
        return (count >= _FEWEST_FOR_TWO) & ((over_db**2).sum() > _UNEXPLAINED_DB**2 * count)

    coarse, finer = locate.search(clues, rays)
    blank = jnp.zeros((MOST_FOUND, len(readings.db)))
    first = _Guess(Place.known(jnp.full((MOST_FOUND, 2), jnp.nan)), blank, blank, blank[:, 0], blank[0, 0])
    first = placed(first, 0, Place.of(Level(*(field[-1] for field in finer))))
    unsure, poor = in_doubt(first.places.radius[0], clues.cell_m, ensemble.doubt), is_poor(first)

    # The strongest readings say most, and so do those that the first guess leaves unexplained.
    by_level, by_surprise = (
        jnp.argsort(jnp.argsort(jnp.where(readings.valid, -key, jnp.inf)))
        for key in (readings.db, above_db(first, jnp.ones(MOST_FOUND, bool)))
    )
    # A reading close to a more telling one would repeat its trace.
    rank = jnp.minimum(by_level, by_surprise + 0.5)
    close = ((readings.cell[:, :, None] - readings.cell[:, None]) ** 2).sum(0) < _CLOSE * math.prod(clues.shape)
    rank += 10 * (close & (rank < rank[:, None])).sum(1)
    unsure |= locate.covered_share(readings, clues.shape) < 0.7
    traces = jnp.where(poor, reciprocity.MOST_TRACES, unsure * _TRACES_IN_DOUBT)
    tables = reciprocity.trace_from(sketch, readings, rank, traces)

    # Several transmitters are sought from the readings round the strongest, since one fitted to all lies between them.
    strongest = readings.cell[:, jnp.argmin(by_level), None]
    apart = jnp.where(readings.valid, ((readings.cell - strongest) ** 2).sum(0), jnp.inf)
    around = apart <= jnp.sort(apart)[jnp.minimum(count // 6 + 4, count - 1)]

    def turn(guesses: tuple[_Guess, _Guess], step: Array) -> tuple[tuple[_Guess, _Guess], None]:
        (last, best), index = guesses, jnp.asarray(_TURNS)[step]
        assert rays.power_var is not None
        over_db = above_db(last, jnp.arange(MOST_FOUND) != index)
        own = readings.valid & (over_db > _OWN_DB) & (around | (step != 1))
        own_db = readings.db + jnp.log1p(-jnp.exp(-NEPERS * jnp.maximum(over_db, _OWN_DB))) / NEPERS
        # A further transmitter is likely to be about as strong as the first.
        near_db = jnp.where(jnp.isnan(clues.near_db) & (index > 0), last.near_db[0], clues.near_db)
        rest = clues._replace(readings=MapSamples(readings.cell, own_db, own), near_db=near_db)
        model = rays._replace(
            odds=rays.odds.at[:, 1:].mul(jnp.where(step > 0, 1e-9, 1.0)),
            clear_var=rays.clear_var + jnp.asarray(_MIXED_VAR)[step],
            power_var=rays.power_var + jnp.isnan(clues.near_db) * _POWERS_VAR,
        )
        limit = jnp.minimum(best.misfit, (ensemble.clean + _HOPE) * count) + price
        hopeful = (last.misfit < limit) & jnp.isfinite(last.places.best[1, 0])
        wanted = jnp.select(
            [step == 0, step < 3, index < 2], [unsure | poor, is_poor(best), hopeful], hopeful & is_poor(last)
        )
        last = run_if(
            wanted & (own.sum() >= jnp.where(step > 0, 3, 1)),
            lambda: placed(last, index, Place.of(reciprocity.posterior(rest, sketch, tables, model))),
            last,
        )
        better = (last.misfit < jnp.minimum(best.misfit, ensemble.clean * count + price)) & (step != 1) | (step == 0)
        return (last, jax.tree.map(lambda new, old: jnp.where(better, new, old), last, best)), None

    return jax.lax.scan(turn, (first, first), jnp.arange(len(_TURNS)))[0][1].places, coarse
