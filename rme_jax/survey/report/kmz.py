"""`coverage.kmz` for Google Earth: each layer's map on the ground, its holes and its transmitters."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from rme_jax.survey.coverage import Coverage
from rme_jax.survey.read.positions import WGS84
from rme_jax.survey.report.bands import Band, polygons, warped
from rme_jax.survey.report.styles import Style
from rme_jax.survey.report.summary import sites_of
from rme_jax.survey.report.templating import encoded, render

_SIDE = 2048  # pixels. Google Earth blurs an overlay, so a small map is enlarged first


def write_kmz(
    path: Path, layers: Sequence[Coverage], bands: Sequence[dict[str, Band]], summary: dict[str, Any], title: str
) -> None:
    """The survey must have a place on Earth. Only the first layer is switched on."""
    plane, folders, images = layers[0].log.plane, [], {}
    assert plane is not None
    parts = zip(layers, bands, summary["layers"], sites_of(summary, layers), strict=True)
    for number, (coverage, own, described, sites) in enumerate(parts, 1):
        grid, band = coverage.map.grid, own["signal" if described["threshold_db"] is None else "coverage"]
        finer = int(np.clip(_SIDE // max(grid.shape), 1, 4))
        values, bounds = warped(band.values[None], grid.transform, plane, WGS84, finer)
        images[f"files/map-{number}.png"] = Image.fromarray(band.style.paint(values[0]))
        images[f"files/legend-{number}.png"] = _legend(band.style)
        shapes = polygons(coverage.holes, grid, plane, WGS84)
        folders.append(described | {"bounds": bounds, "shapes": shapes, "sites": sites})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {
            "doc.kml": render("coverage.kml", title=title, layers=folders).encode(),  # the first entry is the one read
            **{name: encoded(image, "PNG", compress_level=3) for name, image in images.items()},
        }.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # undated, so that runs agree


def _legend(style: Style) -> Image.Image:
    image = Image.new("RGB", (190, 34 + 20 * len(style.labels)), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(14)
    pen.text((8, 6), style.title, "black", font)
    for row, (colour, label) in enumerate(zip(style.colours, style.labels, strict=True)):
        pen.rectangle((8, 30 + 20 * row, 26, 44 + 20 * row), colour)
        pen.text((34, 28 + 20 * row), label, "black", font)
    return image
