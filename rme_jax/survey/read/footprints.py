"""Buildings from polygons."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pyogrio
import pyproj
import rasterio.features
import shapely
from jaxtyping import Bool

from rme_jax.errors import InputError
from rme_jax.survey.grid import Bounds, Grid, bounds_of
from rme_jax.survey.read.formats import gdal_errors
from rme_jax.survey.read.log import Log
from rme_jax.survey.read.positions import WGS84, convert

_PARQUET = (".parquet", ".geoparquet")
SUFFIXES = (".geojson", ".json", ".geojsonl", ".gpkg", ".shp", ".zip", ".fgb", ".osm", ".pbf", *_PARQUET)
_OSM_FIELDS = {"osm_id", "osm_way_id", "@id", "landuse", "leisure", "natural", "amenity"}
# Values that mean no wall at street level, by field: OpenStreetMap's tags, Geofabrik's and Overture's columns.
_OPEN = "roof|carport|canopy"
_NO_WALLS = {
    "building": f"no|{_OPEN}",
    "type": _OPEN,
    "class": _OPEN,
    "location": "underground",
    "parking": "underground",
    "layer": r"-[1-9](?:\.0)?",
    "is_underground": r"true|1(?:\.0)?",
    "tags": rf""".*["'](?:building["']: ?["'](?:no|{_OPEN})|(?:location|parking)["']: ?["']underground)["'].*""",
    "other_tags": r'.*"(?:location"=>"underground|parking"=>"underground|layer"=>"-[1-9])".*',
}
_SUBCELLS = 4
_NEAR_M = 500.0  # footprints must come this close to the survey


@dataclasses.dataclass(frozen=True)
class Footprints:
    """Polygons on the survey's plane."""

    tree: shapely.STRtree
    bounds = None  # unlike an image, a vector file does not say which area it covers

    def mask(self, grid: Grid) -> Bool[np.ndarray, "height width"]:
        """The cells that are more than half built on."""
        polygons = self.tree.geometries[self.tree.query(shapely.box(*grid.bounds))]
        if not len(polygons):
            return np.zeros(grid.shape, bool)
        (height, width), transform = grid.shape, dataclasses.replace(grid, cell_m=grid.cell_m / _SUBCELLS).transform
        shape = (height * _SUBCELLS, width * _SUBCELLS)
        fine = rasterio.features.rasterize(polygons, shape, transform=transform, dtype="uint8")
        return fine.reshape(height, _SUBCELLS, width, _SUBCELLS).sum(axis=(1, 3), dtype=np.uint8) > _SUBCELLS**2 / 2


def claimed_crs(path: Path, layer: str | None) -> Any:
    """The file's reference system, as pyproj takes it."""
    if path.suffix.lower() in _PARQUET:
        return _geo_column(path)[1].get("crs", "OGC:CRS84")
    with gdal_errors(path):
        return pyogrio.read_info(path, layer=_layer(path, layer))["crs"]


def read_footprints(
    path: Path, crs: pyproj.CRS | None, log: Log, margin_m: float, layer: str | None
) -> tuple[Footprints | None, tuple[float, ...], pyproj.CRS | None]:
    """Those within `margin_m` of the survey's box, or None if none is near; and the file's extent and true system."""
    with gdal_errors(path):
        layer = None if path.suffix.lower() in _PARQUET else _layer(path, layer)
        sample = _read_polygons(path, layer, None, limit=2000)
        extent = tuple(shapely.total_bounds(sample).tolist()) if len(sample) else (0.0,) * 4
        in_degrees = np.abs(extent).max() <= 180 and (not len(sample) or np.median(shapely.length(sample)) < 0.1)
        if crs is None or (crs.is_geographic and not in_degrees and (log.plane is None or max(extent) > 360)):
            # The file has no system, or GeoJSON claims degrees for what are plainly the survey's own units.
            crs = WGS84 if in_degrees else log.plane if log.positions.in_degrees else log.positions.crs
        if crs is not None and log.plane is None:
            raise InputError(
                f"{path} has a place on Earth and the survey has none: name the survey's system with --crs"
            )
        west, south, east, north = bounds_of(log.xy, max(margin_m, _NEAR_M))
        corners = convert(np.array([[west, south], [west, north], [east, south], [east, north]]), log.plane, crs)
        polygons = _read_polygons(path, layer, bounds_of(corners)) if np.isfinite(corners).all() else sample[:0]
    if not len(polygons) and not len(sample):
        raise InputError(f"{path} has no polygons of buildings")
    tree = shapely.STRtree(shapely.transform(polygons, lambda xy: convert(xy, crs, log.plane)))
    near = len(tree.query(shapely.box(*bounds_of(log.xy, _NEAR_M))))
    return Footprints(tree) if near else None, extent, crs


