"""Any logs as one long typed table, with every line accounted for."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyproj
from jaxtyping import Bool, Float, Int

from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.survey.places import stray_fixes
from rme_jax.survey.read import silence
from rme_jax.survey.read.entries import Entries, read_entries, unread_levels
from rme_jax.survey.read.flags import NONE, Flags
from rme_jax.survey.read.formats import MAX_ROWS, read_tables
from rme_jax.survey.read.identity import UNIQUE, codes_of, identify, joined, numbered
from rme_jax.survey.read.mixing import unread_labels
from rme_jax.survey.read.names import CARRIERS, IDS, is_known
from rme_jax.survey.read.networks import Layer, with_layers, with_networks
from rme_jax.survey.read.positions import Positions, check_positions, convert
from rme_jax.survey.read.radios import radio_of
from rme_jax.survey.read.rows import ELSEWHERE, NoSuchRow
from rme_jax.survey.read.tables import Table, listed, name_key, recoded

MAX_EXTENT_M = 300_000.0


@dataclasses.dataclass(frozen=True)
class Log:
    """A row for each reading, in an order that does not depend on the files'."""

    row: Int[np.ndarray, "readings"]  # counted through all files
    scan: Int[np.ndarray, "readings"]
    walk: Int[np.ndarray, "readings"]  # its file, or its run within one
    xy: Float[np.ndarray, "readings 2"]  # metres on `plane`
    transmitter: Int[np.ndarray, "readings"]  # into `transmitters`; -1 where nothing was heard
    layer: Int[np.ndarray, "readings"]  # into `layers`, of which the first has most readings
    device: Int[np.ndarray, "readings"]  # into `devices`
    db: Float[np.ndarray, "readings"]  # NaN where nothing was heard
    fell_back: Bool[np.ndarray, "readings"]  # only an older technology or another SSID was heard
    transmitters: pd.DataFrame  # title, whether its id is `unique` or it is `nameless`, its `x` and `y`, and each id
    layers: list[Layer]
    radio: str  # what the columns suggest, for layers that name no technology
    devices: list[str]
    plane: pyproj.CRS | None  # None for local metres
    positions: Positions  # up to 1,000 of them, in the first file's columns and system
    ids: dict[str, str]  # the column of each role that tells transmitters apart
    columns: dict[str, str]  # the column of every role
    signals: list[str]
    unread: list[str]  # columns of levels that were not used
    notes: list[str]
    rows: int
    repeats: int  # rows that only repeat another
    dropped: dict[str, int]  # rows, by reason


class Ledger:
    """The readings still in use, and the reason for each row that has been dropped."""

    def __init__(self, entries: Sequence[Entries]) -> None:
        starts = np.cumsum([0, *(len(part.table) for part in entries)])
        self.source = entries[0].table.source + (f" and {len(entries) - 1} more" if len(entries) > 1 else "")
        self.frame = joined(
            [
                part.frame.assign(row=part.frame.row + start, scan=part.frame.scan + start, source=index)
                for index, (part, start) in enumerate(zip(entries, starts, strict=False))
            ]
        )
        self._skipped = sum((collections.Counter(part.table.skipped) for part in entries), collections.Counter())
        self._reasons: dict[str, int] = {}
        self._reason = np.full(starts[-1], -1)
        self.rows = int(starts[-1]) + self._skipped.total()
        faults = [part.faults | (part.positions.faults() if part.positions else {}) for part in entries]
        for reason in dict.fromkeys(reason for found in faults for reason in found):
            rows = [
                found.get(reason, np.zeros(len(part.table), bool)) for found, part in zip(faults, entries, strict=True)
            ]
            self.drop(reason, np.concatenate(rows)[self.frame.row.to_numpy()])

    def drop(self, reason: str, faulty: Bool[np.ndarray, "readings"]) -> None:
        """Leave out some readings. It is an error if no level remains."""
        if faulty.any():
            self._reason[self.frame.row.to_numpy()[faulty]] = self._reasons.setdefault(reason, len(self._reasons))
            self.frame = self.frame[~faulty].reset_index(drop=True)
        if self.frame.db.isna().all():
            reasons = self.dropped() | ({"no signal value": len(self.frame)} if len(self.frame) else {})
            counts = ", ".join(f"{reason}: {count:,}" for reason, count in reasons.items())
            raise InputError(f"{self.source} has no usable row ({counts})")

    def dropped(self) -> dict[str, int]:
        """How many lines gave nothing, by reason."""
        reason = self._reason.copy()
        reason[self.frame.row.to_numpy()] = -1
        counts = np.bincount(reason + 1, minlength=len(self._reasons) + 1)[1:].tolist()
        return dict(self._skipped + collections.Counter(dict(zip(self._reasons, counts, strict=True))))

    @property
    def xy(self) -> Float[np.ndarray, "readings 2"]:
        return np.column_stack([self.frame.x, self.frame.y])


