"""A Gaussian process round traced transmitters: the paths as a linear mean, residuals that follow the shadows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from rme_jax.ops.chunks import map_in_chunks
from rme_jax.ops.numerics import inverse_cholesky, lone_softmax, matmul
from rme_jax.propagation.geometry import Geometry
from rme_jax.propagation.locate import MapSamples
from rme_jax.propagation.path_loss import Physics

_OFFSET_DB = 12.0  # prior deviation of the power: as good as flat, since readings and features are centred
_MAST_M = 25.0
_IN_SIGHT = (-15.0, -16.0)  # the two distance features 30 m from the transmitter, where a known power fixes the level


class Prior(NamedTuple):
    """What is expected of the map before its readings are taken in."""

    geometry: Geometry
    position_std_m: Array  # of the transmitter, for the linear mean to move it by
    spread_m: Array | float = 0.0  # of the positions that the geometry is a mean over
    power_db: Float[Array, "*cells"] | None = None  # the traced level without its path loss
    deviations: Float[Array, "*cells members"] | None = None  # of an ensemble, whose covariance is their product
    anchored: Array | bool = False  # whether the power is known


class Regime(NamedTuple):
    """Fitted constants of the process. Each has a leading axis of regimes, from clean streets to noisy surveys."""

    slopes: Array  # prior mean, for each of the features of `_features`
    slope_std: Array
    ray_db: Array  # deviation of the residual that follows rays: in sight, more in shadow, more by excess loss
    ray_scales: Array  # its inverse lengths in decades, bearing, excess loss and metres
    ground_db: Array  # deviation of the residual that ignores the transmitter
    ground_m: Array
    ground_smooth: Array  # odds of a Matern 3/2 kernel against an exponential one
    own_db: Array  # deviation that no other cell shares: in sight, and more in shadow
    fading_db: Array  # deviation of a reading from its cell's level
    strength: Array  # of the prior on the deviations' common scale, in readings
    odds: Array
    ensemble: Array | None = None  # factors on its variance: shared by all cells, by near ones, and by none
    ensemble_m: Array | None = None  # how near: in metres, and more per metre of the positions' spread
    power_std_db: Array | None = None  # of a known power
    power_slope: Array | None = None  # on the differences of power among the transmitters
    benefit: Array | None = (
        None  # log odds, divided by the number of readings: the traces have the benefit of the doubt
    )


class Fit(NamedTuple):
    """The posterior."""

    db: Float[Array, "height width"]
    var: Float[Array, "height width"]
    trend_db: Float[Array, "height width"]  # the linear mean alone
    shift_m: Float[Array, "2"]  # how far the readings would move the transmitter
    evidence: Float[Array, ""]  # log likelihood of the readings
    scale: Float[Array, ""]  # of the deviations, relative to the regime's
    fading_db: Float[Array, ""]
    shares: Float[Array, "regimes"]


class _Cells(NamedTuple):
    """The part of a `Prior` that has a value in each cell."""

    geometry: Geometry
    power_db: Array
    deviations: Array | None


def fit(prior: Prior, readings: MapSamples, regimes: Regime, physics: Physics) -> Fit:
    """Condition on the readings, in the blend of regimes that fits them."""
    power_db = jnp.zeros_like(prior.geometry.decades) if prior.power_db is None else prior.power_db
    cells, count = _Cells(prior.geometry, power_db, prior.deviations), readings.valid.sum()
    there = jax.tree.map(lambda field: field[*readings.cell.astype(int)], cells)
    condition = functools.partial(
        _condition, there, _features(there.geometry, prior, physics), readings, prior, physics
    )
    evidence = jax.vmap(lambda regime: condition(regime).evidence)(regimes) / jnp.sqrt(1 + count / 16)
    share = lone_softmax(evidence if regimes.benefit is None else evidence + regimes.benefit / (count + 0.1))
    regime = jax.tree.map(lambda field: (field.T * share).sum(-1), regimes)
    if regimes.power_std_db is not None:  # it spans orders of magnitude
        regime = regime._replace(power_std_db=jnp.exp(jnp.log(regimes.power_std_db) @ share))
    known = condition(regime)

    def predict(here: _Cells) -> tuple[Array, Array, Array]:
        at = here.geometry
        features = _features(at, prior, physics) - known.centre
        scaled = features * regime.slope_std
        residual = _kernel(here, there, prior, regime) * readings.valid
        # The linear part has low rank, so it goes in after the product rather than into every pair.
        whitened = matmul(residual, known.whiten.T) + matmul(scaled, known.white_features) + known.white_offset
        trend_db = known.power_slope * here.power_db + known.level_db + (features * known.slopes).sum(-1)
        floor = _own_var(here, regime)
        shared = _ray_db(at, regime) ** 2 + regime.ground_db**2 + _ensemble_var(here, regime, slice(2))
        var = known.offset_var + (scaled**2).sum(-1) + shared + floor - (whitened**2).sum(-1)
        return trend_db + matmul(residual, known.weights), jnp.maximum(var, floor) * known.scale**2, trend_db

    db, var, trend_db = map_in_chunks(predict, cells, power_db.shape[1] * 16)
    shift_m = known.slopes[-2:] * prior.position_std_m
    return Fit(db, var, trend_db, shift_m, known.evidence, known.scale, regime.fading_db * known.scale, share)


def fit_each(priors: Prior, readings: MapSamples, regimes: Regime, physics: Physics) -> Fit:
    """`fit` for each geometry along the leading axis of `priors.geometry`."""
    return map_in_chunks(
        lambda geometry: fit(priors._replace(geometry=geometry), readings, regimes, physics),
        priors.geometry,
        4 * priors.geometry.decades[0].size,
    )


def average(weight: Float[Array, "fits"], values: Float[Array, "fits *shape"]) -> Float[Array, "*shape"]:
    """The weighted mean over the fits."""
    return sum((share * value for share, value in zip(weight[1:], values[1:], strict=True)), weight[0] * values[0])


class _Known(NamedTuple):
    centre: Array
    level_db: Array
    slopes: Array
    weights: Array
    whiten: Array
    white_features: Array
    white_offset: Array
    offset_var: Array
    power_slope: Array
    evidence: Array
    scale: Array


def _features(at: Geometry, prior: Prior, physics: Physics) -> Float[Array, "cells features"]:
    """The terms of the linear mean.

    The last two are the gradient of the level with respect to the transmitter's position, times its standard
    deviation. Their slopes refine that position.
    """
    squared_m, std_m = at.row_m**2 + at.column_m**2 + prior.spread_m**2, prior.position_std_m
    inverse = jax.lax.rsqrt(squared_m + _MAST_M**2)
    pull = physics.exponent_db / jnp.log(10) * std_m / (squared_m + std_m**2 + 4)
    paths = (-10 * at.decades, 10 * jnp.log10(inverse), -at.excess_db, -10 * at.shadow, -5 * at.depth, -10 * at.lee)
    sector = (10 * at.row_m * inverse, 10 * at.column_m * inverse)
    return jnp.stack([*paths, *sector, at.row_m * pull, at.column_m * pull], axis=-1)


def _ray_db(at: Geometry, regime: Regime) -> Array:
    return regime.ray_db[0] + regime.ray_db[1] * at.shadow + regime.ray_db[2] * jnp.abs(at.excess_db) / 20


def _ensemble_var(at: _Cells, regime: Regime, parts: slice) -> Array | float:
    if at.deviations is None or regime.ensemble is None:
        return 0.0
    return regime.ensemble[parts].sum() * (at.deviations**2).sum(-1)


def _own_var(at: _Cells, regime: Regime) -> Array:
    return (regime.own_db[0] + regime.own_db[1] * at.geometry.shadow) ** 2 + _ensemble_var(at, regime, slice(2, 3))


def _kernel(cells: _Cells, samples: _Cells, prior: Prior, regime: Regime) -> Float[Array, "here there"]:
    """Three kernels: one in distance, bearing and excess loss, one on the ground, and the ensemble's covariance.

    Shadowing decorrelates exponentially with distance (Gudmundson, 1991). A few members agree by chance between far
    cells, so their covariance is tapered, as in an ensemble Kalman filter (Houtekamer and Mitchell, 2001).
    """
    here, there = cells.geometry, samples.geometry

    def polar(at: Geometry) -> tuple[Array, ...]:
        bearing = regime.ray_scales[1] * 10**-at.decades
        return (
            at.decades * regime.ray_scales[0],
            at.row_m * bearing,
            at.column_m * bearing,
            at.excess_db * regime.ray_scales[2],
        )

    ground = (here.row_m[:, None] - there.row_m) ** 2 + (here.column_m[:, None] - there.column_m) ** 2 + 1e-6
    rays = sum(
        ((a[:, None] - b) ** 2 for a, b in zip(polar(here), polar(there), strict=True)),
        ground * regime.ray_scales[3] ** 2,
    )
    along_rays = _ray_db(here, regime)[:, None] * _ray_db(there, regime) * jnp.exp(-jnp.sqrt(rays))
    apart, smooth = jnp.sqrt(ground) / regime.ground_m, regime.ground_smooth / (1 + regime.ground_smooth)
    kernel = along_rays + regime.ground_db**2 * (1 + smooth * apart) * jnp.exp(-apart)
    if cells.deviations is None or samples.deviations is None or regime.ensemble is None or regime.ensemble_m is None:
        return kernel
    near = 1 / (1 + ground / (regime.ensemble_m[0] + regime.ensemble_m[1] * prior.spread_m) ** 2)
    return kernel + matmul(cells.deviations, samples.deviations.T) * (regime.ensemble[0] + regime.ensemble[1] * near)


def _condition(
    there: _Cells, features: Array, readings: MapSamples, prior: Prior, physics: Physics, regime: Regime
) -> _Known:
    valid, count = readings.valid, jnp.maximum(readings.valid.sum(), 1)
    power_slope = jnp.ones(()) if regime.power_slope is None else regime.power_slope
    gain_db = readings.db - power_slope * there.power_db
    # The linear mean turns about the readings' centre, or about the point where the power is known.
    in_sight = jnp.pad(jnp.array(_IN_SIGHT), (0, features.shape[1] - len(_IN_SIGHT)))
    anchor_db = physics.exponent_db * _IN_SIGHT[0] / 10 + (1 - power_slope) * there.power_db[0]
    centre = jnp.where(prior.anchored, in_sight, (features * valid[:, None]).sum(0) / count)
    level_db = jnp.where(prior.anchored, anchor_db, (gain_db * valid).sum() / count)
    offset_var = jnp.where(prior.anchored, 0.0 if regime.power_std_db is None else regime.power_std_db, _OFFSET_DB) ** 2
    features = (features - centre) * valid[:, None]
    # Only the slopes of the paths have a sign that is known beforehand.
    slopes = jnp.pad(regime.slopes, (0, len(centre) - len(regime.slopes)))
    y = (gain_db - level_db) * valid - (features * slopes).sum(-1)
    scaled = features * regime.slope_std
    shared = (_kernel(there, there, prior, regime) + offset_var) * valid * valid[:, None] + matmul(scaled, scaled.T)
    own = jnp.where(valid, _own_var(there, regime) + regime.fading_db**2 + 1e-4 * jnp.diag(shared), 1.0)
    whiten = inverse_cholesky(shared + jnp.diag(own))
    white = matmul(whiten, y)
    weights = matmul(white, whiten)
    misfit, strength = (white**2).sum(), regime.strength
    # The common scale has an inverse-gamma prior, which makes the likelihood Student's t.
    freedom = (count - 1 + strength) / 2
    evidence = jax.lax.lgamma(freedom) - jax.lax.lgamma(strength / 2) - (count - 1) / 2 * jnp.log(strength / 2)
    evidence += jnp.log(regime.odds) - freedom * jnp.log1p(misfit / strength) + jnp.log(jnp.diag(whiten)).sum()
    return _Known(
        centre=centre,
        level_db=level_db + offset_var * weights.sum(),
        slopes=slopes + regime.slope_std * matmul(weights, scaled),
        weights=weights,
        whiten=whiten,
        white_features=matmul(whiten, scaled).T,
        white_offset=offset_var * (whiten * valid).sum(1),
        offset_var=offset_var,
        power_slope=power_slope,
        evidence=evidence,
        scale=jnp.sqrt((strength + misfit) / (2 * freedom)),
    )
