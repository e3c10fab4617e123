"""`report.html`: the summary as text, and a Bokeh map that `templates/explorer.js` fills from packed bands."""

import base64
import dataclasses
import io
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyproj
import shapely
from bokeh import embed, models, resources
from PIL import Image

from rme_jax.survey.change import Change
from rme_jax.survey.coverage import Coverage
from rme_jax.survey.grid import Grid, bounds_of
from rme_jax.survey.map import STEPS_DB
from rme_jax.survey.read.positions import LOCAL, convert
from rme_jax.survey.report.backdrop import backdrop
from rme_jax.survey.report.bands import Band, map_bands, polygons, warped
from rme_jax.survey.report.picture import frame_of
from rme_jax.survey.report.summary import LISTED_HOLES, sites_of
from rme_jax.survey.report.templating import encoded, render
from rme_jax.survey.report.words import KINDS

MERCATOR = LOCAL  # Web Mercator, as base maps use. A survey with no place on Earth is drawn in it as it is
BASE_MAPS = {
    "Streets": ("https://tile.openstreetmap.org/{Z}/{X}/{Y}.png", "© OpenStreetMap contributors"),
    "Aerial": (
        "https://server.arcgisonline.com/ArcGIS/rest/services/World_Imagery/MapServer/tile/{Z}/{Y}/{X}",
        "Esri, Maxar, Earthstar Geographics, and the GIS User Community",
    ),
}
_DATA_BYTES = 11_000_000  # single transmitters' maps are added, the most heard first, while all data fits in this
_DOTS = 10_000
_BLANK = -32768  # in a packed band
_INK = "#1c2430"
_COLUMNS = ("x", "y", "w", "h", "xs", "ys", "url", "image", "text", "size", "colour", "rim", "width", "marker", "angle")


def page(
    layers: Sequence[Coverage],
    changes: Sequence[Change | None],
    bands: Sequence[dict[str, Band]],
    pictures: Sequence[bytes],
    summary: dict[str, Any],
    title: str,
) -> str:
    """The text of `report.html`."""
    plane, backdrops, data = layers[0].log.plane or LOCAL, list[dict[str, Any] | None](), list[dict[str, Any]]()
    drawn: dict[Any, int] = {}  # the networks of a floor share its plan
    for coverage, change, own, described, sites in zip(
        layers, changes, bands, summary["layers"], sites_of(summary, layers), strict=True
    ):
        if (key := id(coverage.drawing.plan or coverage)) not in drawn:
            drawn[key] = len(backdrops)
            backdrops.append(_backdrop(coverage))
        data.append(_layer(coverage, change, own, described, sites, plane) | {"backdrop": drawn[key]})

    printed = [_url(Image.open(io.BytesIO(png)).convert("RGB"), quality=85) for png in pictures]
    left = _DATA_BYTES - len(str([data, backdrops, printed]))
    wanted = [(index, site) for index, each in enumerate(layers) for site in each.featured]
    for index, number in sorted(wanted, key=lambda pair: layers[pair[0]].fit.by_size.index(pair[1])):
        if left > 0 and len(layers[index].sites) > 1:
            site = layers[index].sites[number]
            sheet = _sheet(map_bands(site.map, layers[index]), site.map.grid, plane, 1)
            data[index]["sites"][number] |= sheet | {"readings": _readings(site.fit.xy, site.fit.db, plane, 2000)}
            left -= len(str(data[index]["sites"][number]))

    on_earth = layers[0].log.plane is not None
    return render(
        "report.html",
        **summary,
        title=title,
        kinds=KINDS,
        pictures=printed,
        bokeh=resources.Resources("inline", components=["bokeh"]).render_js(),
        base_maps=BASE_MAPS if on_earth else {},
        data={"plot": embed.json_item(_plot(on_earth)), "layers": data, "backdrops": backdrops, "onEarth": on_earth},
    )