def read_all(
    paths: Sequence[StrPath], flags: Flags, crs: pyproj.CRS | None, fingerprints: bool = False
) -> list[Entries]:
    """The long table of each file or sheet."""
    named, tables = set(map(name_key, flags.named())), list[Table]()
    for path in paths:
        tables += read_tables(path, lambda cell: is_known(cell) or name_key(cell) in named, flags.sheet)
        if sum(map(len, tables)) > MAX_ROWS:
            raise InputError(f"the files together are past the limit of {MAX_ROWS:,} rows: split them by area")
    entries, left_out, refusal = [], collections.Counter[str](), None
    for table in tables:
        table = table.with_column("file", table.part) if len(tables) > 1 else table
        try:
            entries.append(read_entries(table, flags, crs, fingerprints=fingerprints))
        except NoSuchRow as error:
            left_out, refusal = left_out + collections.Counter(table.skipped | {ELSEWHERE: len(table)}), error
    if refusal and not entries:
        raise refusal
    first = dataclasses.replace(
        entries[0].table, skipped=dict(left_out + collections.Counter(entries[0].table.skipped))
    )
    return [dataclasses.replace(entries[0], table=first), *entries[1:]]


def read_log(paths: Sequence[StrPath], flags: Flags, crs: pyproj.CRS | None) -> Log:
    """Read the files as one survey. Exact repeats count once. `crs` is that of x and y."""
    entries = read_all(paths, flags, crs)
    given, plane = _place(entries, flags)
    ledger = Ledger(entries)
    ledger.drop("stray position far from the rest", stray_fixes(ledger.xy))
    if (extent_km := np.ptp(ledger.xy, axis=0).max() / 1000) > MAX_EXTENT_M / 1000:
        raise InputError(
            f"{ledger.source} spans {extent_km:,.0f} km, and the limit is {MAX_EXTENT_M / 1000:.0f} km: split it"
        )

    heard = ledger.frame.db.notna().to_numpy()
    named, roles = identify(
        with_networks(ledger.frame[heard].reset_index(drop=True)), ledger.xy[heard], exact=bool(flags.by)
    )
    ledger.frame = joined([named, ledger.frame[~heard]]) if not heard.all() else named
    # A reading with no id has no map of its own. Alone in its scan, it still shows the coverage there.
    frame = ledger.frame
    frame["nameless"] = _nameless(frame, roles)
    ledger.drop(
        "no transmitter named",
        (frame.nameless & frame.scan.isin(frame.scan[frame.db.notna() & ~frame.nameless])).to_numpy(),
    )
    ledger.frame, layers = with_layers(ledger.frame, ledger.source)
    ledger.drop(silence.REASONS[silence.BLANK], ledger.frame.layer.to_numpy() < 0)
    ledger.frame["void"] = silence.says_nothing(ledger.frame)
    for kind, reason in silence.REASONS.items():
        ledger.drop(reason, (ledger.frame.void & (ledger.frame.silence == kind)).to_numpy())

    frame = ledger.frame
    heard = frame.db.notna().to_numpy()
    ids = [codes_of(frame, role)[heard] for role in (*roles, "operator", "technology", "measure")]
    transmitter = np.full(len(frame), -1)
    transmitter[heard] = numbered(*ids)
    device = numbered(codes_of(frame, "device"))
    stream = numbered(transmitter, frame.layer.to_numpy(), device * bool(roles))[heard]
    notes = _check_unread(entries, frame[heard], stream, flags, bool(roles))
    fields = np.stack([frame.db.fillna(np.inf), frame.y, frame.x, device, transmitter, frame.layer])
    order = np.lexsort(fields)
    kept = order[np.r_[True, (fields[:, order[1:]] != fields[:, order[:-1]]).any(axis=0)]]
    used = frame.iloc[kept]
    phones = frame.device.iloc[np.unique(device, return_index=True)[1]] if "device" in frame else [""]
    columns = {role: column for part in reversed(entries) for role, column in part.columns.items()}
    return Log(
        row=used.row.to_numpy(),
        scan=used.scan.to_numpy(),
        walk=numbered(used.source.to_numpy(), codes_of(used, "walk")),
        xy=ledger.xy[kept],
        transmitter=transmitter[kept],
        layer=used.layer.to_numpy(),
        device=device[kept],
        db=used.db.to_numpy(),
        fell_back=(used.silence == silence.FALLBACK).to_numpy(),
        transmitters=_transmitters(frame[heard], transmitter[heard], roles),
        layers=layers,
        radio=radio_of(entries),
        devices=["(blank)" if pd.isna(name) else name for name in phones],
        plane=plane,
        positions=dataclasses.replace(
            given, values=convert(ledger.xy[kept[:: len(kept) // 1000 + 1]], plane, given.crs)
        ),
        ids={role: columns[role] for role in roles if role in columns},
        columns=columns,
        signals=list(dict.fromkeys(column for part in entries for column in part.signals)),
        unread=list(dict.fromkeys(column for part in entries for column in unread_levels(part))),
        notes=list(dict.fromkeys(note for part in entries for note in part.notes)) + notes,
        rows=ledger.rows,
        repeats=frame.row.nunique() - used.row.nunique(),
        dropped=ledger.dropped(),
    )


def _place(entries: Sequence[Entries], flags: Flags) -> tuple[Positions, pyproj.CRS | None]:
    """Give each reading its `x` and `y` on one plane, and its mast's. Also returns the first file's positions."""
    given, plane = None, None
    for part in entries:
        assert part.positions is not None
        check_positions(part.table.source, part.positions, bool(flags.latitude))
        if given is None:
            given, plane = part.positions, part.positions.plane()
        elif (part.positions.crs is None) != (plane is None):
            raise InputError(
                f"{part.table.source}: some files are in degrees and some in metres: name their system with --crs"
            )
        row = part.frame.row.to_numpy()
        part.frame["x"], part.frame["y"] = part.positions.on(plane)[row].T
        if part.masts is not None and part.masts.usable().any():
            xy = part.masts.on(plane)[row]
            part.frame["mast x"], part.frame["mast y"] = xy.T
            codes, places = pd.factorize(part.masts.values[row] @ [1, 1j])
            if len(places) < len(row) / 10:  # more places than that are GPS jitter, and name no mast
                part.frame["mast"] = recoded(
                    np.where(np.isfinite(xy[:, 0]), codes, -1),
                    (f"{place.imag:.7g}, {place.real:.7g}" for place in places),
                )
    assert given is not None
    return given, plane


def _check_unread(
    entries: Sequence[Entries], frame: pd.DataFrame, stream: np.ndarray, flags: Flags, named: bool
) -> list[str]:
    """Raise if an unused column tells two signals apart. Returns a note if one may name the transmitters."""
    if flags.network or (flags.by or "").lower() == NONE:
        return []
    mixing, few = unread_labels(entries, frame, stream, with_device=not named and not flags.device)
    if mixing := mixing or ([] if named or entries[0].table.headed else few):
        raise InputError(
            f"{entries[0].table.source}: readings of different signals seem to be told apart by {listed(mixing)}: pass "
            f"--by={mixing[0]!r} if that names transmitters, or else --network=, --floor= or --device=; "
            "--network=none blends them"
        )
    return (
        [f"no column names the transmitter, so all is one map; --by could take {listed(few, 6)}"]
        if few and not named
        else []
    )


def _nameless(frame: pd.DataFrame, roles: Sequence[str]) -> Bool[np.ndarray, "entries"]:
    """Readings with no id, in a file and network where others have one."""
    named = np.any([codes_of(frame, role) >= 0 for role in ("", *roles) if role not in CARRIERS], axis=0)
    group = numbered(frame.source.to_numpy(), codes_of(frame, "technology"))
    return ~named & frame.db.notna().to_numpy() & (np.bincount(group, named) > 0)[group]


def _transmitters(frame: pd.DataFrame, transmitter: np.ndarray, roles: Sequence[str]) -> pd.DataFrame:
    first = frame.iloc[np.unique(transmitter, return_index=True)[1]]
    ids = first[list(roles)].astype(object).fillna("").reset_index(drop=True)
    has = [role for role in UNIQUE if role in first]
    unique = first[has].notna().any(axis=1).to_numpy() | (ids.drop(columns=[*CARRIERS], errors="ignore") == "").all(
        axis=1
    )
    xy = np.full((len(ids), 2), np.nan)
    if "mast x" in frame:
        masts = frame[["mast x", "mast y"]].groupby(transmitter)
        steady = (masts.quantile(0.9) - masts.quantile(0.1)).max(axis=1).to_numpy() < 100
        xy[steady] = masts.median().to_numpy()[steady]
    titles = [" / ".join(filter(None, row)) for row in ids.to_numpy()] if roles else [""] * len(ids)
    others = [role for role in (*IDS, *CARRIERS) if role in first and role not in roles]
    ids[others] = first[others].astype(object).fillna("").to_numpy()
    return ids.assign(title=titles, unique=unique, nameless=first.nameless.to_numpy(), x=xy[:, 0], y=xy[:, 1])
