"""The places most worth measuring next."""

import numpy as np
from jaxtyping import Float, Int

from rme_jax.kriging import Points

MAX_PLACES = 500
_CANDIDATES = 2000
_SHADOW_DB = 15.0  # places whose levels differ by this much lie in different shadows


def next_places(
    xy: Float[np.ndarray, "cells 2"],
    db: Float[np.ndarray, "cells"],
    std_db: Float[np.ndarray, "cells"],
    clearance: Float[np.ndarray, "cells"],
    cell_m: float,
    readings: int,
    count: int,
) -> Int[np.ndarray, "chosen"]:
    """Choose cells one by one, each removing the most variance from the whole map, given those before it.

    This is greedy reduction of the integrated variance (Cohn, 1996). Taking the most uncertain cells instead would put
    them all in one corner. Two cells' errors are taken to be correlated if their levels are similar, over 1.5 times
    the spacing that the readings would have if spread evenly. A reading beside a wall (`clearance` is in cells) says
    less about its surroundings.
    """
    if not count or not len(xy):
        return np.zeros(0, int)
    cells = np.sort(np.random.default_rng(0).permutation(len(xy))[:_CANDIDATES])
    length_m = 1.5 * cell_m * np.sqrt(len(xy) / (min(readings, 100) + count))
    variance = std_db[cells].astype(float) ** 2
    std = np.sqrt(variance + 0.3 * variance.mean())  # the deviations are estimates too
    scaled = np.column_stack([xy[cells] / length_m, db[cells] / _SHADOW_DB])
    points = Points(xy[cells], (scaled,), np.zeros((len(cells), 0)))
    covariance = points.covariance(points) * std * std[:, None]
    noise = 0.1 * variance.mean() + 0.3 * variance / clearance[cells] ** 2
    removable = np.einsum("ij,ij->i", covariance, covariance)
    chosen: list[int] = []
    for _ in range(min(count, len(cells))):
        gain = removable / (covariance.diagonal() + noise)
        gain[chosen] = -np.inf
        chosen.append(best := int(gain.argmax()))
        learnt = covariance[best] / np.sqrt(covariance[best, best] + noise[best])
        removable += learnt * (learnt * (learnt @ learnt) - 2 * (covariance @ learnt))
        covariance -= learnt * learnt[:, None]
    return cells[chosen]
