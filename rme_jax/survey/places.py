"""Group readings by where they lie: into small squares, and into sites that are far apart."""

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.spatial import KDTree

SITE_GAP_M = 1000.0
_STRAY_GAP_M = 10_000.0  # up to three places this far from the rest are false fixes
_STRAY_RADII, _STRAY_M = 5.0, 50.0  # so is one that is past both of these from the survey's middle
_PER_STRAY = 24  # the survey's radius leaves out its farthest place for each so many places, and three at most
_SPARSE_GAPS = 8  # in a thin survey, a gap must also be this many times the usual distance between readings


def squares(xy: Float[np.ndarray, "points 2"], side_m: float) -> Int[np.ndarray, "points"]:
    """Each point's square, numbered from 0 in order of position."""
    corner = np.floor(xy / side_m).astype(np.int64)
    corner -= corner.min(axis=0)
    return np.unique(corner[:, 0] * (corner[:, 1].max() + 1) + corner[:, 1], return_inverse=True)[1]


def means(group: Int[np.ndarray, "points"], values: Float[np.ndarray, "points *each"]) -> np.ndarray:
    """The mean of each group's values."""
    columns = [np.bincount(group, column) / np.bincount(group) for column in values.reshape(len(group), -1).T]
    return np.column_stack(columns).reshape(-1, *values.shape[1:])


def spacing_m(tree: KDTree, most: int | None = None) -> float:
    """The usual distance from a place to the next, judged by about `most` of them. It is 0 for a lone place."""
    tried = tree.data[:: tree.n // most + 1] if most else tree.data
    return float(np.median(tree.query(tried, [min(2, tree.n)])[0]))


def is_scattered(tree: KDTree) -> bool:
    """Whether places fill an area. The eighth nearest is then twice as far as the second; on a route, four times."""
    if tree.n <= 8:
        return True
    second, eighth = np.median(tree.query(tree.data[:: tree.n // 2000 + 1], [3, 9])[0], axis=0)
    return bool(eighth <= 3 * second)


def clusters(xy: Float[np.ndarray, "points 2"], gap_m: float = SITE_GAP_M) -> Int[np.ndarray, "points"]:
    """Number the groups that gaps of more than about `gap_m` separate, the one with most points first."""
    if np.hypot(*np.ptp(xy, axis=0)) <= gap_m:
        return np.zeros(len(xy), int)
    places = means(squares(xy, SITE_GAP_M / 10), xy)
    if len(places) > 2:
        gap_m = max(gap_m, _SPARSE_GAPS * spacing_m(KDTree(places)))
    square = squares(xy, gap_m / 5)  # bounds the number of links
    links = KDTree(means(square, xy)).query_pairs(gap_m, output_type="ndarray")
    graph = sparse.coo_array((np.ones(len(links)), tuple(links.T)), shape=(square.max() + 1,) * 2)
    label = sparse.csgraph.connected_components(graph, directed=False)[1][square]
    return np.argsort(np.argsort(-np.bincount(label), kind="stable"))[label]


def stray_fixes(xy: Float[np.ndarray, "points 2"]) -> Bool[np.ndarray, "points"]:
    """Positions that are far from the survey, and too few to be a survey of their own."""
    stray = ~(np.abs(xy) < 1e9).all(axis=1)  # the far side of the globe has no place on the plane
    if not stray.all() and np.ptp(xy[~stray], axis=0).max() > _STRAY_GAP_M / 2:
        near = xy[~stray]
        cluster = clusters(near, _STRAY_GAP_M)
        first = np.unique(squares(near, 1.0), return_index=True)[1]
        places = np.bincount(cluster[first], minlength=cluster.max() + 1)
        stray[~stray] = ((places <= 3) & (places < places.max() / 4))[cluster]
    if not stray.all() and len(places := means(squares(xy[~stray], 1.0), xy[~stray])) >= _PER_STRAY:
        middle = np.median(places, axis=0)
        radius_m = np.sort(np.hypot(*(places - middle).T))[-1 - min(len(places) // _PER_STRAY, 3)]
        stray |= np.hypot(*(xy - middle).T) > max(_STRAY_RADII * radius_m, _STRAY_M)
    return stray
