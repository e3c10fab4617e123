"""What the estimator expects before it sees a reading. Lengths are in radii of the survey, so any scale will do."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Priors:
    """Round values. `benchmarks/survey_accuracy.py --cross_validate` shows how little a score owes to their choice."""

    exponent: float = 2.5  # of path loss: 2 in free space, 3 to 4 in towns
    exponent_std: float = 0.6
    sector_db: float = 4.0  # of an antenna's pattern
    reach: float = 0.5  # of the mast from the middle of its readings
    height: float = 0.15  # of the mast, within a factor of 3
    listed: float = 0.05  # how far from its listed position a mast may seem to stand
    listed_m: float = 2.0  # and at least, since walls and the list's own error move it by metres
    listed_share: float = 0.75  # the most say that a listed position gets
    residual_db: float = 5.0  # shadowing and fading together
    readings: float = 6.0  # that figure weighs as much as this many
    range: float = 0.5  # of shadowing
    fading: float = 0.3  # its variance, as a share of shadowing's
    bearing: float = 0.5  # in radians: places this far apart, seen from the mast, lie in different shadows
    bend: float = 0.5  # how far the levels may depart from a straight line in log distance, in units of shadowing


DEFAULT = Priors()
