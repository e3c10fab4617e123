"""From a log to the estimator of each of its layers."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from rme_jax.errors import InputError
from rme_jax.survey.coverage import Coverage, Drawing
from rme_jax.survey.criteria import criterion_of
from rme_jax.survey.fit.devices import fit_offsets
from rme_jax.survey.fit.evidence import SCANS, WALKS, gather, kind_by_route
from rme_jax.survey.fit.layer import FEWEST, LayerFit, Settings, find_sites
from rme_jax.survey.grid import bounds_of, cell_size
from rme_jax.survey.listing import with_listed
from rme_jax.survey.read.levels import DBM
from rme_jax.survey.read.log import Log
from rme_jax.survey.read.networks import Layer
from rme_jax.survey.read.positions import moved
from rme_jax.survey.read.sites import SiteList

MAX_SITES = 20_000
_SQUARE_M = 4.0  # the largest square in which readings are averaged, until there are too many
# About where a phone loses service, in dBm. A hole is drawn below this, or below the weakest reading.
_SENSITIVITY = {"LTE": -120.0, "NR": -120.0, "UMTS": -110.0, "GSM": -105.0, "CDMA": -105.0}
_INDOORS_M = 60.0  # a survey in local metres that is shorter than this is of a building
_TINY = 10  # a log of at most so many transmitters is mapped however rarely they were heard


def fit_layers(
    log: Log,
    settings: Settings,
    drawings: Sequence[Drawing],
    kind: str | None,
    threshold_db: float | None,
    listed: SiteList | None,
) -> list[Coverage]:
    """The layers that have a site, the largest first. Each has its drawing. `kind` is that of the log, if given."""
    drawings, kinds = _with_shared_scans(log, drawings, kind)

    def fitted(indices: Iterable[int], fewest: int) -> list[Coverage]:
        layers = (_fit_layer(log, i, settings, drawings[i], kinds[i], threshold_db, listed, fewest) for i in indices)
        return [layer for layer in layers if layer]

    if found := fitted(range(len(drawings)), FEWEST):
        found += fitted(_left_unmapped(log, [coverage.layer for coverage in found]), 1)
    elif len(log.transmitters) <= _TINY:
        found = fitted(range(len(drawings)), 1)
    sites, by = sum(len(layer.fit.groups) for layer in found), " and ".join(map(repr, log.ids.values()))
    if not sites:
        raise InputError(
            f"none of the {len(log.transmitters):,} transmitters (by {by}) was heard at {FEWEST} places: "
            "choose another column with --by, or pass --by=none"
        )
    if sites > MAX_SITES:
        raise InputError(f"the survey has {sites:,} transmitters by {by}, and the limit is {MAX_SITES:,}: use --where")
    return sorted(found, key=lambda layer: (layer.layer.is_mixture, -np.isfinite(log.db[layer.readings]).sum()))


def _left_unmapped(log: Log, mapped: Sequence[Layer]) -> Iterator[int]:
    """The layers of a floor, or of an operator on it, that was surveyed and has no map, as little was heard there."""
    for index, layer in enumerate(log.layers):
        operators = [other.labels.get("operator") for other in mapped if other.storey == layer.storey]
        missing = not operators or layer.labels.get("operator") not in (None, "", *operators)
        if missing and not layer.is_mixture and len(np.unique(log.xy[log.layer == index], axis=0)) >= FEWEST:
            yield index


def _with_shared_scans(
    log: Log, drawings: Sequence[Drawing], kind: str | None
) -> tuple[list[Drawing], list[str | None]]:
    """The Wi-Fi networks of a floor come from one log, so they share its kind and its number of maps."""
    drawings, kinds = list(drawings), [kind] * len(drawings)
    for storey in {layer.storey for layer in log.layers}:
        wlans = [
            index for index, layer in enumerate(log.layers) if (layer.storey, layer.technology) == (storey, "Wi-Fi")
        ]
        if len(wlans) < 2:
            continue
        heard = np.flatnonzero(np.isin(log.layer, wlans) & np.isfinite(log.db))
        xy, transmitter = log.xy[heard], log.transmitter[heard]
        found = kind or _kind_by_order(log, heard) or gather(xy, log.db[heard], transmitter, _square_m(xy)).kind
        _, first, counts = np.unique(transmitter, return_index=True, return_counts=True)
        most = drawings[wlans[0]].max_maps
        busiest = log.layer[heard[first[np.argsort(-counts, kind="stable")[:most]]]]
        for index in wlans:
            drawings[index] = dataclasses.replace(
                drawings[index], max_maps=max(int((busiest == index).sum()), min(most, 1))
            )
            kinds[index] = SCANS if found == SCANS else kind
    return drawings, kinds


def _square_m(xy: np.ndarray) -> float:
    """The side of the squares in which readings are averaged: half a map cell."""
    return min(cell_size(bounds_of(xy, float(np.ptp(xy, axis=0).max()) / 4)) / 2, _SQUARE_M)


def _fit_layer(
    log: Log,
    index: int,
    settings: Settings,
    drawing: Drawing,
    kind: str | None,
    threshold_db: float | None,
    listed: SiteList | None,
    fewest: int,
) -> Coverage | None:
    readings, layer = np.flatnonzero(log.layer == index), log.layers[index]
    xy, db, transmitter, device = (values[readings] for values in (log.xy, log.db, log.transmitter, log.device))
    heard = np.isfinite(db)
    square_m = min(_square_m(xy), drawing.cell_m or np.inf)
    offsets = fit_offsets(xy[heard], db[heard], transmitter[heard], device[heard], len(log.devices), square_m)
    db = db - offsets.db[device]
    kind = kind or _kind_by_order(log, readings[heard])
    evidence = gather(xy, db, transmitter, square_m, kind)
    groups = find_sites(evidence, log.transmitters, fewest)
    if not groups:
        return None
    mapped = np.isin(transmitter, evidence.transmitter[[rows[0] for _, rows in groups]]) | ~heard
    # A cell that was the strongest once still shows the coverage there. A passing access point does not.
    if not mapped.all() and (not evidence.complete or layer.technology in ("Wi-Fi", "Bluetooth")):
        readings = readings[mapped]
        evidence = gather(xy[mapped], db[mapped], transmitter[mapped], square_m, kind)
        groups = find_sites(evidence, log.transmitters, fewest)
    if layer.measure == DBM and not log.fell_back[readings][np.isnan(log.db[readings])].all():
        settings = dataclasses.replace(settings, sensitivity_db=_SENSITIVITY.get(layer.technology, np.inf))
    if drawing.plan:
        masts = moved(drawing.to_plane, settings.transmitters[["x", "y"]].to_numpy())
        settings = dataclasses.replace(
            settings, transmitters=settings.transmitters.assign(x=masts[:, 0], y=masts[:, 1])
        )
    if listed:
        groups, rows = with_listed(groups, evidence, listed, drawing.to_plane)
        settings = dataclasses.replace(settings, listed=rows)
    indoors = drawing.plan or (log.plane is None and np.ptp(log.xy, axis=0).max() < _INDOORS_M)
    criterion = criterion_of(layer, log.radio or ("Wi-Fi" if indoors and threshold_db is None else ""), threshold_db)
    fit = LayerFit(evidence, settings, groups)
    return Coverage(log, layer, readings, offsets, fit, drawing, criterion) if groups else None


def _kind_by_order(log: Log, readings: np.ndarray) -> str | None:
    """Files or runs of one transmitter each are separate walks. Else the order of each phone's rows may tell."""
    transmitter = log.transmitter[readings]
    if transmitter.min() == transmitter.max():
        return None
    if log.walk.any():
        walks = pd.Series(transmitter).groupby(log.walk[readings]).agg(["nunique", "size"])
        if len(walks) > 1 and walks["size"][walks["nunique"] == 1].sum() > 0.9 * len(readings):
            return WALKS
    order = np.lexsort([log.row[readings], log.device[readings]])
    return kind_by_route(log.xy[readings[order]], transmitter[order])
