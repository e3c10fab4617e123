"""From one map's samples to its level everywhere: find the transmitters, trace an ensemble, and fit the residuals."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from rme_jax.ops.chunks import run_if
from rme_jax.ops.numerics import lone_softmax, root
from rme_jax.propagation import gaussian_process, locate, residuals, sources
from rme_jax.propagation.constants import Constants
from rme_jax.propagation.ensemble import Traces, built_shares, trace_members
from rme_jax.propagation.geometry import Geometry
from rme_jax.propagation.locate import MapSamples
from rme_jax.propagation.path_loss import diffraction_factor, first_metre_db
from rme_jax.propagation.rays import grid
from rme_jax.propagation.reciprocity import Sketch
from rme_jax.scene import Samples, Sources, rasterize

MAX_READINGS = 128  # bounds the search and the Gaussian process; the other samples are taken in afterwards
_STRONGEST = 6  # always among them, since they say most about where the transmitter is
_LARGE_CELLS = 256**2
_BEYOND = 45.0, 120.0, 12.0, 60.0  # as `_beyond_var` names them
_EXACT_DB = 0.05  # the deviation that is reported at an exact sample


class Task(NamedTuple):
    """One map. Levels are in dB."""

    samples: Samples
    readings: MapSamples  # those of them that the search and the process take
    db: Float[Array, "height width"]  # each sample in its cell
    sampled: Bool[Array, "height width"]
    building: Shaped[Array, "height width"]
    cell_m: Float[Array, ""]
    sources: Sources
    frequency_mhz: Float[Array, ""]
    fine_building: Bool[Array, "rows columns"] | None

    @classmethod
    def of(cls, samples: Samples, building: Array, *others: Array | Sources | None) -> "Task":
        (db,), (sampled,) = rasterize(Samples(*(field[None] for field in samples)), building.shape)
        return cls(samples, choose_samples(samples), db, sampled, building, *others)  # type: ignore[arg-type]


class Details(NamedTuple):
    """What the stage's first version does not give."""

    db: Float[Array, "height width"]  # the map with each sample's own cell updated
    var: Float[Array, "height width"]
    settled: Float[Array, "height width"]  # 1 where nothing should change it
    noise_db: Array
    extremes_db: Float[Array, "2 height width"]  # the lowest and the highest member, from their mean
    built: Float[Array, "height width"]  # share of each cell
    share: Float[Array, "height width"]  # of the level, that the strongest transmitter there gives


class Inference(NamedTuple):
    """The map, and what stage 2 may want to know of how it came about."""

    fit: gaussian_process.Fit
    geometry: Geometry
    direction: Float[Array, "2 height width"]  # from the transmitter; shorter where that is in doubt
    positions: Float[Array, "sources 2"]  # the strongest first, padded with NaN
    radius: Float[Array, ""]  # of the position's posterior, in cells; 0 if it is known
    likely: Float[Array, "height width"]  # that the transmitter is there, by straight rays
    best_db: Float[Array, "height width"]  # the trace that fits best, from the mean
    disagreement_db: Float[Array, "height width"]  # among the traces
    reweighted_db: Float[Array, "height width"]  # what weighing them by their fit adds to their mean
    details: Details | None = None


def choose_samples(samples: Samples) -> MapSamples:
    """At most `MAX_READINGS` of one map's samples: the strongest and a scattering of the rest, in a fixed order."""
    row, column = samples.cell.astype(jnp.uint32).T
    bits = ((row << 16) + column) * jnp.uint32(0x9E3779B1)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)  # one to one, so no two cells tie
    if len(bits) > MAX_READINGS:
        levels = jnp.where(samples.valid, samples.value, -jnp.inf)
        strong = (levels > jax.lax.top_k(levels, _STRONGEST + 1)[0][-1]) & (samples.valid.sum() > MAX_READINGS)
    else:
        strong = jnp.zeros_like(samples.valid)
    chosen = jnp.lexsort((bits, ~strong, ~samples.valid))[:MAX_READINGS]
    valid = samples.valid[chosen]
    cell = jnp.where(valid, samples.cell[chosen].T, 0).astype(jnp.float32)
    return MapSamples(cell, jnp.where(valid, samples.value[chosen], 0.0), valid)


