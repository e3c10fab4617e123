"""The floor plans of `--plan`: which floor each shows, where the readings lie on it, and where the building is."""

import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine
from jaxtyping import Float, UInt8
from PIL import Image, ImageOps
from scipy import ndimage

from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.survey.grid import Bounds, bounds_of
from rme_jax.survey.read import masks
from rme_jax.survey.read.buildings import buildings_crs
from rme_jax.survey.read.identity import fold
from rme_jax.survey.read.log import Log
from rme_jax.survey.read.names import words_of
from rme_jax.survey.read.outline import ink_of, outlines, trimmed
from rme_jax.survey.read.positions import convert, moved
from rme_jax.survey.read.tables import listed

MAX_PIXELS = 150_000_000  # an A0 sheet at 300 dpi
# What x and y may be: whether they count pixels, and whether y runs down from the top.
POSITIONS = {"metres": (False, False), "pixels": (True, True), "metres-down": (False, True), "pixels-up": (True, False)}
_PICTURE_SIDE, _OUTLINE_SIDE = 2400, 600  # pixels that are kept to look at, and in which the building is sought
_INSIDE = 0.6  # at least this share of the readings must lie in the building


@dataclasses.dataclass(frozen=True)
class Plan:
    """One floor. Unless the image has a place on Earth, the plane is in metres from its lower left corner."""

    name: str
    picture: UInt8[np.ndarray, "height width 3"]
    transform: Affine  # from the picture's pixels to `inside.crs`
    inside: masks.MaskImage
    positions: str  # one of `POSITIONS`
    to_plane: Affine  # from positions as the user gives them

    def holds_any(self, xy: Float[np.ndarray, "places 2"]) -> bool:
        """Whether one of these places on the plane is in the building."""
        mask = self.inside
        return bool(
            mask.pixels[masks.pixels_at(convert(xy, mask.plane, mask.crs), mask.transform, mask.pixels.shape)].any()
        )

    @functools.cached_property
    def bounds(self) -> Bounds:
        """The building's box on the plane."""
        cells = np.argwhere(self.inside.pixels)[:, ::-1]
        (left, top), (right, bottom) = cells.min(axis=0), cells.max(axis=0) + 1
        corners = moved(
            self.inside.transform, np.array([[left, top], [left, bottom], [right, top], [right, bottom]], float)
        )
        return bounds_of(convert(corners, self.inside.crs, self.inside.plane))


def plan_files(given: StrPath | Sequence[StrPath] | Mapping[Any, StrPath]) -> list[tuple[str, Path]]:
    """The floor that each is said to show, or "", and its file.

    >>> [(floor, path.name) for floor, path in plan_files(["2=second.png", "plan.png"])]
    [('2', 'second.png'), ('', 'plan.png')]
    """
    if isinstance(given, Mapping):
        return [(str(floor), Path(path).expanduser()) for floor, path in given.items()]
    texts = [os.fspath(text) for text in ([given] if isinstance(given, str | os.PathLike) else given)]
    pairs = (text.split("=", 1) if "=" in text and not Path(text).is_file() else ("", text) for text in texts)
    return [(floor, Path(path).expanduser()) for floor, path in pairs]


def read_plans(
    files: Sequence[tuple[str, Path]], scales: Sequence[float], positions: str | None, log: Log
) -> tuple[Log, list[Plan | None]]:
    """The log with its positions in metres, and the plan of each of its layers. `scales` are `--pixel_m`."""
    if positions not in (None, *POSITIONS):
        raise InputError(f"--positions must be one of {', '.join(POSITIONS)}")
    if len(scales) not in (0, 1, len(files)):
        raise InputError(f"--pixel_m has {len(scales)} values for {len(files)} plans: give one, or one for each")
    if any({"px", "pixel", "pixels"} & set(words_of(column)) for column in log.positions.columns):
        positions = positions or "pixels"
    floors = [layer.storey for layer in log.layers]
    plans: dict[str, Plan] = {}
    xy = log.xy.copy()
    for index, (said, path) in enumerate(files):
        floor = _floor_of(said, path, list(dict.fromkeys(floors)), len(files))
        if floor in plans:
            raise InputError(f"{plans[floor].name} and {path} are plans of one floor: give each as --plan=FLOOR=FILE")
        own = np.array([name == floor for name in floors])[log.layer]
        pixel_m = scales[index % len(scales)] if scales else None
        plans[floor] = _read_plan(path, pixel_m, positions, log, xy[own])
        xy[own] = moved(plans[floor].to_plane, xy[own])
    in_pixels = any(POSITIONS[plan.positions][0] for plan in plans.values())
    if in_pixels and (lacking := set(floors) - set(plans)):
        raise InputError(f"positions are in pixels, and floor {listed(sorted(lacking))} has no plan: add its --plan")
    notes = [
        f"{plan.name}: the building spans {plan.bounds[2] - plan.bounds[0]:.0f} by "
        f"{plan.bounds[3] - plan.bounds[1]:.0f} m; positions taken as {plan.positions}"
        for plan in plans.values()
    ]
    return dataclasses.replace(log, xy=xy, notes=log.notes + notes), [plans.get(floor) for floor in floors]


