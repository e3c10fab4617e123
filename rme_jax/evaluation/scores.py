"""The scores of both validation and evaluation. Errors are pooled over all counted cells."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from rme_jax.data.maps import Maps
from rme_jax.units import Z90, Output, Scale

_COUNT_GROUPS = 4
_QUOTIENTS = {  # each score's numerator and denominator
    "rmse_db": ("squared", "cells"),
    "mae_db": ("absolute", "cells"),
    "nmse": ("squared", "energy"),
    "dense_rmse_db": ("dense_squared", "cells"),
    "inside_90": ("inside", "unsampled"),
    "radiounet_rmse": ("radiounet_squared", "maps"),
    "radiounet_nmse": ("radiounet_squared", "radiounet_energy"),
    "ssim": ("ssim", "maps"),
    "psnr_db": ("psnr_db", "maps"),
}

Sums = dict[str, Float[np.ndarray, "_maps"]]


def counted_cells(truth: Maps, all_cells: bool = False) -> Bool[np.ndarray, "maps height width"]:
    """The cells of known level that are scored. As in the published scores, they include the samples.

    Where most free cells have no level, as along routes, the samples are left out: they may be most of what is known,
    and a model that only repeats them would score 0 dB.
    """
    known, free = np.isfinite(truth.db), ~truth.building
    mostly_unknown = 2 * (known & free).sum((1, 2), keepdims=True) < free.sum((1, 2), keepdims=True)
    return known & (all_cells | free) & ~(mostly_unknown & truth.arrays()["sampled"])


def measure(output: Output, truth: Maps, all_cells: bool = False) -> Sums:
    """Sums for each map, from which `summarize` takes the scores of any set of maps."""
    assert truth.sampled is not None
    counted = counted_cells(truth, all_cells)

    def total(values: np.ndarray) -> np.ndarray:
        return np.where(counted, values, 0).sum((1, 2), dtype=float)

    error = np.abs(output.db - truth.db)
    sums = {
        "maps": np.ones(len(truth)),
        "samples": truth.sampled.sum((1, 2), dtype=float),
        "cells": total(counted),
        "absolute": total(error),
        "squared": total(error**2),
        "energy": total((truth.db - Scale().db_min) ** 2),
    }
    if output.dense_db is not None:
        sums["dense_squared"] = total((output.dense_db - truth.db) ** 2)
    if output.std_db is not None:
        sums["unsampled"] = total(~truth.sampled)
        sums["inside"] = total(~truth.sampled & (error <= Z90 * output.std_db))
    if output.transmitter is not None and truth.transmitter is not None:
        apart = np.linalg.norm(output.transmitter[:, None] - truth.sources(), axis=-1)
        sums["transmitter_m"] = np.fmin.reduce(apart, axis=1) * truth.cell_m
    return sums


def join(parts: list[Sums]) -> Sums:
    """The maps of several `measure`s in a row."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def ratios(total: Mapping[str, Any]) -> dict[str, Any]:
    """Each score whose sums are present. The sums may be scalars or arrays.

    `nmse` is on the published models' 0..1 scale, whose zero is -147 dB, and so about half of `radiounet_nmse`.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        quotients = {name: total[a] / total[b] for name, (a, b) in _QUOTIENTS.items() if a in total and b in total}
    return {name: np.sqrt(value) if "rmse" in name else value for name, value in quotients.items()}


def summarize(sums: Sums) -> dict[str, float]:
    """The scores of all these maps together."""
    scores = ratios({name: values.sum() for name, values in sums.items()})
    if not np.sum(sums.get("unsampled", 0)):
        scores.pop("inside_90", None)
    if np.isfinite(sums.get("transmitter_m", np.nan)).any():
        scores["transmitter_error_m"] = np.nanmedian(sums["transmitter_m"])
    return {name: float(value) for name, value in scores.items()}


def by_sample_count(sums: Sums) -> list[dict[str, Any]]:
    """Scores for a few ranges of sample counts that hold about as many maps each."""
    counts = sums["samples"]
    edges = np.quantile(counts, np.arange(1, _COUNT_GROUPS) / _COUNT_GROUPS, method="lower")
    group = np.searchsorted(edges, counts)
    rows = []
    for chosen in (group == number for number in np.unique(group[sums["cells"] > 0])):
        extent = {"min_samples": counts[chosen].min(), "max_samples": counts[chosen].max(), "maps": chosen.sum()}
        scores = summarize({name: values[chosen] for name, values in sums.items()})
        rows.append({name: int(value) for name, value in extent.items()} | scores)
    return rows
