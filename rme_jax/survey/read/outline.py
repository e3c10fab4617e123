"""Find the building in the drawing of a floor plan, among its margins, frame, text and dimension lines."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Int, UInt8
from scipy import ndimage

_INK = 24  # of 255 in some band; the noise of JPEG and of scanned paper is less
_GAPS_M = (2.5, 5.0, 10.0, 20.0)  # doors first, then ever wider openings in the outer wall
_THIN_M = 1.0  # what sticks out and is narrower than this is no room
_WALL_M = 0.2  # an outer wall is at least so thick, and a dimension line is not
_FRAME = 0.85  # a figure that spans this share of the sheet both ways is its frame, or the wall that it is cropped to
_INDOORS = 0.8  # it is a frame if a building within it holds this share of the readings

_Image = Bool[np.ndarray, "_ _"]


def paper_of(rgb: UInt8[np.ndarray, "height width 3"]) -> np.ndarray:
    """The background colour: that of the border, unless the plan is cropped to its outer wall."""
    rim = np.median(np.concatenate([rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]]), axis=0)
    thinned = rgb[:: len(rgb) // 200 + 1, :: rgb.shape[1] // 200 + 1].reshape(-1, 3)
    return (
        rim if (np.abs(thinned - rim).max(axis=1) <= _INK).mean() > 0.25 or rim.min() > 200 else np.median(thinned, 0)
    )


def ink_of(rgb: UInt8[np.ndarray, "height width 3"]) -> Bool[np.ndarray, "height width"]:
    """Where anything is drawn. The paper of a scan or a photograph is unevenly lit, so a quadratic is fitted to it."""
    step = max(rgb.shape) // 100 + 1
    y, x = (np.linspace(-1, 1, length, dtype=np.float32) for length in rgb.shape[:2])
    terms = np.polynomial.polynomial.polyvander2d(*np.meshgrid(y[::step], x[::step], indexing="ij"), (2, 2))
    thinned, weights = rgb[::step, ::step], np.zeros((9, 3))
    weights[0] = paper_of(rgb)
    for _ in range(5):
        off = thinned - terms @ weights
        blank = np.abs(off).max(axis=2) <= _INK / 2
        weights += np.linalg.lstsq(terms[blank], off[blank], rcond=0.01)[0]
    paper = np.polynomial.polynomial.polygrid2d(y, x, weights.reshape(3, 3, 3).astype(np.float32))
    return (np.abs(rgb.transpose(2, 0, 1) - paper) > _INK).any(axis=0)


def outlines(ink: _Image, step: int, pixel_m: float) -> Iterator[_Image]:
    """What the building may be, in squares of `step` pixels, the tightest first. The readings choose among them."""
    ink = _coarse(ink, step)
    bare = _unframed(ink)
    for gap_m in _GAPS_M:
        for drawing in [bare, ink] if bare.any() and (bare != ink).any() else [ink]:
            yield _enclosed(drawing, gap_m, step * pixel_m)


def trimmed(shape: _Image, ink: _Image, step: int, pixel_m: float, cells: tuple[np.ndarray, ...]) -> _Image:
    """An outline without what only a frame, lettering or thin lines enclose, unless a reading's cell is there."""
    square_m, bare = step * pixel_m, _unframed(_coarse(ink, step))
    lines = _broad(bare, square_m)
    rooms = _enclosed(lines, _GAPS_M[0], square_m)
    if shape.mean() > _FRAME**2 and (bare != _coarse(ink, step)).any() and rooms[cells].mean() >= _INDOORS:
        shape = shape & _enclosed(bare, _GAPS_M[0], square_m)
    solid = ndimage.grey_closing(ink, int(2 * _WALL_M / pixel_m) + 1)  # a wall may be drawn as two lines
    thick = _coarse(ndimage.grey_opening(solid, max(round(_WALL_M / pixel_m), 2)), step)
    for drawing in (_broad(_unframed(thick), square_m), lines):
        kept = shape & _enclosed(drawing, _GAPS_M[-1], square_m)
        if (kept[cells] == shape[cells]).all():
            return kept
    return shape


def _coarse(ink: _Image, step: int) -> _Image:
    ink = np.pad(ink, [(0, -length % step) for length in ink.shape])
    return ink.reshape(len(ink) // step, step, -1, step).max(axis=(1, 3))


def _spans(ink: _Image) -> Int[np.ndarray, "_ _ 2"]:
    """The height and width of the connected figure that each pixel is part of."""
    label = ndimage.label(ink, np.ones((3, 3)))[0]
    return np.array([[0, 0], *([side.stop - side.start for side in box] for box in ndimage.find_objects(label))])[label]


def _unframed(ink: _Image) -> _Image:
    return ink & (_spans(ink) <= _FRAME * np.array(ink.shape)).any(axis=2)


def _broad(ink: _Image, pixel_m: float) -> _Image:
    """Without words, specks and lone lines."""
    return _spans(ink).min(axis=2) * pixel_m > _GAPS_M[0]


def _enclosed(drawing: _Image, gap_m: float, pixel_m: float) -> _Image:
    """The area that a drawing encloses once openings of up to `gap_m` are closed."""
    gap = 2 * int(min(gap_m / pixel_m, max(drawing.shape) / 2) / 2) + 1
    thin = 2 * int(_THIN_M / pixel_m / 2) + 1
    enclosed = ndimage.binary_fill_holes(ndimage.maximum_filter(np.pad(drawing, gap), gap))
    return ndimage.maximum_filter(ndimage.minimum_filter(enclosed, gap + thin - 1), thin)[gap:-gap, gap:-gap]
