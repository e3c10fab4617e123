"""The log-distance path-loss model, averaged over every place where the mast could be.

    level = power - exponent * 10 log10(distance) + gain * cos(bearing - azimuth)

The first two terms are the model of Rappaport (Wireless Communications, 2002); the third stands for a sector antenna.
A few noisy readings fit many masts about equally well, and then this average is a better guess than any one of them.
For one mast the model is linear, so its marginal likelihood is closed form (Bishop, 2006, section 3.5).
Masts are drawn by importance sampling.
"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import linalg, special
from scipy.spatial.distance import cdist

from rme_jax.survey.fit.priors import Priors
from rme_jax.survey.read.sites import Listed

_TRIED, _KEPT = 96, 24  # masts in each of three proposals, and draws from the posterior
_CHUNK = 2048
_RECEIVER_M = 1.5  # above the ground
# The prior of the position, in units of `Priors.reach`: amid the readings 11 times in 12, and else far away.
_REACHES = np.array([1] * 11 + [30])
# A low-discrepancy sequence (R3; Roberts, 2018), so that a fit has no seed and little sampling noise.
_UNIFORM = (0.5 + np.arange(1, 3 * _TRIED + 1)[:, None] / 1.2207440846 ** np.arange(1, 4)) % 1
_NORMAL = special.ndtri(_UNIFORM[:, :2]).reshape(3, _TRIED, 2)
_SHAKE = np.random.default_rng(0).normal(size=(_KEPT, 4, 1))  # standard normal draws for the coefficients' errors


@dataclasses.dataclass(frozen=True)
class PowerLaw:
    """Draws from the posterior."""

    masts: Float[np.ndarray, "draws 3"]  # east, north and height, in metres
    coefficients: Float[np.ndarray, "draws 4"]  # power, path-loss exponent, and the gain to the east and the north
    errors: Float[np.ndarray, "draws 4"]  # a draw of each one's error
    listed_odds: float = -np.inf  # log odds that the mast stands where a list says; the prior odds are even

    @property
    def position(self) -> Float[np.ndarray, "2"]:
        """The mast's posterior median."""
        return np.median(self.masts[:, :2], axis=0)

    def __call__(
        self, xy: Float[np.ndarray, "places 2"]
    ) -> tuple[Float[np.ndarray, "places"], Float[np.ndarray, "places draws"]]:
        """The mean level, and deviations from it whose squares sum to its variance."""
        levels = np.empty((len(xy), 2, len(self.masts)))
        both = np.stack([self.coefficients, self.errors], axis=1)
        for start in range(0, len(xy), _CHUNK):
            levels[start : start + _CHUNK] = (both @ _features(self.masts, xy[start : start + _CHUNK])).T
        mean = levels[:, 0].mean(axis=1)
        return mean, (levels.sum(axis=1) - mean[:, None]) / len(self.masts) ** 0.5


