"""The list of `--sites`: where the transmitters are said to stand, and which of the log's each row may be."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
from jaxtyping import Float, Int

from rme_jax.errors import InputError
from rme_jax.survey.read.identity import fold
from rme_jax.survey.read.log import Log
from rme_jax.survey.read.names import CARRIERS, IDS, name_of
from rme_jax.survey.read.networks import agrees
from rme_jax.survey.read.places import read_places
from rme_jax.survey.read.tables import Table, listed

MAX_ROWS = 1_000_000
# A pattern that the column's name must match, one that it must not, and the range of its values.
_QUANTITIES = {
    "height_m": (
        "height|agl|hoehe|höhe|hauteur|altura",
        "(?<!above)(?<!above )ground|amsl|asl|building|sea",
        (0, 1000),
    ),
    "azimuth_deg": ("azimut|bearing|^(az|azi|dir|direction|orientation)( |$)", "width|tilt", (-360, 360)),
    "power_dbm": ("power|pwr|eirp|erp( |$)|tx dbm", "supply|rx|received", (-60, 100)),
}
_UNITS = {  # by a word of the column's name
    "ft|feet": lambda feet: 0.3048 * feet,
    "dbw": lambda dbw: dbw + 30,
    "mw": lambda mw: 10 * np.log10(np.where(mw > 0, mw, np.nan)),
    "kw": lambda kw: 60 + 10 * np.log10(np.where(kw > 0, kw, np.nan)),
    "w|watts?": lambda watts: 30 + 10 * np.log10(np.where(watts > 0, watts, np.nan)),
}
_SHARED = ("area", "ssid", "sector")  # ids that many transmitters have in common


@dataclasses.dataclass(frozen=True)
class Listed:
    """One row of the list. What it does not say is NaN."""

    row: int
    name: str
    xy: Float[np.ndarray, "2"]
    height_m: float = np.nan  # above the ground or the floor
    azimuth_deg: float = np.nan  # clockwise from north
    power_dbm: float = np.nan


@dataclasses.dataclass(frozen=True)
class SiteList:
    """The whole list. Positions are as `Places` has them."""

    names: np.ndarray
    xy: Float[np.ndarray, "rows 2"]
    quantities: dict[str, np.ndarray]
    floors: np.ndarray  # "" if it does not say
    rows_of: list[Int[np.ndarray, "_"]]  # those that agree with each of the log's transmitters
    notes: list[str]

    def __getitem__(self, row: int) -> Listed:
        return Listed(row, self.names[row], self.xy[row], **{key: float(v[row]) for key, v in self.quantities.items()})


def read_sites(path: Path, log: Log, crs: pyproj.CRS | None) -> SiteList:
    """Read the list. It is joined to the log by every id that both have."""
    table, xy, labels = read_places(path, log, crs)
    if len(table) > MAX_ROWS:
        raise InputError(f"{path} is past the limit of {MAX_ROWS:,} sites: keep those near the survey")
    own = _ids(log)
    for role in list(own):  # a column of any name may hold an id, as "AP" or "Name" often does
        if role not in labels and _names(role, own) and not any(_names(other, own) for other in labels if other in own):
            keys = set(map(_key, own[role])) - {""}
            shared = {
                column: len(keys & set(map(_key, table.labels(column).categories)))
                for column in table.columns[:200]
                if name_of(column).role in (None, *IDS) and table.columns.count(column) == 1 and not _quantity(column)
            }
            labels |= {role: table.labels(max(shared, key=shared.__getitem__))} if any(shared.values()) else {}
    texts = {role: _texts(values) for role, values in labels.items()}
    rows_of = _matches(own, texts, np.isfinite(xy).all(axis=1), len(log.transmitters))
    if not any(_names(role, own) for role in texts if role in own):
        if not len(log.transmitters) == len(table) == 1:
            ids = f"the survey's ids, {listed(log.ids.values())}, such as {listed(log.transmitters.title, 3)}"
            raise InputError(
                f"{path} has no column of {ids}" if log.ids else f"{path} must have one row, as the survey has no ids"
            )
        rows_of = [np.zeros(1, int)]

    columns = {_quantity(column): column for column in reversed(table.columns)}
    quantities = {key: _values(table, columns[key], key) for key in _QUANTITIES if key in columns}
    used = ", ".join(f"{key.split('_')[0]} from {columns[key]!r}" for key in quantities)
    lost = int(np.isnan(xy).any(axis=1).sum()) + sum(table.skipped.values())
    notes = [
        f"{path.name}: {len(table):,} sites, which name {sum(len(rows) > 0 for rows in rows_of):,} of "
        f"{len(rows_of):,} transmitters"
        + (f"; {used}" if used else "")
        + f"; {lost:,} with no usable position" * (lost > 0)
    ]
    fallback = next((values for role, values in texts.items() if role in own and _names(role, own)), [""] * len(table))
    names = _texts(table.labels(column)) if (column := _name_column(table)) else np.full(len(table), "", object)
    floors = texts.get("floor", np.full(len(table), "", object))
    return SiteList(np.where(names == "", fallback, names), xy, quantities, floors, rows_of, notes)


def _texts(labels: pd.Categorical) -> np.ndarray:
    return np.array([*labels.categories, ""], object)[labels.codes]


def _key(text: str) -> str:
    """What two spellings of an id share.

    >>> _key("AA-BB-CC-00-11-22") == _key("aabb.cc00.1122"), _key("007"), _key("1-12") == _key("11-2")
    (True, '7', False)
    """
    bare = re.sub(r"[:.\-\s]", "", text := fold(text))
    return bare if re.fullmatch("[0-9a-f]{12}|[0-9a-f]{16}", bare) else re.sub(r"^0+(?=\d+$)", "", text)


def _ids(log: Log) -> dict[str, np.ndarray]:
    """What the log says of each transmitter, by role."""
    roles = [role for role in dict.fromkeys((*log.ids, "column", *IDS, *CARRIERS)) if role in log.transmitters]
    layer = np.zeros(len(log.transmitters) + 1, int)
    layer[log.transmitter] = log.layer
    operators = np.array([each.labels.get("operator", "") * (not each.is_mixture) for each in log.layers], object)
    own = {role: log.transmitters[role].to_numpy() for role in roles} | {"operator": operators[layer[:-1]]}
    return {role: values for role, values in own.items() if (values != "").any()}


def _names(role: str, own: dict[str, np.ndarray]) -> bool:
    """Whether agreeing in this role is enough to be the same transmitter."""
    ids = [other for other in own if other not in ("operator", *CARRIERS)]
    return role in ids and (role not in _SHARED or all(other in _SHARED for other in ids))


def _matches(
    own: dict[str, np.ndarray], texts: dict[str, np.ndarray], usable: np.ndarray, count: int
) -> list[np.ndarray]:
    """For each transmitter, the rows that share an id with it and contradict it in none."""
    keys = {role: pd.Series(texts[role]).map(_key).to_numpy(object) for role in own if role in texts}
    wanted = {role: [_key(text) for text in own[role]] for role in keys}
    if "operator" in keys:  # in the list's spelling
        spelt = {
            label: next((said for said in set(keys["operator"]) if said and agrees(label, said)), label)
            for label in set(wanted["operator"])
        }
        wanted["operator"] = [spelt[label] for label in wanted["operator"]]
    # A column that shares no value with the log writes them in another way, as "B3" for band 3.
    roles = [role for role in keys if set(wanted[role]) & set(keys[role]) - {""}]
    index = {role: pd.Series(usable).groupby(keys[role]).indices for role in roles if _names(role, own)}
    matches = []
    for number in range(count):
        said = {role: wanted[role][number] for role in roles if wanted[role][number]}
        rows = np.unique([row for role in index if role in said for row in index[role].get(said[role], ())]).astype(int)
        for role, key in said.items():
            rows = rows[(keys[role][rows] == key) | (keys[role][rows] == "")]
        matches.append(rows[usable[rows]])
    return matches


def _words(column: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", fold(column)))


def _quantity(column: str) -> str | None:
    words = _words(column)
    return next(
        (key for key, (has, lacks, _) in _QUANTITIES.items() if re.search(has, words) and not re.search(lacks, words)),
        None,
    )


def _values(table: Table, column: str, key: str) -> Float[np.ndarray, "rows"]:
    """Text such as "omni" says nothing, and nor does a filler such as -1 or 9999."""
    values = table.parse(column)[0]
    for word, converted in _UNITS.items():
        values = converted(values) if re.search(rf"\b({word})\b", _words(column)) else values
    low, high = _QUANTITIES[key][2]
    return np.where((values >= low) & (values <= high) & (values != -1), values, np.nan)


def _name_column(table: Table) -> str | None:
    """The column of names. That of the sector or access point is preferred to that of its site."""
    for pattern in ("(cell|sector|ap|access point|gateway|transmitter) ?name", "name|label", "(site|station) ?name"):
        for column in table.columns:
            if re.fullmatch(pattern, _words(column)):
                return column
    sites = [column for column in table.columns if name_of(column).role in ("site", "sender")]
    return next((column for column in sites if table.parse(column)[1].any()), None)
