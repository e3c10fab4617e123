"""North-up grids in metres, and how large and fine they are for a given set of readings."""

import dataclasses
import math
from typing import Protocol, runtime_checkable

import numpy as np
from affine import Affine
from jaxtyping import Bool, Float, Int, Shaped

from rme_jax.errors import InputError

MAX_SIDE = 2048  # cells
# Cell size in metres, and the most cells a side that it is used for. A map takes the finest size that fits.
_SIDES = {0.25: 128, 0.5: 160, 1.0: 192, 2.0: 192, 4.0: 256, 8.0: 768}
_COARSE_SIDE = 1024
_BUDGET_CELLS = 1_000_000  # of all sites' own maps together, unless the user chooses the cell size
_SMALL_SIDE = 64

Bounds = tuple[float, float, float, float]  # west, south, east, north


def bounds_of(xy: Float[np.ndarray, "points 2"], margin_m: float = 0.0) -> Bounds:
    """The box round these points."""
    (west, south), (east, north) = (xy.min(axis=0) - margin_m).tolist(), (xy.max(axis=0) + margin_m).tolist()
    return west, south, east, north


def cell_size(bounds: Bounds) -> float:
    """A power of two, so that the grids of one survey nest."""
    side_m, cell_m = max(bounds[2] - bounds[0], bounds[3] - bounds[1]), min(_SIDES)
    while side_m > cell_m * (_SIDES.get(cell_m, _COARSE_SIDE) - 1):
        cell_m *= 2
    return cell_m


@dataclasses.dataclass(frozen=True)
class Grid:
    """Square cells, row 0 in the north."""

    west: float
    north: float
    cell_m: float
    shape: tuple[int, int]

    @classmethod
    def covering(cls, bounds: Bounds, cell_m: float) -> "Grid":
        """The smallest grid over `bounds` whose lines are multiples of `cell_m`."""
        west, south = (math.floor(edge / cell_m) for edge in bounds[:2])
        east, north = (math.ceil(edge / cell_m) for edge in bounds[2:])
        shape = (max(north - south, 1), max(east - west, 1))
        if max(shape) > MAX_SIDE:
            raise InputError(
                f"cells of {cell_m:g} m make a map {max(shape):,} cells long, and the limit is {MAX_SIDE:,}: "
                f"use --cell_m={math.ceil(100 * cell_m * max(shape) / (MAX_SIDE - 2)) / 100:g} or more"
            )
        return cls(west * cell_m, north * cell_m, cell_m, shape)

    @property
    def bounds(self) -> Bounds:
        """The outer edges."""
        height, width = self.shape
        return self.west, self.north - height * self.cell_m, self.west + width * self.cell_m, self.north

    @property
    def transform(self) -> Affine:
        """From (column, row) of a cell's corner to metres."""
        return Affine(self.cell_m, 0, self.west, 0, -self.cell_m, self.north)

    def padded(self, side: int) -> "Grid":
        """This grid amid a square with `side` cells a side."""
        top, left = ((side - length) // 2 * self.cell_m for length in self.shape)
        return Grid(self.west - left, self.north + top, self.cell_m, (side, side))

    def positions(self, cells: Shaped[np.ndarray, "*points 2"]) -> Float[np.ndarray, "*points 2"]:
        """Metres of (row, column), where whole numbers are cell centres."""
        return np.array([self.west, self.north]) + (cells[..., ::-1] + 0.5) * [self.cell_m, -self.cell_m]

    def centres(self) -> Float[np.ndarray, "height width 2"]:
        """Metres of every cell."""
        return self.positions(np.indices(self.shape).transpose(1, 2, 0))

    def coordinates(self, xy: Float[np.ndarray, "*points 2"]) -> Float[np.ndarray, "*points 2"]:
        """The inverse of `positions`."""
        return ((xy - [self.west, self.north]) / [self.cell_m, -self.cell_m])[..., ::-1] - 0.5

    def cells(
        self, xy: Float[np.ndarray, "*points 2"]
    ) -> tuple[Int[np.ndarray, "*points"], Int[np.ndarray, "*points"]]:
        """Row and column of the nearest cell, as an index."""
        cells = np.clip(np.floor(self.coordinates(xy) + 0.5), 0, np.array(self.shape) - 1).astype(int)
        return np.asarray(cells[..., 0]), np.asarray(cells[..., 1])

    def holds(self, xy: Float[np.ndarray, "*points 2"]) -> Bool[np.ndarray, "*points"]:
        """Which points lie on the grid."""
        return np.asarray(((xy >= self.bounds[:2]) & (xy <= self.bounds[2:])).all(axis=-1))

    def interpolate(
        self, values: Float[np.ndarray, "height width"], xy: Float[np.ndarray, "points 2"]
    ) -> Float[np.ndarray, "points"]:
        """Bilinear between cell centres; past the edge, the edge's value."""
        from scipy import ndimage

        coordinates = np.clip(self.coordinates(xy), 0, np.array(self.shape) - 1)
        return ndimage.map_coordinates(values, coordinates.T, output=float, order=1, mode="nearest")


def within_budget(grids: list[Grid]) -> list[Grid]:
    """Coarsen the largest grids until all together are affordable: many radio cells may each span the whole survey.

    >>> [grid.cell_m for grid in within_budget([Grid(0.0, 0.0, 8.0, (700, 700))] * 4 + [Grid(0.0, 0.0, 4.0, (90, 90))])]
    [16.0, 16.0, 16.0, 16.0, 4.0]
    """
    while sum(math.prod(grid.shape) for grid in grids) > _BUDGET_CELLS:
        large = 0.7 * max(max(grid.shape) for grid in grids)
        if large < _SMALL_SIDE:
            break
        grids = [Grid.covering(grid.bounds, 2 * grid.cell_m) if max(grid.shape) > large else grid for grid in grids]
    return grids


@runtime_checkable
class Buildings(Protocol):
    """Footprints or a mask image, on the survey's plane."""

    @property
    def bounds(self) -> Bounds | None:
        """Where the knowledge ends, if anything says so."""

    def mask(self, grid: Grid) -> Bool[np.ndarray, "height width"]:
        """The cells that are more than half built on."""
