"""Choose the columns that hold levels, and the id columns that go with each."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from rme_jax.errors import InputError
from rme_jax.survey.read import levels
from rme_jax.survey.read.flags import Doubts, Flags
from rme_jax.survey.read.names import CELLULAR, IDS, LEVELS, OTHER_MEASURES, PLAIN, Name, name_of, words_of
from rme_jax.survey.read.tables import Table, listed

_MAC = re.compile(r"(?i)(?:[0-9a-f]{2}[:_-]?){5}[0-9a-f]{2}")
_BRANCHES = frozenset(["ant", "antenna", "port", "branch", "chain", "sim"])  # of one receiver


@dataclasses.dataclass(frozen=True)
class Signal:
    """The readings that one column gives."""

    name: Name
    rows: Int[np.ndarray, "readings"]
    db: Float[np.ndarray, "readings"]
    technology: np.ndarray | str  # of each reading, or of all
    measure: str
    note: str = ""
    own: bool = False  # the column itself stands for a transmitter
    filler_db: float = -np.inf  # a level that stood for "no value"


def level_columns(table: Table, names: Sequence[Name], any_name: bool = False) -> list[Name]:
    """The columns whose values are like dBm. With `any_name`, only those named as another quantity are left out."""
    if any_name:
        names = [name for name in names if name.role not in ("latitude", "longitude", "other", *OTHER_MEASURES)]
    else:
        names = [name for name in names if name.role in (None, *IDS, *LEVELS)]  # "AP 3" holds its levels
    return [name for name in names if levels.looks_like_dbm(table.parse(name.column)[0])]


def find_signals(
    table: Table,
    names: Sequence[Name],
    ids: Sequence[Name],
    technology: np.ndarray,
    flags: Flags,
    doubts: Doubts,
) -> list[Signal]:
    """Every reading of the table. `technology` has each row's, or ""."""
    identified = {name.group for name in ids if name.role in IDS and (name.role != "node" or not name.plain)}
    named, by_column = flags.columns(table, "signal"), {name.column: name for name in names}
    try:
        if named:
            chosen = [by_column.get(column) or name_of(column) for column in named]
            if len(chosen) > 1 and not all(name.group in identified or name.plain for name in chosen):
                return read_wide(table, chosen, technology, flags.unit)
            alike = {(name.role, kind) for name in chosen for kind in ("", name.technology)}
            neighbours = [name for name in names if name.neighbour and name.group in identified and name not in chosen]
            groups = _by_group(chosen + [name for name in neighbours if (name.role, name.technology) in alike])
        else:
            found = _ranked(table, names, technology)
            groups, wide = _arranged(found, identified)
            if wide:
                return read_wide(table, wide, technology, flags.unit)
        signals = [signal for group in groups for signal in _read_group(table, group, technology, flags.unit)]
    except InputError as error:
        doubts.append(str(error).removeprefix(f"{table.source}, ").replace(f"{table.source} has", "it has"))
        return []
    # A log may have had no service throughout.
    return signals or [
        Signal(next(filter(None, groups))[0], np.zeros(0, int), np.zeros(0), np.zeros(0, str), levels.DBM)
    ]


