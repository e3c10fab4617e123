"""Turn a column's numbers into levels: check them against their quantity's range, convert them, and drop fillers.

A filler is a number that a logger writes where it has no value, such as 0, -200 or 2147483647.
"""

import dataclasses
import re

import numpy as np
from jaxtyping import Bool, Float

from rme_jax.errors import InputError
from rme_jax.survey.read.names import Name, words_of

UNITS = ("dbm", "db", "minus", "loss", "index", "asu")
DBM, GAIN = "dBm", "path gain"  # other measures are called by their names
# Android's CellSignalStrength classes give the cellular ranges; margins allow for other receivers.
_RANGES = {"rsrp": (-156, -20), "rscp": (-130, -20), "snr": (-45, 70), "rsrq": (-45, 25), "loss": (-300, -2)}
_ANY_DBM = (-199, -2)
# (scale, offset, largest number), where dBm = scale * number + offset.
# An index gives the lower edge of its bin. LTE RSRP: 3GPP TS 36.133, 9.1.4. NR SS-RSRP: TS 38.133, 10.1.6.
# GSM RXLEV: TS 45.008, 8.1.4. UMTS RSCP: TS 25.133, 9.1.1.3.
# ASU is `getAsuLevel` of Android's CellSignalStrength classes. For UMTS that is the number of AT+CESQ.
_SCALES = {
    "index": {"LTE": (1, -141, 97), "NR": (1, -157, 126), "UMTS": (1, -116, 91), "GSM": (1, -111, 63)},
    "asu": {"LTE": (1, -140, 97), "NR": (1, -140, 97), "UMTS": (1, -120, 96), "GSM": (2, -113, 31)},
}
_IMPLIED = {"rsrp": "LTE", "rscp": "UMTS", "rxlev": "GSM"}
_COMMON_FILLERS = (0, -1, 99, 100, 127, 255, -200, -201, -999, 999, -9999, 9999)


@dataclasses.dataclass(frozen=True)
class Levels:
    """One column in dB, NaN where it has no level."""

    db: Float[np.ndarray, "rows"]
    measure: str  # DBM, GAIN, "dB", "SNR" or "RSRQ"
    note: str = ""  # how it was converted


def is_telling(values: Float[np.ndarray, "rows"]) -> Bool[np.ndarray, "rows"]:
    """Which numbers are surely not fillers."""
    return (np.abs(values) < 20_000) & ~np.isin(values, _COMMON_FILLERS)


def telling(values: Float[np.ndarray, "rows"]) -> Float[np.ndarray, "some"]:
    """The numbers that are surely not fillers."""
    return values[is_telling(values)]


def looks_like_dbm(values: Float[np.ndarray, "rows"]) -> bool:
    """Whether these could be received powers. A western longitude is none: it has many decimals and hardly varies."""
    values = telling(values)
    if not len(values) or not -200 < np.median(values) < -15 or np.mean(values > 0) > 0.1:
        return False
    return bool(np.ptp(values) >= 1 or (values == values.round(2)).all())


