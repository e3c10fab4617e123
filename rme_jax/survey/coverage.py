"""One layer's maps: each site's, and the best server's. Each is drawn when it is first asked for."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np
from affine import Affine
from jaxtyping import Bool, Float, Int
from scipy.spatial import KDTree

from rme_jax.errors import InputError
from rme_jax.survey.criteria import Criterion
from rme_jax.survey.fit.devices import Offsets
from rme_jax.survey.fit.layer import Estimate, LayerFit, Site
from rme_jax.survey.fit.suggest import next_places
from rme_jax.survey.grid import MAX_SIDE, Buildings, Grid, bounds_of, cell_size, within_budget
from rme_jax.survey.holes import Holes, find_holes
from rme_jax.survey.map import Map
from rme_jax.survey.places import clusters, is_scattered, spacing_m
from rme_jax.survey.read.log import Log
from rme_jax.survey.read.networks import Layer
from rme_jax.survey.read.positions import convert, moved

if TYPE_CHECKING:
    from rme_jax.survey.read.plans import Plan

MAX_MARGIN_M = 250.0
_LONE_MARGIN_M = 30.0  # round readings too few to have an extent
_ROOM_M = 10.0  # indoors, the surveyed area reaches this far past the readings, to the walls of their rooms
_MAX_CELLS = 600_000  # that one map predicts, unless the user chooses the cell size


@dataclasses.dataclass(frozen=True)
class Drawing:
    """What the user chose for the maps."""

    buildings: Buildings | None = None
    cell_m: float | None = None
    margin_m: float | None = None
    suggest: int = 10
    max_maps: int = 50
    plan: "Plan | None" = None

    @property
    def to_plane(self) -> Affine:
        """From the user's positions, which may be a plan's pixels, once they are in the plane's system."""
        return self.plan.to_plane if self.plan else Affine.identity()

    def margin(self, xy: Float[np.ndarray, "places 2"]) -> float:
        """How far past these places their map reaches: a quarter of their extent, within bounds."""
        length_m = float(np.ptp(xy, axis=0).max())
        usual = min(length_m / 4, max(MAX_MARGIN_M, length_m / 200))
        return self.margin_m or (usual if len(xy) >= 8 and usual else max(usual, _LONE_MARGIN_M))

    def grid(self, xy: Float[np.ndarray, "places 2"], cell_m: float | None = None) -> Grid:
        """The grid round these places, cut to the building of a plan, or to a mask image that holds them all."""
        bounds, tight = np.array(bounds_of(xy, self.margin(xy))), np.array(bounds_of(xy))
        known = self.buildings and self.buildings.bounds
        if self.plan and self.plan.holds_any(xy):  # rooms that nobody entered are mapped too
            wide, known = bounds_of(xy, self.margin_m or 4 * self.margin(xy)), self.plan.bounds
            bounds = np.clip(wide, np.tile(known[:2], 2), np.tile(known[2:], 2))
        elif known and (tight[:2] >= known[:2]).all() and (tight[2:] <= known[2:]).all():
            bounds = np.r_[np.maximum(bounds, known)[:2], np.minimum(bounds, known)[2:]]
        box = bounds_of(bounds.reshape(2, 2))
        return Grid.covering(box, self.cell_m or cell_m or cell_size(box))

    def ground(self, grid: Grid, xy: Float[np.ndarray, "places 2"], margin_m: float) -> tuple[np.ndarray, ...]:
        """The buildings, the cells that can be mapped, and the surveyed ones: between the places, and round them."""
        from scipy import ndimage

        building = np.zeros(grid.shape, bool) if self.buildings is None else self.buildings.mask(grid)
        rim = min(int(margin_m / grid.cell_m), max(grid.shape)) + 2  # so that the routes can grow past the grid's edge
        unvisited = np.ones(grid.shape, bool)
        unvisited[grid.cells(xy)] = False
        distance_m = ndimage.distance_transform_edt(np.pad(unvisited, rim, constant_values=True)) * grid.cell_m
        # Morphological closing: dilate the routes by the margin to fill the gaps, then erode most of it again.
        depth_m = ndimage.distance_transform_edt(distance_m <= margin_m) * grid.cell_m
        near = depth_m[rim:-rim, rim:-rim] > max(min(0.75 * margin_m, margin_m - 2 * grid.cell_m), 0)
        distance_m = distance_m[rim:-rim, rim:-rim]
        if is_scattered(tree := KDTree(xy)):  # such readings also cover the corners of their bounding box
            apart_m = spacing_m(tree)
            close, half_m = distance_m <= 4 * apart_m, apart_m / 2
            centres = grid.positions(np.argwhere(close))
            near[close] |= ((centres >= xy.min(axis=0) - half_m) & (centres <= xy.max(axis=0) + half_m)).all(axis=1)
        if not (self.plan and self.plan.holds_any(xy)):  # what was heard only outside the building is mapped there
            return building, ~building, near & ~building
        inside = self.plan.inside.mask(grid)
        return building, inside, inside & (near | (distance_m <= min(margin_m, _ROOM_M)))


