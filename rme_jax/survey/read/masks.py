"""Buildings from a mask image."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
import rasterio
import rasterio.warp
from jaxtyping import Bool, Float
from rasterio.transform import Affine, array_bounds

from rme_jax.errors import InputError
from rme_jax.survey.grid import Bounds, Grid, bounds_of
from rme_jax.survey.read.log import Log
from rme_jax.survey.read.positions import LOCAL, convert, moved

MAX_PIXELS = 1 << 28
DRIVERS = {".tif": "GTiff", ".tiff": "GTiff", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".bmp": "BMP"}
_OTHER_COLOUR = 40  # of 255 in some band; JPEG's noise is less


@dataclasses.dataclass(frozen=True)
class MaskImage:
    """Pixels of 255 in buildings and 0 elsewhere."""

    pixels: np.ndarray
    transform: Affine
    crs: pyproj.CRS
    plane: pyproj.CRS

    @property
    def bounds(self) -> Bounds:
        """The image's box on the survey's plane."""
        height, width = self.pixels.shape
        west, south, east, north = array_bounds(height, width, self.transform)
        corners = np.array([[west, south], [west, north], [east, south], [east, north]], float)
        return bounds_of(convert(corners, self.crs, self.plane))

    def mask(self, grid: Grid) -> Bool[np.ndarray, "height width"]:
        """The cells that are more than half built on."""
        cover = np.zeros(grid.shape, np.uint8)
        rasterio.warp.reproject(
            self.pixels,
            cover,
            src_transform=self.transform,
            src_crs=self.crs,
            dst_transform=grid.transform,
            dst_crs=self.plane,
            resampling=rasterio.warp.Resampling.average,
        )
        return cover > 128


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """An image, by the driver that its suffix names. Other drivers follow links to files and servers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        try:
            with rasterio.open(path, driver=DRIVERS[path.suffix.lower()]) as image:
                yield image
        except rasterio.errors.RasterioError as error:
            raise InputError(f"{path} cannot be read: {' '.join(str(error).split()).split(';')[0]}") from error


def claimed_crs(path: Path) -> Any:
    """That of the image, or else of the .prj beside its world file, which GDAL does not read."""
    with opened(path) as image:
        beside = (
            other.read_text(errors="replace") for other in map(path.with_suffix, (".prj", ".PRJ")) if other.is_file()
        )
        return image.crs or (None if image.transform.is_identity else next(beside, None))


def placement(
    path: Path, crs: pyproj.CRS | None, log: Log, pixel_m: float | None, height: int | None = None
) -> tuple[pyproj.CRS, pyproj.CRS, Affine]:
    """An image's system, the survey's plane, and the map from its pixels to its system. `crs` is what it claims."""
    if crs is not None and log.plane is None:
        raise InputError(f"{path} has a place on Earth and the survey has none: name the survey's system with --crs")
    with opened(path) as image:
        transform, height = image.transform, height or image.height
    if transform.is_identity:
        if log.positions.in_degrees:
            raise InputError(f"{path} has no place on Earth: use a GeoTIFF, a world file, or a survey in x and y")
        if pixel_m is None:
            raise InputError(f"{path} has no scale: give a pixel's side with --pixel_m")
        transform = Affine(pixel_m, 0, 0, 0, -pixel_m, height * pixel_m)
    return crs or log.positions.crs or LOCAL, log.plane or LOCAL, transform


def pixels_at(xy: Float[np.ndarray, "points 2"], transform: Affine, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The rows and columns of the points that lie on an image, as an index."""
    pixels = np.floor(moved(~transform, xy))[:, ::-1]
    return tuple(pixels[((pixels >= 0) & (pixels < shape)).all(axis=1)].astype(int).T)


def read_mask(path: Path, crs: pyproj.CRS | None, log: Log, pixel_m: float | None) -> tuple[MaskImage | None, Bounds]:
    """The mask, or None if no reading lies on it; and its extent in its own system."""
    crs, plane, transform = placement(path, crs, log, pixel_m)
    with opened(path) as image:
        if image.height * image.width > MAX_PIXELS:
            raise InputError(f"{path} is past the limit of {MAX_PIXELS:,} pixels: crop it to the survey")
        extent = array_bounds(image.height, image.width, transform)
        visited = pixels_at(convert(log.xy[:: len(log.xy) // 5000 + 1], plane, crs), transform, image.shape)
        if not len(visited[0]):
            return None, extent
        built, coloured = _built(image, visited)
    if not built.any():
        raise InputError(f"{path} shows no building: it is blank")
    if built.mean() > 0.6 and coloured:
        raise InputError(
            f"{path} is a map of many things, and no mask: give a floor plan as --plan, or draw the buildings alone"
        )
    if built[visited].mean() > 0.8:
        raise InputError(
            f"{built[visited].mean():.0%} of the readings lie in the buildings of {path}, and only outdoors is mapped: "
            "give a floor plan as --plan, or invert the image if its buildings are dark"
        )
    return MaskImage(built.astype(np.uint8) * 255, transform, crs, plane), extent


def _built(image: Any, visited: tuple[np.ndarray, ...]) -> tuple[Bool[np.ndarray, "height width"], bool]:
    """The mask, and whether the image is coloured.

    In a grey image, bright pixels are buildings. In a coloured one, all but the colour that most readings lie on is.
    """
    kinds = rasterio.enums.ColorInterp
    bands = image.read([1, 2, 3] if kinds.green in image.colorinterp else [1], masked=True)
    values, blank = np.nan_to_num(bands.data), np.asarray(np.ma.getmaskarray(bands).all(axis=0))
    if image.colorinterp[0] == kinds.palette and image.driver != "GTiff":
        values = np.array(list(image.colormap(1).values()), np.uint8)[:, :3].T[:, values[0]]
    if blank.any() and blank[visited].mean() > 0.5 and len(np.unique(values[0][~blank][:100_000])) == 1:
        return ~blank, False  # drawn on a transparent ground
    values[:, blank] = 0
    if np.ptp(values, axis=0).max() > _OTHER_COLOUR:
        colours, counts = np.unique(values[:, *visited] // 16, axis=1, return_counts=True)
        ground = colours[:, counts.argmax()].astype(int) * 16 + 8
        other = [np.abs(band.astype(np.int32) - own) > _OTHER_COLOUR for band, own in zip(values, ground, strict=True)]
        return np.any(other, axis=0) & ~blank, True
    # Pictures have grey edges; in a GeoTIFF, any height or class above 0 is a building.
    return values[0] > (0 if image.driver == "GTiff" else values.max() / 2), False
