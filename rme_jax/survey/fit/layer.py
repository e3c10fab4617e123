"""The estimator of one network on one floor: each site's level and the best server's, at any position.

Everything is fitted when it is first asked for, so cost follows the question.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse
from scipy.spatial import KDTree

from rme_jax.survey.fit.censoring import as_read, capped, on_floor, step
from rme_jax.survey.fit.evidence import SCANS, SERVING, SINGLE, Evidence, heard_share, noise_floor
from rme_jax.survey.fit.field import Field, fit_field
from rme_jax.survey.fit.grid_model import GridModel, Joined
from rme_jax.survey.fit.priors import DEFAULT, Priors
from rme_jax.survey.places import clusters
from rme_jax.survey.read.sites import Listed

FEWEST = 3  # places; a transmitter heard at fewer has no map
_FEW_SITES = 8  # the grid model joins in for so many sites; among more, only those heard nearby compete for a place
_MARGIN_DB = 3.0  # handover hysteresis: a phone stays with its cell until another is this much stronger
OVERLAP_DB = 6.0  # a server within this of the best competes with it
_RULED_OUT = -np.log(20)  # a listed position is in doubt below these log odds,
_WELL_AWAY = 0.5  # if the estimated one is also this far from it, in radii of the site's readings
_FADE_DB = 10.0  # a signal that is lost within this of the weakest level has faded out


class Estimate(NamedTuple):
    """Levels at some points."""

    db: Float[np.ndarray, "points"]
    std_db: Float[np.ndarray, "points"]  # of a new reading
    heard: Bool[np.ndarray, "points"]  # if not, `db` is only known to be below what the receiver can report


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a fit is told beside the readings."""

    transmitters: pd.DataFrame  # as `Log` has them
    sensitivity_db: float = np.inf  # no service means a level below this
    power_law: bool = True
    model: GridModel | None = None
    priors: Priors = DEFAULT
    listed: Mapping[tuple[int, str], Listed] = dataclasses.field(default_factory=dict)  # by transmitter and site's name