@dataclasses.dataclass(frozen=True)
class MappedSite:
    """A site and its own map."""

    coverage: "Coverage" = dataclasses.field(repr=False)
    fit: Site

    @property
    def name(self) -> str:
        return self.fit.name

    @property
    def position(self) -> Float[np.ndarray, "2"] | None:
        """Where it is listed, or else where the readings place it."""
        return self.fit.listed.xy if self.fit.listed else self.fit.field.transmitter

    @property
    def places(self) -> Float[np.ndarray, "places 2"]:
        """Where it was listened for. A lone site owns the places with no service too."""
        return self.coverage.fit.evidence.xy if len(self.coverage.sites) == 1 else self.fit.xy

    @functools.cached_property
    def map(self) -> Map:
        """Its level in every cell round its readings that can be mapped."""
        drawing = self.coverage.drawing
        grid = self.coverage.grids.get(id(self.fit)) or drawing.grid(self.places)
        building, free, surveyed = drawing.ground(grid, self.places, drawing.margin(self.places))
        return _painted(grid, building, surveyed, free, self.fit.predict(grid.positions(np.argwhere(free))))


@dataclasses.dataclass(frozen=True)
class Coverage:
    """Everything that is made of one network on one floor. Positions are metres on `log.plane`."""

    log: Log
    layer: Layer
    readings: Int[np.ndarray, "readings"]  # which of the log's
    offsets: Offsets
    fit: LayerFit
    drawing: Drawing
    criterion: Criterion

    @functools.cached_property
    def sites(self) -> list[MappedSite]:
        """Each transmitter that was heard often enough, in each area."""
        return [MappedSite(self, site) for site in self.fit.sites]

    @functools.cached_property
    def featured(self) -> list[int]:
        """The sites that get a raster and an error of their own: those heard at most places."""
        return sorted(self.fit.by_size[: max(self.drawing.max_maps, len(self.sites) == 1)])

    @functools.cached_property
    def grids(self) -> dict[int, Grid]:
        """The grids of the featured sites, by the `id` of their fit."""
        sites = [self.sites[index] for index in self.featured]
        grids = [self.drawing.grid(site.places) for site in sites]
        return dict(
            zip((id(site.fit) for site in sites), grids if self.drawing.cell_m else within_budget(grids), strict=True)
        )

    @functools.cached_property
    def map(self) -> Map:
        """The best server's level. Outdoors, that of several sites covers the surveyed area alone."""
        drawing, xy = self.drawing, self.fit.evidence.xy
        if len(self.sites) == 1 and not self.fit.has_envelope:
            drawn = self.sites[0].map
        else:
            # Villages far apart keep the cells and margins of a village, while the raster can hold them.
            main = xy[clusters(xy) == 0]
            cell_m, length_m = drawing.grid(main).cell_m, np.ptp(xy, axis=0).max() + 2 * drawing.margin(xy)
            while not drawing.cell_m and length_m > cell_m * (MAX_SIDE - 2):
                cell_m *= 2
            while True:
                grid = drawing.grid(xy, cell_m)
                building, free, surveyed = drawing.ground(grid, xy, max(drawing.margin(main), grid.cell_m))
                if drawing.cell_m or surveyed.sum() <= _MAX_CELLS:
                    break
                cell_m *= 2
            cells = free if drawing.plan else surveyed
            drawn = _painted(grid, building, surveyed, cells, self.fit.best(grid.positions(np.argwhere(cells))))
        if not drawn.surveyed.any() and drawing.plan:
            raise InputError(
                f"no cell of {drawn.grid.cell_m:g} m fits in the building of {drawing.plan.name}: lower --cell_m"
            )
        if not drawn.surveyed.any():
            raise InputError("the buildings cover the whole survey: only outdoors is mapped, so leave out --buildings")
        return drawn

    @functools.cached_property
    def _servers(self) -> Int[np.ndarray, "2 height width"]:
        served = self.map.heard
        servers = np.stack([np.full(served.shape, -1), np.zeros(served.shape, int)])
        servers[:, served] = self.fit.servers(self.map.grid.positions(np.argwhere(served)))
        return servers

    @property
    def server(self) -> Int[np.ndarray, "height width"]:
        """The best server's index in `sites`; -1 where `map` is NaN, nothing is heard, or it has no map."""
        return self._servers[0]

    @property
    def overlap(self) -> Int[np.ndarray, "height width"]:
        """How many sites are within 6 dB of the best server, itself included; 0 where nothing is heard or mapped."""
        return self._servers[1]

    @functools.cached_property
    def measured(self) -> Bool[np.ndarray, "height width"]:
        """The cells of `map` that hold a reading, or a fix with no service."""
        grid, xy = self.map.grid, self.fit.evidence.xy
        measured = np.zeros(grid.shape, bool)
        measured[grid.cells(xy[grid.holds(xy)])] = True
        return measured

    @functools.cached_property
    def share_served(self) -> Float[np.ndarray, "sites"]:
        """The share of the surveyed area in which each site is the best server."""
        server = self.server[self.map.surveyed]
        return np.bincount(server + 1, minlength=len(self.sites) + 1)[1:] / len(server)

    @functools.cached_property
    def leading(self) -> list[int]:
        """The sites that serve anywhere, those that serve most first."""
        return np.argsort(-self.share_served, kind="stable")[: np.count_nonzero(self.share_served)].tolist()

    def as_given(self, xy: Float[np.ndarray, "points 2"]) -> Float[np.ndarray, "points 2"]:
        """Positions in the system and the unit of the log."""
        return convert(moved(~self.drawing.to_plane, xy), self.log.plane, self.log.positions.crs)

    @functools.cached_property
    def holes(self) -> Holes:
        """The patches of the surveyed area that fail. With no threshold there are none."""
        drawn, threshold_db = self.map, self.criterion.threshold_db
        failing = drawn.surveyed & (False if threshold_db is None else ~drawn.passes(threshold_db))
        return find_holes(drawn, threshold_db or 0.0, failing, self.fit.evidence)

    @functools.cached_property
    def next_xy(self) -> Float[np.ndarray, "suggested 2"]:
        """The places most worth measuring next."""
        from scipy import ndimage

        best = self.map
        xy, db, std_db = (
            best.grid.positions(np.argwhere(best.surveyed)),
            best.db[best.surveyed],
            best.std_db[best.surveyed],
        )
        clearance = (
            ndimage.distance_transform_edt(~best.building) if best.building.any() else np.full(best.db.shape, np.inf)
        )
        places = len(self.fit.evidence.xy)
        return xy[next_places(xy, db, std_db, clearance[best.surveyed], best.grid.cell_m, places, self.drawing.suggest)]


def _painted(grid: Grid, building: np.ndarray, surveyed: np.ndarray, cells: np.ndarray, estimate: Estimate) -> Map:
    (db, std_db), heard = np.full((2, *grid.shape), np.nan, np.float32), np.zeros(grid.shape, bool)
    db[cells], std_db[cells], heard[cells] = estimate
    return Map(grid, db, std_db, heard, building, surveyed)
