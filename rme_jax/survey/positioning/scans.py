"""Logs as fingerprints: a row for each scan and a column for each access point, whichever way they were written."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.survey.places import spacing_m
from rme_jax.survey.read.entries import Entries, read_entries
from rme_jax.survey.read.flags import Flags
from rme_jax.survey.read.formats import read_tables
from rme_jax.survey.read.identity import codes_of, numbered
from rme_jax.survey.read.log import Ledger, read_all
from rme_jax.survey.read.names import IDS, Name, is_known, name_of
from rme_jax.survey.read.positions import WGS84, check_positions
from rme_jax.survey.read.signals import level_columns, read_wide
from rme_jax.survey.read.tables import Table, name_key

_WIDEST_GAP_DEGREES = 0.01  # about 1 km: neighbouring fingerprints are never so far apart
MAX_LEVELS = 200_000_000  # scans times access points
WEAKEST_DB = -140.0  # no receiver hears less


@dataclasses.dataclass(frozen=True)
class Survey:
    """Scans with known places."""

    access_points: np.ndarray  # names
    db: Float[np.ndarray, "scans points"]  # NaN where not heard
    xy: Float[np.ndarray, "scans 2"]
    floor: np.ndarray  # (building, floor) as text; empty where the survey has none
    degrees: bool = False  # `xy` is longitude and latitude, not metres
    filler_db: float = WEAKEST_DB  # this and lower meant "not heard"
    dropped: dict[str, int] = dataclasses.field(default_factory=dict)  # lines left out, by reason


@dataclasses.dataclass(frozen=True)
class Scans:
    """Scans to place."""

    table: Table
    own: pd.DataFrame  # the user's other columns, a row for each scan
    db: Float[np.ndarray, "scans points"]  # in the order of the survey's access points
    strangers: int  # access points that the survey lacks
    unseen: int  # surveyed ones that have no column


def read_survey(paths: Sequence[StrPath], flags: Flags) -> Survey:
    """Find the places and the access points, and leave out the rows that lack either."""
    try:
        entries = [_with_positions(part, flags) for part in read_all(paths, flags, None, fingerprints=True)]
    except InputError as error:  # the reader names the flags of `rme predict`
        message = str(error).replace("--latitude and --longitude, or with ", "").replace("--signal", "--access_points")
        raise InputError(message.replace("--latitude", "--y").replace("--longitude", "--x")) from error
    ledger, units = Ledger(entries), {part.positions.in_degrees for part in entries if part.positions}
    if len(units) > 1:
        raise InputError(f"{ledger.source} are partly in degrees and partly in metres")
    for role in {"building", "floor"} & set(ledger.frame):
        ledger.drop("no building or floor", ledger.frame[role].isna().to_numpy())
    ledger.drop("nothing heard", ~(ledger.frame.db > WEAKEST_DB).to_numpy())
    role = _naming_role(ledger.frame)
    if role:
        ledger.drop("no access point named", ledger.frame[role].isna().to_numpy())
    names = sorted(ledger.frame[role].unique(), key=name_key) if role else [""]  # whatever the order of the columns
    if len(names) < 2:
        raise InputError(
            f"{ledger.source} has the levels of one access point, and needs at least 2: a column for each, "
            "or a row for each with a column such as 'bssid'"
        )

    frame = ledger.frame
    scan = _scans(frame, role, ledger.source)
    first = frame.iloc[np.unique(scan, return_index=True)[1]]
    floor = np.array([first[role] if role in frame else [""] * len(first) for role in ("building", "floor")], str).T
    db = _spread(scan, frame[role].cat.set_categories(names).array.codes, frame.db, len(names), ledger.source)
    filler_db = max(WEAKEST_DB, *(part.filler_db for part in entries))
    return Survey(
        np.array(names), db, np.column_stack([first.x, first.y]), floor, units.pop(), filler_db, ledger.dropped()
    )


def _with_positions(part: Entries, flags: Flags) -> Entries:
    """Tell degrees from metres: some surveys call metres longitude and latitude, and some call degrees x and y."""
    assert part.positions is not None
    values = part.positions.values
    degrees = name_of(part.positions.columns[0]).role in ("longitude", "latitude")
    if len(given := values[np.isfinite(values).all(axis=1) & values.any(axis=1)]):
        low, high = np.quantile(given, [0.05, 0.95], axis=0)
        degrees |= np.abs([low, high]).max() <= 180 and 0 < (high - low).max() < 1  # too small a survey for metres
        if degrees and (high - low).max() >= 1:
            degrees = spacing_m(KDTree(np.unique(given, axis=0))) <= _WIDEST_GAP_DEGREES
    degrees = degrees and not np.mean(np.abs(values) > 360) > 0.2
    positions = dataclasses.replace(part.positions, crs=WGS84 if degrees else None)
    check_positions(part.table.source, positions, latitude_named=bool(flags.y))
    part.frame["x"], part.frame["y"] = values[part.frame.row.to_numpy()].T
    return dataclasses.replace(part, positions=positions)


def _numbers(names: Sequence[str], access_points: Sequence[str]) -> Int[np.ndarray, "names"]:
    """Which surveyed access point each name is, or -1. Exact spellings go first: beacon 1-11 is not beacon 11-1."""
    exact, given = {name: index for index, name in enumerate(access_points)}, set(names)
    loose = {name_key(name): index for name, index in exact.items() if name not in given}
    return np.array([exact.get(name, loose.get(name_key(name), -1)) for name in names], int)


def read_scans(path: StrPath, access_points: Sequence[str], filler_db: float, flags: Flags) -> Scans:
    """Scans with a column for each access point, or with a row for each and a column that tells scans apart."""
    keys = set(map(name_key, access_points))
    (table,) = read_tables(path, lambda cell: name_key(cell) in keys or is_known(cell))
    numbers = zip(table.columns, _numbers(table.columns, access_points), strict=True)
    matched = {column: number for column, number in numbers if number >= 0}
    if matched:
        signals = read_wide(table, [Name(column, "dbm") for column in matched], np.full(len(table), ""), flags.unit)
        scan, db = (np.concatenate([getattr(signal, field) for signal in signals]) for field in ("rows", "db"))
        point = np.repeat(list(matched.values()), [len(signal.rows) for signal in signals])
        others = [name_of(column) for column in table.columns if column not in matched]
        strangers = [name.column for name in level_columns(table, others, any_name=True)]
        unheard = [name.column for name in others if name.role is None and (table.parse(name.column)[0] == 100).all()]
        own = table.frame(without=[*matched, *strangers, *unheard])
        counts = len(strangers), len(access_points) - len(set(matched.values()))
    else:
        lacking = InputError(
            f"{path} has no column or row for any of the survey's access points, such as {access_points[0]!r}"
        )
        if flags.by is None and not any(name_of(column).role in IDS for column in table.columns):
            raise lacking
        entries = read_entries(table, Flags(by=flags.by, unit=flags.unit), None, fingerprints=True, placed=False)
        frame, role = entries.frame.sort_values("row", kind="stable"), _naming_role(entries.frame)
        known = np.append(_numbers(list(frame[role].cat.categories) if role else [], access_points), -1)
        if known.max() < 0:
            raise lacking
        scan = pd.factorize(_scans(frame, role, table.source))[0]
        point, db = known[codes_of(frame, role)], frame.db.to_numpy()
        by_scan = entries.table.frame(without=[*entries.signals, entries.columns[role]]).iloc[frame.row].groupby(scan)
        own, counts = by_scan.first().loc[:, (by_scan.nunique() == 1).all()], (int((known[:-1] < 0).sum()), 0)
    heard = (point >= 0) & (db > filler_db)
    levels = _spread(scan[heard], point[heard], db[heard], len(access_points), table.source, len(own))
    return Scans(table, own.reset_index(drop=True), levels, *counts)


def _naming_role(frame: pd.DataFrame) -> str:
    """The column of the entries that names the access point, or ""."""
    roles = ("column", "by 0", "mac", "gateway", "sender", *IDS)
    return next((role for role in roles if role in frame and frame[role].notna().any()), "")


def _scans(frame: pd.DataFrame, role: str, source: str) -> Int[np.ndarray, "readings"]:
    """Number the scans. At a known place, an access point's second reading belongs to a second scan."""
    within = [codes_of(frame, other) for other in ("device", "building", "floor")]
    scan = numbered(frame.scan.to_numpy(), *within)
    if role == "column":
        return scan
    lonely = np.median(np.bincount(scan)) < 2 < len(scan)  # each row has a time of its own
    if lonely and "x" in frame:
        scan = numbered(pd.factorize(frame.x + 1j * frame.y)[0], *within)
    turn = frame.groupby([scan, codes_of(frame, role)]).cumcount().to_numpy()
    if "x" not in frame and (lonely or (turn.any() and not scan.any())):
        raise InputError(f"{source} has a row for each access point: add a column 'scan' that tells the scans apart")
    return numbered(scan, turn) if "x" in frame else scan


def _spread(
    scan: np.ndarray, point: np.ndarray, db: np.ndarray | pd.Series, points: int, source: str, scans: int | None = None
) -> Float[np.ndarray, "scans points"]:
    scans = int(scan.max()) + 1 if scans is None else scans
    if scans * points > MAX_LEVELS:
        raise InputError(
            f"{source} has {scans:,} scans of {points:,} access points, past the limit of {MAX_LEVELS:,} levels"
        )
    levels = np.full((scans, points), np.nan, np.float32)
    levels[scan, point] = db
    return levels
