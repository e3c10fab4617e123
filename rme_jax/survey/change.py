"""Before and after: an earlier map on today's grid, as today's reference phone would have read it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage
from scipy.spatial import KDTree

from rme_jax.errors import InputError
from rme_jax.survey.coverage import Coverage
from rme_jax.survey.grid import Grid
from rme_jax.survey.holes import Holes, find_holes
from rme_jax.survey.map import Map
from rme_jax.survey.places import means, squares
from rme_jax.survey.read.earlier import Earlier
from rme_jax.survey.read.identity import fold
from rme_jax.survey.read.names import name_of
from rme_jax.survey.read.positions import convert
from rme_jax.survey.read.tables import listed

_Z = 1.96  # a two-sided test at the 5% level
_PHONES_DB, _OFFSET_DB = 4.0, 1.0  # how far apart two unknown phones read; the error of an estimated offset
_LEAST_DB = 0.7  # the least standard deviation of a map: levels are logged in whole dB, and a cell is not a point
_BLOCKS = 100  # ground that both surveys measured is cut into at most so many blocks
_NEAREST = 9  # a cell's neighbourhood is so many of them
_DRIFT_DB = 1.5  # standard deviation of one phone's readings from day to day
_SURE = 0.25  # of a patch must change beyond chance, and of a hole be such patches, for it to close or open


@dataclasses.dataclass(frozen=True)
class Change:
    """All of it is for the area that both surveys covered, which is `before.surveyed`."""

    source: str
    before: Map
    after: Map
    db: Float[np.ndarray, "height width"]  # after, less before
    std_db: Float[np.ndarray, "height width"]
    verdict: Int[np.ndarray, "height width"]  # 1 if better beyond chance, -1 if worse, else 0
    phone_db: float | None  # added to the earlier levels; None if the surveys share no phone
    closed: Holes
    opened: Holes


def compare(layers: Sequence[Coverage], earlier: Sequence[Earlier]) -> tuple[list[Change | None], list[str]]:
    """Each layer against the earlier one of its network and floor, and the names of the earlier ones that are left.

    Having none to compare is an error.
    """
    pairs, source = [(layer, _counterpart(layer, earlier)) for layer in layers], earlier[0].source
    if not any(before for _, before in pairs):
        had = listed(", ".join(filter(None, list(before.labels.values())[1:])) for before in earlier)
        raise InputError(
            f"--against={source} has no network, floor and quantity in common with this survey: it has {had}"
        )
    now, then = ({name_of(column).role for column in each.signals} for each in (layers[0].log, earlier[0]))
    if not now & then and "rssi" in now | then and {"rsrp", "rscp"} & (now | then):
        raise InputError(
            f"this survey has {listed(layers[0].log.signals)} and --against={source} has "
            f"{listed(earlier[0].signals)}, which are different quantities"
        )
    if (earlier[0].plane is None) != (layers[0].log.plane is None):
        raise InputError(f"of this survey and --against={source}, only one has a place on Earth: give both one --crs")
    changes = [_change(layer, before) if before else None for layer, before in pairs]
    if not any(changes):
        raise InputError(f"--against={source} has no surveyed area in common with this survey")
    compared = {id(before) for (_, before), change in zip(pairs, changes, strict=True) if change}
    return changes, [before.labels["name"] for before in earlier if id(before) not in compared]


def _counterpart(coverage: Coverage, earlier: Sequence[Earlier]) -> Earlier | None:
    """The earlier layer of the same network, floor and quantity. A survey of one layer may lack some of its labels."""
    own = coverage.layer.labels | {"measure": coverage.layer.measure}

    def alike(before: Earlier, strictly: bool) -> bool:
        pairs = ((fold(own.get(key, "")), fold(text)) for key, text in before.labels.items() if key != "name")
        return all(now == then or not (strictly or (now and then)) for now, then in pairs)

    found = [before for before in earlier if alike(before, True)]
    if not found and len(coverage.log.layers) == 1:
        found = [before for before in earlier if alike(before, False)]
    if len(found) > 1:  # the same floor of two buildings
        found = [before for before in found if fold(before.labels["name"]) == fold(coverage.layer.name)]
    return found[0] if len(found) == 1 and not coverage.layer.is_mixture else None


def _change(coverage: Coverage, earlier: Earlier) -> Change | None:
    now, then = coverage.map, earlier.map
    xy = convert(now.grid.positions(np.argwhere(now.surveyed)), coverage.log.plane, earlier.plane)
    shared = then.grid.holds(xy)
    shared[shared] = then.surveyed[then.grid.cells(xy[shared])]
    if not shared.any():
        return None
    both, xy = np.zeros(now.grid.shape, bool), xy[shared]
    both[now.surveyed] = shared

    phone_db, phone_std_db = _phone_shift(coverage, earlier)
    nearest = tuple(ndimage.distance_transform_edt(np.isnan(then.db), return_distances=False, return_indices=True))
    (db, std_db), heard = np.full((2, *both.shape), np.nan, np.float32), np.zeros_like(both)
    db[both], std_db[both] = (then.grid.interpolate(band[nearest], xy) for band in (then.db, then.std_db))
    heard[both] = then.heard[then.grid.cells(xy)]
    before = Map(now.grid, db + np.float32(phone_db or 0), std_db, heard, now.building, both)

    # A map's deviation is that of a new reading. Without the reading's fading, it is that of the mean level.
    common = phone_std_db**2 + _DRIFT_DB**2
    variance = np.full(both.shape, common)
    for drawn, fading_db in ((before, earlier.fading_db), (now, coverage.fit.fading_db)):
        variance += np.maximum(drawn.std_db**2 - fading_db**2, _LEAST_DB**2)
    change = np.where(heard | now.heard, now.db - before.db, 0 * db)  # two silences do not differ
    beyond = np.abs(change) > _Z * np.sqrt(variance)
    paired = coverage.measured & both
    apart_m = KDTree(then.grid.positions(np.argwhere(earlier.measured))).query(xy[paired[both]])[0]
    paired[paired] = apart_m <= max(coverage.fit.evidence.spacing_m, 0.71 * then.grid.cell_m)
    beyond[both] |= _shifted(now.grid, change, variance, paired, both, common)
    verdict = np.where(beyond, np.sign(change), 0).astype(int)
    threshold_db = coverage.criterion.threshold_db

    def flipped(failed: Map, passed: Map, way: int) -> Bool[np.ndarray, "height width"]:
        if threshold_db is None:
            return np.zeros_like(both)
        failing = both & ~failed.passes(threshold_db)
        turned = failing & passed.passes(threshold_db)

        def in_part(cells: np.ndarray, patches: np.ndarray) -> Bool[np.ndarray, "height width"]:
            label = ndimage.label(patches)[0]
            return patches & (np.bincount(label.ravel(), cells.ravel()) >= _SURE * np.bincount(label.ravel()))[label]

        sure = in_part(verdict == way, turned)
        return sure & in_part(sure, failing)  # a hole whose rim has moved is still the same hole

    closed = find_holes(before, threshold_db or 0.0, flipped(before, now, 1), None)
    opened = find_holes(now, threshold_db or 0.0, flipped(now, before, -1), coverage.fit.evidence)
    after = dataclasses.replace(now, surveyed=both)
    return Change(earlier.source, before, after, change, np.sqrt(variance), verdict, phone_db, closed, opened)


def _shifted(
    grid: Grid,
    change: Float[np.ndarray, "height width"],
    variance: Float[np.ndarray, "height width"],
    paired: np.ndarray,
    cells: np.ndarray,
    common: float,
) -> Bool[np.ndarray, "cells"]:
    """Which `cells` share in a change of their whole neighbourhood, which shows even if it is too small for one cell.

    Where both surveys measured (`paired`), shadowing cancels in the difference. The test is on the median change of
    the nearest blocks of such cells, and its noise is estimated from the differences between neighbouring blocks.
    `common` is the variance that all blocks share.
    """
    xy, side_m = grid.positions(np.argwhere(paired)), 2 * grid.cell_m
    while len(xy) and (block := squares(xy, side_m)).max() >= _BLOCKS:
        side_m *= 1.5
    if not len(xy) or block.max() < 2 * _NEAREST:
        return np.zeros(cells.sum(), bool)
    tree, db = KDTree(means(block, xy)), means(block, change[paired])
    # 1.48 median absolute differences estimate a standard deviation, without counting the rim of a real change.
    # One walk crosses many blocks, so a neighbourhood's blocks count as only two independent ones.
    block_db = 1.48 * np.median(np.abs(db[:, None] - db[tree.query(tree.data, range(2, 2 * _NEAREST))[1]])) / 2**0.5
    remote = np.maximum(variance[cells] - np.median(variance[paired]), 0)  # extra variance far from those blocks
    std_db = np.sqrt(block_db**2 / 2 + common + 0.03 * remote)
    shift = np.median(db[tree.query(grid.positions(np.argwhere(cells)), _NEAREST)[1]], axis=1)
    return (np.abs(shift) > _Z * std_db) & (change[cells] * np.sign(shift) > _Z * std_db / 2)


def _phone_shift(coverage: Coverage, earlier: Earlier) -> tuple[float | None, float]:
    """The offset from the earlier reference phone to today's, by the phones of both surveys; and its deviation."""
    offsets, then = coverage.offsets, {fold(name): db for name, db in earlier.offsets.items()}
    now = {fold(coverage.log.devices[index]): float(offsets.db[index]) for index in np.flatnonzero(offsets.known)}
    reference = fold(coverage.log.devices[offsets.reference])
    if then.get(reference) == 0 or not reference or "" in then:  # a log that names no phone is taken for the same
        return 0.0, 0.0
    shifts = [then[name] - db for name, db in (now | {reference: 0.0}).items() if name in then]
    return (float(np.mean(shifts)), _OFFSET_DB) if shifts else (None, _PHONES_DB)
