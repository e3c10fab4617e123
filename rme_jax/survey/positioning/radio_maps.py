"""One floor's radio maps, an access point each, and the likelihood of a scan at every spot of the floor.

Strengths are dB above the weakest level that the survey hears, and NaN where an access point is not heard.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse
from scipy.spatial import KDTree

from rme_jax import kriging

MAX_PLACES = 2000  # a denser floor is merged more coarsely, which bounds the cost of placing a scan
_NEIGHBOURS = 24
_SQUARES = 32  # scans are averaged in square metres, or in smaller squares if fewer than this would span the floor

# Lengths are in units of the survey's spacing, so that the same settings serve an office and a town.
_GRID = 0.4  # between spots
_REACH = 0.6  # spots lie this close to a surveyed place
_HEARD_LENGTH = 1.0  # over which the share of scans that hear an access point is smoothed
_LEVEL_LENGTH = 3.0  # decorrelation distance of its level

_NUGGET = 0.2  # as a share of the sill
_FAINT_DB, _FAINT_WEIGHT = 13.0, 0.1  # the prior strength and its weight: what is seldom heard is probably faint
_STRAY, _SURE = 0.04, 0.7  # the chance of hearing an access point is _STRAY + _SURE * the survey's share
_FADING_DB, _FREEDOM = 3.5, 12.0  # scale and degrees of freedom of the residuals
_PHONE_DB = 4.0  # standard deviation of a phone's offset
_HEARD_WEIGHT = 1.5  # of hearing an access point, against 1 for missing one
_TEMPER = 0.6  # the log likelihood is divided by this times the root of the number of access points heard
_SHAPE_WEIGHT = 6.0  # of the cosine similarity between a scan and a spot


class FloorMaps(NamedTuple):
    """What each access point that reaches the floor gives at each spot."""

    points: Int[np.ndarray, "points"]  # which of the survey's access points
    xy_m: Float[np.ndarray, "spots 2"]
    heard: Float[np.ndarray, "points spots"]  # the share of scans that hear it
    strength: Float[np.ndarray, "points spots"]  # when heard
    spacing_m: Float[np.ndarray, ""]


def _group_sums(group: Int[np.ndarray, "items"], groups: int) -> sparse.csr_array:
    """The matrix that sums rows by group."""
    return sparse.csr_array((np.ones(len(group), np.float32), (group, np.arange(len(group)))), (groups, len(group)))


def _places(xy_m: Float[np.ndarray, "scans 2"], side_m: float) -> sparse.csr_array:
    """The matrix that averages scans taken in the same square, or in larger ones if there are too many."""
    while True:
        _, place, count = np.unique(np.round(xy_m / side_m), axis=0, return_inverse=True, return_counts=True)
        if len(count) <= MAX_PLACES:
            return sparse.diags_array(1 / count) @ _group_sums(place.ravel(), len(count))
        side_m *= 1.4


def fit_maps(xy_m: Float[np.ndarray, "scans 2"], strength: Float[np.ndarray, "scans points"]) -> FloorMaps:
    """Estimate the maps twice: the first ones reveal the offset of the phone that took each scan."""
    rough = _estimate(xy_m, strength)
    residual = strength[:, rough.points] - rough.strength.T[KDTree(rough.xy_m).query(xy_m)[1]]
    offset = np.nansum(residual, axis=1) / (np.isfinite(residual).sum(axis=1) + 2)
    return _estimate(xy_m, strength - offset[:, None])


def _estimate(xy_m: Float[np.ndarray, "scans 2"], strength: Float[np.ndarray, "scans points"]) -> FloorMaps:
    """Smooth how often each access point is heard, over each spot's nearest places, and krige its strength."""
    points = np.flatnonzero(np.isfinite(strength).any(axis=0))
    square_m = min(1.0, float(np.ptp(xy_m, axis=0).max()) / _SQUARES) or 1.0
    mean = _places(xy_m, square_m)
    place_m, heard = mean @ xy_m, mean @ np.isfinite(strength[:, points])
    level = (mean @ np.nan_to_num(strength[:, points]) + _FAINT_WEIGHT * _FAINT_DB) / (heard + _FAINT_WEIGHT)

    tree, count = KDTree(place_m), min(_NEIGHBOURS, len(place_m))
    spacing_m = max(float(np.median(tree.query(place_m, [min(3, count)])[0])), 2 * square_m)
    around = np.mgrid[-2:3, -2:3].reshape(2, -1).T
    grid = np.round(place_m / (_GRID * spacing_m))[:, None] + around
    spot_m = np.unique(grid.reshape(-1, 2), axis=0) * _GRID * spacing_m
    spot_m = spot_m[tree.query(spot_m)[0] <= _REACH * spacing_m]

    distance_m, near = tree.query(spot_m, range(1, count + 1))
    smooth = (1 + (distance_m / (_HEARD_LENGTH * spacing_m)) ** 2) ** -2.0
    smooth /= smooth.sum(axis=1, keepdims=True)
    share = sparse.csr_array((smooth.ravel(), near.ravel(), np.arange(0, near.size + 1, count)), (len(near), tree.n))
    # Every access point was scanned for at the same places, so one process serves them all.
    places, spots = (kriging.Points.plain(xy, _LEVEL_LENGTH * spacing_m) for xy in (place_m, spot_m))
    strength = kriging.Process(places, level, np.full(tree.n, _NUGGET)).predict(spots)[0]
    maps = (np.ascontiguousarray(values.T, np.float32) for values in (share @ heard, strength))
    return FloorMaps(points, spot_m, next(maps), next(maps), np.array(spacing_m))