def _floor_of(said: str, path: Path, floors: list[str], plans: int) -> str:
    """The floor that the user names, or that the file's name holds, as in `floor-2.png`."""

    def words(text: str) -> list[str]:
        found = re.findall(r"(?:(?<![^\W_])-)?\d+|[^\W\d_]+", fold(text))
        return [str(int(word)) if word[-1].isdecimal() else word for word in found if word not in ("floor", "level")]

    if len(floors) == 1 and plans == 1 and not (said and floors[0]):
        return floors[0]
    if floors == [""]:
        raise InputError(f"there are {plans} plans, and the survey has no column of floors: name it with --floor")
    own = words(said or path.stem)
    found = [floor for floor in floors if floor == said] or [floor for floor in floors if words(floor) == own]
    if not found:  # "A 2" is floor "2" of the only building; `plan-2.png` shows floor "2"
        found = [
            floor
            for floor in floors
            if (words(floor)[-len(own) :] == own if said else f" {' '.join(words(floor))} " in f" {' '.join(own)} ")
        ]
    if len(found) != 1:
        raise InputError(f"{path} must show one of the floors {listed(floors)}: say which with --plan=FLOOR=FILE")
    return found[0]


def _read_plan(
    path: Path, pixel_m: float | None, positions: str | None, log: Log, xy: Float[np.ndarray, "readings 2"]
) -> Plan:
    picture, (width, height) = _read_picture(path)
    crs, plane, transform = masks.placement(path, buildings_crs(path, None), log, pixel_m, height)
    xy = np.unique(xy[:: len(xy) // 20_000 + 1], axis=0)
    # The side of a pixel on the plane, which may not be in the image's own units.
    corners = convert(moved(transform, np.array([[0.0, 0], [width, 0]])), crs, plane)
    side_m = float(np.linalg.norm(corners[1] - corners[0])) / width
    ways = {"metres": Affine.identity()}
    if transform == Affine(pixel_m or 0, 0, 0, 0, -(pixel_m or 0), height * (pixel_m or 0)):
        for name, (pixels, down) in POSITIONS.items():
            scale = side_m if pixels else 1.0
            ways[name] = Affine(scale, 0, 0, 0, -scale if down else scale, height * side_m * down)
    if positions and positions not in ways:
        raise InputError(f"{path} has its own place on the map, so --positions={positions} does not apply")

    step = -(-max(picture.shape) // _OUTLINE_SIDE)
    if not (ink := ink_of(picture)).any():
        raise InputError(f"{path} shows no building: it is blank")
    transform = transform @ Affine.scale(width / picture.shape[1], height / picture.shape[0])
    coarse = transform @ Affine.scale(step)
    shown_m = side_m * width / picture.shape[1]
    shapes = list(outlines(ink, step, shown_m))
    cells, shares = {}, {}
    for name in [positions] if positions else ways:
        cells[name] = masks.pixels_at(convert(moved(ways[name], xy), plane, crs), coarse, shapes[0].shape)
        shares[name] = np.array([shape[cells[name]].sum() / len(xy) for shape in shapes])
    way = positions or _way_of(path, shares, xy, max(width, height))
    if (best := shares[way].max()) < _INSIDE:
        raise InputError(
            f"only {best:.0%} of the positions lie in the building of {path}, which is {width * side_m:.4g} by "
            f"{height * side_m:.4g} m: check --pixel_m, and that they are metres from its lower left or its pixels"
        )
    inside = _visited(trimmed(shapes[_tightest(shares[way])], ink, step, shown_m, cells[way]), cells[way])
    return Plan(
        path.name, picture, transform, masks.MaskImage(inside * np.uint8(255), coarse, crs, plane), way, ways[way]
    )


def _tightest(shares: Float[np.ndarray, "outlines"]) -> int:
    """The first outline that holds about as many of the positions as any does."""
    return int(np.argmax(shares >= shares.max() - 0.03))


def _way_of(path: Path, shares: dict[str, np.ndarray], xy: Float[np.ndarray, "places 2"], side: int) -> str:
    """Metres or pixels, by the share of positions that each puts in the building. A close call is the user's."""
    if len(shares) == 1:
        return "metres"
    # Metres, misread as pixels, crowd into a corner. Pixels are mostly whole numbers.
    metres, pixels = shares["metres"].max(), shares["pixels"].max() * (xy.max() > side / 10)
    way, rival = ("pixels", "pixels-up") if metres < _INSIDE <= pixels else ("metres", "metres-down")
    outline = _tightest(np.maximum(shares[way], shares[rival]))
    if shares[rival][outline] <= max(shares[way][outline] + 0.1, _INSIDE):
        if (
            way == "pixels"
            or pixels < max(metres - 0.1, _INSIDE)
            or np.ptp(xy, axis=0).max() < side / 4
            or (xy % 1).any()
        ):
            return way
        rival = "pixels"
    raise InputError(
        f"{path}: {shares[way][outline]:.0%} of the positions lie in its building with --positions={way}, "
        f"and {shares[rival][outline]:.0%} with --positions={rival}: say which it is"
    )


def _visited(shape: np.ndarray, cells: tuple[np.ndarray, ...]) -> np.ndarray:
    """Without the legend, the title block and other buildings."""
    label = ndimage.label(shape)[0]
    return shape & np.isin(label, label[cells])


def _read_picture(path: Path) -> tuple[UInt8[np.ndarray, "height width 3"], tuple[int, int]]:
    """The image on white, reduced if it is large; and its own width and height."""
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    if path.suffix.lower() not in masks.DRIVERS:
        raise InputError(f"{path}: save the plan as one of {', '.join(masks.DRIVERS)}")
    too_large = InputError(f"{path} is past the limit of {MAX_PIXELS:,} pixels: save it smaller")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=["PNG", "JPEG", "TIFF", "BMP"]) as opened,
        ):
            if opened.width * opened.height > MAX_PIXELS:
                raise too_large
            image = ImageOps.exif_transpose(opened)
            size = image.size
            image = (image.point(lambda value: value / 257) if image.mode == "I;16" else image).convert("RGBA")
    except Image.DecompressionBombError:
        raise too_large from None
    except OSError as error:
        raise InputError(f"{path} cannot be read as an image: {error}") from error
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE), Image.Resampling.BOX)
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")), size
