"""Left-censored readings: normal variables of which one only knows that they are at most some level."""

import numpy as np
from scipy import special


def truncated(mean: np.ndarray, variance: np.ndarray, ceiling: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of a normal variable, given that it is at most `ceiling`.

    These are the moments of the truncated normal distribution; `ratio` is the inverse Mills ratio.

    >>> [round(float(moment[0]), 3) for moment in truncated(np.zeros(1), np.ones(1), 0.0)]
    [-0.798, 0.363]
    """
    z = np.maximum((ceiling - mean) / np.sqrt(variance), -30)
    ratio = np.exp(-(z**2) / 2 - special.log_ndtr(z)) / np.sqrt(2 * np.pi)
    return np.minimum(mean - np.sqrt(variance) * ratio, ceiling), variance * (1 - ratio * (ratio + z))


def matched(
    mean: np.ndarray, variance: np.ndarray, value: np.ndarray, extra: np.ndarray, noise: float, ceiling: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """One step of expectation propagation (Minka, 2001; Rasmussen and Williams, 2006, section 3.6).

    Each censored reading is replaced by a Gaussian one, of this `value` and of variance `noise + extra`. Given the
    posterior `mean` and `variance` at those readings, this returns their new `value` and `extra`.
    """
    cavity = 1 / np.maximum(1 / np.maximum(variance, 1e-9) - 1 / (noise + extra), 1e-4)
    centre = cavity * (mean / np.maximum(variance, 1e-9) - value / (noise + extra))
    total = cavity + noise
    below, spread = truncated(centre, total, ceiling)
    fresh = np.maximum(total**2 / np.maximum(total - spread, 1e-3 * total) - cavity, noise)
    target = centre + (below - centre) * (cavity + fresh) / total
    precision = 0.3 / (noise + extra) + 0.7 / fresh  # damped, as all readings are updated at once
    return (0.3 * value / (noise + extra) + 0.7 * target / fresh) / precision, np.maximum(1 / precision - noise, 0)


def step(x: np.ndarray) -> np.ndarray:
    """Smoothly from 0 at 0 to 1 at 1."""
    x = np.clip(x, 0, 1)
    return x * x * (3 - 2 * x)


def _mixed(weight: np.ndarray, first: tuple, second: tuple) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of a mixture of two (mean, variance) pairs, of which the first has this weight."""
    mean = weight * first[0] + (1 - weight) * second[0]
    return mean, weight * first[1] + (1 - weight) * second[1] + weight * (1 - weight) * (first[0] - second[0]) ** 2


def capped(
    weight: np.ndarray, db: np.ndarray, variance: np.ndarray, ceiling: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of a level that, with probability `weight`, is at most `ceiling`.

    Nothing says how far below it is, so the truncation lowers the mean and does not narrow the variance.
    """
    return _mixed(weight, (truncated(db, variance, ceiling)[0], variance), (db, variance))


def on_floor(db: np.ndarray, floor_db: float | None) -> tuple[np.ndarray, np.ndarray]:
    """The readings, with those within 1 dB of the noise floor raised to that bound; and which are so censored."""
    bound = -np.inf if floor_db is None else floor_db + 1
    return np.maximum(db, bound), db < bound


def as_read(db: np.ndarray, variance: np.ndarray, floor_db: float | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What a receiver reads, the larger of signal and noise floor: its mean, its variance, and if it is the signal."""
    if floor_db is None:
        return db, variance, np.ones(len(db), bool)
    chance = special.ndtr((db - floor_db) / np.sqrt(variance))
    above, spread = truncated(-db, variance, -floor_db)
    return *_mixed(chance, (-above, spread), (floor_db, 0.5)), chance > 0.5
