"""Coverage holes: connected patches of the surveyed area that fail the threshold."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int

from rme_jax.survey.fit.evidence import Evidence
from rme_jax.survey.map import Map


@dataclasses.dataclass(frozen=True)
class Holes:
    """A map's holes, the largest first."""

    rank: Int[np.ndarray, "height width"]  # of the hole in each cell, from 1; 0 in none
    xy: Float[np.ndarray, "holes 2"]  # its cell that is farthest from its rim
    area_m2: Float[np.ndarray, "holes"]
    depth_db: Float[np.ndarray, "holes"]  # of its weakest cell, below the threshold
    probability: Float[np.ndarray, "holes"]  # that a new reading somewhere in it fails
    places: Int[np.ndarray, "holes"]  # that were measured in it
    failed: Int[np.ndarray, "holes"]  # those of them that failed. With none, only the model shows the hole
    checked: bool  # False for the holes of an earlier survey, whose readings are not kept

    def __len__(self) -> int:
        return len(self.xy)


def find_holes(
    drawn: Map, threshold_db: float, failing: Bool[np.ndarray, "height width"], evidence: Evidence | None
) -> Holes:
    """The patches of `failing` cells. Cells that touch only at a corner are apart, so each hole is one polygon."""
    from scipy import ndimage

    label, count = ndimage.label(failing)
    order = np.argsort(-np.bincount(label[failing], minlength=count + 1)[1:], kind="stable")
    rank = np.append(0, np.argsort(order) + 1)[label]
    hole = rank[failing] - 1
    cells = np.bincount(hole, minlength=count)

    def largest(values: np.ndarray) -> np.ndarray:
        """Which of the failing cells has each hole's largest value."""
        return np.lexsort([values[failing], hole])[cells.cumsum() - 1]

    inland = ndimage.distance_transform_edt(np.pad(failing, 1))[1:-1, 1:-1]
    within = failed = np.zeros(0, int)
    if evidence is not None:
        within = rank[drawn.grid.cells(evidence.xy)] * drawn.grid.holds(evidence.xy)
        failed = within[~(evidence.best_db >= threshold_db)]
    return Holes(
        rank=rank,
        xy=drawn.grid.positions(np.argwhere(failing)[largest(inland)]),
        area_m2=cells * float(drawn.grid.cell_m) ** 2,
        depth_db=np.maximum(threshold_db - drawn.db[failing][largest(-drawn.db)], 0),
        probability=1 - np.bincount(hole, drawn.chance(threshold_db)[failing], count) / cells,
        places=np.bincount(within, minlength=count + 1)[1:],
        failed=np.bincount(failed, minlength=count + 1)[1:],
        checked=evidence is not None,
    )
