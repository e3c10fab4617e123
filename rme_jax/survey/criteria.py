"""What a layer's levels are, and the level from which they pass."""

import dataclasses

from rme_jax.survey.read.levels import DBM
from rme_jax.survey.read.networks import Layer

# The quantity, and a usual design target in dBm. LoRa's is 3 dB above the sensitivity at SF7 and 125 kHz.
_USUAL = {
    "LTE": ("RSRP", -100.0),
    "NR": ("RSRP", -100.0),
    "UMTS": ("RSCP", -100.0),
    "GSM": ("RxLev", -100.0),
    "Wi-Fi": ("Wi-Fi RSSI", -67.0),
    "Bluetooth": ("Bluetooth RSSI", -85.0),
    "LoRa": ("LoRa RSSI", -120.0),
}
_UNKNOWN = ("Signal", -100.0)
# A carrier's RSSI sums all its subcarriers (3GPP TS 36.214), so it is some 25 dB above its RSRP.
_CARRIER = ("RSSI", -75.0)


@dataclasses.dataclass(frozen=True)
class Criterion:
    """A quantity and its threshold. Only a received power has a default one."""

    quantity: str
    unit: str
    threshold_db: float | None
    assumed: bool = False  # the log names no technology, and the threshold is that of the likeliest


def criterion_of(layer: Layer, radio: str, threshold_db: float | None) -> Criterion:
    """`radio` stands in for a technology that the layer does not name. `threshold_db` is the user's.

    >>> criterion_of(Layer("", "dBm", {"technology": ""}), "LoRa", None)
    Criterion(quantity='LoRa RSSI', unit='dBm', threshold_db=-120.0, assumed=True)
    """
    if layer.measure not in (DBM, "RSSI"):
        return Criterion(
            "Level" if layer.measure == "dB" else layer.measure[0].upper() + layer.measure[1:], "dB", threshold_db
        )
    quantity, usual = _USUAL.get(layer.technology or radio, _UNKNOWN) if layer.measure == DBM else _CARRIER
    if threshold_db is not None or layer.is_mixture:
        return Criterion(quantity, DBM, threshold_db)
    return Criterion(quantity, DBM, usual, assumed=layer.measure == DBM and not layer.technology)