def _layer(path: Path, named: str | None) -> str:
    kinds = dict(pyogrio.list_layers(path).tolist())
    areas = [name for name, kind in kinds.items() if kind and ("Polygon" in kind or kind == "Unknown")]
    choices = [named] if named else [name for name in areas if "building" in name.lower()] or areas
    if not choices:
        raise InputError(f"{path} has no polygons of buildings")
    if len(choices) > 1 or choices[0] not in kinds:
        raise InputError(f"{path} has the layers {', '.join(map(repr, kinds))}: choose one with --layer")
    return choices[0]


def _geo_column(path: Path) -> tuple[str, dict[str, Any]]:
    """The name and description of a GeoParquet file's geometry. The GDAL in pyogrio's wheels cannot read the format."""
    try:
        geo = json.loads(pyarrow.parquet.read_schema(path).metadata[b"geo"])
        if geo["columns"][name := geo["primary_column"]]["encoding"] == "WKB":
            return name, geo["columns"][name]
    except (pa.ArrowException, KeyError, TypeError, ValueError):
        pass
    raise InputError(f"{path} is not GeoParquet with WKB geometry")


def _read_polygons(path: Path, layer: str | None, box: Bounds | None, limit: int | None = None) -> np.ndarray:
    """The polygons that have walls, of the first `limit` features or of those in a box."""
    if path.suffix.lower() not in _PARQUET:
        fields = pyogrio.read_info(path, layer=layer)["fields"].tolist()
        columns = [name for name in fields if name.lower() in _NO_WALLS]
        meta, _, shapes, values = pyogrio.raw.read(
            path, layer=layer, columns=columns, bbox=box, max_features=limit, force_2d=True
        )
        return _walled(shapes, dict(zip(meta["fields"], values, strict=True)), fields)
    geometry, found = _geo_column(path)[0], [np.array([], object)]
    with pyarrow.parquet.ParquetFile(path) as file:
        fields = file.schema_arrow.names
        columns = [name for name in fields if name.lower() in _NO_WALLS]
        for batch in file.iter_batches(limit or 65_536, columns=[geometry, *columns]):
            shapes, *values = (batch[name].to_numpy(zero_copy_only=False) for name in (geometry, *columns))
            polygons = _walled(shapes, dict(zip(columns, values, strict=True)), fields)
            if box is None:
                return polygons
            found.append(polygons[shapely.STRtree(polygons).query(shapely.box(*box))])
    return np.concatenate(found)


def _walled(shapes: np.ndarray, tags: dict[str, np.ndarray], fields: list[str]) -> np.ndarray:
    kept = np.ones(len(shapes), bool)
    for name, values in tags.items():
        codes, distinct = pd.factorize(pd.Series(values, dtype=object).map(str, na_action="ignore"))
        # OpenStreetMap's areas include parks and car parks, which have no `building`.
        needed = name.lower() == "building" and bool(_OSM_FIELDS & set(fields))
        pattern = re.compile(_NO_WALLS[name.lower()] + "|" * needed, re.IGNORECASE)
        kept &= ~np.array([*(bool(pattern.fullmatch(str(value))) for value in distinct), needed])[codes]
    parts = shapely.get_parts(shapely.get_parts(shapely.from_wkb(shapes[kept], on_invalid="fix")))
    return parts[(shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)]
