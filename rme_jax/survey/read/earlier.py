"""The results of an earlier run, read back for `--against`."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyproj
from jaxtyping import Bool

from rme_jax.errors import InputError
from rme_jax.survey.grid import MAX_SIDE, Grid
from rme_jax.survey.map import NO_SERVICE, Map
from rme_jax.survey.read.masks import opened

_KEYS = ("name", "operator", "technology", "floor", "measure")


@dataclasses.dataclass(frozen=True)
class Earlier:
    """One layer of an earlier run."""

    source: str
    labels: dict[str, str]  # its name, operator, technology, floor and measure
    signals: list[str]  # the columns that its survey was read from
    map: Map
    measured: Bool[np.ndarray, "height width"]
    plane: pyproj.CRS | None
    fading_db: float
    offsets: dict[str, float]  # of each phone whose offset from the map's reference is known


def read_earlier(folder: Path) -> list[Earlier]:
    """Every layer of a folder that `rme predict` wrote."""
    if not (folder / "summary.json").is_file():
        raise InputError(f"{folder} has no summary.json: --against takes the folder that an earlier run wrote")
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        if "sites" in summary and "fading_db" not in summary.get("layers", [{}])[0]:
            raise InputError(f"{folder} is from an older version, which kept too little: map that survey again")
        return [_layer(folder, layer, summary["columns"]["signal"].split(", ")) for layer in summary["layers"]]
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} is not as `rme predict` left it ({error!r:.80}): map that survey again") from error


def _layer(folder: Path, layer: dict[str, Any], signals: list[str]) -> Earlier:
    bands = []
    for path in (folder / layer["folder"] / name for name in ("coverage.tif", "signal.tif")):
        if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder} lacks {path.name}: map that survey again")
        with opened(path) as raster:
            if max(raster.shape) > MAX_SIDE:
                raise ValueError(f"{path.name} is too large")
            bands += list(raster.read())
            grid = Grid(raster.transform.c, raster.transform.f, raster.transform.a, raster.shape)
            plane = raster.crs and pyproj.CRS.from_user_input(raster.crs)
    classes, measured, db, std_db = np.stack(bands)
    drawn = Map(grid, db, std_db, (classes > 0) & (classes != NO_SERVICE), np.zeros(grid.shape, bool), classes > 0)
    known = [phone for phone in layer["devices"] if phone["offset_db"] is not None]
    offsets = {str(phone["name"]): float(phone["offset_db"]) for phone in known}
    labels = {key: str(layer[key] or "") for key in _KEYS}
    offsets[str(layer["reference_device"] or "")] = 0.0
    return Earlier(
        folder.resolve().name, labels, signals, drawn, measured > 0, plane or None, float(layer["fading_db"]), offsets
    )
