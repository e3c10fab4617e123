"""What lies under a map and over it: the floor plan and its lines, or the buildings."""

from typing import NamedTuple

import numpy as np
import pyproj
from jaxtyping import UInt8
from matplotlib.colors import to_rgba
from scipy import ndimage

from rme_jax.survey.coverage import Coverage
from rme_jax.survey.grid import Bounds, Grid
from rme_jax.survey.read.outline import paper_of
from rme_jax.survey.read.positions import LOCAL
from rme_jax.survey.report.bands import warped
from rme_jax.survey.report.styles import BUILDING

_SIDE = 1200  # pixels of the buildings


class Backdrop(NamedTuple):
    """North-up images with one box."""

    under: UInt8[np.ndarray, "height width 4"] | None
    over: UInt8[np.ndarray, "height width 4"]
    bounds: Bounds


def backdrop(coverage: Coverage, target: pyproj.CRS) -> Backdrop | None:
    """A layer's plan or buildings in the system `target`, or None if it has neither."""
    plan, buildings, grid = coverage.drawing.plan, coverage.drawing.buildings, coverage.map.grid
    if plan:
        # Lines and text are what is darker than its surroundings, or very dark. The rest stays below the map,
        # in grey, so that no room's colour passes for a class.
        grey = plan.picture.mean(axis=2, dtype=np.float32)
        grey = grey if paper_of(plan.picture).mean() > 128 else 255 - grey
        ink = np.maximum(2 * (ndimage.grey_closing(grey, 7) - grey - 12), 3 * (100 - grey))
        layers = np.stack([grey, np.full(grey.shape, 255), ink.clip(0, 220)]).astype(np.uint8)
        layers, bounds = warped(layers, plan.transform, plan.inside.crs, target)
        return Backdrop(np.dstack(list(layers[[0, 0, 0, 1]])), _tinted(layers[2], "#1c2430"), bounds)
    if buildings:
        finer = max(_SIDE // max(grid.shape), 1)
        grid = Grid(grid.west, grid.north, grid.cell_m / finer, (grid.shape[0] * finer, grid.shape[1] * finer))
        built = buildings.mask(grid)[None] * np.uint8(255)
        built, bounds = warped(built, grid.transform, coverage.log.plane or LOCAL, target)
        return Backdrop(None, _tinted(built[0], BUILDING), bounds)
    return None


def _tinted(alpha: UInt8[np.ndarray, "height width"], colour: str) -> UInt8[np.ndarray, "height width 4"]:
    image = np.empty((*alpha.shape, 4), np.uint8)
    image[:], image[..., 3] = np.round(255 * np.array(to_rgba(colour))), alpha
    return image
