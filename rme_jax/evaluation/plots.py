"""Pictures of maps and of training. They are drawn without pyplot, so they need no display and keep no state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from rme_jax.data.maps import Maps
from rme_jax.data.sampling import readings
from rme_jax.evaluation.scores import counted_cells
from rme_jax.files import atomic_write
from rme_jax.units import Output

Rows = Sequence[Mapping[str, float | int]]  # of a metrics file

_MAPS = 4
_PANEL_INCHES = 2.3
_PLAIN_SIDE, _MOST_DOTS = 96, 20_000  # on a larger map one cell is too small to see, so samples are drawn as dots
_BUILDINGS = ListedColormap(["none", "0.72"])
_TRUE_MARK: dict[str, Any] = {"marker": "o", "markerfacecolor": "none", "color": "red", "label": "transmitter"}
_FOUND_MARK: dict[str, Any] = {"marker": "+", "color": "black", "label": "the model's transmitter"}


def draw_panels(path: Path, maps: Maps, output: Output, title: str = "") -> None:
    """A row for each of the first maps: truth, samples, dense map and final map on one dB scale, then `std_db`."""
    count = min(_MAPS, len(maps))
    maps, output = maps.read(np.arange(count)), output[:count]
    samples = np.where(maps.arrays()["sampled"], readings(maps), np.nan)
    panels = {"Truth": maps.db, "Samples": samples, "Dense map": output.dense_db, "Final map": output.db}
    levels = {name: grid for name, grid in panels.items() if grid is not None}
    known = np.concatenate([maps.db[~maps.building], samples.ravel()])
    norm = Normalize(*np.nanpercentile(known, [0.1, 99.9]))
    columns = len(levels) + (output.std_db is not None)
    aspect = np.clip(maps.shape[0] / maps.shape[1], 0.4, 2.0)
    size = (_PANEL_INCHES * columns, _PANEL_INCHES * aspect * count + 1.2)

    figure = Figure(figsize=size, layout="compressed")
    axes = figure.subplots(count, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for column, (name, grid) in zip(axes.T, levels.items(), strict=False):
        image = _show(column, name, grid, maps, cmap=colormaps["viridis"], norm=norm)
    for axis, grid in zip(axes[:, 1], samples, strict=True):
        if max(maps.shape) > _PLAIN_SIDE and len(marked := np.argwhere(np.isfinite(grid))) <= _MOST_DOTS:
            axis.scatter(
                *marked.T[::-1], c=grid[*marked.T], s=min(9, 3000 / (len(marked) + 1)), norm=norm, linewidths=0
            )
            axis.set(xlim=axes[0, 0].get_xlim(), ylim=axes[0, 0].get_ylim())
    figure.colorbar(image, ax=axes[:, : len(levels)], label="dB", location="bottom", aspect=50, pad=0.02)
    if output.std_db is not None:
        spread = Normalize(0, np.percentile(output.std_db[~maps.building], 99.5))
        image = _show(axes[:, -1], "Standard deviation", output.std_db, maps, cmap="magma", norm=spread)
        figure.colorbar(image, ax=axes[:, -1], label="dB", location="bottom", aspect=12, pad=0.02)

    for index, (row, counted) in enumerate(zip(axes, counted_cells(maps), strict=True)):
        error = (output.db[index] - maps.db[index])[counted]
        score = f", RMSE {np.sqrt(np.mean(error**2)):.1f} dB" if error.size else ""
        row[0].set_ylabel(f"{np.isfinite(samples[index]).sum()} samples{score}", fontsize="small")
        final = row[len(levels) - 1]
        marks = [(row[0], maps.transmitter, _TRUE_MARK)]
        if (found := output.transmitter if output.sources is None else output.sources) is not None:
            marks += [(final, maps.transmitter, _TRUE_MARK), (final, found, _FOUND_MARK)]
        for axis, positions, style in marks:
            if positions is not None:
                axis.plot(*positions[index].T[::-1], linestyle="", markersize=9, scalex=False, scaley=False, **style)
    handles = {line.get_label(): line for axis in axes[0] for line in axis.lines}
    if handles:
        figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=2, frameon=False)
    if title:
        figure.suptitle(title, parse_math=False)
    _save(figure, path)


def draw_loss(path: Path, rows: Rows) -> None:
    """One run's training loss beside its validation error."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss, validation = figure.subplots(1, 2)
    steps, values = _series(rows, "loss")
    loss.plot(steps, values, marker="." if len(steps) < 20 else "")
    loss.set(xlabel="step", ylabel="training loss", yscale="log" if min(values, default=0) > 0 else "linear")
    loss.grid(alpha=0.3, which="both")
    _validation_curves(validation, {"": rows})
    _save(figure, path)


def draw_curves(path: Path, runs: Mapping[str, Rows]) -> None:
    """The validation error of several runs, by name."""
    figure = Figure(figsize=(9, 5), layout="constrained")
    lines = _validation_curves(figure.subplots(), runs)
    for text in figure.legend(lines, list(runs), loc="outside right upper", fontsize="small").get_texts():
        text.set_parse_math(False)  # a $ in a run's name is not mathematics
    _save(figure, path)


def _validation_curves(axis: Any, runs: Mapping[str, Rows]) -> list[Any]:
    lines = []
    for number, rows in enumerate(runs.values()):
        lines += axis.plot(*_series(rows, "val_rmse_db"), marker=".", linestyle=("-", "--", ":")[number // 10 % 3])
    axis.set(xlabel="step", ylabel="validation RMSE (dB)")
    errors = [line.get_ydata() for line in lines if len(line.get_ydata())]
    if errors and axis.get_ylim()[1] > (top := 2 * max(min(each) for each in errors)) > 0:
        axis.set_ylim(0.9 * min(min(each) for each in errors), top)  # one wild start would flatten the rest
    axis.grid(alpha=0.3)
    return lines


def _series(rows: Rows, name: str) -> tuple[list[float | int], list[float | int]]:
    rows = [row for row in rows if name in row]
    return [row["step"] for row in rows], [row[name] for row in rows]


def _show(column: Any, name: str, grids: np.ndarray, maps: Maps, **style: Any) -> Any:
    column[0].set_title(name, fontsize="medium")
    for axis, grid, building in zip(column, grids, maps.building, strict=True):
        image = axis.imshow(grid, interpolation="nearest", **style)
        axis.imshow(building, cmap=_BUILDINGS, vmin=0, vmax=1, interpolation="nearest")
    return image


def _save(figure: Figure, path: Path) -> None:
    with atomic_write(path) as draft:
        figure.savefig(draft, dpi=100)