def fit_power_law(
    xy: Float[np.ndarray, "places 2"],
    db: Float[np.ndarray, "places"],
    covariance: Float[np.ndarray, "places places"],
    centre: Float[np.ndarray, "2"],
    radius_m: float,
    priors: Priors,
    mast: Float[np.ndarray, "2"] | None = None,
    listed: Listed | None = None,
) -> PowerLaw:
    """Fit readings whose shadowing and fading have about this `covariance`.

    The mast is searched for unless given. A `listed` site is one more hypothesis, which the readings may overrule.
    """
    whiten = linalg.lapack.dtrtri(linalg.cholesky(covariance, check_finite=False))[0].astype(np.float32)
    std = np.array([100, priors.exponent_std, priors.sector_db, priors.sector_db], np.float32)
    target = (db - db.mean()).astype(np.float32) @ whiten

    def regress(masts: np.ndarray, gains: Any = (0, 0)) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each mast: the log marginal likelihood, the coefficients with the mean path term, their precision."""
        mean = np.array([db.mean(), priors.exponent, *gains])
        features = _features(masts, xy)
        middle = features[:, 1].mean(axis=1)  # centred, so that the power's prior holds at any scale
        features[:, 1] -= middle[:, None]
        design = (features.reshape(-1, len(db)) @ whiten).reshape(features.shape)
        misfit = target - mean[1:].astype(np.float32) @ design[:, 1:]
        design *= std[:, None]
        design, misfit = design.astype(float), misfit.astype(float)
        precision, pull = design @ design.transpose(0, 2, 1) + np.eye(4), design @ misfit[..., None]
        shift = np.linalg.solve(precision, pull)[..., 0]
        left = (misfit**2).sum(axis=1) - (shift * pull[..., 0]).sum(axis=1)
        # A factor common to all variances is integrated out, so the likelihood is Student's t.
        evidence = np.linalg.slogdet(precision)[1] + (len(db) + priors.readings) * np.log(priors.readings + left)
        return -0.5 * evidence, np.column_stack([mean + shift * std, middle]), precision

    heights = priors.height * radius_m * 3 ** (2 * _UNIFORM[:, 2:].reshape(3, _TRIED, 1) - 1)
    if mast is not None:
        masts = np.column_stack([np.tile(mast, (_TRIED, 1)), heights[0]])
        log_weight, fitted, precision = regress(masts)
    else:
        # Proposals: the prior, the surroundings of the strongest readings, and then those of the likeliest masts.
        proposals: list[tuple[np.ndarray, Any]] = [
            (np.tile(centre, (len(_REACHES), 1)), priors.reach * radius_m * _REACHES),
            (xy[np.argsort(-db)[: 2 + len(db) // 20]], radius_m / 4),
        ]
        masts, found = np.zeros((0, 3)), list[tuple]()
        for turn in range(3):
            if turn == 2:
                likely = masts[_resampled(_posterior(masts, found, proposals), 16)][:, :2]
                proposals.append((likely, max(radius_m / 50, spread_m(likely) / 2.8)))
            centres, std_m = proposals[turn]
            offsets = np.resize(std_m, (_TRIED, 1)) * _NORMAL[turn]
            drawn = np.column_stack([np.resize(centres, (_TRIED, 2)) + offsets, heights[turn]])
            masts, found = np.vstack([masts, drawn]), [*found, regress(drawn)]
        log_weight = _posterior(masts, found, proposals)
        fitted, precision = (np.concatenate([part[index] for part in found]) for index in (1, 2))

    odds = -np.inf
    if listed is not None and mast is None:
        std_m = float(np.hypot(priors.listed * radius_m, priors.listed_m))
        there = np.column_stack([listed.xy + std_m * _NORMAL[0], heights[0]])
        if np.isfinite(listed.height_m):  # for half the draws: downtilt flattens the peak as a taller mast would
            there[::2, 2] = max(listed.height_m - _RECEIVER_M, 0.5)
        azimuth = np.radians(listed.azimuth_deg)
        gains = np.nan_to_num(2 * priors.sector_db * np.array([np.sin(azimuth), np.cos(azimuth)]))
        # A quarter of the draws ignore the azimuth: lists give 0 for an omni, and sectors get swapped.
        parts = [regress(there[: _TRIED // 4]), regress(there[_TRIED // 4 :], gains)]
        odds = float(special.logsumexp(np.r_[parts[0][0], parts[1][0]]) - special.logsumexp(log_weight))
        # Cap the list's weight: with a narrow beam or a corridor, a wrong position can predict the levels better.
        excess = max(odds - special.logit(priors.listed_share), 0)
        parts = [(part[0] - excess, part[1], part[2]) for part in parts]
        if std_m < priors.reach * radius_m:  # in a few rooms, the list is vaguer than the search's own prior
            found = [(log_weight, fitted, precision), *parts]
            log_weight, fitted, precision = map(np.concatenate, zip(*found, strict=True))
            masts = np.vstack([masts, there])

    kept = _resampled(log_weight, _KEPT)
    errors = np.linalg.solve(np.linalg.cholesky(precision[kept]).transpose(0, 2, 1), _SHAKE)[..., 0] * std
    coefficients, middle = fitted[kept, :4], fitted[kept, 4]
    coefficients[:, 1] = np.maximum(coefficients[:, 1], 0)  # no signal grows with distance
    for values in (coefficients, errors):
        values[:, 0] -= values[:, 1] * middle
    return PowerLaw(masts[kept], coefficients, errors, odds)


def spread_m(masts: Float[np.ndarray, "draws 2"]) -> float:
    """Their root mean square distance from the middle, estimated robustly: 1.2 medians for a Rayleigh distribution."""
    return 1.2 * float(np.median(np.linalg.norm(masts - np.median(masts, axis=0), axis=1)))


def _posterior(masts: np.ndarray, found: list, proposals: list[tuple[np.ndarray, Any]]) -> np.ndarray:
    """Log importance weights by the balance heuristic (Veach and Guibas, 1995). The first proposal is the prior."""
    densities = [
        (np.exp(cdist(masts[:, :2], centres, "sqeuclidean") / (-2 * std_m**2)) / std_m**2).mean(axis=1)
        for centres, std_m in proposals
    ]
    return np.concatenate([part[0] for part in found]) + np.log(densities[0] / np.sum(densities, axis=0) + 1e-300)


def _resampled(log_weight: np.ndarray, count: int) -> np.ndarray:
    """Systematic resampling (Kitagawa, 1996), with a fixed offset."""
    return np.searchsorted(special.softmax(log_weight).cumsum(), (np.arange(count) + 0.5) / count)


def _features(masts: np.ndarray, xy: np.ndarray) -> Float[np.ndarray, "masts 4 places"]:
    """The model's regressors. Single precision is twice as fast, and enough with the origin at the first mast."""
    masts, xy = (masts - [*masts[0, :2], 0]).astype(np.float32), (xy - masts[0, :2]).astype(np.float32)
    features = np.empty((len(masts), 4, len(xy)), np.float32)
    east, north = xy[:, 0] - masts[:, :1], xy[:, 1] - masts[:, 1:2]
    distance = np.sqrt(east * east + north * north + masts[:, 2:] ** 2)
    features[:, 0], features[:, 1] = 1, np.float32(-10 / np.log(10)) * np.log(distance)
    features[:, 2], features[:, 3] = east / distance, north / distance
    return features
