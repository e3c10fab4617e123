"""Find the building in the drawing of a floor plan, among its margins, frame, text and dimension lines."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, UInt8
from scipy import ndimage

_INK = 24  # of 255 in some band; the noise of JPEG and of scanned paper is less
_GAPS_M = (2.5, 5.0, 10.0, 20.0)  # doors first, then ever wider openings in the outer wall
_THIN_M = 1.0  # what sticks out and is narrower than this is no room


def paper_of(rgb: UInt8[np.ndarray, "height width 3"]) -> np.ndarray:
    """The colour that it is drawn on: that of the rim, unless the rim is a wall because the plan is cropped to it."""
    rim = np.median(np.concatenate([rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]]), axis=0)
    thinned = rgb[:: len(rgb) // 200 + 1, :: rgb.shape[1] // 200 + 1].reshape(-1, 3)
    return (
        rim if (np.abs(thinned - rim).max(axis=1) <= _INK).mean() > 0.25 or rim.min() > 200 else np.median(thinned, 0)
    )


def ink_of(rgb: UInt8[np.ndarray, "height width 3"], step: int) -> Bool[np.ndarray, "rows columns"]:
    """The squares of `step` pixels in which anything is drawn."""
    ink = (np.abs(rgb.astype(np.int16) - paper_of(rgb).astype(np.int16)) > _INK).any(axis=2)
    ink = np.pad(ink, [(0, -length % step) for length in ink.shape])
    return ink.reshape(len(ink) // step, step, -1, step).max(axis=(1, 3))


def outlines(ink: Bool[np.ndarray, "height width"], pixel_m: float) -> Iterator[Bool[np.ndarray, "height width"]]:
    """What the building may be, the tightest first. The readings choose among them."""
    label = ndimage.label(ink, np.ones((3, 3)))[0]
    spans = np.array([[side.stop - side.start for side in box] for box in ndimage.find_objects(label)])
    frames = 1 + np.flatnonzero((spans > 0.85 * np.array(ink.shape)).all(axis=1))
    drawings = [ink & ~np.isin(label, frames), ink] if 0 < len(frames) < len(spans) else [ink]
    thin = 2 * int(_THIN_M / pixel_m / 2) + 1
    for gap_m in _GAPS_M:
        gap = 2 * int(min(gap_m / pixel_m, max(ink.shape) / 2) / 2) + 1
        for drawing in drawings:
            enclosed = ndimage.binary_fill_holes(ndimage.maximum_filter(np.pad(drawing, gap), gap))
            inside = ndimage.minimum_filter(enclosed, gap + thin - 1)
            yield ndimage.maximum_filter(inside, thin)[gap:-gap, gap:-gap]
