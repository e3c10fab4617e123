"""A table's columns of text: what their names and their values allow them to be."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from rme_jax.survey.read import levels
from rme_jax.survey.read.flags import Doubts, Flags
from rme_jax.survey.read.identity import numbered
from rme_jax.survey.read.names import (
    CARRIERS,
    CELLULAR,
    CELLULAR_ROLES,
    IDS,
    LEVELS,
    PLAIN,
    Name,
    name_of,
    technology_of,
    words_of,
)
from rme_jax.survey.read.positions import Positions
from rme_jax.survey.read.signals import Signal
from rme_jax.survey.read.tables import NO_SERVICE, Table, recoded

_SHARED = ("operator", "mcc", "mnc", "floor", "building", "device", "walk")  # roles that hold for a whole row
# Ids that mean "unknown": -1, all ones in 16 or 28 bits, Android's CellInfo.UNAVAILABLE and UNAVAILABLE_LONG (also as
# a spreadsheet rounds it), and the MAC addresses that Android gives for none.
_UNAVAILABLE = r"-1|-?2147483647|9223372036854775807|9\.22\d*[eE]\+?18|268435455|65535|0[02](?::00){5}|(?i:unknown)"
_NOT_AN_ID = {"count", "mod", "distance", "age", "changes", "change", "short", "time", "type", "network", "hex"}
_NOT_AN_OPERATOR = re.compile(r"(?i)[\d.,]{1,4}|\d+[.,]\d+|gps|gnss|network|fused|passive|true|false")


def names_of(table: Table) -> list[Name]:
    """Each column's name, read in the light of the others."""
    names = [name_of(column) for column in table.columns]
    roles = {name.role for name in names}
    mixed = "rsrp" in roles and any("bssid" in words_of(name.column) for name in names)  # a phone's two radios
    bands = _are_wifi_bands([name.column for name in names if name.role in LEVELS], names)
    for index, name in enumerate(names):
        if "mcc" in roles and words_of(name.column) == ["net"]:  # OpenCellID's MNC
            names[index] = Name(name.column, "mnc")
        elif bands and (name.technology in CELLULAR or "2.4" in name.column):
            band = "5g" if name.technology == "NR" else "2g"
            names[index] = dataclasses.replace(name, technology="Wi-Fi", rest=name.rest | {band})
        elif mixed and name.role in ("mac", "ssid", "rssi") and not name.technology:
            names[index] = dataclasses.replace(name, technology="Wi-Fi")
    return names


def _are_wifi_bands(texts: Sequence[str], names: Sequence[Name]) -> bool:
    """Whether "2G" and "5G" in these names or cells mean 2.4 and 5 GHz: the log shows Wi-Fi, and nothing cellular."""
    roles = {name.role for name in names}
    generations = {word for text in texts for word in words_of(text) if technology_of(word) in CELLULAR}
    if not generations or generations - {"2g", "5g"} or roles & {*CELLULAR_ROLES, "rsrp", "rscp", "operator"}:
        return False
    return any("2.4" in text for text in texts) or any(
        {"ssid", "bssid", "ap"} & set(words_of(name.column)) or (name.role, name.technology) == ("rssi", "NR")
        for name in names  # NR's level is its RSRP
    )


