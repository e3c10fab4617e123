"""The Gaussian process for NumPy, with an unknown constant mean; and ordinary kriging as its simplest use.

    cov(a, b) = sill * (mean over spaces of exp(-|a - b|) + covariates(a) . covariates(b) + noise * [a is b])

The sill is the variance of shadowing, and `noise` the nugget as a share of it. The exponential kernel is Gudmundson's
(1991) model of shadowing; the predictor and its variance are those of Cressie (Statistics for Spatial Data, 1993).

Up to `_EXACT` points it is exact. Past that, the plane is cut into boxes, each box is solved with its own points and an
ever thinner choice of the farther ones, and neighbouring boxes fade into each other. So cost is linear in the number of
points, and the map is continuous everywhere.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real
from scipy import linalg
from scipy.spatial.distance import cdist
from threadpoolctl import ThreadpoolController

from rme_jax.errors import InputError

_EXACT = 640
_MARGIN = 0.125  # boxes overlap by this share of their side
_CHUNK = 256  # places predicted at once, so that their covariances stay in the cache
_FIT_SETS, _FIT_POINTS = 4, 160  # the likelihood of a large survey is that of a few subsets

# The parameters are posterior means over this grid. Unlike a maximum, a mean is sensible with three points and moves
# smoothly with the data. Both priors are log-normal; the range's is relative to the survey's size.
_LOG_RANGES = np.linspace(-4.5, 2.0, 11)
LOG_NOISES = np.linspace(-9.0, 3.0, 37)
_LOG_PRIOR = -0.5 * (((_LOG_RANGES[:, None] + 0.7) / 1.2) ** 2 + ((LOG_NOISES + 3.0) / 1.7) ** 2)
_PRIOR_READINGS = 2.0  # the sill's prior weighs as much as this many readings

# Threads cost more than they gain on matrices this small, and far more on a busy machine.
one_thread = ThreadpoolController().wrap(limits=1, user_api="blas")


class Points(NamedTuple):
    """Places as the covariance sees them."""

    xy: Float[np.ndarray, "points 2"]
    spaces: tuple[np.ndarray, ...]  # for each exponential term of the kernel, the coordinates in units of its range
    covariates: Float[np.ndarray, "points covariates"]

    @classmethod
    def plain(cls, xy: Float[np.ndarray, "points 2"], range_m: float) -> "Points":
        """Those of an exponential kernel on the plane."""
        return cls(xy, (xy / range_m,), np.zeros((len(xy), 0)))

    def take(self, index: np.ndarray | slice) -> "Points":
        """The points at this index."""
        return Points(self.xy[index], tuple(space[index] for space in self.spaces), self.covariates[index])

    def covariance(self, other: "Points") -> Float[np.ndarray, "points other"]:
        """At unit sill, and without noise."""
        total = self.covariates @ other.covariates.T.copy()  # NumPy is slow on a thin matrix times its own transpose
        for own, theirs in zip(self.spaces, other.spaces, strict=True):
            exponent = cdist(own, theirs)
            total += np.exp(np.subtract(-np.log(len(self.spaces)), exponent, out=exponent), out=exponent)
        return total


@dataclasses.dataclass(frozen=True)
class Process:
    """Several columns of values, observed at the same points. Variances are in units of the sill."""

    points: Points
    values: Float[np.ndarray, "points columns"]
    noise: Float[np.ndarray, "points"]
    patch: int = 384  # points in one box's linear system, of which at most half lie in the box itself

    @one_thread
    def predict(self, places: Points) -> tuple[Float[np.ndarray, "places columns"], Float[np.ndarray, "places"]]:
        """The mean of each column at each place, and the variance there without noise."""
        known, everything = self.points.xy, np.arange(len(self.noise))
        if len(known) <= _EXACT:
            return self._solve(everything, places)
        side = max(np.ptp(known, axis=0).max(), 1e-3)
        low, high = known.min(axis=0) - 1.5 * side, known.min(axis=0) + 2.5 * side
        nearest = np.clip(places.xy, low, high)  # the large outer boxes serve the rest of the plane
        sums = np.zeros((len(nearest), self.values.shape[1] + 2))
        for points, served, weight in self._patches(low, high, everything, nearest, np.arange(len(nearest))):
            solved = self._solve(points, places.take(served))
            sums[served] += weight[:, None] * np.column_stack([*solved, np.ones(len(served))])
        return sums[:, :-2] / sums[:, -1:], sums[:, -2] / sums[:, -1]

    @functools.cached_property
    def _spacing_m(self) -> Float[np.ndarray, "points"]:
        return _spacing(self.points.xy)

    def _patches(
        self, low: np.ndarray, high: np.ndarray, points: np.ndarray, xy: np.ndarray, places: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each smallest box within this one: the points it is solved with, the places it serves, its weights."""
        margin = _MARGIN * (high - low)
        depth = (0.5 + _MARGIN - np.abs((xy[places] - (low + high) / 2) / (high - low))) / (2 * _MARGIN)
        served = (depth[:, 0] > 0) & (depth[:, 1] > 0)
        if not served.any():
            return
        places, depth = places[served], np.minimum(depth[served], 1.0)
        remoteness = _remoteness(self.points.xy[points], self._spacing_m[points], low - margin, high + margin)
        own = int(np.count_nonzero(remoteness == 0))
        if 2 * own <= self.patch or len(points) <= self.patch:
            yield points[_smallest(remoteness, self.patch)], places, (depth**2 * (3 - 2 * depth)).prod(axis=1)
            return
        points = points[_smallest(remoteness, own + 4 * self.patch)]
        half = np.where(np.arange(2) == np.argmax(np.round((high - low) / (high - low).max(), 3)), (high - low) / 2, 0)
        yield from self._patches(low, high - half, points, xy, places)
        yield from self._patches(low + half, high, points, xy, places)

    def _solve(self, index: np.ndarray, places: Points) -> tuple[np.ndarray, np.ndarray]:
        """Exact means and variance, given these points alone."""
        known = self.points.take(index)
        covariance = known.covariance(known)
        covariance[np.diag_indices(len(index))] += self.noise[index]
        factor = linalg.cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
        values = self.values[index]
        solved = linalg.cho_solve((factor, True), np.column_stack([np.ones(len(index)), values]), check_finite=False)
        ones, level = solved[:, 0], solved[:, 0] @ values / solved[:, 0].sum()
        weights = solved[:, 1:] - ones[:, None] * level
        # Most of a map's time is the variance's triangular solve. Beside this much noise, single precision will do.
        if len(places.xy) > _CHUNK and self.noise[index].min() > 0.01:
            factor = factor.astype(np.float32)
        solve = linalg.get_blas_funcs("trsm", [factor])
        mean, variance = np.empty((len(places.xy), len(level))), 1 + (places.covariates**2).sum(axis=1)
        for start in range(0, len(mean), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            cross = places.take(chunk).covariance(known)
            mean[chunk] = level + cross @ weights
            variance[chunk] += (1 - cross @ ones) ** 2 / ones.sum()
            white = solve(1.0, factor, cross.T, lower=True, overwrite_b=True)
            variance[chunk] -= np.einsum("ij,ij->j", white, white)
        return mean, variance


@dataclasses.dataclass(frozen=True)
class Kriging:
    """Fitted ordinary kriging. `sill` and `noise` are variances, in dB squared."""

    xy: Float[np.ndarray, "points 2"]
    db: Float[np.ndarray, "points"]
    range_m: float
    sill: float
    noise: float

    def predict(
        self, xy: Real[np.ndarray, "places 2"]
    ) -> tuple[Float[np.ndarray, "places"], Float[np.ndarray, "places"]]:
        """The mean at each place, and the standard deviation of a new reading there (noise included)."""
        noise = np.full(len(self.db), self.noise / self.sill)
        process = Process(Points.plain(self.xy, self.range_m), self.db[:, None], noise)
        mean, variance = process.predict(Points.plain(xy.astype(float), self.range_m))
        return mean[:, 0], np.sqrt(self.sill * variance + self.noise)


@one_thread
def fit(xy: Real[np.ndarray, "points 2"], db: Real[np.ndarray, "points"], prior_std_db: float = 10.0) -> Kriging:
    """Fit range, sill and noise to readings at positions in metres. Readings at one position are averaged.

    `prior_std_db` is how much the signal is expected to vary; it matters only while readings are few.

    >>> mean, std = fit(np.array([[0, 0], [100, 0]]), np.array([-60, -80])).predict(np.array([[50, 0], [50, 900]]))
    >>> mean.round(1).tolist(), bool(std[1] > std[0])
    ([-70.0, -70.0], True)
    """
    if not len(db) or not (np.isfinite(xy).all() and np.isfinite(db).all()):
        raise InputError("kriging needs at least one reading, and finite positions and values")
    # Sorting by position also makes the result independent of the readings' order.
    merged, index = np.unique(np.round(xy.astype(float), 3) @ np.array([1, 1j]), return_inverse=True)
    xy, db = np.column_stack([merged.real, merged.imag]), np.bincount(index, db) / np.bincount(index)
    size_m = 4 * float(np.median(np.linalg.norm(xy - np.median(xy, axis=0), axis=1))) or 100.0
    choices = [Points.plain(xy, range_m) for range_m in size_m * np.exp(_LOG_RANGES)]
    parts = subsets(xy, _FIT_POINTS, _FIT_SETS)
    posterior, sills = weigh(choices, db, parts, _LOG_PRIOR, prior_std_db**2, _PRIOR_READINGS)
    range_m, sill, share = (
        float(np.exp((posterior * logarithm).sum()))
        for logarithm in (np.log(size_m) + _LOG_RANGES[:, None], np.log(sills), LOG_NOISES)
    )
    return Kriging(xy, db, range_m, sill, sill * share)


def weigh(
    choices: Sequence[Points],
    values: Float[np.ndarray, "points"],
    parts: Sequence[np.ndarray],
    log_prior: Float[np.ndarray, "choices noises"],
    prior_sill: Float[np.ndarray, "noises"] | float,
    prior_readings: float,
) -> tuple[Float[np.ndarray, "choices noises"], Float[np.ndarray, "choices noises"]]:
    """The posterior probability of each kernel with each of `LOG_NOISES`, and the best sill of each pair.

    The likelihood is the restricted one (REML; Patterson and Thompson, 1971), with the `parts` taken as independent.
    """
    log_det, misfit = np.zeros((2, *log_prior.shape))
    for part in parts:
        # One eigendecomposition for each kernel serves every noise.
        spectrum, basis = np.linalg.eigh([points.take(part).covariance(points.take(part)) for points in choices])
        precision = 1 / (np.maximum(spectrum, 0)[:, None] + np.exp(LOG_NOISES)[:, None])
        ones, centred = basis.sum(axis=1), (values[part] - values[part].mean()) @ basis
        weight, cross, square = (np.einsum("rsp,rp->rs", precision, p) for p in (ones**2, ones * centred, centred**2))
        log_det += np.log(weight) - np.log(precision).sum(axis=-1)
        misfit += square - cross**2 / weight
    freedom = sum(len(part) - 1 for part in parts) + prior_readings
    sills = (misfit + prior_readings * prior_sill) / freedom
    log_posterior = log_prior - 0.5 * (log_det + freedom * np.log(sills) - prior_readings * np.log(prior_sill))
    posterior = np.exp(log_posterior - log_posterior.max())
    return posterior / posterior.sum(), sills


def subsets(
    xy: Float[np.ndarray, "points 2"], size: int, most: int, anchor: Float[np.ndarray, "2"] | None = None
) -> list[np.ndarray]:
    """Up to `most` choices of about `size` points, each dense round an anchor and ever thinner away from it."""
    if len(xy) <= 1.6 * size:
        return [np.arange(len(xy))]
    count, spacing_m = min(most, round(len(xy) / size)), _spacing(xy)
    anchors = xy[(2 * np.arange(count) + 1) * len(xy) // (2 * count)] if anchor is None else anchor[None]
    return [_smallest(_remoteness(xy, spacing_m, place, place), size) for place in anchors]


def _spacing(xy: np.ndarray) -> Float[np.ndarray, "points"]:
    """Each quadtree square picks one of its points at random. For each point, the side of the largest that picks it."""
    order = np.random.default_rng(0).permutation(len(xy))
    offset = xy[order] - xy.min(axis=0)
    spacing_m, side = np.zeros(len(xy)), 2 * max(offset.max(), 1e-3)
    while not spacing_m.all():
        square = (offset // side).astype(np.int64) if side > 1e-4 else np.arange(2 * len(order)).reshape(-1, 2)
        _, first, counts = np.unique(square[:, 0] << 32 | square[:, 1], return_index=True, return_counts=True)
        spacing_m[order[first]] = np.maximum(spacing_m[order[first]], side)
        crowded = np.delete(np.arange(len(order)), first[counts == 1])
        order, offset, side = order[crowded], offset[crowded], side / 2
    return spacing_m


def _remoteness(xy: np.ndarray, spacing_m: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Distance to a box in units of each point's spacing: low for near points, and for far ones that stand for many."""
    return np.hypot(*(xy - np.clip(xy, low, high)).T) / spacing_m


def _smallest(values: np.ndarray, count: int) -> Int[np.ndarray, "chosen"]:
    return np.arange(len(values)) if len(values) <= count else np.sort(np.argpartition(values, count)[:count])
