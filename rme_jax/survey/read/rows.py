"""Which rows count: those that `--where` keeps, and those that carry no reading, with what they have instead."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from rme_jax.errors import InputError
from rme_jax.survey.read import levels, silence
from rme_jax.survey.read.identity import codes_of, numbered
from rme_jax.survey.read.labels import Labels
from rme_jax.survey.read.names import CELLULAR, IDS, OTHER_MEASURES, name_of, words_of
from rme_jax.survey.read.signals import Signal
from rme_jax.survey.read.tables import NO_SERVICE, Table, listed

ELSEWHERE = "left out by --where"


class NoSuchRow(InputError):
    """No row of one table meets --where. Another table's may."""


def filtered(table: Table, conditions: Sequence[str]) -> tuple[Table, Bool[np.ndarray, "rows"]]:
    """The rows that meet --where or may show a hole in its coverage, and a mask of the latter."""
    wanted: dict[str, set[str]] = {}
    for condition in conditions:
        column, equals, value = condition.partition("=")
        if not (column and equals):
            raise InputError(f"--where={condition} must be --where=COLUMN=VALUE")
        value = re.sub(r"^(-?\d+)[.,]0+$", r"\1", value.strip()).casefold()  # as `Table.labels` spells it
        wanted.setdefault(table.pick(column, "where")[0], set()).add(value)
    kept, blank = np.ones(len(table), bool), np.zeros(len(table), bool)
    for column, values in wanted.items():
        labels = table.labels(column)
        meets = np.append(labels.categories.str.casefold().isin(values), "" in values)[labels.codes]
        if not (meets & kept).any():
            present = listed(labels[kept].value_counts().loc[lambda counts: counts > 0].nlargest(13).index)
            raise NoSuchRow(f"{table.source}: no row has {column} = {listed(sorted(values))} (it has {present})")
        unknown = np.append(labels.categories.str.fullmatch(NO_SERVICE), True)[labels.codes]
        unknown |= name_of(column).role == "ssid"  # other networks show where the wanted one was listened for
        blank |= unknown & ~meets
        kept &= meets | unknown
    if kept.all():
        return table, blank
    skipped = table.skipped | {ELSEWHERE: int((~kept).sum())}
    return dataclasses.replace(table.rows(np.flatnonzero(kept)), skipped=skipped), blank[kept]


def mark_silence(labels: Labels, signals: Sequence[Signal], frame: pd.DataFrame) -> None:
    """Add the column `silence`: why a row has no level, as a kind such as `silence.SAID`, or -1 if it has one."""
    table, row = labels.table, frame.row.to_numpy()
    off_air, said, other, filler, busy, camped = np.zeros((6, len(table)), bool)
    for name in labels.names:
        own = name.plain and not name.technology and "gps" not in words_of(name.column)  # not another radio's state
        if own and name.role in ("technology", "operator"):
            off_air |= labels.matching(name.column, NO_SERVICE)
        elif name.role == "state" and (own or name.rest <= {"network", "net"}):
            said |= labels.matching(name.column, NO_SERVICE)
    if frame.db.isna().any():
        for signal in signals[:50]:
            values, words = table.parse(signal.name.column)
            other, filler = other | words, filler | np.isfinite(values)
            if not signal.own:
                said |= labels.matching(signal.name.column, f"{NO_SERVICE}|-201")  # -201 is G-NetTrack's
        read = {signal.name.column for signal in signals}
        silent = np.zeros(len(table), bool)
        silent[row[frame.db.isna()]] = True
        for name in labels.names[:300] if len(read) < 50 else ():
            if name.role in ("rsrp", "rscp", *OTHER_MEASURES) and name.column not in read:
                values = table.parse(name.column)[0]
                measured = levels.is_telling(values)
                busy |= measured & (len(np.unique(values[measured & silent])) > 1)  # a stuck value is no measurement
            elif name in labels.ids:
                camped |= labels[name.column].notna() & (name.role in IDS)
            elif name.role is None and table.columns.count(name.column) == 1:
                filled = table.labels(name.column).notna()
                busy |= filled & (filled[~silent].sum() < 0.05 * (~silent).sum())  # filled only on silent rows
    kinds = {silence.SAID: said | off_air, silence.TEXT: other, silence.BUSY: busy & ~filler, silence.FILLER: filler}
    kinds[silence.CAMPED] = camped
    # Where the network is given as "no service", a cellular level is the last one known.
    stale = off_air[row] & (frame.technology.isin(CELLULAR) | frame.technology.isna()).to_numpy()
    frame.loc[stale, ["db", "measure", *frame.columns.intersection(["operator"])]] = np.nan
    frame["silence"] = np.where(frame.db.isna(), np.select(list(kinds.values()), list(kinds), silence.BLANK)[row], -1)

    if table.find("AuthMode") and "mac" in frame:  # WiGLE's CSV
        # It keeps only some readings of each scan. With a walk for each transmitter, absence counts as no evidence.
        frame["walk"] = frame.mac
        unavailable = (frame.db == -113) & frame.technology.isin(CELLULAR)
        frame.loc[unavailable, ["db", "silence"]] = np.nan, silence.BUSY


def wifi_scans(frame: pd.DataFrame, xy: np.ndarray) -> Int[np.ndarray, "entries"]:
    """A number for each place, floor and phone, if the log lists every Wi-Fi network that it hears there; else -1."""
    wifi, mac = codes_of(frame, "wlan") >= 0, codes_of(frame, "mac")
    if "walk" in frame and "mac" in frame:  # each access point was logged by itself, as WiGLE does
        wifi &= (frame.walk.astype(object) != frame.mac.astype(object)).to_numpy()
    if not wifi.any():
        return np.full(len(frame), -1)
    scan = numbered(pd.factorize(xy @ [1, 1j])[0], *(codes_of(frame, role) for role in ("building", "floor", "device")))
    sources = pd.Series(numbered(mac, codes_of(frame, "wlan"))[wifi]).groupby(scan[wifi]).nunique()
    return np.where(wifi & ((sources > 1).mean() > 0.15), scan, -1)


def lacking(scan: Int[np.ndarray, "entries"], wanted: Bool[np.ndarray, "entries"]) -> Int[np.ndarray, "scans"]:
    """One entry of each of those scans that has no `wanted` entry."""
    missed = np.flatnonzero((scan >= 0) & ~np.isin(scan, scan[wanted]))
    return missed[np.unique(scan[missed], return_index=True)[1]]


def relayed(labels: Labels) -> Bool[np.ndarray, "rows"]:
    """Meshtastic packets whose hop limit is below their hop start. Their level is the relay's, not the sender's."""
    start, left = ([name.column for name in labels.names if name.role == role] for role in ("hop start", "hop limit"))
    if not (start and left):
        return np.zeros(len(labels.table), bool)
    return labels.table.parse(start[0])[0] > labels.table.parse(left[0])[0]
