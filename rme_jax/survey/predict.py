"""The one call behind `rme predict`."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

import rme_jax
from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.survey.coverage import MAX_MARGIN_M, Coverage, Drawing
from rme_jax.survey.fit.evidence import SCANS, SERVING, WALKS
from rme_jax.survey.fit.grid_model import GridModel, Model
from rme_jax.survey.fit.layer import Settings
from rme_jax.survey.fit.suggest import MAX_PLACES
from rme_jax.survey.grid import Buildings
from rme_jax.survey.layers import fit_layers
from rme_jax.survey.points import predicted
from rme_jax.survey.read.flags import Flags, conditions
from rme_jax.survey.read.levels import UNITS
from rme_jax.survey.read.log import Log, read_log
from rme_jax.survey.read.places import read_places
from rme_jax.survey.read.positions import convert, parse_crs
from rme_jax.survey.read.sites import SiteList, read_sites
from rme_jax.survey.read.tables import write_table

if TYPE_CHECKING:
    from rme_jax.survey.change import Change

DEFAULT_MODEL = "pretrained"
_TRANSMITTER_REACH_M = 50_000.0


@dataclasses.dataclass(frozen=True)
class SurveyResult:
    """The maps of each network and floor, and the rows of `points.csv` if `at` was given."""

    layers: list[Coverage]
    points: pd.DataFrame | None
    skipped_points: dict[str, int]  # lines of the `at` file that could not be read, by reason
    model: str
    changes: "list[Change | None]"  # of each layer, since the survey of `against`
    not_compared: list[str]  # layers of that survey which this one lacks, or did not visit
    listed: SiteList | None

    @property
    def coverage(self) -> Coverage:
        """The layer with most readings."""
        return self.layers[0]

    @functools.cached_property
    def summary(self) -> dict[str, Any]:
        """What `summary.json` holds."""
        from rme_jax.survey.report.summary import summarize

        return summarize(self.layers, self.model, self.changes, self.not_compared, self.listed)


def predict_survey(
    survey: StrPath | Sequence[StrPath],
    buildings: StrPath | None = None,
    out: StrPath | None = None,
    *,
    at: StrPath | None = None,
    sites: StrPath | None = None,
    against: StrPath | None = None,
    plan: StrPath | Sequence[StrPath] | Mapping[Any, StrPath] | None = None,
    positions: str | None = None,
    model: StrPath | Model = DEFAULT_MODEL,
    overwrite: bool = False,
    where: str | Sequence[str] | Mapping[str, Any] = (),
    latitude: str | int | None = None,
    longitude: str | int | None = None,
    x: str | int | None = None,
    y: str | int | None = None,
    signal: str | int | None = None,
    by: str | int | None = None,
    device: str | int | None = None,
    floor: str | int | None = None,
    network: str | int | None = None,
    unit: str | None = None,
    sheet: str | None = None,
    log: str | None = None,
    crs: str | None = None,
    layer: str | None = None,
    pixel_m: float | int | Sequence[float | int] | None = None,
    cell_m: float | int | None = None,
    margin_m: float | int | None = None,
    transmitter: tuple[float | int, float | int] | None = None,
    threshold_db: float | int | None = None,
    suggest: int = 10,
    max_maps: int = 50,
    progress: Callable[[str], None] | None = None,
) -> SurveyResult:
    """Turn logs into coverage maps, and write them to the folder `out` if one is given.

    The arguments are the flags of `rme predict`. `model` may also be what `rme_jax.load` returned. `transmitter` is
    (latitude, longitude), or (x, y) for a survey in those. `plan` may map floors to files. With `at` and no `out`, the
    maps and the summary are made only if they are asked for. Bad input raises `InputError`.
    """
    paths = [Path(path).expanduser() for path in ([survey] if isinstance(survey, str | os.PathLike) else survey)]
    buildings, out, at, sites, against = (
        None if path is None else Path(path).expanduser() for path in (buildings, out, at, sites, against)
    )
    scales = [] if pixel_m is None else np.ravel(pixel_m).astype(float).tolist()
    for flag, metres in [*(("pixel_m", scale) for scale in scales), ("cell_m", cell_m), ("margin_m", margin_m)]:
        if metres is not None and not 0.001 <= metres <= 1e5:
            raise InputError(f"--{flag} must be a length in metres, from 0.001 to 100000")
    cell_m, margin_m, threshold_db = (
        None if value is None else float(value) for value in (cell_m, margin_m, threshold_db)
    )
    for wrong, message in [
        (not paths, "name at least one log"),
        (not 0 <= suggest <= MAX_PLACES, f"--suggest must be from 0 to {MAX_PLACES}"),
        (max_maps < 0, "--max_maps must be 0 or more"),
        (threshold_db is not None and not math.isfinite(threshold_db), "--threshold_db must be a number"),
        (unit is not None and unit.lower() not in UNITS, f"--unit must be one of {', '.join(UNITS)}"),
        (log not in (None, SERVING, SCANS, WALKS), f"--log must be {SERVING}, {SCANS} or {WALKS}"),
        (bool(plan and buildings), "give --plan for a survey indoors or --buildings for one outdoors, not both"),
        (not plan and (len(scales) > 1 or bool(positions)), "--positions, and several --pixel_m, need --plan"),
    ]:
        if wrong:
            raise InputError(message)
    if plan:
        from rme_jax.survey.read.plans import plan_files, read_plans
    plans = plan_files(plan) if plan else []
    if out is not None:
        from rme_jax.survey.report import folder

        inputs = [*paths, *(path for _, path in plans), *filter(None, (buildings, at, sites))]
        inputs += [against / folder.SUMMARY] if against else []
        folder.check(out, overwrite, inputs, folder.USUAL + ["points.csv"] * bool(at))

    if against:
        from rme_jax.survey.change import compare
        from rme_jax.survey.read.earlier import read_earlier

        earlier = read_earlier(against)

    system = claimed = None
    if buildings:
        from rme_jax.survey.read.buildings import buildings_crs, read_buildings

        claimed = buildings_crs(buildings, layer)
        system = claimed if claimed and claimed.is_projected else None  # x and y are never in degrees
    system = parse_crs(crs) if crs else system
    columns = (
        None if column is None else str(column)
        for column in (latitude, longitude, x, y, signal, by, device, floor, network)
    )
    flags = Flags(*columns, unit=unit and unit.lower(), sheet=sheet, where=conditions(where))  # type: ignore[misc, arg-type]
    readings = read_log(paths, flags, system)
    reach_m = 2 * (margin_m or MAX_MARGIN_M)
    footprints = read_buildings(buildings, claimed, readings, reach_m, layer, *scales) if buildings else None
    points = read_places(at, readings, system) if at else None
    listed = read_sites(sites, readings, system) if sites else None
    name, settings = _settings(model, footprints, _with_mast(readings, transmitter))
    drawings = [Drawing(footprints, cell_m, margin_m, suggest, max_maps)] * len(readings.layers)
    if plans:
        readings, floors = read_plans(plans, scales, positions, readings)
        drawings = [dataclasses.replace(drawings[0], plan=floor) for floor in floors]

    layers = fit_layers(readings, settings, drawings, log, threshold_db, listed)
    changes: list[Change | None]
    changes, not_compared = compare(layers, earlier) if against else ([None for _ in layers], [])
    answers, skipped = (predicted(points, layers), points.table.skipped) if points else (None, {})
    result = SurveyResult(layers, answers, skipped, name, changes, not_compared, listed)
    if out is not None or at is None:
        if progress:
            heard, count = np.isfinite(readings.db).sum(), sum(len(each.sites) for each in layers)
            progress(f"mapping {count:,} site{'s' * (count > 1)} from {heard:,} readings")
        summary = result.summary
        if out is not None:
            from rme_jax.survey.report.output import write_results

            with folder.replacing(out, overwrite, inputs, summary) as draft:
                title = paths[0].name + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
                write_results(draft, layers, changes, summary, title)
                if points and answers is not None:
                    write_table(draft / "points.csv", answers, points.table)
    return result


def _with_mast(log: Log, given: tuple[float | int, float | int] | None) -> pd.DataFrame:
    """The log's transmitters, with the position that the user gave."""
    if given is None:
        return log.transmitters
    if len(log.transmitters) > 1:
        raise InputError(
            f"--transmitter is for one radio cell, and the survey has {len(log.transmitters):,}: use --where"
        )
    in_degrees = log.positions.in_degrees
    xy = convert(np.array([given[::-1] if in_degrees else given], float), log.positions.crs, log.plane)[0]
    if not np.linalg.norm(log.xy - xy, axis=1).min() <= _TRANSMITTER_REACH_M:
        raise InputError(
            f"--transmitter is far from the survey: give it as {'latitude,longitude' if in_degrees else 'x,y'}"
        )
    return log.transmitters.assign(x=xy[0], y=xy[1])


def _settings(model: StrPath | Model, buildings: Buildings | None, transmitters: pd.DataFrame) -> tuple[str, Settings]:
    """A name for the report, and the estimator. The default model is loaded only if the buildings call for it."""
    if model == "kriging":
        return "kriging", Settings(transmitters, power_law=False)
    if isinstance(model, str) and model == DEFAULT_MODEL:
        return model, Settings(transmitters, model=GridModel(lambda: rme_jax.load(model), buildings, always=False))
    loaded = model if isinstance(model, Model) else rme_jax.load(model)
    name = Path(getattr(loaded, "name", type(loaded).__name__)).name
    return name, Settings(transmitters, model=GridModel(lambda: loaded, buildings, always=name != DEFAULT_MODEL))
