"""Readings merged in squares, and what a log's silence says: which kind of log is it?"""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from rme_jax.survey.places import means, spacing_m, squares

SINGLE, SERVING, SCANS, WALKS = "single", "serving", "scans", "walks"
_MAX_PLACES = 50_000  # with more squares than this, they grow
_SEVERAL = 0.15  # a log of scans has several transmitters at more than this share of its fixes
_HIGHEST_FLOOR_DB = -70.0  # no receiver's noise floor is higher
_HANDOVER_DB = 6.0  # neighbouring places of one best-server map rarely differ by more, fading aside


@dataclasses.dataclass(frozen=True)
class Evidence:
    """One layer's places, and each transmitter's mean level at those where it was heard, sorted by transmitter."""

    xy: Float[np.ndarray, "places 2"]
    best_db: Float[np.ndarray, "places"]  # the strongest level; NaN where nothing was heard
    square_m: float
    transmitter: Int[np.ndarray, "levels"]
    place: Int[np.ndarray, "levels"]
    level_xy: Float[np.ndarray, "levels 2"]
    db: Float[np.ndarray, "levels"]
    readings: Int[np.ndarray, "levels"]
    kind: str
    several: bool  # whether one fix often has several transmitters

    @functools.cached_property
    def tree(self) -> KDTree:
        """Of the places."""
        return KDTree(self.xy)

    @functools.cached_property
    def spacing_m(self) -> float:
        """The usual distance from a place to the next."""
        return spacing_m(self.tree, 500)

    @functools.cached_property
    def weakest_db(self) -> float:
        """About the least that the receiver reports."""
        return float(np.quantile(self.db, 0.005))

    @property
    def complete(self) -> bool:
        """Whether the strongest level at a place is the best server's."""
        return self.kind != WALKS

    def only(self, kept: Bool[np.ndarray, "places"]) -> "Evidence":
        """What some of the places say."""
        rows = kept[self.place]
        levels = {name: getattr(self, name)[rows] for name in ("transmitter", "level_xy", "db", "readings")}
        place = (kept.cumsum() - 1)[self.place[rows]]
        return dataclasses.replace(self, xy=self.xy[kept], best_db=self.best_db[kept], place=place, **levels)


def gather(
    xy: Float[np.ndarray, "readings 2"],
    db: Float[np.ndarray, "readings"],
    transmitter: Int[np.ndarray, "readings"],
    square_m: float,
    kind: str | None = None,
) -> Evidence:
    """Average in squares, which evens out fading. `db` is NaN where nothing was heard. `kind` is found unless given."""
    while (place := squares(xy, square_m)).max() >= _MAX_PLACES:
        square_m *= 2
    heard = np.isfinite(db)
    places, silent = means(place, xy), np.bincount(place, ~heard) > np.bincount(place, heard)
    xy, db, transmitter, place = xy[heard], db[heard], transmitter[heard], place[heard]
    keys, level = np.unique(transmitter * len(places) + place, return_inverse=True)
    (whose, where), level_db = np.divmod(keys, len(places)), means(level, db)

    best_db = np.full(len(places), -np.inf)
    np.maximum.at(best_db, where, level_db)
    several = _several_at_once(xy, transmitter)
    if whose[0] == whose[-1]:
        kind = SINGLE
    elif kind is None:
        kind = WALKS if _has_gaps(places, best_db, whose, where, level_db, several) else SCANS if several else SERVING
    if kind == SERVING:  # the larger of two means would be too hopeful where the phone changed cells
        best_db = np.bincount(place, db, len(places)) / np.maximum(np.bincount(place, minlength=len(places)), 1)
    best_db[silent] = np.nan
    return Evidence(
        places, best_db, square_m, whose, where, means(level, xy), level_db, np.bincount(level), kind, several
    )


def _several_at_once(xy: Float[np.ndarray, "readings 2"], transmitter: Int[np.ndarray, "readings"]) -> bool:
    """Whether one fix often has several transmitters."""
    fix = np.unique(xy @ [1, 1j], return_inverse=True)[1]
    heard = np.bincount(np.unique(transmitter * len(fix) + fix) % len(fix))
    return bool(np.mean(heard > 1) > _SEVERAL)