def _arranged(found: Sequence[Name], identified: set) -> tuple[list[list[Name]], list[Name]]:
    """The groups of columns that give one reading each; or else the columns that are one transmitter each.

    `identified` has the `Name.group` of each id column.
    """
    best = {name.technology: name.role for name in reversed(found)}
    named = PLAIN in identified  # the row has a transmitter of its own
    paired = [name for name in found if name.group in identified and not name.plain]
    paired = [name for name in paired if _comparable(name, best[name.technology])]
    loose = [name for name in found if name.plain or not (name.neighbour or name.group in identified)]
    loose = loose or ([] if paired or len(found) > 1 else list(found))
    if any(not name.neighbour for name in paired):  # a column with no id then only sums the others up
        loose = [name for name in loose if name.plain and named]
    main: list[Name] = []
    for rivals in _by(loose, lambda name: (name.technology, name.role)):
        strongest = [name for name in rivals if name.rest <= {"max", "best"} and not name.numbers]
        rivals = [name for name in rivals if name.plain] or strongest or rivals
        if len({name.column for name in rivals}) == 1:
            main.append(rivals[0])
        elif not main and _are_transmitters(rivals) and not named:
            return [], rivals
        elif not any(name.technology in ("", rivals[0].technology) for name in main):
            raise InputError(
                f"the signal may be any of {listed(name.column for name in rivals)}: choose with "
                f"--signal={rivals[0].column!r}, or give several with commas if each is a transmitter"
            )
    if not main and not paired:
        candidates = f" (perhaps {listed(name.column for name in found)})" if found else ""
        raise InputError(f"no signal found{candidates}: name its column with --signal")
    return [main, *_by_group(paired)], []


