"""`coverage.png`, which is also what the report prints. A user's text is drawn only in the legend."""

import io
import warnings
from typing import Any

import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from scipy import ndimage

from rme_jax.survey.coverage import Coverage
from rme_jax.survey.grid import Bounds, bounds_of
from rme_jax.survey.read.positions import LOCAL
from rme_jax.survey.report.backdrop import backdrop
from rme_jax.survey.report.bands import Band

_WIDTH, _LEGEND, _TITLE = 12.0, 2.1, 0.4  # inches
_DOTS, _KEYS, _NUMBERED = 5000, 13, 10
_HALO = [patheffects.withStroke(linewidth=2.5, foreground="white")]
_STAR: dict[str, Any] = {"marker": "*", "ms": 14, "color": "#ffd400", "mec": "#1c2430", "mew": 0.7, "ls": ""}
_RING: dict[str, Any] = {"marker": "o", "ms": 11, "color": "#0b63ce", "mec": "white", "ls": ""}
_DOT: dict[str, Any] = {"marker": "o", "color": "#1c2430", "mew": 0, "alpha": 0.55, "ls": ""}


def frame_of(coverage: Coverage) -> Bounds:
    """The box that a layer is first seen in. A few lone fixes away from the rest do not stretch it."""
    drawn = coverage.map
    patch = ndimage.label(drawn.surveyed, np.ones((3, 3)))[0]
    measured = np.bincount(patch.ravel(), (coverage.measured & drawn.surveyed).ravel())
    main = (measured > 1)[patch] if (measured == 1).sum() < 0.02 * measured.sum() else drawn.surveyed
    shown = drawn.grid.positions(np.argwhere(np.isfinite(drawn.db) if coverage.drawing.plan else main))
    return bounds_of(shown, drawn.grid.cell_m + 0.02 * np.ptp(shown, axis=0).max())


def overview(coverage: Coverage, bands: dict[str, Band]) -> bytes:
    """Pass and fail at the top, and below it the signal, its deviation, the best server and the change, as a PNG."""
    names = [name for name in ("coverage", "signal", "deviation", "server", "verdict") if name in bands]
    west, south, east, north = frame = frame_of(coverage)
    tallness = (north - south) / (east - west)
    large = float(np.clip(tallness * (_WIDTH - _LEGEND), 2.6, 7.0)) + _TITLE
    small = float(np.clip(tallness * (_WIDTH / 2 - _LEGEND), 2.4, 2.7)) + _TITLE
    height = large + len(names) // 2 * small + 0.1
    figure, behind = Figure((_WIDTH, height)), backdrop(coverage, coverage.log.plane or LOCAL)
    panels = {}
    for index, name in enumerate(names):  # laid out in inches: Matplotlib's own layout would draw it all twice
        row, column = divmod(index - 1, 2)
        box = (
            (column * _WIDTH / 2, large + (row + 1) * small, _WIDTH / 2, small) if index else (0, large, _WIDTH, large)
        )
        inches = np.array([box[0] + 0.1, height - box[1], box[2] - _LEGEND, box[3] - _TITLE])
        panels[name] = panel = figure.add_axes(tuple(inches / ([_WIDTH, height] * 2)), anchor="NW")
        step = max(behind.over.shape) // 800 + 1 if behind and index else 1
        if behind and behind.under is not None and not index:
            _show(panel, behind.under, behind.bounds)
        _show(panel, bands[name].style.paint(bands[name].values), coverage.map.grid.bounds, "nearest")
        if behind:
            _show(panel, behind.over[::step, ::step], behind.bounds)
        panel.set(xticks=[], yticks=[], facecolor="#f4f5f7", xlim=(west, east), ylim=(south, north), autoscale_on=False)
        panel.spines[:].set_color("#d0d4da")
        panel.set_title(bands[name].style.title, loc="left", size=11 if index else 13, weight="bold", y=1.0)

    keys = {"coverage": _annotate(panels["coverage"], coverage, frame)}
    if len(coverage.next_xy):
        panels["deviation"].plot(*coverage.next_xy.T, **_RING)
        for rank, (x, y) in enumerate(coverage.next_xy[:99], 1):
            panels["deviation"].text(x, y, str(rank), color="white", size=6.5, ha="center", va="center_baseline")
        keys["deviation"] = [Line2D([], [], label="measure next", **_RING)]
    for name, panel in panels.items():
        _legend(panel, bands[name], keys.get(name, []), 10 if name == "coverage" else 8)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=120, pil_kwargs={"compress_level": 3})
    return buffer.getvalue()


def _show(panel: Axes, image: np.ndarray, bounds: Bounds, interpolation: str = "antialiased") -> None:
    panel.imshow(image, extent=(bounds[0], bounds[2], bounds[1], bounds[3]), interpolation=interpolation)


def _annotate(panel: Axes, coverage: Coverage, frame: Bounds) -> list[Line2D]:
    """The route, the largest sites, the holes' ranks and a scale. Returns their keys."""
    xy = coverage.fit.evidence.xy
    panel.plot(*xy[:: len(xy) // _DOTS + 1].T, ms=4 if len(xy) < 300 else 1.6, **_DOT)
    keys = [Line2D([], [], label="measured", ms=4, **_DOT)]
    sites = [coverage.sites[index].position for index in coverage.leading[:_NUMBERED]]
    if masts := [position for position in sites if position is not None]:
        panel.plot(*np.transpose(masts), **_STAR)
        keys.append(Line2D([], [], label="transmitter", **_STAR))
    for rank, (x, y) in enumerate(coverage.holes.xy[:_NUMBERED], 1):
        panel.text(x, y, str(rank), size=10, weight="bold", ha="center", va="center", path_effects=_HALO)
    if len(coverage.holes):
        keys.append(Line2D([], [], label="rank of a hole", marker="$1$", color="black", ls="", ms=7))
    length = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, frame[2] - frame[0])[1]
    label = f"{length / 1000:g} km" if length >= 1000 else f"{length:g} m"
    bar = AnchoredSizeBar(panel.transData, length, label, "lower right", pad=0.3, borderpad=0.4, sep=4)
    bar.patch.set(alpha=0.8, linewidth=0)
    panel.add_artist(bar)
    return keys


def _legend(panel: Axes, band: Band, more: list[Line2D], size: int) -> None:
    style = band.style
    cells = np.bincount(np.digitize(band.values[np.isfinite(band.values)], style.edges), minlength=len(style.labels))
    keys = []
    for index in sorted(np.argsort(-cells, kind="stable")[: min(_KEYS, len(style.labels))]):
        name = "".join(filter(str.isprintable, style.labels[index]))
        keys.append(Patch(color=style.colours[index], label=name if len(name) <= 24 else name[:23] + "…"))
    spacing: dict[str, Any] = {"labelspacing": 0.3, "borderaxespad": 0.2, "handlelength": 1.4, "frameon": False}
    for text in panel.legend(handles=keys + more, fontsize=size, loc=2, bbox_to_anchor=(1, 1), **spacing).texts:
        text.set_parse_math(False)
