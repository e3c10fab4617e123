"""One signal's level at any position: a trend, and a Gaussian process for its shadowing.

Shadowing is log-normal, and its correlation decays exponentially with distance (Gudmundson, 1991). It is also
correlated along one bearing from the mast, since an obstacle shades all behind it. Censored readings, which only say
"at most this", enter through a Tobit likelihood (Tobin, 1958), fitted by expectation propagation.
"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float
from scipy.spatial import KDTree

from rme_jax import kriging
from rme_jax.survey.fit.censoring import matched
from rme_jax.survey.fit.power_law import PowerLaw, fit_power_law, spread_m
from rme_jax.survey.fit.priors import Priors
from rme_jax.survey.places import spacing_m
from rme_jax.survey.read.sites import Listed

_SEARCHED = 128  # about so many readings locate the mast
_WEIGHED = 80  # and so many are in each subset that the covariance is fitted to
_PATCH = 256  # `Process.patch`; smaller than usual, as the trend carries what far readings say
_RANGES = 4  # decorrelation distances tried
_ROUNDS = 3  # of expectation propagation
_FEWEST = 3  # with fewer readings there is no trend
# The fit ignores the error of its own parameters, so with n readings the variance is raised by a (1 + b / (n + b)).
_CAUTION = 1.15, 8.0  # a, b


@dataclasses.dataclass(frozen=True)
class Shadowing:
    """The trend, and the coordinates in which shadowing is correlated."""

    radius_m: float  # root mean square distance of the readings from their centre
    range_m: float  # decorrelation distance
    law: PowerLaw | None
    middle_db: float  # of the trend at the readings
    priors: Priors

    def __call__(
        self, xy: Float[np.ndarray, "places 2"]
    ) -> tuple[kriging.Points, Float[np.ndarray, "places"], Float[np.ndarray, "places draws"]]:
        """The process's points, the trend there, and its deviations as `PowerLaw` gives them."""
        if self.law is None:
            spaces = (xy / self.range_m, xy / (8 * self.range_m))
            return kriging.Points(xy, spaces, np.zeros((len(xy), 0))), np.zeros(len(xy)), np.zeros((len(xy), 0))
        (trend, deviations), offset = self.law(xy), xy - self.law.position
        blur = spread_m(self.law.masts[:, :2]) ** 2 + (self.radius_m / 10) ** 2
        distance = np.sqrt((offset**2).sum(axis=1, keepdims=True) + blur)
        polar = np.column_stack([offset / distance, np.log(distance) / 2]) / self.priors.bearing
        # Radial basis functions of the trend let the level depart from a straight line in log distance.
        bumps = np.exp(-(((trend[:, None] - self.middle_db - np.arange(-20, 41, 10)) / 10) ** 2))
        return kriging.Points(xy, (xy / self.range_m, polar), self.priors.bend * bumps), trend, deviations


@dataclasses.dataclass(frozen=True)
class Field:
    """A fitted signal."""

    shadowing: Shadowing
    process: kriging.Process  # of the residual, and of the trend's deviations
    sill: float  # variance of shadowing, in dB squared
    fading: float  # variance of small-scale fading (the nugget), as a share of the sill

    @property
    def transmitter(self) -> Float[np.ndarray, "2"] | None:
        """Where a source would best explain the readings, in metres."""
        return None if self.shadowing.law is None else self.shadowing.law.position

    @functools.cached_property
    def _tree(self) -> KDTree:
        return KDTree(self.process.points.xy)

    def predict(
        self, xy: Float[np.ndarray, "places 2"]
    ) -> tuple[Float[np.ndarray, "places"], Float[np.ndarray, "places"]]:
        """The level, and the variance of a new reading."""
        points, trend, deviations = self.shadowing(xy)
        kriged, variance = self.process.predict(points)
        variance = self.sill * (variance + self.fading) + ((deviations - kriged[:, 1:]) ** 2).sum(axis=1)
        caution = _CAUTION[0] * (1 + _CAUTION[1] / (len(self.process.noise) + _CAUTION[1]))
        # Past one radius from all readings, allow 4 dB more for each doubling of the distance.
        beyond = np.log2(np.maximum(self._tree.query(xy)[0] / self.shadowing.radius_m, 1))
        return trend + kriged[:, 0], caution * variance + (4 * beyond) ** 2


