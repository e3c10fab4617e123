"""Which network and which transmitter each reading belongs to, from ids that may be partial."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from rme_jax.survey.read.names import CARRIERS, CELLULAR, IDS
from rme_jax.survey.read.tables import recoded

UNIQUE = ("eci", "mac", "gateway", "sender", "column", "mast")  # unlike a PCI, these are not used again elsewhere
_BAND_RATIO = 1.1  # frequencies farther apart than this are not hop channels of one band


def fold(text: str) -> str:
    """What two spellings of one label share."""
    return unicodedata.normalize("NFKC", text).casefold()


def joined(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Long tables one after the other. Labels that differ only in letter case become one, and are sorted."""
    result = {}
    for name in dict.fromkeys(name for frame in frames for name in frame):
        parts = [frame[name].array if name in frame else None for frame in frames]
        if not isinstance(next(part for part in parts if part is not None), pd.Categorical):
            result[name] = np.concatenate([frame.get(name, np.full(len(frame), np.nan)) for frame in frames])
            continue
        spelling = {
            fold(text): text for text in sorted(text for part in parts if part is not None for text in part.categories)
        }
        number = {
            key: index for index, key in enumerate(sorted(spelling, key=lambda key: (len(key) * key.isdigit(), key)))
        }
        codes = [
            np.full(len(frame), -1)
            if part is None
            else np.array([*(number[fold(text)] for text in part.categories), -1])[part.codes]
            for frame, part in zip(frames, parts, strict=True)
        ]
        result[name] = recoded(np.concatenate(codes), (spelling[key] for key in number))
    return pd.DataFrame(result)


def numbered(*codes: np.ndarray) -> Int[np.ndarray, "rows"]:
    """Number the combinations of some whole numbers (-1 or more) from 0, in sorted order."""
    key = np.zeros(len(codes[0]), np.int64)
    for part in codes:
        key = pd.factorize(key * (int(part.max(initial=0)) + 2) + part + 1, sort=True)[0]
    return key


def codes_of(frame: pd.DataFrame, role: str) -> Int[np.ndarray, "rows"]:
    """A role's labels as numbers, -1 where blank or absent."""
    return frame[role].array.codes.astype(np.int64) if role in frame else np.full(len(frame), -1)


def splitting(frame: pd.DataFrame, roles: Sequence[str], within: np.ndarray) -> list[str]:
    """The roles that add to those before them: they tell more rows of one group `within` apart, or fill blanks."""
    chosen: list[str] = []
    for role in roles:
        codes = codes_of(frame, role)
        before = numbered(within, *(codes_of(frame, other) for other in chosen))[codes >= 0]
        unnamed = role not in CARRIERS and all((codes_of(frame, other)[codes >= 0] < 0).any() for other in chosen)
        if len(before) and (unnamed or numbered(before, codes[codes >= 0]).max() + 1 > len(pd.unique(before))):
            chosen.append(role)
    return chosen


def completed(
    codes: Int[np.ndarray, "rows roles"], xy: Float[np.ndarray, "rows 2"], naming: int
) -> Int[np.ndarray, "rows roles"]:
    """Fill each row's blanks (-1) from rows that agree with it and say more: the nearest, if they differ.

    The last `naming` roles are ids. A row with no id is completed only if there is a single candidate.
    """
    kind = numbered(*codes.T)
    kinds = np.empty((kind.max() + 1, codes.shape[1]), int)
    kinds[kind] = codes
    filled = kinds >= 0
    if (filled == filled[0]).all():
        return codes
    rows_of = np.split(np.argsort(kind, kind="stable"), np.cumsum(np.bincount(kind))[:-1])
    codes, final = codes.copy(), np.ones(len(kinds), bool)
    for pattern in sorted(np.unique(filled, axis=0), key=lambda pattern: -pattern.sum()):
        same = (filled == pattern).all(axis=1)
        fuller, key = (
            filled[:, pattern].all(axis=1) & ~same & final,
            numbered(np.zeros(len(kinds), int), *kinds[:, pattern].T),
        )
        options = pd.Series(np.flatnonzero(fuller)).groupby(key[fuller]).agg(list).to_dict()
        for index in np.flatnonzero(same):
            choices, rows = options.get(key[index], []), rows_of[index]
            if len(choices) == 1:
                codes[rows], final[index] = kinds[choices[0]], False
            elif choices and pattern[len(pattern) - naming :].any():
                theirs = np.concatenate([rows_of[choice] for choice in choices])
                codes[rows], final[index] = codes[theirs[KDTree(xy[theirs]).query(xy[rows])[1]]], False
    return codes


