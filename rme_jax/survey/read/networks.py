"""Which operator each reading belongs to, and the layers: readings that can share a best server."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from rme_jax.errors import InputError
from rme_jax.survey.read import silence
from rme_jax.survey.read.identity import codes_of, fold, numbered
from rme_jax.survey.read.levels import DBM
from rme_jax.survey.read.names import CELLULAR
from rme_jax.survey.read.rows import lacking, wifi_scans
from rme_jax.survey.read.tables import listed, recoded

MAX_LAYERS = 100
OTHER_WLANS = "other networks"
_WLANS = 12  # so many SSIDs get layers of their own
_OLDER = {"NR": ("LTE", "UMTS", "GSM"), "LTE": ("UMTS", "GSM", "CDMA"), "UMTS": ("GSM",)}  # what a phone falls back on


@dataclasses.dataclass(frozen=True)
class Layer:
    """One network on one floor, in one measure."""

    name: str  # what sets it apart from the log's other layers
    measure: str
    labels: dict[str, str]  # its operator, MCC, MNC, technology, building and floor, as far as the log has them

    @property
    def technology(self) -> str:
        return self.labels["technology"]

    @property
    def network(self) -> str:
        """Its operator, technology and measure, without its floor."""
        return ", ".join(
            filter(None, (self.labels.get("operator"), self.technology, self.measure * (self.measure != DBM)))
        )

    @property
    def storey(self) -> str:
        """Its building and floor."""
        return " ".join(filter(None, map(self.labels.get, ("building", "floor"))))

    @property
    def is_mixture(self) -> bool:
        """Whether it holds the hidden and the rarely heard Wi-Fi networks, which no client can roam between."""
        return self.labels.get("operator") == OTHER_WLANS


def agrees(label: str, said: str | None) -> bool:
    """Whether a layer's label is what a row says. An operator's may end in its MCC and MNC, which may lose a zero."""
    return said is None or said.lstrip("0") in (fold(label).lstrip("0"), fold(label).partition(" (")[0])


def with_networks(frame: pd.DataFrame) -> pd.DataFrame:
    """The readings with one label for their operator. A log or scan of one network need not say so in each row."""
    source = frame.source.to_numpy()
    frame = frame.assign(technology=_filled_within(frame.technology.array, source))
    code = _codes(frame)
    name = frame.operator.array if "operator" in frame else code
    name = _filled_within(name, code.codes.astype(int))
    split = len(pd.unique(numbered(name.codes, code.codes)[code.notna()])) > len(pd.unique(name.codes[code.notna()]))
    if split or (name.isna() & code.notna()).any():
        name = _combined(
            lambda text, own: text if own is None else f"{text} ({own})" if text and split else text or own, name, code
        )
        name = name if not split else recoded(np.where(code.isna(), -1, name.codes), name.categories)
    cellular = (frame.technology.isin(CELLULAR) | (codes_of(frame, "pci") >= 0)).to_numpy().astype(int)
    for whole in (source, frame.scan.to_numpy()):
        name = _filled_within(name, numbered(whole, cellular))
    return frame.assign(operator=_with_wlans(name, frame) if "wlan" in frame else name)


def _with_wlans(operator: pd.Categorical, frame: pd.DataFrame) -> pd.Categorical:
    """A Wi-Fi network is an SSID. Those heard at most places keep their names, and the rest share one."""
    wifi = (frame.technology == "Wi-Fi").to_numpy()
    ssid = _filled_within(frame.wlan.array, np.where(wifi, codes_of(frame, "mac"), -1))
    visits = pd.DataFrame({"ssid": ssid.codes, "x": frame.x, "y": frame.y})[ssid.notna()].drop_duplicates()
    places = np.bincount(visits.ssid, minlength=len(ssid.categories))
    floors = numbered(codes_of(frame, "building"), codes_of(frame, "floor")).max() + 1
    kept = np.argsort(-places, kind="stable")[: np.clip(MAX_LAYERS // floors - 2, 1, _WLANS)]
    if not len(kept := kept[places[kept] >= 3]):
        return operator
    codes = np.where(np.isin(ssid.codes, kept), ssid.codes.astype(int) + 1, 0) + len(operator.categories)
    return recoded(np.where(wifi, codes, operator.codes), [*operator.categories, OTHER_WLANS, *ssid.categories])


def _codes(frame: pd.DataFrame) -> pd.Categorical:
    """MCC-MNC, from those columns, or from a CGI such as 262-02-1001 or WiGLE's 26202_12_1001."""
    blank = recoded(np.full(len(frame), -1), [])
    if "mnc" in frame:
        mcc = frame.mcc.array if "mcc" in frame else recoded(np.zeros(len(frame), int), ["MNC"])
        return _combined(lambda mcc, mnc: mcc and mnc and f"{mcc}-{mnc.zfill(2)}", mcc, frame.mnc.array)
    for role in ("eci", "mac"):
        if role in frame:
            found = frame[role].cat.categories.str.extract(r"^(\d{3})[-_:]?(\d{1,3})[-_:]\d+(?:[-_:]\d+)*$").to_numpy()
            if pd.notna(found).any():
                return recoded(
                    codes_of(frame, role), (f"{mcc}-{int(mnc):02}" if pd.notna(mcc) else None for mcc, mnc in found)
                )
    return blank


