"""Unfold one file's table into a long one: a row for each reading, with its ids, network, floor and device."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyproj
from jaxtyping import Bool

from rme_jax.survey.read import levels, rows, silence
from rme_jax.survey.read.flags import Doubts, Flags
from rme_jax.survey.read.identity import joined
from rme_jax.survey.read.labels import Labels, names_of
from rme_jax.survey.read.names import IDS, LEVELS, OTHER_MEASURES, TECHNOLOGIES, Name, name_of, technology_of, words_of
from rme_jax.survey.read.positions import Positions, find_positions
from rme_jax.survey.read.signals import Signal, find_signals, level_columns, read_wide
from rme_jax.survey.read.tables import Table, recoded

_CELLMAPPER = "latitude,longitude,altitude,mcc,mnc,lac,cid,signal,type,mode,arfcn,psc"


@dataclasses.dataclass(frozen=True)
class Entries:
    """A table and its long form, `frame`: `row`, `db`, `scan`, `silence` and a column of labels for each role.

    A row of the table with no reading has one entry, whose `db` is NaN.
    """

    table: Table
    frame: pd.DataFrame
    positions: Positions | None
    masts: Positions | None
    columns: dict[str, str]  # the column that plays each role
    signals: list[str]
    spare: list[Name]  # the columns that play none
    notes: list[str]
    filler_db: float  # a level that stood for "no value", or -inf
    faults: dict[str, Bool[np.ndarray, "rows"]]  # rows that cannot be used, by reason


def read_entries(
    table: Table, flags: Flags, crs: pyproj.CRS | None, *, fingerprints: bool = False, placed: bool = True
) -> Entries:
    """Recognise the columns and unfold the rows. In `fingerprints`, any column of levels may be an access point."""
    table, elsewhere = rows.filtered(_with_known_layout(table), flags.where)
    names, doubts = names_of(table), Doubts()
    positions, masts = find_positions(table, names, flags, crs, doubts, fingerprints) if placed else (None, None)
    taken = {column for pair in (positions, masts) if pair for column in pair.columns}
    labels = Labels(table, [name for name in names if name.column not in taken])
    technology, by = labels.technology(), flags.columns(table, "by")
    ids = labels.ids if by is None else labels.named(by)
    signals = _access_points(labels, ids, flags, technology) if fingerprints else []
    signals = signals or find_signals(table, labels.names, ids, technology, flags, doubts)
    shared = labels.shared(flags, signals, doubts, fingerprints)
    doubts.settle(table)
    assert signals

    wide, read = signals[0].own, list(dict.fromkeys(signal.name.column for signal in signals))
    if positions and not wide:
        labels.carry_forward(signals[0], positions)
    frame, used = _unfolded(labels, signals, ids, technology, shared)
    frame["scan"] = frame.row if wide else labels.scans(positions)[frame.row.to_numpy()]
    rows.mark_silence(labels, signals, frame)
    if positions and not fingerprints and (ssid := _add_wlan(labels, frame, flags, by)):
        used = [(role, column) for role, column in used if role != "ssid"] + [("operator", ssid)]
        if elsewhere.any():  # a scan that has only networks which --where leaves out is one with no service
            row = frame.row.to_numpy()
            missed = rows.lacking(rows.wifi_scans(frame, positions.values[row]), ~elsewhere[row])
            frame.loc[missed, ["db", "measure", "wlan", "silence"]] = np.nan, np.nan, np.nan, silence.FALLBACK
    faults = {
        rows.ELSEWHERE: elsewhere & np.isin(np.arange(len(table)), frame.row[frame.db.notna()]),
        "relayed by another node": rows.relayed(labels),
    }

    notes = [f"{'levels' if wide else signal.name.column}: {signal.note}" for signal in signals if signal.note]
    if not flags.signal and not wide and name_of(read[0]).role not in (*LEVELS, *OTHER_MEASURES):
        notes.append(f"{read[0]}: taken for the signal, as no other column has values like dBm")
    playing = {*read, *(column for _, column in used)}
    spare = (
        [name for name in labels.names if name.column not in playing and table.columns.count(name.column) == 1]
        if len(read) < 100
        else []
    )
    filler_db = max(signal.filler_db for signal in signals)
    return Entries(table, frame, positions, masts, dict(reversed(used)), read, spare, notes, filler_db, faults)


def _add_wlan(labels: Labels, frame: pd.DataFrame, flags: Flags, by: list[str] | None) -> str | None:
    """Give each Wi-Fi reading its SSID as `wlan`, unless the flags say what a network is. Returns the column."""
    columns = [name.column for name in labels.names if name.role == "ssid"]
    wifi = ((frame.technology == "Wi-Fi") & frame.db.notna()).to_numpy()
    if not columns or not wifi.any() or flags.network or by == [] or columns[0] in (by or ()):
        return None
    ssid = frame.ssid.array if "ssid" in frame else labels[columns[0]][frame.row.to_numpy()]
    frame["wlan"] = recoded(np.where(wifi, ssid.codes, -1), ssid.categories)
    return columns[0]


def _with_known_layout(table: Table) -> Table:
    """CellMapper writes no header, but its ninth column names the technology. Flags may still go by number."""
    if table.headed or len(table.columns) not in (10, 12) or not technology_of(table.cells[8][0].as_py()):
        return table
    header = _CELLMAPPER.split(",")[: len(table.columns)]
    return dataclasses.replace(table, cells=table.cells.rename_columns(header), headed=True)


def _access_points(labels: Labels, ids: Sequence[Name], flags: Flags, technology: np.ndarray) -> list[Signal]:
    """The readings of a table with a column for each access point, whatever those are called. Else none."""
    chosen = {*(flags.columns(labels.table, "signal") or labels.table.columns)}
    found = [name for name in level_columns(labels.table, labels.names, any_name=True) if name.column in chosen]
    named = [name for name in found if name.role in LEVELS]
    groups = {name.group for name in ids if name.role in IDS or flags.by}
    if not found or (
        groups
        and named
        and len(found) < len(named) + 2
        and any(not name.numbers or name.group in groups for name in named)
    ):
        return []
    return read_wide(labels.table, [Name(name.column, "dbm") for name in found], technology, flags.unit)


def _unfolded(
    labels: Labels, signals: Sequence[Signal], ids: Sequence[Name], technology: np.ndarray, shared: dict[str, str]
) -> tuple[pd.DataFrame, list[tuple[str, str]]]:
    """The readings of each column of levels, then the rows with none; and each role and column that went into them."""

    def part(index: np.ndarray, db: np.ndarray, kinds: np.ndarray, measure: str | None, own: dict) -> pd.DataFrame:
        kind = recoded(np.select([kinds == name for name in TECHNOLOGIES], range(len(TECHNOLOGIES)), -1), TECHNOLOGIES)
        fields = {role: labels[column][index] for role, column in shared.items()} | own
        return pd.DataFrame({"row": index, "db": db, "technology": kind, "measure": _same(measure, len(db)), **fields})

    parts, used = [], list(shared.items())
    if signals[0].own:
        index, db = (np.concatenate([getattr(signal, field) for signal in signals]) for field in ("rows", "db"))
        which = np.repeat(np.arange(len(signals)), [len(signal.rows) for signal in signals])
        kinds = np.array([signal.technology for signal in signals])[which]
        columns = {"column": recoded(which, [signal.name.column for signal in signals])}
        parts.append(part(index, db, np.where(kinds == "", technology[index], kinds), signals[0].measure, columns))
    spoken_for: dict[str, np.ndarray] = {}  # rows where an id column has gone to an earlier reading
    for signal in () if signals[0].own else signals:
        fields, kinds, name = {}, np.asarray(signal.technology), signal.name
        for role, column in _ids_of(name, signals, ids, labels).items():
            taken = spoken_for.setdefault(column, np.zeros(len(labels.table), bool))
            fields[role] = recoded(np.where(taken, -1, labels[column].codes)[signal.rows], labels[column].categories)
            taken[signal.rows] = True
            used.append((role, column))
        if network := _network_in_name(name, signals):
            fields["operator"] = _same(network, len(signal.rows))
        for other in labels.names:  # a wide row's readings may each have their own
            if other.role in ("operator", "mcc", "mnc") and other.group == name.group and not name.plain:
                fields[other.role] = labels[other.column][signal.rows]
                used.append((other.role, other.column))
        if name.numbers:
            own_kinds = labels.technology(name.group)[signal.rows]
            kinds = np.where(own_kinds == "", kinds, own_kinds)
        parts.append(part(signal.rows, signal.db, kinds, signal.measure, fields))
    index = np.setdiff1d(np.arange(len(labels.table)), np.concatenate([signal.rows for signal in signals]))
    return joined([*parts, part(index, np.full(len(index), np.nan), technology[index], None, {})]), used


def _same(text: str | None, count: int) -> pd.Categorical:
    return recoded(np.zeros(count, int), [text])


def _network_in_name(level: Name, signals: Sequence[Signal]) -> str:
    """Where serving cells stand side by side, as in "RSRP EE" and "RSRP O2", the words that set this one apart."""
    rests = {
        signal.name.rest
        for signal in signals
        if signal.name.rest and not signal.name.neighbour and signal.name.technology == level.technology
    }
    if len(rests) < 2 or level.rest not in rests:
        return ""
    own = level.rest - frozenset.intersection(*rests)
    return " ".join(token for token in re.split(r"[\W_]+", level.column) if own & set(words_of(token)))


def _ids_of(level: Name, signals: Sequence[Signal], ids: Sequence[Name], labels: Labels) -> dict[str, str]:
    """For each role, the id column that goes with a column of levels."""
    groups, kinds = {signal.name.group for signal in signals}, {signal.name.technology for signal in signals}
    fitting = [name for name in ids if name.group == level.group]
    if level.plain or not any(name.role in IDS for name in fitting):
        loose = [name for name in ids if not name.neighbour and (name.plain or name.group not in groups)]
        plain = any(name.plain and name.role in IDS for name in loose)
        fitting = [name for name in loose if not (plain and name.numbers)]
    if level.technology == "Wi-Fi":
        fitting = [name for name in fitting if name.technology == "Wi-Fi" or name.role in ("mac", "ssid")]
    fitting = [
        name
        for name in fitting
        if name.technology in ("", level.technology) or not (level.technology or name.technology in kinds)
    ]

    def merit(name: Name) -> tuple:
        return name.plain, name.technology == level.technology, labels[name.column].notna().sum(), -ids.index(name)

    found = {str(name.role): name.column for name in sorted(fitting, key=merit)}
    if level.neighbour and "cell" in found and not any(name.role == "cell" and name.plain for name in ids):
        found.setdefault("pci", found.pop("cell"))  # as G-NetTrack's NCell1 is
    return found


def unread_levels(entries: Entries) -> list[str]:
    """The columns of levels that were passed over."""
    names = [name for name in entries.spare[:300] if name.role in (None, *LEVELS)]
    head = entries.table.rows(np.arange(0, len(entries.table), len(entries.table) // 2000 + 1))
    return [name.column for name in names if levels.looks_like_dbm(head.parse(name.column)[0])]
