"""The fixed classes and colours of each kind of map, shared by the page, the picture, Google Earth and QGIS."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Real, UInt8
from matplotlib import colormaps
from matplotlib.colors import to_hex, to_rgba_array

from rme_jax.survey.coverage import Coverage
from rme_jax.survey.criteria import Criterion
from rme_jax.survey.fit.evidence import SERVING
from rme_jax.survey.fit.layer import OVERLAP_DB
from rme_jax.survey.map import STEPS_DB

BUILDING = "#b9bdc4"
# Red against blue, which readers who cannot tell red from green can see. The last is for no service.
_VERDICTS = ("#d7301f", "#fdae61", "#c2e6c0", "#6bb6c9", "#2a78b5", "#54102a")
_SERVERS = [to_hex(colormaps["tab20"](index)) for index in (*range(0, 20, 2), *range(1, 20, 2)) if index // 2 != 7]


@dataclasses.dataclass(frozen=True)
class Style:
    """A value is in the class after the last of the `edges` that it reaches."""

    title: str
    edges: Sequence[float | int]
    colours: Sequence[str]
    labels: Sequence[str]

    def paint(self, values: Real[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape 4"]:
        """Colours, clear where a value is NaN."""
        palette = (255 * to_rgba_array([*self.colours, "none"])).round().astype(np.uint8)
        return palette[np.where(np.isnan(values), -1, np.digitize(values, self.edges))]


def _graded(title: str, edges: Sequence[float | int], colours: Sequence[str] | str) -> Style:
    if isinstance(colours, str):
        colours = [to_hex(colour) for colour in colormaps[colours](np.linspace(0.04, 0.96, len(edges) + 1))]
    between = (f"{low:g} to {high:g}" for low, high in itertools.pairwise(edges))
    return Style(title, edges, colours, [f"below {edges[0]:g}", *between, f"{edges[-1]:g} or more"])


def _counted(title: str, colours: Sequence[str], labels: Sequence[str], first: int = 1) -> Style:
    return Style(title, [first + 0.5 + number for number in range(len(labels) - 1)], colours, labels)


DEVIATION = _graded("Standard deviation, dB", (3, 4, 6, 8, 10, 13), "YlOrBr")
CHANCE = _graded("Chance that a reading passes, %", (5, 20, 50, 80, 95), "RdYlBu")
CHANGE = _graded("Change, dB", (-15, -10, -5, -2, 2, 5, 10, 15), "RdBu")
VERDICT = _counted("Change beyond chance", ("#d7301f", "#f6f0d5", "#2a78b5"), ("worse", "within chance", "better"), -1)
_OVERLAPS = ("#dcecc9", "#fee391", "#fe9929", "#cc4c02", "#662506")


def coverage_style(criterion: Criterion) -> Style:
    """The style of `Map.classes`."""
    if criterion.threshold_db is None:
        return Style("Service", [1.5], [_VERDICTS[3], _VERDICTS[-1]], ["heard", "no service"])
    levels = _graded("", [criterion.threshold_db + step for step in STEPS_DB], _VERDICTS).labels
    labels = [f"{'fail' if index <= STEPS_DB.index(0) else 'pass'}: {text}" for index, text in enumerate(levels)]
    return _counted(f"{criterion.quantity}, {criterion.unit}", _VERDICTS, [*labels, "fail: no service"])


def signal_style(coverage: Coverage) -> Style:
    """Steps of 5 dB round the threshold, so that two surveys look alike. With none, round the usual reading."""
    criterion = coverage.criterion
    middle = criterion.threshold_db
    middle = 5 * round(float(np.median(coverage.fit.evidence.db)) / 5) - 5 if middle is None else middle
    return _graded(f"{criterion.quantity}, {criterion.unit}", [middle + db for db in range(-25, 35, 5)], "viridis")


def overlap_style(coverage: Coverage) -> Style:
    """A log of the serving cell shows a rival only where that serves nearby."""
    bound = " (at least: the log has only the serving cell)" * (coverage.fit.evidence.kind == SERVING)
    return _counted(
        f"Servers within {OVERLAP_DB:g} dB of the best{bound}", _OVERLAPS, ("1", "2", "3", "4", "5 or more")
    )


def server_style(coverage: Coverage, first: int) -> Style:
    """The style of site numbers, which count from `first`. Those that serve most have colours of their own."""
    serving, cells = np.unique(coverage.server[coverage.server >= 0], return_counts=True)
    shades = np.argsort(np.argsort(-cells, kind="stable")) % len(_SERVERS)
    labels = [f"#{first + index} {coverage.sites[index].name}" for index in serving]
    return Style("Best server", (first + serving[1:] - 0.5).tolist(), [_SERVERS[shade] for shade in shades], labels)