def clues_of(task: Task, constants: Constants) -> tuple[locate.Clues, Sketch]:
    """What the search needs. It is told the power only if all transmitters have the same."""
    building, fine, power_db = task.building, task.fine_building, task.sources.power_db
    physics = constants.physics.with_diffraction(diffraction_factor(task.frequency_mhz))
    solid = locate.solid_of(building) if fine is None else jnp.clip(2 * built_shares(building, fine, True) - 1, 0, 1)
    near_db = jnp.where(jnp.nanmin(power_db) == jnp.nanmax(power_db), power_db[0], jnp.nan)
    clues = locate.Clues(solid, task.readings, task.cell_m, near_db - first_metre_db(task.frequency_mhz))
    return clues, Sketch.of(built_shares(building, fine, False), task.cell_m, physics)


def trace_prior(task: Task, constants: Constants) -> tuple[Traces, sources.Place, Array]:
    """The ensemble's traces, the transmitters' places, and `Inference.likely`."""
    assert constants.ensemble is not None
    clues, sketch = clues_of(task, constants)
    extra = ((0, max(sources.MOST_FOUND - len(task.sources.power_db), 0)), (0, 0))
    given = sources.Place.known(jnp.pad(task.sources.position, extra, constant_values=jnp.nan))
    unknown = jnp.isnan(given.best[0, 0])

    def find() -> tuple[sources.Place, Array]:
        assert constants.ensemble is not None
        found, first = sources.find(jax.lax.stop_gradient(clues), sketch, constants.rays, constants.ensemble)
        places = jax.tree.map(lambda old, new: old.at[: len(new)].set(new), given, found)
        return places, locate.on_map(first, task.building.shape)

    places, likely = run_if(unknown, find, (given, jnp.zeros(task.building.shape)))
    told_db = jnp.pad(task.sources.power_db, extra[0], constant_values=jnp.nan) - first_metre_db(task.frequency_mhz)
    told_db = jnp.where(unknown, clues.near_db, told_db)
    arguments = task.building, task.fine_building, task.cell_m, places, task.readings, told_db
    return trace_members(*arguments, sketch.physics, constants.ensemble), places, likely


def _hedged(
    fit: gaussian_process.Fit, traces: Traces, places: sources.Place, task: Task, constants: Constants
) -> gaussian_process.Fit:
    """Where the traces explain little, the position stays in doubt, and their mean is a blur of unlike maps.

    A process for each position, weighed by its evidence, then does better.
    """
    assert constants.ensemble is not None
    if traces.first is None:
        return fit
    priors, (power, most) = (
        gaussian_process.Prior(traces.first, 2 * traces.prior.position_std_m),
        constants.ensemble.hedge,
    )
    weight = most * jnp.clip(1 - 2 * fit.shares[0], 0, 1)

    def run() -> gaussian_process.Fit:
        fits = gaussian_process.fit_each(priors, task.readings, constants.regimes, constants.physics)
        average = functools.partial(gaussian_process.average, lone_softmax(power * fits.evidence))
        db, trend_db = average(fits.db), average(fits.trend_db)
        new = {"db": db, "var": average(fits.var + (fits.db - db) ** 2), "trend_db": trend_db}
        return fit._replace(**{name: getattr(fit, name) * (1 - weight) + weight * new[name] for name in new})

    unsure = sources.in_doubt(places.radius[0], task.cell_m, constants.ensemble.doubt)
    return run_if((weight > 0) & unsure & jnp.isnan(places.best[1, 0]), run, fit)


def _beyond_var(task: Task, spread_m: Array | float, traced_share: Array) -> Float[Array, "height width"]:
    """What is added to the variance away from readings that cover only a part of the map.

    Their errors are alike, so many of them can agree on a wrong transmitter, such as the mouth of a street.
    """
    readings, (most_db, half_m, doubt_m, few) = task.readings, _BEYOND
    count, sure = readings.valid.sum(), (1 + traced_share) / 2 / (1 + (spread_m / doubt_m) ** 2)
    std_db = most_db * (1 - locate.covered_share(readings, task.db.shape)) * (1 - sure) * count / (count + few)

    def run() -> Array:
        def nearer(squared: Array, cell: Array) -> tuple[Array, None]:
            return jnp.minimum(squared, ((grid(task.db.shape) - cell[:, None, None]) ** 2).sum(0)), None

        cells = jnp.where(readings.valid, readings.cell, readings.cell[:, :1]).T
        apart_m = root(jax.lax.scan(nearer, jnp.where(task.sampled, 0.0, 1e12), cells)[0]) * task.cell_m
        return (std_db * apart_m / (apart_m + half_m)) ** 2

    return run_if((spread_m > 0) & (std_db > 0), run, jnp.zeros(task.db.shape))