def log_likelihood(maps: FloorMaps, strength: Float[np.ndarray, "scans all"]) -> Float[np.ndarray, "scans spots"]:
    """Of each scan at each spot: which access points it hears, and how strongly once its phone's offset is removed.

    Residuals are Student's t, so that an access point that has been moved cannot decide the place.
    """
    scan, point = np.nonzero(np.isfinite(strength))
    by_scan, count = _group_sums(scan, len(strength)), np.isfinite(strength).sum(axis=1, keepdims=True, dtype="f4")
    row = np.full(strength.shape[1], -1)  # the last row stands for access points that this floor never hears
    row[maps.points] = np.arange(len(maps.points))
    chance = _STRAY + _SURE * np.pad(maps.heard, [(0, 1), (0, 0)])
    expected = np.pad(maps.strength, [(0, 1), (0, 0)], constant_values=_FAINT_DB)

    residual = strength[scan, point][:, None] - expected[row[point]]
    offset = by_scan @ residual / (count + (_FADING_DB / _PHONE_DB) ** 2)
    misfit = (_FREEDOM + 1) / 2 * np.log1p((residual - offset[scan]) ** 2 / (_FREEDOM * _FADING_DB**2))
    silent = np.log1p(-chance) - np.float32(np.log1p(-_STRAY))
    total = by_scan @ ((_HEARD_WEIGHT * np.log(chance) - silent)[row[point]] - misfit) + silent.sum(axis=0)
    # Access points fade together (one box often has several names), so their evidence grows as a square root.
    total = (total - (offset / _PHONE_DB) ** 2 / 2) / (_TEMPER * np.sqrt(np.maximum(count, 1)))
    return total + _SHAPE_WEIGHT * _shape(strength)[:, maps.points] @ _shape(maps.strength.T, maps.heard.T).T


def _shape(strength: np.ndarray, heard: np.ndarray | float = 1.0) -> np.ndarray:
    """Unit vectors of "powed" strengths (Torres-Sospedra et al., 2015).

    The strongest access points dominate them. Those are the nearest, and tell floors apart best.
    """
    raised = heard * np.fmax(strength + 5, 0) ** 2.7
    return raised / np.maximum(np.linalg.norm(raised, axis=1, keepdims=True), 1e-6)