def _plot(on_earth: bool) -> models.Plot:
    """Empty glyphs, from the bottom up. The script finds each by its name."""
    zoom = models.WheelZoomTool(maintain_focus=False)
    plot = models.Plot(name="plot", sizing_mode="stretch_both", min_border=0, toolbar_location=None)
    plot.update(x_range=models.Range1d(), y_range=models.Range1d(), background_fill_color="#f4f5f7")
    plot.toolbar = models.Toolbar(tools=[models.PanTool(), zoom], active_scroll=zoom)
    for name, (url, credit) in BASE_MAPS.items() if on_earth else ():
        plot.add_tile(models.WMTSTileSource(url=url, attribution=credit, max_zoom=19), name=name, visible=False)
    at: dict[str, Any] = {"x": "x", "y": "y"}
    corner: dict[str, Any] = at | {"anchor": "bottom_left"}
    label: dict[str, Any] = at | {
        "text": "text",
        "text_align": "center",
        "text_baseline": "middle",
        "text_font_size": "11px",
    }
    tag: dict[str, Any] = label | {"background_fill_color": "white", "padding": 2, "border_radius": 3}
    beam: dict[str, Any] = at | {"length": 26, "length_units": "screen"}
    line: dict[str, Any] = {"xs": "xs", "ys": "ys", "line_color": _INK}
    for name, glyph in {
        "under": models.ImageURL(url="url", w="w", h="h", **corner),
        "map": models.ImageRGBA(image="image", dw="w", dh="h", origin="top_left", **corner),
        "over": models.ImageURL(url="url", w="w", h="h", **corner),
        "readings": models.Scatter(size="size", fill_color="colour", line_color=_INK, line_alpha="rim", **at),
        "holes": models.MultiLine(line_width="width", line_alpha=0.8, **line),
        "links": models.MultiLine(line_width=2, line_dash=[6, 4], **line),
        "ranks": models.Text(text_color=_INK, **tag),
        "beams": models.Ray(angle="angle", line_width=3, line_color=_INK, **beam),
        "sites": models.Scatter(marker="marker", size=15, fill_color="colour", line_color=_INK, **at),
        "next": models.Scatter(size=18, fill_color="#0b63ce", line_color="white", **at),
        "nextRanks": models.Text(text_color="white", **label),
    }.items():
        columns: dict[str, Any] = {column: [] for column in _COLUMNS}
        if name == "map":  # one clear pixel, whose type the script borrows
            columns = {column: [1] for column in "xywh"} | {"image": [np.zeros((1, 1), np.uint32)]}
        plot.add_glyph(models.ColumnDataSource(columns), glyph, name=name)
    return plot


def _layer(
    coverage: Coverage,
    change: Change | None,
    bands: dict[str, Band],
    described: dict[str, Any],
    sites: list[dict[str, Any]],
    plane: pyproj.CRS,
) -> dict[str, Any]:
    def shown(xy: Any) -> Any:
        return convert(np.reshape(xy, (-1, 2)), plane, MERCATOR).round(2).tolist()

    grid, evidence = coverage.map.grid, coverage.fit.evidence
    shapes = polygons(coverage.holes, grid, plane, MERCATOR)[:LISTED_HOLES]
    marked = {*coverage.leading, *coverage.featured, *(index for index, site in enumerate(sites) if site["listed"])}
    return {
        "network": coverage.layer.network,
        "floor": coverage.layer.storey,
        "unit": described["unit"],
        "judged": described["threshold_db"] is not None,
        "steps": [(described["threshold_db"] or 0) + step for step in STEPS_DB],
        "frame": bounds_of(np.array(shown(np.array(frame_of(coverage))[[0, 1, 0, 3, 2, 1, 2, 3]]))),
        "units": _units(coverage),
        "styles": {name: dataclasses.asdict(band.style) for name, band in bands.items()},
        **_sheet(bands, grid, plane, 2 if max(grid.shape) <= 600 else 1),
        "readings": _readings(evidence.xy, evidence.best_db, plane, _DOTS),
        "holes": [
            {
                "at": at,
                "bounds": shape.bounds,
                "rings": [np.array(ring.coords).T.round(2).tolist() for ring in shapely.get_rings(shape)],
            }
            for shape, at in zip(shapes, shown(coverage.holes.xy), strict=False)
        ],
        "changed": {
            f"{kind}-{rank}": shape.bounds
            for kind in (("closed", "opened") if change else ())
            for rank, shape in enumerate(polygons(getattr(change, kind), grid, plane, MERCATOR)[:LISTED_HOLES], 1)
        },
        "next": shown(coverage.next_xy),
        "sites": {
            index: {
                "label": f"#{entry['number']} {entry['name']}",
                "at": None if site.position is None else shown(site.position)[0],
                "leading": index in coverage.leading[:20],
                "listed": entry["listed"] and {key: entry["listed"][key] for key in ("azimuth_deg", "misplaced")},
                "seems": shown(site.fit.closed_form.transmitter)[0] if site.fit.misplaced else None,
            }
            for index, (site, entry) in enumerate(zip(coverage.sites, sites, strict=True))
            if index in marked
        },
    }


