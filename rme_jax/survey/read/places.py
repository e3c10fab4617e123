"""A table that goes with a survey, such as points to predict or a list of sites: where its rows lie, and their ids."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyproj
from jaxtyping import Float

from rme_jax.errors import InputError
from rme_jax.survey.read.flags import Doubts, Flags
from rme_jax.survey.read.formats import read_tables
from rme_jax.survey.read.identity import fold
from rme_jax.survey.read.labels import Labels, names_of
from rme_jax.survey.read.log import MAX_EXTENT_M, Log
from rme_jax.survey.read.names import CARRIERS, IDS, is_known, name_of
from rme_jax.survey.read.positions import SWAPPED, Positions, find_positions
from rme_jax.survey.read.tables import Table, recoded


class Places(NamedTuple):
    """`xy` is NaN where a row has no usable position."""

    table: Table
    xy: Float[np.ndarray, "rows 2"]
    labels: dict[str, pd.Categorical]  # what the rows say of their transmitter, network, floor and phone, by role


def read_places(path: Path, log: Log, crs: pyproj.CRS | None) -> Places:
    """Read the table. Its columns are named as the survey's, or have usual names; `crs` is that of x and y."""
    given = log.positions
    (table,) = read_tables(path, lambda cell: is_known(cell) or cell in given.columns)
    names, doubts = [name_of(column) for column in table.columns], Doubts()
    east, north = map(table.find, given.columns)
    positions = (
        Positions.read(table, (east, north), given.crs)
        if east and north
        else find_positions(table, names, Flags(), crs, doubts)[0]
    )
    doubts.settle(table)
    if positions is None or (positions.crs is None) != (log.plane is None):
        raise InputError(
            f"{path} must give positions as the survey does, in {given.columns[0]!r} and {given.columns[1]!r}"
        )

    def placed(positions: Positions) -> np.ndarray:
        xy = positions.on(log.plane)
        return np.where((np.abs(xy - log.xy[0]) <= 2 * MAX_EXTENT_M).all(axis=1)[:, None], xy, np.nan)

    xy = placed(positions)
    if np.isnan(xy).all():
        swapped = SWAPPED if positions.in_degrees else "x and y seem to be swapped"
        mended = placed(dataclasses.replace(positions, values=positions.values[:, ::-1]))
        raise InputError(f"{path}: {swapped if np.isfinite(mended).any() else 'no point is near the survey'}")
    return Places(table, xy, _labels(table, log))


def _labels(table: Table, log: Log) -> dict[str, pd.Categorical]:
    """What the rows say, by role. A column named otherwise than the survey's counts if a value is the survey's."""
    read = Labels(table, names_of(table))
    labels = {role: table.labels(column) for role, name in log.columns.items() if (column := table.find(name))}
    ids = [role for role in (*log.ids, "column") if role in log.transmitters]
    known = {role: log.transmitters[role] for role in (*ids, *IDS, *CARRIERS) if role in log.transmitters}
    known |= {
        role: [layer.labels[role] for layer in log.layers] for role in log.layers[0].labels if role != "technology"
    }
    taken = set(map(table.find, log.columns.values()))
    spare = [name for name in read.names if name.plain and name.role and name.column not in taken]
    # A column takes its own role first, and only then that of another id.
    pairs = [(name, str(name.role)) for name in spare] + [
        (name, role) for name in spare if name.role in IDS for role in ids
    ]
    for name, role in pairs:
        values = set(map(fold, read[name.column].categories))
        if role not in labels and name.column not in taken and values & set(map(fold, known.get(role, []))):
            labels[role] = table.labels(name.column)
            taken.add(name.column)
    if len({layer.technology for layer in log.layers}) > 1:
        kinds, codes = np.unique(read.technology(), return_inverse=True)
        labels["technology"] = recoded(codes, [kind or None for kind in kinds.tolist()])
    return labels