def _by(names: Sequence[Name], key: Callable[[Name], object]) -> list[list[Name]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return list(groups.values())


def _by_group(names: Sequence[Name]) -> list[list[Name]]:
    return _by(names, lambda name: name.group)


def _comparable(name: Name, best: str | None) -> bool:
    """Whether a column may share a map with levels of the role `best`.

    RSSI is the power of the whole channel and RSRP that of one resource element (3GPP TS 36.214, 5.1.1 and 5.1.3).
    """
    return name.role == best or (name.role != "asu" and not (name.role == "rssi" and best in ("rsrp", "rscp")))


def _ranked(table: Table, names: Sequence[Name], technology: np.ndarray) -> list[Name]:
    """The columns that may be the signal, the likeliest first."""
    found, doubtful, empty = [], [], []
    for name in names:
        if name.role in LEVELS and not name.rest & {"tx", "noise", "threshold", "predicted", "target", "min"}:
            values, other = table.parse(name.column)
            size = np.abs(levels.telling(values)).max(initial=0)  # up to 5 it is bars, and up to 15 perhaps floors
            if levels.looks_like_dbm(values) or (name.role in ("rsrp", "rscp") and (size > 5 or other.any())):
                found.append(name)
            elif (size > 15 and name.plain) if name.role == "dbm" else (size > 5 or other.any()):
                doubtful.append(name)
            elif name.plain and not other.any():
                empty.append(name)
    cellular = np.isin(technology, CELLULAR).any() or any(name.role in ("pci", "mcc", "area") for name in names)
    order = LEVELS if cellular else ("rsrp", "rscp", "rssi", "rxlev", "dbm", "asu")

    def filled(role: str) -> list[Name]:
        return [name for name in names if name.role == role and np.isfinite(table.parse(name.column)[0]).any()]

    def unnamed() -> list[Name]:
        columns = [name for name in level_columns(table, names) if name.role not in LEVELS]
        columns = [name for name in columns if name.numbers or not name.rest >= {"tx", "power"}]
        words = (frozenset(filter(str.isalpha, words_of(name.column))) for name in columns)
        return [
            Name(name.column, "dbm", numbers=name.numbers, rest=rest) for name, rest in zip(columns, words, strict=True)
        ]

    return (
        sorted(found, key=lambda name: order.index(name.role))
        or [name for name in filled("loss") if np.nanmedian(np.abs(table.parse(name.column)[0])) > 30]  # not of packets
        or sorted(doubtful, key=lambda name: name.role == "dbm")[:1]
        or unnamed()
        or filled("snr")
        or filled("rsrq")
        or empty[:1]
    )


def _are_transmitters(names: Sequence[Name]) -> bool:
    """Whether these columns are one for each transmitter: numbered alike, or named by MAC addresses."""
    if all(_MAC.search(name.column) for name in names):
        return True
    numbered = all(name.numbers and not name.column.isdecimal() for name in names)
    stems = {name.rest for name in names}
    branches = names[0].rest & _BRANCHES or (names[0].role == "rsrp" and "rx" in words_of(names[0].column))
    return (numbered and len(stems) == 1 and not branches) or len(names) > 12


def read_wide(table: Table, names: Sequence[Name], technology: np.ndarray, unit: str | None = None) -> list[Signal]:
    """The readings of columns that are one transmitter each. They share their unit and their filler."""
    signals, blanks = [], False
    for name in names:
        values = table.numbers(name.column)[0]
        read = levels.read_levels(values, name, unit, technology)
        rows, blanks = np.flatnonzero(np.isfinite(read.db)), blanks or bool(np.isnan(read.db).any())
        signals.append(Signal(name, rows, read.db[rows], name.technology, read.measure, read.note, own=True))
    # A logger that writes blanks needs no filler, so there a filler must also lie clear of the real levels.
    filler = levels.filler_of(np.concatenate([signal.db for signal in signals]), apart=blanks)
    return [_without(signal, filler) for signal in signals]


def _without(signal: Signal, filler: float) -> Signal:
    if (kept := signal.db != filler).all():
        return signal
    technology = signal.technology if isinstance(signal.technology, str) else signal.technology[kept]
    note = signal.note or f'{filler:g} taken for "no value", as it is the lowest and the commonest'
    return dataclasses.replace(
        signal, rows=signal.rows[kept], db=signal.db[kept], technology=technology, note=note, filler_db=filler
    )


def _read_group(table: Table, names: Sequence[Name], technology: np.ndarray, unit: str | None) -> list[Signal]:
    """One reading for each row and technology. A later column fills in only where it cannot mix two quantities."""
    signals: list[Signal] = []
    first = np.full(len(table), np.nan)  # each row's first reading
    heard: dict[str, np.ndarray] = {}  # the rows that have one, for each technology
    for name in names:
        values = (table.parse if signals else table.numbers)(name.column)[0]
        read = levels.read_levels(values, name, None if signals and levels.looks_like_dbm(values) else unit, technology)
        filled, both = np.isfinite(read.db), np.isfinite(read.db + first)
        same = any(signal.name.role == name.role for signal in signals) or (
            both.any() and np.median(np.abs(read.db - first)[both]) <= 1
        )
        implied = {"rsrp": "LTE", "rscp": "UMTS"}.get(name.role or "", "")
        kind = (
            np.where(technology == "", implied, technology)
            if not name.technology
            else np.full(len(table), name.technology)
        )
        if implied == "LTE" and not name.technology:  # beside an NR column, plain RSRP is that of the LTE anchor
            for other in names:
                if other.technology == "NR":
                    nr = table.parse(other.column)[0]
                    kind = np.where(np.isfinite(nr) & (nr < -20), np.where(nr == values, "NR", "LTE"), kind)
        for known, rows in heard.items():
            theirs = (kind == known) | (kind == "") | (known == "" and not implied and not name.technology)
            if not same and len(heard) == 1 and 10 * rows.sum() < (filled & theirs).sum():
                raise InputError(
                    f"{signals[0].name.column!r} is nearly empty beside {name.column!r}: choose with --signal"
                )
            filled &= ~(theirs & rows if same else theirs)
        if not filled.any():
            continue
        rows = np.flatnonzero(filled)
        wideband = [*CELLULAR[:3], *[""] * any(name_of(column).role == "pci" for column in table.columns)]
        measure = "RSSI" if name.role == "rssi" and np.isin(kind[rows], wideband).all() else read.measure
        signal = Signal(name, rows, read.db[rows], kind[rows], measure, read.note)
        # Levels also pile up on a receiver's noise floor, or at the low end of a cellular range. Those are readings.
        filler = levels.filler_of(signal.db, apart=True)
        signal = signal if implied and filler <= -110 else _without(signal, filler)
        signals.append(signal)
        first = np.where(np.isnan(first) & filled, read.db, first)
        for known in set(kind[filled].tolist()):
            heard[known] = heard.get(known, False) | (filled & (kind == known))
    return signals