def read_levels(values: Float[np.ndarray, "rows"], name: Name, unit: str | None, technology: np.ndarray) -> Levels:
    """The levels of a column. `technology` has each row's, or "". Raises if the unit cannot be told."""
    role, note = name.role or "dbm", ""
    unit = unit or _unit(values, name, technology)
    if unit in _SCALES:
        technology = np.where(technology == "", name.technology or _IMPLIED.get(role, ""), technology)
        db, known = np.full(len(values), np.nan), sorted(set(technology[np.isfinite(values)]) & _SCALES[unit].keys())
        if not known:
            raise InputError(f"column {name.column!r} cannot be converted without a column of the technology")
        for kind in known:
            scale, offset, most = _SCALES[unit][kind]
            db = np.where((technology == kind) & (values >= 0) & (values <= most), scale * values + offset, db)
        db = np.where(values < -20, values, db)  # Tower Collector writes dBm where it has no ASU
        rules = ", ".join("{}: {} x number {:+}".format(kind, *_SCALES[unit][kind]) for kind in known)
        values, note = db, f"converted from {'ASU' if unit == 'asu' else 'the 3GPP index'} to dBm ({rules})"
    elif unit in ("minus", "loss"):
        # A byte's largest value stands for "no value". 127 is a reading if there are others close to it.
        real_127 = unit == "loss" or ((np.abs(values - 127) <= 3) & (values != 127)).any()
        values = np.where(np.isin(values, (255,) if real_127 else (127, 255)), np.nan, -np.abs(values))
        note = "given a minus sign" if unit == "minus" else "path loss, mapped as a negative gain"

    if unit == "loss":
        role, measure = "loss", GAIN
    else:
        measure = role.upper() if role in ("snr", "rsrq") else "dB" if unit == "db" else DBM
    low, high = _RANGES[role] if role in _RANGES and measure != "dB" else (-199, 249) if unit == "db" else _ANY_DBM
    db = np.where((values >= low) & (values <= high), values, np.nan)
    if role != "rsrp" and (unset := np.flatnonzero(db == -127)).size:  # Android's WifiInfo.INVALID_RSSI
        db[unset[np.isin(technology[unset], ("Wi-Fi", "Bluetooth")) | (name.technology == "Wi-Fi")]] = np.nan
    outside = np.isfinite(values) & np.isnan(db)
    if len(strange := np.unique(values[outside])) > 5 and outside.sum() > np.isfinite(db).sum() / 4:
        raise InputError(
            f"column {name.column!r} holds {strange[0]:g} to {strange[-1]:g}, "
            f"and such levels lie from {low} to {high}: convert it, or name another with --signal"
        )
    return Levels(db, measure, note)


def _unit(values: Float[np.ndarray, "rows"], name: Name, technology: np.ndarray) -> str:
    """One of `UNITS`, if the column's name and range leave no doubt."""
    values, role, words = telling(values), name.role, set(words_of(name.column))
    if role in ("snr", "rsrq", "loss") or words & {"dbw", "dbfs"}:
        return "loss" if role == "loss" else "db"
    if not len(values) or np.median(values) < -30:
        return "dbm"
    if np.median(values) < 0:
        return "dbm" if role in _IMPLIED or role == "rssi" or values.max() < 0 else "db"
    low, high, whole = values.min(), values.max(), not (values % 1).any()
    if "asu" in words:
        return "asu"
    if role in _IMPLIED and not re.search(r"(?i)%|percent|db\W?[u\u03bc]v", name.column):
        nr = name.technology == "NR" or bool((technology == "NR").any())
        fits = whole and high <= max(scale["NR" if nr else _IMPLIED[role]][2] for scale in _SCALES.values())
        # As unsigned dBm, too many would be above -44. RSCP's index and its ASU look alike, and are 4 dB apart.
        if fits and role != "rscp" and np.mean(values < 44) >= 0.1:
            return "index"
        if low >= 30 and high <= 156 and not fits:
            return "minus"
    elif "db" in words or (low < 0 and role in (None, "dbm")):
        return "db"
    raise InputError(
        f"column {name.column!r} holds {low:g} to {high:g}, which is not dBm: say what it is with --unit=minus "
        "(dBm without its sign), index (3GPP's), asu (Android's), loss (path loss) or db (any other level)"
    )


def filler_of(db: Float[np.ndarray, "levels"], apart: bool) -> float:
    """A low level such as -110 that stands for "no value", or -inf if there is none.

    It is the lowest and the commonest. With `apart`, it must also lie over 3 dB below the next.
    """
    levels, counts = np.unique(db[np.isfinite(db)], return_counts=True)
    if len(levels) < 2 or levels[0] > -90 or (apart and (len(levels) < 6 or levels[1] <= levels[0] + 3)):
        return -np.inf
    common = counts[0] > max(2, 0.02 * db.size, 3 * counts[levels <= levels[0] + 3].sum() / 4)
    return float(levels[0]) if common and counts[0] == counts.max() else -np.inf
