"""Infer a log's radio technology from its columns, for the default threshold of layers that name none."""

from collections.abc import Sequence

import numpy as np

from rme_jax.survey.read.entries import Entries
from rme_jax.survey.read.names import CELLULAR_ROLES, name_of, words_of

CELL = "cellular"
_WORDS = {
    "LoRa": {"lora", "lorawan", "sf", "spreading", "spreadingfactor", "deveui", "appeui"},
    "Bluetooth": {"bluetooth", "ble", "beacon", "ibeacon", "minor"},
    "Wi-Fi": {"wifi", "wlan", "ap", "bssid", "ssid"},
}
_WIFI_MHZ = [(2400, 2484), (5150, 7125)]  # IEEE 802.11's band at 2.4 GHz, and those at 5 and 6 GHz


def radio_of(entries: Sequence[Entries]) -> str:
    """A technology, `CELL` for a mobile network of any generation, or "" if nothing tells."""
    used = {role for part in entries for role in part.columns}
    names = [(part.table, name_of(column)) for part in entries for column in part.table.columns[:200]]
    words = {word for _, name in names for word in words_of(name.column)}
    if used & CELLULAR_ROLES:
        return CELL
    for radio, telling in _WORDS.items():
        if words & telling:
            return radio
    if any(name.role == "hop limit" for _, name in names) or ("gateway" in used and "mac" not in used):
        return "LoRa"
    for table, name in names:
        mhz = table.parse(name.column)[0] if name.role == "frequency" else np.zeros(0)
        mhz = np.where(mhz < 10, 1000 * mhz, mhz)  # given in GHz
        if 2 * sum(((mhz >= low) & (mhz <= high)).sum() for low, high in _WIFI_MHZ) > np.isfinite(mhz).sum():
            return "Wi-Fi"
    return "Wi-Fi" if "mac" in used else ""