def _units(coverage: Coverage) -> dict[str, Any] | None:
    """For a survey in x and y: the terms of a quadratic from the map's coordinates to the user's own."""
    log, (west, south, east, north) = coverage.log, coverage.map.grid.bounds
    if log.positions.in_degrees:
        return None
    xy = np.stack(np.meshgrid(np.linspace(west, east, 4), np.linspace(south, north, 4)), axis=-1).reshape(-1, 2)
    shown = convert(xy, log.plane, MERCATOR)
    x, y = (shown - shown[0]).T
    terms = np.linalg.lstsq(np.column_stack([x**0, x, y, x * x, x * y, y * y]), coverage.as_given(xy), rcond=1e-18)[0]
    return {"origin": shown[0].tolist(), "terms": terms.T.tolist()}


def _sheet(bands: dict[str, Band], grid: Grid, plane: pyproj.CRS, finer: int) -> dict[str, Any]:
    """Bands in tenths, rounded down so that no value crosses the edge of its class. Sites' numbers are whole."""
    values, bounds = warped(
        np.stack([band.values for band in bands.values()], dtype=np.float32), grid.transform, plane, MERCATOR, finer
    )
    packed = {}
    for name, band in zip(bands, values, strict=True):
        scale = 10 if name in ("signal", "deviation", "change") else 1
        whole = np.nan_to_num(np.floor(band.astype(float) * scale).clip(-32767, 32767), nan=_BLANK).astype("<i2")
        steps = np.diff(whole.ravel(), prepend=np.int16(0))  # neighbours are alike, so their differences pack well
        packed[name] = {"scale": scale, "data": base64.b64encode(zlib.compress(steps.tobytes())).decode()}
    return {"bounds": bounds, "shape": values.shape[1:], "bands": packed}


def _readings(xy: np.ndarray, db: np.ndarray, plane: pyproj.CRS, most: int) -> dict[str, Any]:
    """At most so many dots, ordered so that the weakest is kept and drawn on top. No service has the level None."""
    order = np.argsort(-np.nan_to_num(db, nan=-np.inf))[::-1][:: len(db) // most + 1][::-1]
    x, y = convert(xy[order], plane, MERCATOR).round(2).T.tolist()
    return {
        "x": x,
        "y": y,
        "db": [None if np.isnan(level) else level for level in (np.floor(10 * db[order]) / 10).tolist()],
    }


def _backdrop(coverage: Coverage) -> dict[str, Any] | None:
    if (behind := backdrop(coverage, MERCATOR)) is None:
        return None
    images = {"under": behind.under, "over": behind.over}
    options = {"under": {"quality": 80}, "over": {"lossless": True, "quality": 0}}
    return {"bounds": behind.bounds} | {
        name: _url(Image.fromarray(image), **options[name]) for name, image in images.items() if image is not None
    }


def _url(image: Image.Image, **options: Any) -> str:
    return f"data:image/webp;base64,{base64.b64encode(encoded(image, 'WEBP', method=1, **options)).decode()}"