def _has_gaps(
    xy: np.ndarray, best_db: np.ndarray, whose: np.ndarray, where: np.ndarray, db: np.ndarray, several: bool
) -> bool:
    """Whether the strongest transmitter often goes unlogged, as when each was walked by itself.

    A best server's level is continuous. So compare how the strongest level steps between nearby places that share the
    strongest transmitter, and between those that do not.
    """
    heard = np.flatnonzero(np.isfinite(best_db))
    if len(heard) < 8:
        return False
    top = db == best_db[where]
    server = np.zeros(len(xy), int)
    server[where[top]] = whose[top]
    # Thinned, or else a place's neighbours would all be of its own walk.
    heard = np.random.default_rng(0).permutation(heard)[: max(min(len(heard) // 4, 256), 64)]
    here, there = heard[:, None], heard[KDTree(xy[heard]).query(xy[heard], range(2, 6))[1]]
    step = np.abs(best_db[here] - best_db[there])
    stronger, weaker = np.where(best_db[here] > best_db[there], [here + 0 * there, there], [there, here + 0 * there])
    lost = ~np.isin(server[stronger] * len(xy) + weaker, whose * len(xy) + where)
    usual = np.quantile(step[~lost], 0.9) if (~lost).sum() >= 8 else 0.0
    jumps = step > max(usual, _HANDOVER_DB)
    # Walks along one street also show as levels far apart within one square.
    low = np.full(len(xy), np.inf)
    np.minimum.at(low, where, db)
    clashes = 0.0 if several else np.mean((best_db - low)[heard] > max(usual, _HANDOVER_DB))
    return bool((lost & jumps).mean() - 0.15 * lost.mean() > 0.08 or clashes > 0.1)


def kind_by_route(xy: Float[np.ndarray, "readings 2"], transmitter: Int[np.ndarray, "readings"]) -> str | None:
    """What the order of the rows says, if they follow a route with one reading at each fix.

    A stretch is a run of rows of one transmitter. At a handover one stretch begins where another ends (a joint), and
    the two seldom cover the same ground. Separate walks have one stretch each, and no joints.
    """
    step, changes = np.hypot(*np.diff(xy, axis=0).T), np.diff(transmitter) != 0
    count, several = len(np.unique(transmitter)), _several_at_once(xy, transmitter)
    if len(xy) < 20 or several or not (step > 0).any() or changes.mean() > 0.3:
        return None
    reach_m = 4 * np.quantile(step[step > 0], 0.75)
    if reach_m > np.sqrt(xy.var(axis=0).sum()):
        return None
    if (changes & (step <= reach_m)).sum() >= 2 * count:  # the phone went back and forth between cells
        return SERVING
    ends = np.flatnonzero(np.append(changes | (step > reach_m), True))
    starts = np.append(0, ends[:-1] + 1)
    distance, following = KDTree(xy[starts]).query(xy[ends], range(1, min(len(starts), 4) + 1))
    joints = ((distance <= reach_m) & (transmitter[starts][following] != transmitter[ends, None])).any(axis=1)
    if not joints.any() and changes.sum() < 2 * count:
        return WALKS
    tried = np.arange(0, len(xy), len(xy) // 2000 + 1)
    distance, near = KDTree(xy).query(xy[tried], 8)
    shared = ((distance <= reach_m / 2) & (transmitter[near] != transmitter[tried, None])).any(axis=1)
    return SERVING if 3 * joints.sum() >= len(joints) and shared.mean() < 0.4 else None


def noise_floor(xy: Float[np.ndarray, "places 2"], db: Float[np.ndarray, "places"]) -> float | None:
    """The level on which a receiver's weakest readings pile up sharply, if they do.

    A parked phone also repeats one level, so the pile must be spread over the survey, or be its very lowest level.
    """
    levels = np.sort(db)
    within = np.searchsorted(levels, levels + 2) - np.arange(len(db))
    start = int(within[: len(db) // 10 + 1].argmax())
    piled = int(within[start])
    if piled < max(8, 0.15 * len(db)) or start > piled / 3:
        return None
    floor = float(np.median(levels[start : start + piled]))
    sharp = np.searchsorted(levels, levels[start] + 8) - start - piled < 0.8 * piled and levels[-3] > floor + 6
    moved = floor == levels[0] or xy[db < floor + 1].var(axis=0).sum() > xy.var(axis=0).sum() / 10
    return floor if sharp and moved and floor < _HIGHEST_FLOOR_DB else None


def heard_share(
    evidence: Evidence, heard: Bool[np.ndarray, "places"], xy: Float[np.ndarray, "points 2"], misses: bool
) -> tuple[Float[np.ndarray, "points"], Float[np.ndarray, "points"]]:
    """How much of the evidence round each point says "heard", and how far away the nearest place is.

    The weights are inverse distances that vanish at the seventh nearest place, so the share is smooth. If a scan can
    miss a transmitter by chance (`misses`), a place does not outweigh its neighbours even at its own position.
    """
    count = min(7, len(heard))
    distance, nearest = evidence.tree.query(xy, range(1, count + 1))
    soft = distance + 1e-6 + misses * distance[:, -1:]
    weight = 1 / soft - (count == 7) / soft[:, -1:] + 1e-12
    return (weight * heard[nearest]).sum(axis=1) / weight.sum(axis=1), distance[:, 0]
