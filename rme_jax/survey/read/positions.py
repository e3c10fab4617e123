"""Positions in a user's table, and the plane in metres that all work is done in."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pyproj
from affine import Affine
from jaxtyping import Bool, Float

from rme_jax.errors import InputError
from rme_jax.survey.read.flags import Doubts, Flags
from rme_jax.survey.read.names import Name, words_of
from rme_jax.survey.read.tables import Table, listed

WGS84 = pyproj.CRS.from_epsg(4326)
LOCAL = pyproj.CRS.from_epsg(3857)  # rasterio resamples only between named systems; this stands for a local one
SWAPPED = "latitude and longitude seem to be swapped"
_ANTARCTIC = -60.0
_HEMISPHERES = ((("e", "east"), ("w", "west")), (("n", "north"), ("s", "south")))
# Words that mark a position as that of the link's fixed end, as in "gateway lat".
_FIXED_END = {"tx", "transmitter", "sender", "gateway", "base", "cell", "site", "bs", "station", "tower", "mast", "ap"}


def parse_crs(name: str) -> pyproj.CRS:
    """The reference system that `--crs` names."""
    try:
        crs = pyproj.CRS.from_user_input(name)
    except pyproj.exceptions.CRSError as error:
        raise InputError(f"--crs={name} is not a known reference system: give one such as EPSG:32617") from error
    if not (crs.is_projected or crs.is_geographic):
        raise InputError(f"--crs={name} is neither a projection nor latitude and longitude")
    return crs


def convert(
    xy: Float[np.ndarray, "points 2"], source: pyproj.CRS | None, target: pyproj.CRS | None
) -> Float[np.ndarray, "points 2"]:
    """Reproject (east, north) pairs. None is a local plane, which is left as it is."""
    if source is None or target is None or source == target:
        return xy
    return np.column_stack(_transformer(source, target).transform(*(xy.T.tolist() if len(xy) == 1 else xy.T)))


def moved(transform: Affine, xy: Float[np.ndarray, "points 2"]) -> Float[np.ndarray, "points 2"]:
    """Points under an affine map."""
    matrix = np.array(transform).reshape(3, 3)
    return xy @ matrix[:2, :2].T + matrix[:2, 2]


@functools.lru_cache(maxsize=32)
def _transformer(source: pyproj.CRS, target: pyproj.CRS) -> pyproj.Transformer:
    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@dataclasses.dataclass(frozen=True)
class Positions:
    """The two position columns of a table, east first."""

    columns: tuple[str, str]
    values: Float[np.ndarray, "rows 2"]
    crs: pyproj.CRS | None  # None: metres on a local plane

    @classmethod
    def read(cls, table: Table, columns: tuple[str, str], crs: pyproj.CRS | None) -> "Positions":
        """The values of these columns. Degrees may have their hemisphere in the next column, as NMEA writes them."""
        values = np.column_stack([table.numbers(column)[0] for column in columns])
        for axis, (column, (plus, minus)) in enumerate(zip(columns, _HEMISPHERES, strict=True)):
            beside = [*table.columns, columns[0]][table.columns.index(column) + 1]
            if crs and crs.is_geographic and beside not in columns and table.columns.count(beside) == 1:
                labels = table.labels(beside)
                said = np.append(labels.categories.str.casefold(), "")
                fixes = labels.codes[labels.notna() & (np.abs(values[:, axis]) > 0)]
                if np.isin(said, [*plus, *minus])[fixes].sum() > 0.9 * len(fixes):  # or else it may be a heading
                    negative = np.isin(said, minus)[labels.codes]
                    values[negative, axis] = -np.abs(values[negative, axis])
        return cls(columns, values, crs)

    @property
    def in_degrees(self) -> bool:
        """Whether these are longitude and latitude."""
        return self.crs is not None and self.crs.is_geographic

    def faults(self) -> dict[str, Bool[np.ndarray, "rows"]]:
        """The rows that have no usable position, by reason."""
        return {
            "no position": np.isnan(self.values).any(axis=1),
            "position at (0, 0)": (np.abs(self.values) < 1e-6).all(axis=1) & (self.crs is not None),
            "impossible position": (np.abs(self.values) > ([360, 90] if self.in_degrees else 1e8)).any(axis=1),
        }

    def usable(self) -> Bool[np.ndarray, "rows"]:
        """The rows with no fault."""
        return ~np.any(list(self.faults().values()), axis=0)

    def on(self, plane: pyproj.CRS | None) -> Float[np.ndarray, "rows 2"]:
        """Metres on a plane, NaN where there is a fault."""
        xy, usable = np.full(self.values.shape, np.nan), self.usable()
        if usable.any():
            xy[usable] = convert(self.values[usable], self.crs, plane)
        return xy

    def plane(self) -> pyproj.CRS | None:
        """The table's own system if it measures true metres here, or else the UTM zone."""
        if self.crs is None:
            return None
        values = self.values[self.usable()]
        middle = np.quantile(values, 0.5, axis=0, method="lower", keepdims=True)
        longitude, latitude = convert(middle, self.crs, WGS84)[0]
        if not np.isfinite(latitude):
            raise InputError(
                f"columns {self.columns[0]!r} and {self.columns[1]!r} are not positions in {self.crs.name}"
            )
        if self.crs.is_projected and self.crs.axis_info[0].unit_conversion_factor == 1:
            scale = pyproj.Proj(self.crs).get_factors(longitude, latitude)
            if abs(scale.meridional_scale - 1) < 0.01 and abs(scale.parallel_scale - 1) < 0.01:
                return self.crs
        return pyproj.CRS.from_epsg((32601 if latitude >= 0 else 32701) + int((longitude + 180) // 6 % 60))


def find_positions(
    table: Table,
    names: Sequence[Name],
    flags: Flags,
    crs: pyproj.CRS | None,
    doubts: Doubts,
    metres_first: bool = False,
) -> tuple[Positions | None, Positions | None]:
    """Where each row was measured, and where its transmitter stands if the log says. `crs` is that of x and y."""
    if (flags.latitude or flags.longitude) and (flags.x or flags.y):
        raise InputError("give either --latitude and --longitude, or --x and --y")
    kinds = [(("longitude", "latitude"), crs if crs is not None and crs.is_geographic else WGS84), (("x", "y"), crs)]
    pairs = {
        name: pair
        for kind in (kinds[::-1] if metres_first else kinds)
        for name, pair in _pairs(table, names, *kind).items()
    }
    moving = _moving(pairs) or ([] if table.headed else _by_values(table))
    for roles, system in kinds:
        if any(named := [flags.columns(table, role) for role in roles]):
            usual = [[name.column for name in names if name.role == role and name.plain] for role in roles]
            columns = [(own or found or [""])[0] for own, found in zip(named, usual, strict=True)]
            if columns[0] == columns[1]:
                raise InputError(f"column {columns[0]!r} cannot hold both coordinates")
            moving = [Positions.read(table, (columns[0], columns[1]), system)] if columns[0] and columns[1] else []
    if len(moving) == 1:
        fixed = [pair for name, pair in pairs.items() if name.rest & _FIXED_END and not name.numbers]
        fixed = [
            pair
            for pair in fixed
            if pair.columns != moving[0].columns and (pair.crs is None) == (moving[0].crs is None)
        ]
        return moving[0], next(iter(fixed), None)
    choices = " or ".join(repr(" and ".join(pair.columns[::-1])) for pair in moving)
    flags_to_use = "--latitude and --longitude, or with --x and --y"
    doubts.append(f"the position may be {choices}: choose with {flags_to_use}" if moving else _missing(table, names))
    return None, None


def _pairs(table: Table, names: Sequence[Name], roles: Sequence[str], crs: pyproj.CRS | None) -> dict[Name, Positions]:
    """Each east column with the north column whose name is most like its own, the shortest names first."""
    easts, norths = ([name for name in names if name.role == role] for role in roles)
    pairs = {}
    for east in sorted(easts, key=lambda name: len(name.column))[:50]:
        alike = [name for name in norths if name.group == east.group]
        if alike:
            north = min(alike, key=lambda name: len(set(words_of(name.column)) ^ set(words_of(east.column))))
            columns = east.column, north.column
            filled = all(np.isfinite(table.parse(column)[0]).any() for column in columns)
            if (east.plain and len(easts) == 1) or filled:
                pairs[east] = Positions.read(table, columns, crs)
    return pairs


def _moving(pairs: dict[Name, Positions]) -> list[Positions]:
    """The pairs that may be the survey's route: not a few masts, nor a fixed station with GPS jitter.

    Radio paths are reciprocal, so the route may be that of a transmitter.
    """
    if len(pairs) < 2:
        return list(pairs.values())
    counts = {}
    for name, pair in pairs.items():  # distinct places, to 0.0002 degrees (some 20 m) or 0.1 m
        counts[name] = len(np.unique((pair.values[pair.usable()] * (5e3 if pair.in_degrees else 10)).round() @ [1, 1j]))
    moving = [name for name in pairs if counts[name] > 4 or counts[name] == max(counts.values())]
    moving = [name for name in moving if name.role == moving[0].role]
    moving = [name for name in moving if 3 * counts[name] >= max(counts[other] for other in moving)]
    own = [name for name in moving if not name.rest & _FIXED_END] or moving
    return [pairs[name] for name in [name for name in own if name.plain][:1] or own]


def _like_degrees(table: Table, column: str) -> float | None:
    """The median of a column that could be degrees, as it has four decimals or more and spans under 3. Else None."""
    values = table.rows(np.arange(min(len(table), 200))).parse(column)[0]
    values = values[np.isfinite(values) & (values != 0)]
    fits = len(values) and np.abs(values).max() <= 180 and np.ptp(values) < 3 and (values != values.round(3)).any()
    return float(np.median(values)) if fits else None


def _by_values(table: Table) -> list[Positions]:
    """With no header, only a value past 90 tells the longitude from the latitude."""
    found = {column: value for column in table.columns[:50] if (value := _like_degrees(table, column)) is not None}
    if len(found) != 2 or sum(abs(value) > 90 for value in found.values()) != 1:
        return []
    east, north = sorted(found, key=lambda column: -abs(found[column]))
    return [Positions.read(table, (east, north), WGS84)]


def _missing(table: Table, names: Sequence[Name]) -> str:
    """The message for a table with no position, with the columns that could hold one."""
    names = [name for name in names[:200] if table.columns.count(name.column) == 1]
    named = ("latitude", "longitude", "x", "y")
    candidates = [
        name.column for name in names if name.role in named or (not name.role and _like_degrees(table, name.column))
    ]
    hint = f" (perhaps among {listed(candidates)})" if candidates else ""
    return f"no position found{hint}: name it with --latitude and --longitude, or with --x and --y"


def check_positions(source: str, positions: Positions, latitude_named: bool = False) -> None:
    """Refuse columns that are swapped, or in other units than their names say."""
    faults, (east, north) = positions.faults(), positions.columns
    values = positions.values[~(faults["no position"] | faults["position at (0, 0)"])]
    if not len(values):
        raise InputError(f"{source} has no row with a position in columns {east!r} and {north!r}")
    middle = np.median(values, axis=0)
    if positions.in_degrees and abs(middle[0]) <= 90:
        swap = (
            f"{source}: {SWAPPED} (column {north!r} holds {middle[1]:.4f}): pass --latitude={east} --longitude={north}"
        )
        if 90 < abs(middle[1]) <= 180:
            raise InputError(swap)
        if -90 <= middle[1] < _ANTARCTIC < middle[0] and not latitude_named:
            raise InputError(f"{swap}, or --latitude={north} if this is Antarctica")
    if faults["impossible position"].sum() > len(values) / 2:
        advice = "convert them to decimal degrees, or if they are metres name them with --x and --y"
        raise InputError(
            f"{source}: columns {east!r} and {north!r} hold ({middle[0]:g}, {middle[1]:g}), which is no "
            + (f"place in degrees: {advice}" if positions.in_degrees else "place")
        )
    if not positions.in_degrees and (values := values[values.any(axis=1)]).size:
        low, high = np.quantile(values, [0.05, 0.95], axis=0)
        if np.abs([low, high]).max() <= 180 and 0 < (high - low).max() < 1:
            raise InputError(
                f"{source}: columns {east!r} and {north!r} span less than a metre, so they seem to be degrees: "
                f"pass --longitude={east} --latitude={north}"
            )
