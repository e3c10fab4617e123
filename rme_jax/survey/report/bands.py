"""A layer's maps as named bands with their styles: what every kind of output draws from."""

from typing import NamedTuple

import numpy as np
import pyproj
import rasterio.features
import rasterio.warp
import shapely
from affine import Affine
from jaxtyping import Float, Shaped

from rme_jax.survey.change import Change
from rme_jax.survey.coverage import Coverage
from rme_jax.survey.grid import Bounds, Grid
from rme_jax.survey.holes import Holes
from rme_jax.survey.map import Map
from rme_jax.survey.read.positions import convert
from rme_jax.survey.report import styles


class Band(NamedTuple):
    """NaN where there is nothing to show."""

    values: Float[np.ndarray, "height width"]
    style: styles.Style


def map_bands(drawn: Map, coverage: Coverage) -> dict[str, Band]:
    """The bands that any map of this layer has."""
    classes = drawn.classes(coverage.criterion.threshold_db)
    return {
        "coverage": Band(_blank(classes, classes == 0), styles.coverage_style(coverage.criterion)),
        "signal": Band(drawn.db, styles.signal_style(coverage)),
        "deviation": Band(drawn.std_db, styles.DEVIATION),
    }


def layer_bands(coverage: Coverage, first: int, change: Change | None) -> dict[str, Band]:
    """The bands of the best server's map. The layer's sites are numbered from `first`."""
    bands, threshold_db = map_bands(coverage.map, coverage), coverage.criterion.threshold_db
    if threshold_db is not None:
        bands["chance"] = Band(100 * coverage.map.chance(threshold_db), styles.CHANCE)
    if len(coverage.sites) > 1:
        bands["server"] = Band(
            _blank(coverage.server + first, coverage.server < 0), styles.server_style(coverage, first)
        )
        bands["overlap"] = Band(_blank(coverage.overlap, coverage.overlap == 0), styles.overlap_style(coverage))
    if change:
        bands["before"] = map_bands(change.before, coverage)["coverage"]
        bands["change"] = Band(change.db, styles.CHANGE)
        bands["verdict"] = Band(_blank(change.verdict, ~change.before.surveyed), styles.VERDICT)
    return bands


def _blank(values: np.ndarray, where: np.ndarray) -> Float[np.ndarray, "height width"]:
    return np.where(where, np.nan, values).astype(np.float32)


def warped(
    values: Shaped[np.ndarray, "bands height width"],
    transform: Affine,
    source: pyproj.CRS,
    target: pyproj.CRS,
    finer: int = 1,
) -> tuple[Shaped[np.ndarray, "bands rows columns"], Bounds]:
    """The nearest values on a north-up grid of another system, and its edges. Floats are padded with NaN."""
    count, height, width = values.shape
    corners = np.array([transform @ corner for corner in ((0, 0), (width, 0), (0, height), (width, height))])
    (west, south), (east, north) = np.sort(convert(corners, source, target), axis=0)[[0, -1]].tolist()
    if source == target and not (transform.b or transform.d) and transform.e < 0:
        return values, (west, south, east, north)
    columns, rows = (finer * np.ptp(corners, axis=0) / abs(transform.determinant) ** 0.5).round().astype(int).tolist()
    blank = np.nan if values.dtype.kind == "f" else 0
    result = np.full((count, rows, columns), blank, values.dtype)
    rasterio.warp.reproject(
        values,
        result,
        src_transform=transform,
        src_crs=source,
        dst_transform=Affine((east - west) / columns, 0, west, 0, (south - north) / rows, north),
        dst_crs=target,
        init_dest_nodata=False,
    )
    return result, (west, south, east, north)


def polygons(holes: Holes, grid: Grid, source: pyproj.CRS | None, target: pyproj.CRS | None) -> list[shapely.Polygon]:
    """The holes in order of rank, with their outer rings anticlockwise as GeoJSON and KML want them."""
    found = rasterio.features.shapes(holes.rank.astype(np.int32), holes.rank > 0, transform=grid.transform)
    shapes = np.array([shapely.geometry.shape(shape) for shape, _ in sorted(found, key=lambda pair: pair[1])], object)
    digits = 7 if source and target and target.is_geographic else 3
    return list(
        shapely.orient_polygons(shapely.transform(shapes, lambda xy: convert(xy, source, target).round(digits)))
    )
