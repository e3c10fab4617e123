"""Confidence intervals of scores. Maps of one city are correlated, so the jackknife leaves out a city at a time."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float, Int

from rme_jax.evaluation import scores

Interval = tuple[float, float]
CityTotals = Mapping[str, Float[np.ndarray, "cities"]]

CONFIDENCE = 0.95


def by_city(sums: scores.Sums, city: Int[np.ndarray, "maps"]) -> dict[str, Float[np.ndarray, "cities"]]:
    """The sums of each city's maps, in the order of the cities' numbers."""
    index = np.unique(city, return_inverse=True)[1]
    return {name: np.bincount(index, values) for name, values in sums.items() if name != "transmitter_m"}


def intervals(totals: CityTotals, baseline: CityTotals | None = None) -> dict[str, Interval]:
    """For each score, or for its difference from the `baseline`'s on the same cities. One city gives none.

    The half-width is Student's t with n - 1 degrees of freedom times the jackknife standard error (Tukey, 1958),
    `sqrt((n - 1) / n * sum((s_i - mean(s))**2))`, where `s_i` is the score without city i of n.
    """
    from scipy.special import stdtrit

    def leave_one_out(totals: CityTotals) -> dict[str, np.ndarray]:
        """The scores on all cities, and then without each."""
        return scores.ratios({name: np.sum(values) - np.append(0, values) for name, values in totals.items()})

    if (count := len(totals["cells"])) < 2:
        return {}
    values = leave_one_out(totals)
    if baseline is not None:
        values = {name: values[name] - theirs for name, theirs in leave_one_out(baseline).items() if name in values}
    factor = stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.sqrt(count - 1)
    halves = {name: (each[0], factor * each[1:].std()) for name, each in values.items() if np.isfinite(each).all()}
    return {name: (float(middle - half), float(middle + half)) for name, (middle, half) in halves.items()}
