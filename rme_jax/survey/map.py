"""A signal on a grid."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import special

from rme_jax.survey.grid import Grid

STEPS_DB = (-10.0, 0.0, 10.0, 20.0)  # from the threshold: the edges of the five classes of a signal that is heard
NO_SERVICE = len(STEPS_DB) + 2  # the sixth class


@dataclasses.dataclass(frozen=True)
class Map:
    """Signal and its standard deviation, NaN in buildings and where nothing is mapped."""

    grid: Grid
    db: Float[np.ndarray, "height width"]
    std_db: Float[np.ndarray, "height width"]
    heard: Bool[np.ndarray, "height width"]  # False where the signal is only known to be too weak to report
    building: Bool[np.ndarray, "height width"]
    surveyed: Bool[np.ndarray, "height width"]  # mapped, and near a reading or between readings

    def passes(self, threshold_db: float, deviations: float = 0.0) -> Bool[np.ndarray, "height width"]:
        """Where the signal is heard and, less so many standard deviations, reaches the threshold."""
        return self.heard & (self.db - deviations * self.std_db >= threshold_db)

    def share_above(self, threshold_db: float, deviations: float = 0.0) -> float:
        """The share of the surveyed area that passes."""
        above = self.passes(threshold_db, deviations)[self.surveyed]
        return float(above.sum() / max(len(above), 1))

    def classes(self, threshold_db: float | None) -> UInt8[np.ndarray, "height width"]:
        """From 1 for the weakest, and 0 outside the surveyed area. With no threshold, all that is heard is 1."""
        above = 0 if threshold_db is None else sum(self.db >= threshold_db + step for step in STEPS_DB)
        return (np.where(self.heard, 1 + above, NO_SERVICE) * self.surveyed).astype(np.uint8)

    def chance(self, threshold_db: float) -> Float[np.ndarray, "height width"]:
        """The probability that a new reading passes: the location probability under log-normal shadowing."""
        return special.ndtr((self.db - threshold_db) / self.std_db) * self.heard
