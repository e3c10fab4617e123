"""The last guard against a blended map: a column, whatever its name, that tells two signals apart at one place."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.spatial import KDTree

from rme_jax.survey.read.entries import Entries
from rme_jax.survey.read.identity import joined, numbered
from rme_jax.survey.read.names import CARRIERS, IDS

_TRIED = 4000  # readings, all close together
_ROLES = (None, "technology", "operator", "floor", "building", "walk", *IDS, *CARRIERS)


def unread_labels(
    entries: Sequence[Entries], frame: pd.DataFrame, stream: Int[np.ndarray, "readings"], with_device: bool
) -> tuple[list[str], list[str]]:
    """The unused columns that tell signals apart, and all with so few values that they may name transmitters.

    `stream` numbers what should be one signal: one transmitter, on one floor, heard by one phone.
    """
    xy = np.column_stack([frame.x, frame.y])
    near = np.argsort(np.abs(xy - xy[len(xy) // 2]).sum(axis=1), kind="stable")[:_TRIED]
    near = near[np.argsort(frame.source.to_numpy()[near], kind="stable")]
    frame, xy, stream, parts = frame.iloc[near], xy[near], stream[near], []
    starts = np.cumsum([0, *(len(part.table) for part in entries)])
    for index, part in enumerate(entries):
        head = part.table.rows(frame.row[frame.source == index].to_numpy() - starts[index])
        columns = [name.column for name in part.spare[:200] if name.role in _ROLES]
        columns += [part.columns["device"]] if with_device and "device" in part.columns else []
        parts.append(pd.DataFrame({column: head.labels(column) for column in columns}, index=range(len(head))))

    mixing, few = [], []
    for column, labels in joined(parts).items():
        codes, db = labels.array.codes.astype(int), frame.db.to_numpy()
        splits = numbered(stream, codes).max() > numbered(stream).max()
        if splits and 1 < len(np.unique(codes[codes >= 0])) <= min(len(codes) / 8, 100) and (codes >= 0).mean() > 0.5:
            few.append(str(column))
            if phones := any(column == part.columns.get("device") for part in entries):  # they may differ by a constant
                db = db - pd.Series(db).groupby(codes).transform("mean").to_numpy()
            mixing += [str(column)] * _mixes(xy, db, stream, codes, may_follow=not phones)
    return mixing, few


def _mixes(
    xy: Float[np.ndarray, "readings 2"], db: np.ndarray, stream: np.ndarray, label: np.ndarray, may_follow: bool
) -> bool:
    """Whether nearby readings often differ in this label, and then differ far more in level."""
    spot = numbered(stream, label, pd.factorize(xy @ [1, 1j])[0])
    first = np.unique(spot, return_index=True)[1]
    db, label = np.bincount(spot, db) / np.bincount(spot), label[first]
    if len(db) < 16:
        return False
    apart_m = 10 * np.ptp(xy) + 1
    points = np.column_stack([xy[first], stream[first] * apart_m])
    distance, there = KDTree(points).query(points, range(2, 14))
    step, other = np.abs(db[:, None] - db[there]), label[:, None] != label[there]
    # Each reading's nearest of its own label, and its nearest of another.
    steps = []
    for kind in (~other & (distance < apart_m), other & (distance < apart_m)):
        steps.append(step[np.arange(len(db)), kind.argmax(axis=1)][kind.any(axis=1)])
    same, different = steps
    if min(len(same), len(different)) < 0.6 * len(db):
        return False
    # Bars, a modulation or a pass mark follow from the level, so they differ wherever it does. Only a clear gap between
    # the levels sets two signals apart from those.
    ranked = label[np.argsort(db)]
    by_chance = ((np.bincount(label + 1) / len(label)) ** 2).sum()
    if may_follow and np.mean(ranked[1:] == ranked[:-1]) > (1 + 2 * by_chance) / 3:
        return bool(np.quantile(different, 0.1) > max(8, np.quantile(same, 0.9)))
    return bool(np.median(different) > max(5, 2.5 * np.median(same)))
