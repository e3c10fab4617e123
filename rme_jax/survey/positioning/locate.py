"""From a survey and a table of new scans to a table of places: what `rme locate` does."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rme_jax.errors import InputError
from rme_jax.files import StrPath
from rme_jax.survey.positioning.locator import Locator, Placed
from rme_jax.survey.positioning.scans import read_scans, read_survey
from rme_jax.survey.read.flags import Flags, conditions
from rme_jax.survey.read.levels import UNITS
from rme_jax.survey.read.tables import name_key, write_table


@dataclasses.dataclass(frozen=True)
class Located:
    """The result of `locate`."""

    table: pd.DataFrame | None  # a row for each scan; None if no scans were given
    locator: Locator
    notes: tuple[str, ...]  # what was used and what was left out


def locate(
    survey: StrPath | Sequence[StrPath] | Locator,
    scans: StrPath | None = None,
    out: StrPath | None = None,
    *,
    save: StrPath | None = None,
    overwrite: bool = False,
    access_points: str | None = None,
    unit: str | None = None,
    where: str | Sequence[str] | Mapping[str, Any] = (),
    **columns: str | None,
) -> Located:
    """Place `scans` by a `survey`: logs of scans with known places, or a fit kept earlier with `save`.

    The other arguments are the flags of `rme locate`: `columns` are `x`, `y`, `building`, `floor`, `by` and `sheet`.
    """
    paths = [] if isinstance(survey, Locator) else [survey] if isinstance(survey, str | os.PathLike) else list(survey)
    _check_outputs([path for path in (out, save) if path], [*paths, scans], overwrite)
    if out and not scans:
        raise InputError("there are no scans to place: name their table with --scans")
    if save and Path(save).suffix.lower() != ".npz":
        raise InputError(f"a kept fit's name must end in .npz, unlike {save}")
    if unit is not None and (unit := unit.lower()) not in UNITS:
        raise InputError(f"--unit must be one of {', '.join(UNITS)}")

    flags, notes = Flags(signal=access_points, unit=unit, where=conditions(where), **columns), []
    if isinstance(survey, Locator) or (len(paths) == 1 and Path(paths[0]).suffix.lower() == ".npz"):
        locator = survey if isinstance(survey, Locator) else Locator.load(paths[0])
        new = read_scans(scans, locator.access_points.tolist(), float(locator.filler_db), flags) if scans else None
    else:
        known = read_survey(paths, flags)
        # Read before the fit, so that a bad table fails at once.
        new = read_scans(scans, known.access_points.tolist(), known.filler_db, flags) if scans else None
        locator = Locator.fit(known)
        floors = f"{len(locator.floors)} floor{'s' * (len(locator.floors) > 1)}"
        sizes = f"{len(known.db):,} scans, {len(known.access_points):,} access points and {floors}"
        notes += [f"fitted {sizes}", *(f"left out {count:,} rows: {why}" for why, count in known.dropped.items())]
    if save:
        locator.save(save)
    if new is None:
        return Located(None, locator, tuple(notes))

    placed = locator.place(new.db)
    frame = _joined(new.own, placed, locator)
    if out:
        write_table(out, frame, like=new.table)
    notes.append(f"placed {np.count_nonzero(placed.heard):,} of {len(frame):,} scans")
    counts = {
        **{f"lines skipped ({why})": count for why, count in new.table.skipped.items()},
        "scans that hear no surveyed access point, and get no place": np.sum(placed.heard == 0),
        "access points not in the survey, and ignored": new.strangers,
        "surveyed access points without a column, and counted as not heard": new.unseen,
    }
    notes += [f"{what}: {count:,}" for what, count in counts.items() if count]
    return Located(frame, locator, tuple(notes))


def _check_outputs(outputs: list[StrPath], inputs: list[StrPath | None], overwrite: bool) -> None:
    taken = {Path(path).expanduser().resolve() for path in inputs if path}
    for path in (Path(path).expanduser() for path in outputs):
        if path.resolve() in taken or path.is_dir():
            raise InputError(f"{path} is a folder or another of this command's files: choose another name")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists: choose another name, or pass --overwrite")
        taken.add(path.resolve())


def _joined(own: pd.DataFrame, placed: Placed, locator: Locator) -> pd.DataFrame:
    """The user's own columns, then the results. One of theirs with a result's name becomes `given_<name>`."""
    digits = 2 if (locator.unit_m == 1).all() else 7  # centimetres
    results = {
        "building": placed.floor[:, 0],
        "floor": placed.floor[:, 1],
        "x": placed.xy[:, 0].round(digits),
        "y": placed.xy[:, 1].round(digits),
        "radius_m": placed.radius_m.round(1),
        "floor_probability": placed.floor_probability.round(3),
        "heard": placed.heard,
    }
    taken = set(map(name_key, results))
    own = own.rename(columns=lambda name: f"given_{name}" if name_key(name) in taken else name)
    return pd.concat([own, pd.DataFrame(results, index=own.index)], axis=1)
