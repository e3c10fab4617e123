"""Fit a survey of fingerprints, place scans with it, and keep it in a file."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyproj
from jaxtyping import Float, Int
from scipy.special import logsumexp, softmax

from rme_jax.errors import InputError
from rme_jax.files import StrPath, atomic_write, migrate, open_npz
from rme_jax.survey.positioning.floors import fit_floors, floor_log_odds
from rme_jax.survey.positioning.radio_maps import FloorMaps, fit_maps, log_likelihood
from rme_jax.survey.positioning.scans import Survey

FORMAT_VERSION = 1
_NETWORK_WEIGHT = 0.15  # of the network's log odds of a floor, beside the radio maps' evidence
_CANDIDATES = 8  # floors tried for a scan, so that its cost does not grow with the site
_RADIUS = 1.7  # holds 90% of errors, in units of the posterior's spread
_WORK = 4_000_000  # readings times spots held at once


class Placed(NamedTuple):
    """Where scans were taken. A scan that hears no known access point has empty names and NaN."""

    floor: np.ndarray  # (building, floor) as text
    xy: Float[np.ndarray, "scans 2"]  # in the survey's coordinates
    radius_m: Float[np.ndarray, "scans"]  # the true place is this close about 9 times in 10
    floor_probability: Float[np.ndarray, "scans"]
    heard: Int[np.ndarray, "scans"]  # known access points


@dataclasses.dataclass(frozen=True)
class Locator:
    """A fitted survey."""

    access_points: np.ndarray  # names
    floors: np.ndarray  # (building, floor) as text
    weakest_db: Float[np.ndarray, ""]  # strengths count from here
    filler_db: Float[np.ndarray, ""]
    origin: Float[np.ndarray, "2"]
    unit_m: Float[np.ndarray, "2"]  # metres in one unit of x and of y
    maps: tuple[FloorMaps, ...]
    network: dict[str, np.ndarray]  # empty if there is one floor

    @classmethod
    def fit(cls, survey: Survey) -> "Locator":
        """Train the floor network and estimate every access point's radio map on every floor."""
        # Sorted and without repeats, so that neither the order of the rows nor a log saved twice changes the fit.
        floors, floor = np.unique(survey.floor, axis=0, return_inverse=True)
        scans = zip(floor.ravel().tolist(), map(bytes, survey.xy), map(bytes, survey.db), strict=True)
        rows = [row for _, row in sorted({scan: row for row, scan in enumerate(scans)}.items())]
        db, xy, floor = survey.db[rows], survey.xy[rows], floor.ravel()[rows]

        weakest_db = np.array(np.quantile(db[np.isfinite(db)], 0.001) - 1, np.float32)
        origin = np.round(np.median(xy, axis=0), 5 if survey.degrees else 0)
        unit_m = _metres_per_degree(*origin) if survey.degrees else np.ones(2)
        strength, xy_m = db - weakest_db, (xy - origin) * unit_m
        maps = tuple(fit_maps(xy_m[floor == index], strength[floor == index]) for index in range(len(floors)))
        network = fit_floors(strength, floor, floors) if len(floors) > 1 else {}
        return cls(survey.access_points, floors, weakest_db, np.array(survey.filler_db), origin, unit_m, maps, network)

    def place(self, db: Float[np.ndarray, "scans points"]) -> Placed:
        """Place scans: levels in dBm in the order of `access_points`, NaN where not heard."""
        if db.shape[1:] != self.access_points.shape:
            count = len(self.access_points)
            raise InputError(f"scans must have a level for each of the {count} access_points, not shape {db.shape}")
        strength, heard = (db - self.weakest_db).astype(np.float32), np.isfinite(db).sum(axis=1)
        odds = floor_log_odds(self.network, strength, self.floors) if self.network else np.zeros((len(db), 1))
        tried = np.argsort(np.argsort(-odds, axis=1), axis=1) < _CANDIDATES

        evidence = np.full(odds.shape, -np.inf)
        mean_m, variance = np.zeros((*odds.shape, 2)), np.zeros(odds.shape)
        for floor, maps in enumerate(self.maps):
            scans = np.flatnonzero(tried[:, floor])
            chunk = np.cumsum(heard[scans] + 1) * len(maps.xy_m) // _WORK
            for rows in np.split(scans, np.flatnonzero(np.diff(chunk)) + 1) if len(scans) else ():
                likelihood = log_likelihood(maps, strength[rows]).astype(float)
                evidence[rows, floor] = logsumexp(likelihood, axis=1)
                posterior = np.exp(likelihood - evidence[rows, floor, None])
                mean_m[rows, floor] = posterior @ maps.xy_m
                spread = posterior @ np.sum(maps.xy_m**2, axis=1) - np.sum(mean_m[rows, floor] ** 2, axis=1)
                variance[rows, floor] = spread + maps.spacing_m**2

        chance = softmax(evidence + _NETWORK_WEIGHT * odds, axis=1)
        best = chance.argmax(axis=1)
        # Floors of one building lie above each other, so the position is averaged over them.
        weight = chance * (self.floors[best, :1] == self.floors[:, 0])
        xy_m = np.einsum("sf,sfd->sd", weight / weight.sum(axis=1, keepdims=True), mean_m)
        radius_m = _RADIUS * np.sqrt(np.sum(chance * (variance + np.sum((mean_m - xy_m[:, None]) ** 2, -1)), axis=1))
        known = np.where(heard > 0, 1.0, np.nan)
        names = np.where(heard[:, None] > 0, self.floors[best], "")
        xy = (xy_m / self.unit_m + self.origin) * known[:, None]
        return Placed(names, xy, radius_m * known, chance.max(axis=1) * known, heard)

    def save(self, path: StrPath) -> None:
        """Keep the fit as plain arrays in one .npz file."""
        arrays = {name: array for name, array in vars(self).items() if isinstance(array, np.ndarray)}
        arrays |= {f"network/{name}": array for name, array in self.network.items()}
        for floor, maps in enumerate(self.maps):
            arrays |= {f"maps/{floor}/{name}": array for name, array in maps._asdict().items()}
        with atomic_write(path) as draft, draft.open("wb") as file:
            np.savez(file, allow_pickle=False, locator_version=FORMAT_VERSION, **arrays)

    @classmethod
    def load(cls, path: StrPath) -> "Locator":
        """Read a fit that `save` kept."""
        with open_npz(path, "a fit kept by `rme locate --save`") as stored:
            kept = migrate(stored, int(stored["locator_version"]), [])
            plain = {field.name: kept[field.name] for field in dataclasses.fields(cls)[:-2]}
            maps = tuple(
                FloorMaps(*(kept[f"maps/{floor}/{name}"] for name in FloorMaps._fields))
                for floor in range(len(plain["floors"]))
            )
            network = {name.removeprefix("network/"): kept[name] for name in kept if "network/" in name}
            return cls(**plain, maps=maps, network=network)


def _metres_per_degree(longitude: float, latitude: float) -> Float[np.ndarray, "2"]:
    step, earth = 1e-4, pyproj.Geod(ellps="WGS84")
    ends = [(longitude + step, latitude), (longitude, latitude - np.copysign(step, latitude))]
    return np.array([earth.inv(longitude, latitude, *end)[2] for end in ends]) / step