@dataclasses.dataclass(frozen=True)
class Site:
    """One transmitter in one area. A PCI is used again, so its readings far apart are fitted apart."""

    layer: "LayerFit" = dataclasses.field(repr=False)
    name: str
    transmitter: int
    rows: Int[np.ndarray, "levels"]  # of the evidence
    mast: Float[np.ndarray, "2"] | None

    @property
    def xy(self) -> Float[np.ndarray, "levels 2"]:
        return self.layer.evidence.level_xy[self.rows]

    @property
    def db(self) -> Float[np.ndarray, "levels"]:
        return self.layer.evidence.db[self.rows]

    @property
    def listed(self) -> Listed | None:
        """Its row in the user's list of sites."""
        return self.layer.settings.listed.get((self.transmitter, self.name))

    @functools.cached_property
    def floor_db(self) -> float | None:
        """The receiver's noise floor, if readings sit on it."""
        return noise_floor(self.xy, self.db)

    @functools.cached_property
    def field(self) -> Field | Joined:
        """The fit to its own readings. For a layer's only site, places with no service are censored readings too."""
        evidence, settings, xy = self.layer.evidence, self.layer.settings, self.xy
        db, censored = on_floor(self.db, self.floor_db)
        if len(self.layer.sites) == 1 and (silent := np.isnan(evidence.best_db)).any():
            own = ~silent[evidence.place[self.rows]]
            xy, db = np.vstack([xy[own], evidence.xy[silent]]), np.append(db[own], [evidence.weakest_db] * silent.sum())
            censored = np.append(censored[own], [True] * silent.sum())
        fit = functools.partial(
            fit_field, priors=settings.priors, one_source=settings.power_law, mast=self.mast, listed=self.listed
        )
        if settings.model is None or not any(site is self for site in self.layer.largest(_FEW_SITES)):
            return fit(xy, db, censored)
        same = (site for site in self.layer.whole if (site.transmitter, site.name) == (self.transmitter, self.name))
        whole = next((site.field for site in same), None)
        return settings.model.join(fit, xy, db, censored, self.mast, len(self.layer.sites) == 1, whole)

    @property
    def closed_form(self) -> Field:
        """Its field without the grid model's opinion."""
        return self.field.field if isinstance(self.field, Joined) else self.field

    @property
    def misplaced(self) -> bool:
        """Whether the readings all but rule out its listed position, in favour of one well away from it."""
        if self.listed is None or (law := self.closed_form.shadowing.law) is None:
            return False
        apart = np.linalg.norm(law.position - self.listed.xy) / self.closed_form.shadowing.radius_m
        return bool(law.listed_odds < _RULED_OUT and apart > _WELL_AWAY)

    @functools.cached_property
    def _heard(self) -> Bool[np.ndarray, "places"]:
        return np.bincount(self.layer.evidence.place[self.rows], minlength=len(self.layer.evidence.xy)) > 0

    @functools.cached_property
    def _lost_by(self) -> str | None:
        """Why the log lacks it at other places, judged by its levels at the edge of the area where it was heard.

        "fading": it fell to the receiver's sensitivity. "others": stronger transmitters took its place. None: it was
        lost at any level, as when its walk ended, so its absence says nothing.
        """
        evidence = self.layer.evidence
        lacking = np.flatnonzero(~self._heard & np.isfinite(evidence.best_db))
        if not len(lacking) or self.floor_db is not None or evidence.kind == SINGLE:
            return None
        lacking = lacking[:: len(lacking) // 2000 + 1]
        distance_m, rim = KDTree(self.xy).query(evidence.xy[lacking])
        near = np.argsort(distance_m)[: max(len(lacking) // 4, 4)][: len(self.rows)]
        if evidence.several and np.quantile(self.db[rim[near]], 0.75) < evidence.weakest_db + _FADE_DB:
            return "fading"
        stronger = self.db[rim[near]] > evidence.best_db[lacking[near]] + 2 * _MARGIN_DB
        return "others" if evidence.kind == SERVING or (evidence.complete and stronger.mean() < 0.15) else None

    def predict(self, xy: Float[np.ndarray, "points 2"]) -> Estimate:
        """Its level, truncated from above where the log shows that it was not heard."""
        layer, (db, variance, heard) = self.layer, as_read(*self.field.predict(xy), self.floor_db)
        if self._lost_by:
            # Scans miss a beacon now and then, so only a whole neighbourhood that lacks it counts. And that says little
            # of a gap in the survey, unless the site's own readings are much farther still.
            share, away_m = heard_share(layer.evidence, self._heard, xy, misses=True)
            close = 2 - away_m / (4 * layer.evidence.spacing_m + 1e-6)
            remote = 2 - 4 * away_m / (KDTree(self.xy).query(xy)[0] + 1e-6)
            absent = (1 - step(share / 0.2)) * step(np.maximum(close, remote))
            if (where := absent > 0).any():
                fades = self._lost_by == "fading"
                ceiling = _MARGIN_DB + (layer.evidence.weakest_db if fades else layer.envelope.predict(xy[where])[0])
                db[where], variance[where] = capped(absent[where], db[where], variance[where], ceiling)
                heard &= ~(fades & (absent > 0.5))
        return layer.with_no_service(xy, db, variance, heard)


@dataclasses.dataclass(frozen=True)
class LayerFit:
    """`groups` has the name and the rows of each site."""

    evidence: Evidence
    settings: Settings
    groups: Sequence[tuple[str, np.ndarray]]
    whole: Sequence[Site] = ()  # the sites of the fit that `only` cut this one from

    @functools.cached_property
    def sites(self) -> list[Site]:
        """In the order of the groups."""
        masts, sites = self.settings.transmitters[["x", "y"]].to_numpy(), []
        for (name, rows), number in zip(self.groups, self.transmitters.tolist(), strict=True):
            mast = masts[number] if np.isfinite(masts[number]).all() else None
            if mast is not None:  # where one id stands for several sites, its position is that of the nearest
                own = np.flatnonzero(self.evidence.transmitter == number)
                mast = mast if own[np.hypot(*(self.evidence.level_xy[own] - mast).T).argmin()] in rows else None
            sites.append(Site(self, name, number, rows, mast))
        return sites

    @functools.cached_property
    def transmitters(self) -> Int[np.ndarray, "sites"]:
        """That of each site."""
        return self.evidence.transmitter[[rows[0] for _, rows in self.groups]]

    def largest(self, count: int) -> list[Site]:
        """The sites that were heard at most places."""
        return [self.sites[index] for index in self.by_size[:count]]

    @functools.cached_property
    def by_size(self) -> list[int]:
        """Indices of the sites, those heard at most places first."""
        return sorted(range(len(self.groups)), key=lambda index: -len(self.groups[index][1]))

    def only(self, kept: Bool[np.ndarray, "places"]) -> "LayerFit":
        """The same estimator, shown only some places. Sites that lose all theirs are gone."""
        rows = kept[self.evidence.place]
        renumbered = rows.cumsum() - 1
        groups = [(name, renumbered[own[rows[own]]]) for name, own in self.groups if rows[own].any()]
        return LayerFit(self.evidence.only(kept), self.settings, groups, self.sites)

    @functools.cached_property
    def envelope(self) -> Field:
        """The strongest level, fitted to the strongest readings, whoever sent them."""
        evidence, silent = self.evidence, np.isnan(self.evidence.best_db)
        ceiling = float(np.quantile(evidence.best_db[~silent], 0.005))
        db, censored = on_floor(np.where(silent, ceiling, evidence.best_db), self._floor_db)
        one_source = self.settings.power_law and len(self.sites) <= _FEW_SITES
        return fit_field(evidence.xy, db, silent | censored, self.settings.priors, one_source=one_source)

    @functools.cached_property
    def _floor_db(self) -> float | None:
        heard = np.isfinite(self.evidence.best_db)
        return noise_floor(self.evidence.xy[heard], self.evidence.best_db[heard])

    @functools.cached_property
    def has_envelope(self) -> bool:
        """Whether the strongest reading at each place is the best server's level.

        It is not if the sites have different noise floors, as the highest floor would hide weaker signals.
        """
        floors = [site.floor_db for site in self.largest(_FEW_SITES) if site.floor_db is not None]
        return self.evidence.kind == SERVING or (
            self.evidence.kind == SCANS and (len(floors) < 2 or max(floors) - min(floors) < 2)
        )

    @property
    def fading_db(self) -> float:
        """The standard deviation of small-scale fading: how far one reading scatters about the local mean."""
        fields = [self.envelope] if self.has_envelope else [site.closed_form for site in self.largest(_FEW_SITES)]
        return float(np.sqrt(np.median([field.sill * field.fading for field in fields])))

    def best(self, xy: Float[np.ndarray, "points 2"]) -> Estimate:
        """The best server's level."""
        if not self.has_envelope:
            return self.strongest(xy)
        return self.with_no_service(xy, *as_read(*self.envelope.predict(xy), self._floor_db))

    def servers(self, xy: Float[np.ndarray, "points 2"]) -> tuple[Int[np.ndarray, "points"], Int[np.ndarray, "points"]]:
        """The best server's index in `sites`, or -1 if it was heard too rarely; and how many are within `OVERLAP_DB`.

        A site's level is predicted only at points where it has a rival.
        """
        everyone = range(len(self.sites))
        contenders, leaders = (
            self._contenders(xy, everyone, OVERLAP_DB + _MARGIN_DB),
            dict(self._contenders(xy, everyone)),
        )
        point = np.concatenate([np.zeros(0, int), *(points for _, points in contenders)])
        rivals, levels = np.bincount(point, minlength=len(xy)), [np.zeros(0)]
        best, server = np.full(len(xy), -np.inf), np.zeros(len(xy), int)
        for index, points in contenders:
            db, heard, contested = np.zeros(len(points)), np.ones(len(points), bool), rivals[points] > 1
            if contested.any():
                db[contested], _, heard[contested] = self.sites[index].predict(xy[points[contested]])
            better = (db > best[points]) & np.isin(points, leaders.get(index, []))
            best[points[better]], server[points[better]] = db[better], index
            levels.append(np.where(heard, db, -np.inf))
        overlap = np.bincount(point[np.concatenate(levels) > best[point] - OVERLAP_DB], minlength=len(xy))
        evidence, rows = self.evidence, np.concatenate([site.rows for site in self.sites])
        if self.has_envelope and len(rows) < len(evidence.db):
            strongest = np.full((2, len(evidence.xy)), -np.inf)  # of all transmitters, and of those with a site
            np.maximum.at(strongest[0], evidence.place, evidence.db)
            np.maximum.at(strongest[1], evidence.place[rows], evidence.db[rows])
            server[(strongest[0] > strongest[1])[evidence.tree.query(xy)[1]]] = -1
        return server, np.maximum(overlap, 1)

    def strongest(self, xy: Float[np.ndarray, "points 2"], among: Sequence[int] | None = None) -> Estimate:
        """The level of the strongest of some sites, or of all."""
        db, std_db = np.full((2, len(xy)), np.nan)
        best = Estimate(db, std_db, np.zeros(len(xy), bool))
        for index, points in self._contenders(xy, range(len(self.sites)) if among is None else among):
            own = self.sites[index].predict(xy[points])
            better = ~(own.db <= best.db[points])
            for target, values in zip(best, own, strict=True):
                target[points[better]] = values[better]
        return best

    def _contenders(self, xy: np.ndarray, among: Sequence[int], within_db: float = 0) -> list[tuple[int, np.ndarray]]:
        """Each site that may be the strongest somewhere, or `within_db` of it, with those points."""
        evidence, owners = self.evidence, [self.sites[index].transmitter for index in among]
        if (
            len(among) == 1
            or not len(xy)
            or (len(among) <= _FEW_SITES and not evidence.complete and len(set(owners)) == len(owners))
        ):
            return [(index, np.arange(len(xy))) for index in among]
        rows = np.concatenate([self.sites[index].rows for index in among])
        levels = pd.DataFrame(
            {
                "site": np.repeat(among, [len(self.sites[index].rows) for index in among]),
                "place": evidence.place[rows],
                "db": evidence.db[rows],
            }
        )
        levels = levels.sort_values("db", ascending=False, kind="stable")
        ranked = levels.groupby("place").db
        leaders = levels[
            (ranked.cumcount() < (1 if evidence.complete else 2)) | (levels.db > ranked.transform("max") - within_db)
        ]
        places = leaders.place.unique()
        count = min(len(places), 4 if evidence.complete else 32)
        near = places[KDTree(evidence.xy[places]).query(xy, range(1, count + 1))[1]]
        at_place = _incidence(leaders.place.to_numpy(), leaders.site.to_numpy(), (len(evidence.xy), len(self.sites)))
        reach = (
            _incidence(np.repeat(np.arange(len(xy)), count), near.ravel(), (len(xy), len(evidence.xy))) @ at_place
        ).tocsc()
        return [
            (index, points) for index, points in enumerate(np.split(reach.indices, reach.indptr[1:-1])) if len(points)
        ]

    def with_no_service(self, xy: np.ndarray, db: np.ndarray, variance: np.ndarray, heard: np.ndarray) -> Estimate:
        """Levels truncated from above where the nearby fixes had no service."""
        if (silent := np.isnan(self.evidence.best_db)).any():
            deaf = 1 - step((heard_share(self.evidence, ~silent, xy, misses=False)[0] - 0.3) / 0.4)
            db, variance = capped(deaf, db, variance, min(self.evidence.weakest_db, self.settings.sensitivity_db))
            heard = heard & (deaf <= 0.5)
        return Estimate(db, np.sqrt(variance), heard)


def _incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def find_sites(evidence: Evidence, transmitters: pd.DataFrame, fewest: int = FEWEST) -> list[tuple[str, np.ndarray]]:
    """The name and the rows of each site that was heard at enough places."""
    numbers, starts = np.unique(evidence.transmitter, return_index=True)
    titles, unique, groups = transmitters.title.to_numpy(), transmitters["unique"].to_numpy(), []
    nameless = transmitters.nameless.to_numpy()
    for number, rows in zip(numbers, np.split(np.arange(len(evidence.db)), starts[1:]), strict=True):
        cluster = np.zeros(len(rows), int) if unique[number] else clusters(evidence.level_xy[rows])
        parts = [part for index in range(cluster.max() + 1) if len(part := rows[cluster == index]) >= fewest]
        parts = [] if nameless[number] else parts
        for index, part in enumerate(parts, 1):
            groups.append((", ".join(filter(None, [titles[number], f"site {index}" * (len(parts) > 1)])), part))
    return groups
