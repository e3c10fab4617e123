"""`rme predict`: from a drive test to a coverage map."""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import rme_jax
from rme_jax import runtime
from rme_jax.cli.terminal import show


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Each flag is the argument of `predict_survey` with that name."""
    parser.argument_default = argparse.SUPPRESS  # so that the defaults are written once, there
    parser.add_argument("survey", nargs="+", help="the logs: CSV (also .gz), XLSX, GPX, KML or GeoJSON")
    parser.add_argument("--buildings", metavar="FILE", help="footprints (GeoJSON, GeoPackage, OSM, ...) or a mask")
    parser.add_argument("--plan", action="append", metavar="[FLOOR=]IMAGE", help="a floor plan; repeat for each floor")
    parser.add_argument("--sites", metavar="FILE", help="a list of sites: id, position, and perhaps name and azimuth")
    parser.add_argument("--against", metavar="FOLDER", help="the results of an earlier survey, to compare with")
    parser.add_argument("--out", metavar="FOLDER", default="coverage", help="where results go (default: coverage)")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results in that folder")
    parser.add_argument("--at", metavar="FILE", help="a table of positions to predict, written as points.csv")
    parser.add_argument("--model", help="pretrained (the default), propagation, kriging, or a run's folder")

    rows = parser.add_argument_group("rows")
    rows.add_argument("--where", action="append", metavar="COLUMN=VALUE", help="keep only these; may be repeated")
    rows.add_argument("--sheet", metavar="NAME", help="of a workbook; `a,b` joins two")
    rows.add_argument("--log", metavar="KIND", help="serving, scans or walks (default: as the readings show)")

    columns = parser.add_argument_group("columns", "These are recognised unless you give their names or numbers.")
    for name in ("latitude", "longitude"):
        columns.add_argument(f"--{name}", metavar="COLUMN", help="in degrees")
    columns.add_argument("--x", metavar="COLUMN", help="metres east")
    columns.add_argument("--y", metavar="COLUMN", help="metres north")
    columns.add_argument("--signal", metavar="COLUMN", help="`a,b` or `rssi_*` for one transmitter in each")
    columns.add_argument("--unit", help="of the signal: dbm, db, minus (dBm without its sign), loss, index or asu")
    columns.add_argument("--network", metavar="COLUMN", help="the operator; each is mapped by itself")
    columns.add_argument("--floor", metavar="COLUMN", help="each floor is mapped by itself; `none` to blend them")
    columns.add_argument("--by", metavar="COLUMN", help="the radio cell; `a,b` for two columns, `none` to blend all")
    columns.add_argument("--device", metavar="COLUMN", help="the phone, whose offset is removed; `none` to keep it")

    places = parser.add_argument_group("geography")
    places.add_argument("--crs", help="the system of x and y, such as EPSG:32617 (default: that of the buildings)")
    places.add_argument("--layer", help="the layer of the buildings, if their file has several")
    places.add_argument("--pixel_m", type=_numbers, help="a pixel's side in a plan or mask; `a,b` for two plans")
    places.add_argument("--positions", metavar="UNIT", help="x and y on a plan: metres or pixels (default: what fits)")
    places.add_argument("--transmitter", type=_pair, metavar="LAT,LON", help="if known; X,Y for a survey in metres")

    maps = parser.add_argument_group("maps")
    maps.add_argument("--cell_m", type=float, help="a map cell's side (default: 0.25 m or more, by the survey's size)")
    maps.add_argument("--margin_m", type=float, help="how far past the readings to map (default: by their extent)")
    maps.add_argument("--threshold_db", type=float, help="the level that passes (RSRP: -100, Wi-Fi: -67, LoRa: -120)")
    maps.add_argument("--suggest", type=int, metavar="N", help="how many places to measure next (default: 10)")
    maps.add_argument("--max_maps", type=int, metavar="N", help="how many radio cells get a raster (default: 50)")


class _Pretrained:
    """The default model. Most surveys never ask it, and importing JAX takes a second."""

    name = "pretrained"

    @functools.cached_property
    def _loaded(self) -> Any:
        runtime.keep_compiled_code()
        return rme_jax.load(self.name)

    @property
    def reads(self) -> tuple[str, ...]:
        return self._loaded.reads

    def predict(self, *maps: Any, **options: Any) -> Any:
        return self._loaded.predict(*maps, **options)


def run(flags: argparse.Namespace) -> None:
    """Write the folder, and print what became of the rows and how good the map is."""
    from rme_jax.survey.predict import predict_survey
    from rme_jax.survey.report.words import describe

    if getattr(flags, "model", _Pretrained.name) == _Pretrained.name:
        flags.model = _Pretrained()
    elif flags.model != "kriging":
        runtime.keep_compiled_code()
    result = predict_survey(**vars(flags), progress=lambda line: show([line], sys.stderr))
    lines = describe(result.summary)
    if result.points is not None:
        blank = int(result.points["predicted_db"].isna().sum())
        why = f", {blank:,} left blank (no usable position, or a radio cell that the survey lacks)" if blank else ""
        lines.append(f"points: {len(result.points) - blank:,} predicted{why}")
        lines += [f"  {count:,} skipped: {reason}" for reason, count in result.skipped_points.items()]
    show([*lines, f"report: {Path(flags.out) / 'report.html'}"], sys.stdout)


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or numbers with commas between them") from None


def _pair(text: str) -> tuple[float, ...]:
    if len(numbers := _numbers(text)) != 2:
        raise argparse.ArgumentTypeError("give two numbers with a comma between them")
    return numbers
