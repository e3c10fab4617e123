"""Rows with a position and no level: was nothing heard there, or does the row merely carry another message?"""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.spatial import KDTree

from rme_jax.survey.places import spacing_m
from rme_jax.survey.read.identity import codes_of

# The kinds of such a row. Their order matters: those after BUSY may be holes, and are tested by `_holes`.
SAID = 0  # it says "no service"
TEXT = 1  # it has other text for its level
BUSY = 2  # it has another message or measurement
FILLER = 3  # it has a number such as 0 or 2147483647
CAMPED = 4  # it still names its cell
BLANK = 5  # it has nothing
FALLBACK = 6  # it has only an older technology or another SSID
REASONS = {
    SAID: "no service where another phone had a good signal",
    TEXT: "text in place of a signal value",
    FILLER: "placeholder for a signal value",
    **dict.fromkeys((BUSY, CAMPED, BLANK, FALLBACK), "no signal value"),
}
_RIM = 3  # so many of the nearest readings judge each silent place
_GOOD_DB = 10.0  # a good signal is this far above the first percentile of the levels


def says_nothing(frame: pd.DataFrame) -> Bool[np.ndarray, "entries"]:
    """The entries with no level that are no evidence of a hole."""
    silence, xy, db = frame.silence.to_numpy(), np.column_stack([frame.x, frame.y]), frame.db.to_numpy()
    layer, device, void = frame.layer.to_numpy(), codes_of(frame, "device"), silence > SAID
    for index in np.unique(layer[silence >= 0]):
        heard = np.flatnonzero(np.isfinite(db) & (layer == index))
        unsure = np.flatnonzero((silence > BUSY) & (layer == index))
        if len(unsure):
            strongest = pd.Series(db[heard]).groupby(xy[heard] @ [1, 1j]).max()
            place, silent = pd.factorize(xy[unsure] @ [1, 1j])
            weak, unbroken = _holes(_as_xy(strongest.index.to_numpy()), strongest.to_numpy(), _as_xy(silent))
            void[unsure] = ~(weak[place] | (unbroken[place] & (silence[unsure] >= BLANK)))

        good = heard[db[heard] > np.quantile(db[heard], 0.01) + _GOOD_DB]
        for phone in np.unique(device[(silence >= 0) & (layer == index)]):
            others, own = (
                good[device[good] != phone],
                np.flatnonzero((silence >= 0) & (layer == index) & (device == phone)),
            )
            if len(places := np.unique(xy[others], axis=0)) > 1:
                tree = KDTree(places)
                void[own] |= tree.query(xy[own])[0] <= 2 * spacing_m(tree, 2000)
    return void


def _as_xy(places: np.ndarray) -> Float[np.ndarray, "places 2"]:
    return np.column_stack([places.real, places.imag])


def _holes(
    xy: Float[np.ndarray, "places 2"], db: Float[np.ndarray, "places"], silent: Float[np.ndarray, "silent 2"]
) -> tuple[Bool[np.ndarray, "silent"], Bool[np.ndarray, "silent"]]:
    """The silent places that lie amid weak readings, and those in stretches too unbroken for chance, as in a tunnel.

    A logger that skips a value does so anywhere, so its rate of skipping is estimated beside the strongest readings.
    A stretch of n silent places is unbroken if rate**n, times the number of silent places, is below 1%.
    """
    weak, unbroken = np.zeros((2, len(silent)), bool)
    if len(db) < 4 * _RIM:
        return weak, unbroken
    rank = (pd.Series(db).rank().to_numpy() - 0.5) / len(db)
    distance_m, rim = KDTree(xy).query(silent, _RIM)
    alone = np.flatnonzero(distance_m[:, 0] > 0)
    if not len(alone):
        return weak, unbroken
    everywhere = KDTree(np.vstack([silent[alone], xy]))
    beside_strong = everywhere.query(xy[rank >= np.quantile(rank, 0.75)][:2000], range(2, 6))[1] < len(alone)
    rate = (beside_strong.sum() + 1) / (beside_strong.size + 2)
    if (needed := max(int(np.log(0.01 / len(alone)) / np.log(rate)) + 1, 8)) < min(len(alone), 200):
        near = everywhere.query(silent[alone], needed)[1]
        unbroken[alone[near[(near < len(alone)).all(axis=1)]]] = True

    def is_weak(chosen: np.ndarray) -> bool:
        """Whether the readings round these places rank lower than chance would have them."""
        near = rank[np.unique(rim[chosen])]
        # The standard error of a mean of uniform ranks drawn without replacement, as in Wilcoxon's rank-sum test.
        error = np.sqrt((1 - len(near) / len(db)) / 12 / max(len(near), 1))
        return bool(len(near) and near.mean() < 0.5 - max(0.06, 2 * error))

    if rate < 0.12 and is_weak(alone):
        weak[alone] = rank[rim[alone]].mean(axis=1) < 0.5
    return weak | (unbroken & is_weak(unbroken)), unbroken