def identify(frame: pd.DataFrame, xy: Float[np.ndarray, "readings 2"], exact: bool) -> tuple[pd.DataFrame, list[str]]:
    """The readings with their blank ids filled in, and the roles that tell transmitters apart.

    With `exact`, the user has named the id columns, so all of them count as they are.
    """
    roles = [role for role in frame if role.startswith("by ") or role == "column"]
    roles += [role for role in (*IDS, "mast") if role in frame]
    radio = numbered(codes_of(frame, "measure"), codes_of(frame, "technology"))
    if not exact:
        _keep_what_identifies(frame, roles)
    carriers = [] if exact else [role for role in CARRIERS if role in frame]
    order = ["operator", *carriers, *roles]
    codes = np.column_stack([radio, *(codes_of(frame, role) for role in order)])
    if "eci" in roles and not exact:
        codes = _without_stale(codes, numbered(radio, codes[:, 1], codes_of(frame, "eci")), codes_of(frame, "eci") >= 0)
    codes = completed(codes, xy, len(roles))
    for role, column in zip(order, codes.T[1:], strict=True):
        frame[role] = recoded(column, frame[role].cat.categories)
    roles.sort(key=lambda role: round(float(frame[role].isna().mean()), 1))
    return frame, roles if exact else splitting(frame, roles + carriers, numbered(radio, codes[:, 1]))


def _keep_what_identifies(frame: pd.DataFrame, roles: Sequence[str]) -> None:
    """Blank the labels that would split one transmitter."""

    def has(*some: str) -> np.ndarray:
        return np.any([codes_of(frame, role) >= 0 for role in some], axis=0)

    movers = [role for role in ("node", "sender") if role in frame]
    if "gateway" in frame and "device" not in frame and movers:
        frame["device"] = frame[movers[0]]  # beside a gateway, the node is what was carried round
    cellular = frame.technology.isin(CELLULAR).to_numpy() | has("pci")
    for role in {"ssid", "node", "site", "sender"} & set(roles):
        frame.loc[has("mac", "gateway", "column"), role] = None
    if "mast" in roles:
        frame.loc[has(*UNIQUE[:-1]), "mast"] = None
    for role in {"channel", "frequency"} & set(frame):
        # A cell keeps its channel, and a scanner lists several at once. Other radios hop, or change theirs.
        scan = frame.scan.to_numpy()
        listed = np.bincount(scan[np.unique(numbered(scan, codes_of(frame, role)), return_index=True)[1]])[scan] > 1
        fixed = cellular | (listed.mean() > 0.5 and not has(*IDS).any())
        band = np.full(len(frame), -1) if role == "channel" else _bands(frame[role].array)
        codes = np.where(fixed, codes_of(frame, role), np.where(has("mac", "gateway"), -1, band))
        frame[role] = recoded(codes, frame[role].cat.categories)


def _without_stale(codes: np.ndarray, cell: np.ndarray, named: np.ndarray) -> np.ndarray:
    """At a handover some ids lag behind by a row. A rare combination gives way to its cell's commonest."""
    kind = numbered(*codes.T)
    count = np.bincount(kind)[kind]
    commonest, order = np.zeros(cell.max() + 1, int), np.argsort(count, kind="stable")
    commonest[cell[order]] = order
    stale = named & (count <= np.maximum(count[commonest[cell]] // 10, 2)) & (count < count[commonest[cell]])
    return np.where(stale[:, None], codes[commonest[cell]], codes)


def _bands(frequency: pd.Categorical) -> Int[np.ndarray, "rows"]:
    """The code of the lowest frequency in each one's band."""
    text = frequency.categories.str.extract(r"^([\d.,]+)")[0].str.replace(",", ".")
    values = pd.to_numeric(text, errors="coerce").to_numpy()
    order = np.argsort(values)
    starts = ~(values[order][1:] <= _BAND_RATIO * values[order][:-1])
    lowest = order[np.maximum.accumulate(np.r_[0, starts * np.arange(1, len(order))])][np.argsort(order)]
    return np.append(lowest, -1)[frequency.codes]
