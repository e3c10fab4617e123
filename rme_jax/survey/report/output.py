"""The files of a result: GeoTIFFs with their styles, polygons, tables, the picture and the page."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rasterio

from rme_jax.survey.change import Change
from rme_jax.survey.coverage import Coverage
from rme_jax.survey.grid import Grid
from rme_jax.survey.holes import Holes
from rme_jax.survey.read.positions import WGS84
from rme_jax.survey.read.tables import write_table
from rme_jax.survey.report.bands import Band, layer_bands, polygons
from rme_jax.survey.report.kmz import write_kmz
from rme_jax.survey.report.page import page
from rme_jax.survey.report.picture import overview
from rme_jax.survey.report.styles import Style
from rme_jax.survey.report.summary import describe_holes, sites_of
from rme_jax.survey.report.templating import printable, render


def write_results(
    folder: Path, layers: Sequence[Coverage], changes: Sequence[Change | None], summary: dict[str, Any], title: str
) -> None:
    """Write everything but the summary itself and the points."""
    bands, pictures = [], []
    for coverage, change, described, own in zip(
        layers, changes, summary["layers"], sites_of(summary, layers), strict=True
    ):
        here = folder / described["folder"]
        here.mkdir(parents=True, exist_ok=True)
        bands.append(layer_bands(coverage, own[0]["number"], change))
        _write_layer(here, coverage, change, bands[-1], own)
        for site, entry in zip(coverage.sites, own, strict=True):
            if entry["file"]:
                (folder / "cells").mkdir(exist_ok=True)
                levels, style = {"signal_db": site.map.db, "std_db": site.map.std_db}, bands[-1]["signal"].style
                _write_raster(folder / entry["file"], levels, style, site.map.grid, coverage, radio_cell=site.name)
        pictures.append(overview(coverage, bands[-1]))
        (here / "coverage.png").write_bytes(pictures[-1])
        if described["next"]:
            write_table(here / "next.csv", pd.DataFrame(described["next"]))
    if layers[0].log.plane is not None:
        write_kmz(folder / "coverage.kmz", layers, bands, summary, title)
    (folder / "report.html").write_text(page(layers, changes, bands, pictures, summary, title), "utf-8", "replace")


def _write_layer(
    here: Path, coverage: Coverage, change: Change | None, bands: dict[str, Band], sites: list[dict[str, Any]]
) -> None:
    def write(stem: str, name: str, values: dict[str, np.ndarray], **tags: str) -> None:
        _write_raster(here / f"{stem}.tif", values, bands[name].style, coverage.map.grid, coverage, **tags)

    def whole(name: str, kind: type) -> np.ndarray:
        return np.nan_to_num(bands[name].values).astype(kind)

    write("signal", "signal", {"signal_db": coverage.map.db, "std_db": coverage.map.std_db}, layer=coverage.layer.name)
    write("coverage", "coverage", {"class": whole("coverage", np.uint8), "measured": coverage.measured})
    _write_holes(here / "holes.geojson", coverage, [(coverage.holes, {})])
    if len(sites) > 1:
        serving = [sites[index] for index in np.unique(coverage.server) if index >= 0]
        names = {f"site_{site['number']}": site["name"] for site in serving}
        write("best_server", "server", {"site": whole("server", np.uint16)}, **names)
        write("overlap", "overlap", {"servers": whole("overlap", np.uint16)})
    if change:
        values = {"change_db": change.db, "std_db": change.std_db, "beyond_chance": bands["verdict"].values}
        write("change", "change", {name: band.astype(np.float32) for name, band in values.items()})
        kinds = [(change.closed, {"change": "closed"}), (change.opened, {"change": "opened"})]
        _write_holes(here / "changed_holes.geojson", coverage, kinds)


def _write_holes(path: Path, coverage: Coverage, kinds: list[tuple[Holes, dict[str, str]]]) -> None:
    """In degrees, or else on the plane of the GeoTIFFs."""
    features = [
        {"type": "Feature", "properties": more | facts, "geometry": shape.__geo_interface__}
        for holes, more in kinds
        for facts, shape in zip(
            describe_holes(coverage, holes), polygons(holes, coverage.map.grid, coverage.log.plane, WGS84), strict=True
        )
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def _write_raster(
    path: Path, bands: dict[str, np.ndarray], style: Style, grid: Grid, coverage: Coverage, **tags: str
) -> None:
    """With the style that QGIS looks for. Through memory, as GDAL does not raise an error that comes on closing."""
    values = np.stack(list(bands.values()))
    (count, height, width), nodata = values.shape, np.nan if values.dtype.kind == "f" else 0
    with rasterio.MemoryFile() as memory:
        with memory.open(
            "GTiff", width, height, count, coverage.log.plane, grid.transform, values.dtype, nodata, compress="deflate"
        ) as raster:
            raster.write(values)
            raster.descriptions = tuple(bands)
            raster.update_tags(**{key: printable(text) for key, text in tags.items() if text})
        path.write_bytes(memory.read())
    path.with_suffix(".qml").write_text(render("raster.qml", style=style), "utf-8")
