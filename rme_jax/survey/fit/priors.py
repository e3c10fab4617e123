"""What the estimator expects before it sees a reading.

Lengths are in radii, so any scale will do. The radius is the readings' root mean square distance from their centre.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Priors:
    """Round values. `benchmarks/survey_accuracy.py --cross_validate` shows how little a score owes to their choice."""

    exponent: float = 2.5  # of path loss: 2 in free space, 3 to 4 in towns
    exponent_std: float = 0.6
    sector_db: float = 4.0  # standard deviation of the antenna's gain towards the east, and towards the north
    reach: float = 0.5  # standard deviation of the mast's position about the centre of its readings
    height: float = 0.15  # of the mast, within a factor of 3
    listed: float = 0.05  # how far from its listed position a mast may seem to stand
    listed_m: float = 2.0  # and at least, since walls and the list's own error move it by metres
    listed_share: float = 0.75  # the largest posterior weight that a listed position gets
    residual_db: float = 5.0  # standard deviation of shadowing and fading together
    readings: float = 6.0  # that figure weighs as much as this many
    range: float = 0.5  # decorrelation distance of shadowing
    fading: float = 0.3  # variance of small-scale fading, as a share of shadowing's
    bearing: float = 0.5  # in radians: places this far apart, seen from the mast, lie in different shadows
    bend: float = 0.5  # how far the levels may depart from a straight line in log distance, in units of shadowing


DEFAULT = Priors()