class Labels(dict[str, pd.Categorical]):
    """Columns as labels, each read once. `ids` are those that may tell transmitters apart."""

    def __init__(self, table: Table, names: Sequence[Name]) -> None:
        self.table, self.names = table, names
        self.ids = [name for name in names if name.role in (*IDS, *CARRIERS) and self._identifies(name)]

    def __missing__(self, column: str) -> pd.Categorical:
        labels, role = self.table.labels(column), name_of(column).role
        blank = labels.categories.str.fullmatch(_UNAVAILABLE) & (role in (*IDS, *CARRIERS, *_SHARED[:3]))
        if role in ("eci", "cell id", "area", "site", "node") and any(name.role == "pci" for name in self.names):
            # A neighbour that is known by its PCI alone has zeros for its long ids.
            blank |= (labels.categories == "0") & labels.categories.str.fullmatch(r"\d{4,}").any()
        self[column] = recoded(labels.codes, labels.categories.where(~blank))
        return self[column]

    def _identifies(self, name: Name) -> bool:
        if name.rest & _NOT_AN_ID or (name.role in IDS and levels.looks_like_dbm(self.table.parse(name.column)[0])):
            return False
        labels, words = self[name.column], words_of(name.column)
        values, filled = labels.categories.str.casefold(), int(labels.notna().sum())
        if words == ["address"] and values.str.contains("[g-z]").any():
            return False  # of a house
        if values.isin(["true", "false", "yes", "no", *["0", "1"] * ("serving" in words)]).all():
            return False  # a flag
        occasional = 2 * filled < len(labels) and (filled < 3 * len(values) or not values.str.contains(r"\d").all())
        return not (occasional and name.plain and name.role in ("cell", "name", "site", "node", "sector", "sender"))

    def named(self, by: Sequence[str]) -> list[Name]:
        """The id columns under --by: those named, and the neighbours' columns of the same roles."""
        given = [name_of(column) for column in by]
        if len({name.group for name in given}) < len(given) or len({name.role for name in given}) != 1 or len(by) < 2:
            roles = [name.role for name in given]  # the parts of one id, and not the ids of a wide row's readings
            given = [
                Name(column, role if role in IDS and roles.count(role) == 1 else f"by {index}")
                for index, (column, role) in enumerate(zip(by, roles, strict=True))
            ]
        roles = [name.role for name in given]
        return given + [name for name in self.ids if name.neighbour and name.role in roles and name.column not in by]

    def carry_forward(self, signal: Signal, positions: Positions) -> None:
        """Fill in ids that the logger writes only when they change, or on rows of their own."""
        ids = [name for name in self.ids if name.plain and name.role in ("pci", "cell id", "eci")]
        shares = [self[name.column][signal.rows].notna().mean() for name in self.ids if name.plain and name.role in IDS]
        if (
            ids
            and max(shares) < 0.25
            and 2 * len(pd.unique(positions.values[signal.rows] @ [1, 1j])) > len(signal.rows)
        ):
            for name in self.ids:
                if name.plain:
                    self[name.column] = pd.Series(self[name.column]).ffill().array

    def technology(self, group: tuple = PLAIN) -> np.ndarray:
        """Each row's technology, from the first column whose values mostly name one."""
        columns = [name.column for name in self.names if name.role == "technology" and name.group[:2] == group[:2]]
        words = {word for name in self.ids if not name.technology for word in words_of(name.column)}
        # A phone's "network type" is that of its connection, whatever the row is about.
        for column in sorted(columns, key=lambda column: "network" in words_of(column)):
            if _are_wifi_bands(list(self[column].categories), self.names):
                return np.full(len(self.table), "Wi-Fi")
            kinds = np.array([*map(technology_of, self[column].categories), ""])[self[column].codes]
            named = (kinds != "").sum() + self.matching(column, NO_SERVICE).sum()
            foreign = "bssid" in words and np.isin(kinds, CELLULAR).sum() == named
            if 2 * named > self[column].notna().sum() and not foreign:
                return kinds
        return np.full(len(self.table), "Wi-Fi" if words & {"ssid", "bssid"} and not group[0] else "")

    def matching(self, column: str, pattern: str) -> Bool[np.ndarray, "rows"]:
        """The rows whose cell matches."""
        return np.append(self[column].categories.str.fullmatch(pattern), False)[self[column].codes]

    def shared(self, flags: Flags, signals: Sequence[Signal], doubts: Doubts, fingerprints: bool) -> dict[str, str]:
        """The columns that hold for all readings of a row, by role."""
        found = {}
        for role in _SHARED:
            flag = "network" if role == "operator" else role
            columns = flags.columns(self.table, flag) if hasattr(flags, flag) else None
            if columns is None:
                names = [name for name in self.names if name.role == role and not (name.neighbour or name.numbers)]
                if role == "operator":  # that of the SIM only if there is no other
                    names += [name for name in self.names if words_of(name.column) == ["network"]]
                    names = sorted(filter(self._names_operators, names), key=lambda name: "sim" in name.rest)
                columns = [name.column for name in names if name.plain or role == "operator"]
                columns = list(filter(self._names_phones, columns)) if role == "device" else columns
                columns = columns or self._level_as_floor(signals, doubts, fingerprints) if role == "floor" else columns
            filled = {column: share for column in columns if (share := self[column].notna().mean())}
            if filled:
                found[role] = next(column for column in filled if filled[column] > max(filled.values()) / 2)
        return found

    def _names_operators(self, name: Name) -> bool:
        """A "provider" may be that of the position, a "carrier" a frequency, and a "network" a technology."""
        if not {"provider", "carrier", "network"} >= set(words_of(name.column)) - {"id", "name"}:
            return True
        values = self[name.column].categories
        other = [
            bool(_NOT_AN_OPERATOR.fullmatch(value) or (len(value) < 9 and technology_of(value))) for value in values
        ]
        return 2 * sum(other) <= len(other) and not any(name.role == "gateway" for name in self.ids)

    def _names_phones(self, column: str) -> bool:
        """In a Bluetooth scan, a "device name" is that of each beacon."""
        macs = [self[name.column].codes for name in self.ids if name.role == "mac"]
        if not macs or len(self[column].categories) < 2:
            return True
        return bool(numbered(macs[0], self[column].codes).max() > 1.2 * numbered(macs[0]).max())

    def _level_as_floor(self, signals: Sequence[Signal], doubts: Doubts, fingerprints: bool) -> list[str]:
        """A column called "level" that is not the signal holds floors, or Android's 0 to 4 bars."""
        column = self.table.find("level")
        if not signals or column is None or any(signal.name.column == column for signal in signals):
            return []
        (values, text), first = self.table.parse(column), signals[0]
        if levels.looks_like_dbm(values) or (np.isin(first.technology, CELLULAR).any() and not text.any()):
            return []
        spans = pd.Series(first.db).groupby(self[column].codes[first.rows]).quantile([0.02, 0.98]).unstack()
        spans = spans.sort_values(0.02).to_numpy().ravel()
        if not (fingerprints or first.own) and len(spans) > 2 and (np.diff(spans) >= -2).all():
            doubts.append(f"column {column!r} may be floors or signal bars: pass --floor={column} or --floor=none")
        return [column]

    def scans(self, positions: Positions | None) -> Int[np.ndarray, "rows"]:
        """A number for each moment and place."""
        counters = [name.column for name in self.names if name.role == "scan"]
        times = [name.column for name in self.names if name.role == "time" and not name.rest & {"gateway", "fine"}]
        place = np.zeros(len(self.table), int) if positions is None else pd.factorize(positions.values @ [1, 1j])[0]
        return numbered(place, *(self.table.labels(column).codes for column in counters or times))