def _combined(
    join: Callable[[str | None, str | None], str | None], first: pd.Categorical, second: pd.Categorical
) -> pd.Categorical:
    pair = numbered(first.codes, second.codes)
    rows = np.unique(pair, return_index=True)[1]
    return recoded(
        pair,
        (
            join(*(None if pd.isna(text) else text for text in texts))
            for texts in zip(first[rows], second[rows], strict=True)
        ),
    )


def _filled_within(labels: pd.Categorical, group: Int[np.ndarray, "rows"]) -> pd.Categorical:
    """Blanks take the label of their group, if it has just one. Group -1 is none."""
    codes, known = labels.codes.astype(int), labels.notna() & (group >= 0)
    if labels.notna().all() or not known.any():
        return labels
    low, high = np.full(group.max() + 2, len(labels.categories)), np.full(group.max() + 2, -1)
    np.minimum.at(low, group[known], codes[known])
    np.maximum.at(high, group[known], codes[known])
    return recoded(np.where(labels.isna() & (low == high)[group], high[group], codes), labels.categories)


def with_layers(frame: pd.DataFrame, source: str) -> tuple[pd.DataFrame, list[Layer]]:
    """The entries with their `layer`, the largest first. A silent one joins each that it may have missed, or -1."""
    roles = ["operator", "technology", *["building", "floor"] * ("floor" in frame), "measure"]
    roles, heard = [role for role in roles if role in frame], frame.db.notna().to_numpy()
    codes = np.column_stack([codes_of(frame, role) for role in roles])
    kind = numbered(*codes[heard].T)
    order = np.argsort(-np.bincount(kind), kind="stable")
    first = np.flatnonzero(heard)[np.unique(kind, return_index=True)[1][order]]
    labels = frame[roles].iloc[first].astype(object).fillna("")
    if len(labels) > MAX_LAYERS:
        role = labels.nunique().idxmax()
        raise InputError(
            f"{source} has {len(labels):,} networks and floors ({role} {listed(labels[role].unique(), 4)}), "
            f"and the limit is {MAX_LAYERS}: choose some with --where"
        )

    _refuse_dead(frame, heard, source)

    layer, layers = np.full(len(frame), -1), []
    layer[heard] = np.argsort(order)[kind]
    parts, phone = [frame.assign(layer=layer)], numbered(frame.source.to_numpy(), codes_of(frame, "device"))
    scans = wifi_scans(frame, np.column_stack([frame.x, frame.y])) if "wlan" in frame else None
    varying = [role for role in roles if labels[role].nunique() > 1]
    for index, (row, own) in enumerate(zip(first, labels.to_dict("records"), strict=True)):
        if not heard.all():  # a phone that heard nothing at all was listening to cells
            listening = np.isin(phone, phone[layer == index]) | (
                ~np.isin(phone, phone[heard]) & (own["technology"] in CELLULAR)
            )
            parts.append(
                frame[~heard & listening & ((codes == codes[row]) | (codes < 0)).all(axis=1)].assign(layer=index)
            )
        if (older := frame.technology.isin(_OLDER.get(own["technology"], ())).to_numpy() & heard).any():
            same = (np.delete(codes == codes[row], [1, -1], axis=1)).all(axis=1) & np.isin(phone, phone[layer == index])
            fell_back = frame[older & same & ~frame.scan.isin(frame.scan[layer == index])].drop_duplicates("scan")
            parts.append(fell_back.assign(layer=index, db=np.nan, silence=silence.FALLBACK))
        if scans is not None and own["technology"] == "Wi-Fi" and own["operator"] != OTHER_WLANS:
            same = (codes[:, 1:] == codes[row, 1:]).all(axis=1) & np.isin(phone, phone[layer == index])
            missed = lacking(np.where(same, scans, -1), layer == index)
            parts.append(frame.iloc[missed].assign(layer=index, db=np.nan, silence=silence.FALLBACK))
        words = [
            own[role] if role not in ("building", "floor") or role in own[role].lower() else f"{role} {own[role]}"
            for role in varying
            if own[role] not in ("", DBM)
        ]
        for role in {"mcc", "mnc"} & set(frame):
            own[role] = next(iter(frame[role][layer == index].mode()), "")
        layers.append(Layer(", ".join(words) or "other" * (len(labels) > 1), own.pop("measure"), own))
    return pd.concat(parts, ignore_index=True), layers


def _refuse_dead(frame: pd.DataFrame, heard: Bool[np.ndarray, "entries"], source: str) -> None:
    """A floor or an operator with no service anywhere has no level to map, and must not vanish from a sign-off."""
    roles = [role for role in ("operator", *["building", "floor"] * ("floor" in frame)) if role in frame]
    live = frame.loc[heard, roles].drop_duplicates().astype(object).fillna("").to_numpy()
    said = frame.loc[frame.silence == silence.SAID, [*roles, "x", "y"]].drop_duplicates()
    for labels, places in said[roles].astype(object).fillna("").value_counts().items():
        wanted = [fold(label) or None for label in labels]
        if places >= 3 and not any(
            all(agrees(a, b) or not a for a, b in zip(row, wanted, strict=True)) for row in live
        ):
            name = ", ".join(f"{role} {label}" for role, label in zip(roles, labels, strict=True) if label)
            raise InputError(
                f"{source}: {name} had no service at all of its {places:,} places, so it fails and has no level to "
                "map: choose the rest with --where"
            )