def infer(task: Task, constants: Constants) -> Inference:
    """Cost grows with the cells, and with how much is in doubt."""
    constants = Constants(constants.physics, *jax.tree.map(jnp.asarray, constants[1:]))
    traces, places, likely = trace_prior(task, constants)
    prior, share, _ = traces
    assert prior.deviations is not None
    readings, geometry, deviations = task.readings, prior.geometry, prior.deviations
    condition = functools.partial(gaussian_process.fit, prior, regimes=constants.regimes, physics=constants.physics)
    if task.db.size < _LARGE_CELLS:
        fit = condition(readings)
    else:  # without samples, the padding would be most of the work
        first = jax.tree.map(lambda field: field[..., :1], readings)
        fit = jax.lax.cond(readings.valid.any(), lambda: condition(readings), lambda: condition(first))
    fit = _hedged(fit, traces, places, task, constants)

    row, column = readings.cell.astype(int)
    rest = task.sampled & ~jnp.zeros_like(task.sampled).at[row, column].max(readings.valid)
    cell = jnp.where(task.samples.valid[:, None], task.samples.cell, jnp.nan)
    noise_db = residuals.noise_db(task.db, fit.db, task.sampled, cell, fit.fading_db)
    added_db, var = run_if(
        rest.any(),
        lambda: residuals.follow(task.db - fit.db, rest.at[0, 0].max(~rest.any()), fit.var, noise_db, MAX_READINGS),
        (jnp.zeros_like(fit.db), fit.var),
    )
    fit = fit._replace(db=fit.db + added_db, var=var)
    exact = task.sampled / (1 + (noise_db / 0.3) ** 2)
    gain = jnp.maximum(exact, rest * var / (var + noise_db**2 + 1e-6))

    # Stage 2 has hardly seen samples that lie far above the rest of their map, such as one at the transmitter.
    above_db = ((readings.db - fit.db.mean()) * readings.valid).sum() / jnp.maximum(readings.valid.sum(), 1)
    untypical = jnp.clip(above_db / 10 - 3, 0, 1)

    # Deviations are scaled to sum to a variance, and are 0 for members that were not traced.
    traced = (deviations != 0).any((0, 1))
    apart_db = deviations * jnp.sqrt(jnp.maximum(traced.sum() - 1, 1))
    error_db = (readings.db - fit.trend_db[row, column])[:, None] - apart_db[row, column]
    misfit = jnp.where(traced, (readings.valid[:, None] * jnp.log1p(error_db**2 / 12)).sum(0), 1e6)
    strength = share.mean((1, 2))
    positions = places.best + fit.shift_m / task.cell_m * (strength[:, None] > 0.999)
    return Inference(
        fit=fit,
        geometry=geometry,
        direction=jnp.stack([geometry.row_m, geometry.column_m]) / jnp.hypot(10**geometry.decades, prior.spread_m / 2),
        positions=jnp.where(places.radius[0] > 0, positions[jnp.argsort(-strength)], places.best),
        radius=prior.spread_m / task.cell_m,
        likely=likely,
        best_db=apart_db[..., jnp.argmin(misfit)] / 2,
        disagreement_db=root((deviations**2).sum(-1)) / 2,
        reweighted_db=(apart_db * jax.nn.softmax(-misfit / 2)).sum(-1),
        details=Details(
            db=fit.db + gain * (task.db - fit.db),
            var=var * (1 - gain) + _EXACT_DB**2 + _beyond_var(task, prior.spread_m, fit.shares[0]),
            settled=jnp.maximum(exact, jnp.maximum(fit.shares[-1], untypical)),
            noise_db=noise_db,
            extremes_db=jnp.stack([apart_db.min(-1), apart_db.max(-1)]),
            built=built_shares(task.building, task.fine_building, False),
            share=share.max(0),
        ),
    )