@kriging.one_thread
def fit_field(
    xy: Float[np.ndarray, "places 2"],
    db: Float[np.ndarray, "places"],
    censored: Bool[np.ndarray, "places"],
    priors: Priors,
    *,
    one_source: bool = True,
    mast: Float[np.ndarray, "2"] | None = None,
    listed: Listed | None = None,
) -> Field:
    """Fit readings at distinct places. Where `censored`, the level was at most `db`."""
    heard = np.flatnonzero(~censored)
    radius_m = float(np.sqrt(xy.var(axis=0).sum())) or 30.0
    shadowing = Shadowing(radius_m, priors.range * radius_m, None, 0.0, priors)
    sill, fading = priors.residual_db**2 / (1 + priors.fading), priors.fading
    # A censored reading stands in the fit as a Gaussian one, with this value and this much extra variance.
    value, extra = np.where(censored, db - 3, db), np.where(censored, 25.0, 0.0)
    searched = kriging.subsets(xy, _SEARCHED, 1, xy[db.argmax()])[0]

    def located() -> Shadowing:
        if not one_source or len(heard) < _FEWEST:
            return shadowing
        points = kriging.Points.plain(xy[searched], shadowing.range_m)
        covariance = sill * points.covariance(points) + np.diag(sill * max(fading, 0.01) + extra[searched])
        centre = xy[heard].mean(axis=0)
        law = fit_power_law(xy[searched], value[searched], covariance, centre, radius_m, priors, mast, listed)
        return dataclasses.replace(shadowing, law=law, middle_db=float(law(xy[searched])[0].mean()))

    def propagate(points: kriging.Points, trend: np.ndarray) -> None:
        for _ in range(_ROUNDS * censored.any()):
            noise = fading + extra / sill
            mean, variance = kriging.Process(points, (value - trend)[:, None], noise, _PATCH).predict(
                points.take(censored)
            )
            value[censored], extra[censored] = matched(
                trend[censored] + mean[:, 0],
                sill * variance,
                value[censored],
                extra[censored],
                sill * fading,
                db[censored],
            )

    if censored.any():
        shadowing = located()
        propagate(*shadowing(xy)[:2])
    shadowing = located()
    points, trend, deviations = shadowing(xy)
    range_m, sill, fading = _scales(points.take(heard), (db - trend)[heard], shadowing)
    shadowing = dataclasses.replace(shadowing, range_m=range_m)
    points = _rescaled(points, shadowing)
    propagate(points, trend)
    return Field(
        shadowing,
        kriging.Process(points, np.column_stack([value - trend, deviations]), fading + extra / sill, _PATCH),
        sill,
        fading,
    )


def _rescaled(points: kriging.Points, shadowing: Shadowing) -> kriging.Points:
    second = points.spaces[1] if shadowing.law else points.xy / (8 * shadowing.range_m)
    return points._replace(spaces=(points.xy / shadowing.range_m, second))


def _scales(
    points: kriging.Points, residual: Float[np.ndarray, "places"], shadowing: Shadowing
) -> tuple[float, float, float]:
    """The posterior means of the range, the sill and the fading's share."""
    priors, xy = shadowing.priors, points.xy
    usual = np.log(shadowing.range_m)
    apart_m = spacing_m(KDTree(xy), 200) if len(xy) > 1 else np.inf
    log_ranges = np.linspace(min(usual - 1.5, np.log(3 * max(apart_m, 1e-3))), usual + 1.5, _RANGES)
    choices = [_rescaled(points, dataclasses.replace(shadowing, range_m=float(np.exp(value)))) for value in log_ranges]
    # Heavy tails: simulated and averaged surveys have no fading at all, and long ones have far shorter ranges.
    log_prior = -2.5 * (
        np.log1p((log_ranges[:, None] - usual) ** 2 / 3)
        + np.log1p((kriging.LOG_NOISES - np.log(priors.fading)) ** 2 / 3)
    )
    prior_sill = priors.residual_db**2 / (1 + np.exp(kriging.LOG_NOISES))
    parts = kriging.subsets(xy, _WEIGHED, 2 if len(xy) < 1000 else 12)
    posterior, sills = kriging.weigh(choices, residual, parts, log_prior, prior_sill, priors.readings)
    range_m, sill, fading = (
        float(np.exp((posterior * values).sum())) for values in (log_ranges[:, None], np.log(sills), kriging.LOG_NOISES)
    )
    return range_m, sill, fading
