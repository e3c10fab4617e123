"""The numbers of a result as plain data: `summary.json`, and the source of the report and of the printed lines."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from rme_jax.survey.change import Change
from rme_jax.survey.coverage import Coverage, MappedSite
from rme_jax.survey.fit.grid_model import DRIFT_M, Joined
from rme_jax.survey.fit.layer import FEWEST
from rme_jax.survey.fit.validation import Validation, validate
from rme_jax.survey.holes import Holes
from rme_jax.survey.map import Map
from rme_jax.survey.read.positions import WGS84, convert, moved
from rme_jax.survey.read.sites import SiteList
from rme_jax.units import Z90

FORMAT = 1
LISTED_HOLES = 50  # of each layer; the GeoJSON has all
_LADDER_DB = (-20, -10, 0, 10, 20)  # thresholds reported round the chosen one
_OF_FIRST_LAYER = (
    *("devices", "threshold_db", "cell_m", "area_km2", "share_above", "thresholds", "validation", "next"),
    *("quantity", "unit", "hole_count", "holes", "change"),
)


def summarize(
    layers: Sequence[Coverage],
    model: str,
    changes: Sequence[Change | None],
    not_compared: list[str],
    listed: SiteList | None,
) -> dict[str, Any]:
    """Everything but the maps themselves. The figures at the top are those of the first layer."""
    log, described, sites = layers[0].log, [], list[dict[str, Any]]()
    for index, (coverage, change) in enumerate(zip(layers, changes, strict=True)):
        folder = f"layers/{file_stem(index + 1, coverage.layer.name, 2)}/" if index else ""
        best, checked = validate(coverage.fit, [coverage.fit.sites[index] for index in coverage.featured])
        sites += _sites(coverage, len(sites), dict(zip(coverage.featured, checked, strict=True)))
        described.append({"folder": folder, **_layer(coverage, best, checked), "change": _change(coverage, change)})
    return {
        "format": FORMAT,
        "model": model,
        "crs": log.plane.to_string() if log.plane else None,
        "crs_name": log.plane.name if log.plane else None,
        "columns": {
            "position": list(log.positions.columns),
            "signal": ", ".join(log.signals[:8])
            + (f" and {len(log.signals) - 8:,} more" if len(log.signals) > 8 else ""),
            "radio_cell": list(log.ids.values()),
            **{role: [log.columns[role]] if role in log.columns else [] for role in ("device", "operator", "floor")},
            "not_read": log.unread,
        },
        "notes": log.notes + (listed.notes if listed else []),
        "rows": _rows(layers),
        **{key: described[0][key] for key in _OF_FIRST_LAYER},
        "layers": described,
        "sites": sites,
        "sites_not_heard": _not_heard(layers, listed) if listed else [],
        "layers_not_compared": not_compared,
    }


def file_stem(number: int, name: str, digits: int = 3) -> str:
    """The number keeps names apart that differ only in what a file name cannot hold.

    >>> file_stem(3, "../x, site 2")
    '003-x-site-2'
    """
    return f"{number:0{digits}}-{'-'.join(re.findall('[A-Za-z0-9]+', name))[:40] or 'cell'}"


def sites_of(summary: dict[str, Any], layers: Sequence[Coverage]) -> list[list[dict[str, Any]]]:
    """The summary's sites, layer by layer."""
    sites = iter(summary["sites"])
    return [[next(sites) for _ in coverage.sites] for coverage in layers]


def describe_holes(coverage: Coverage, holes: Holes, most: int | None = None) -> list[dict[str, Any]]:
    """The properties of the largest holes, or of all."""
    return [
        {
            "rank": index + 1,
            "area_m2": round(float(holes.area_m2[index]), 4),
            "depth_db": round(float(holes.depth_db[index]), 1),
            "probability": round(float(holes.probability[index]), 3),
            "evidence": ("readings" if holes.failed[index] else "model") if holes.checked else None,
            "places": int(holes.places[index]) if holes.checked else None,
            "places_failed": int(holes.failed[index]) if holes.checked else None,
            **_place(coverage, xy),
        }
        for index, xy in enumerate(holes.xy[:most])
    ]


def _change(coverage: Coverage, change: Change | None) -> dict[str, Any] | None:
    if change is None:
        return None
    both, threshold_db = change.before.surveyed, coverage.criterion.threshold_db
    verdict = change.verdict[both]
    return {
        "against": change.source,
        "area_km2": _area(change.before, None)["area_km2"],
        "phone_db": change.phone_db and round(change.phone_db, 2),
        "median_db": round(float(np.median(change.db[both])), 2),
        "share_changed": float(np.mean(verdict != 0)),
        "share_better": float(np.mean(verdict > 0)),
        "share_worse": float(np.mean(verdict < 0)),
        "share_above_before": _area(change.before, threshold_db)["share_above"],
        "share_above_after": _area(change.after, threshold_db)["share_above"],
        "closed_count": len(change.closed),
        "opened_count": len(change.opened),
        "closed": describe_holes(coverage, change.closed, LISTED_HOLES),
        "opened": describe_holes(coverage, change.opened, LISTED_HOLES),
    }


def _listed(site: MappedSite) -> dict[str, Any] | None:
    if (row := site.fit.listed) is None:
        return None
    found = site.fit.closed_form.transmitter
    return {
        **_place(site.coverage, row.xy),
        **{
            key: round(value, 1) if np.isfinite(value := getattr(row, key)) else None
            for key in ("height_m", "azimuth_deg", "power_dbm")
        },
        "apart_m": None if found is None else round(float(np.linalg.norm(found - row.xy)), 1),
        "misplaced": site.fit.misplaced,
    }


def _not_heard(layers: Sequence[Coverage], listed: SiteList) -> list[dict[str, Any]]:
    """The listed sites that stand within a map, and that no reading names. They may be off the air."""
    silent, found = np.isfinite(listed.xy).all(axis=1), []
    silent[np.concatenate(listed.rows_of)] = False
    for coverage in layers:
        xy, floor = moved(coverage.drawing.to_plane, listed.xy), coverage.layer.labels.get("floor", "")
        here = silent & coverage.map.grid.holds(xy) & (np.isin(listed.floors, ("", floor)) | (not floor))
        found += [{"name": listed.names[row], **_place(coverage, xy[row])} for row in np.flatnonzero(here)]
        silent &= ~here
    return found


def _rows(layers: Sequence[Coverage]) -> dict[str, Any]:
    log, readings = layers[0].log, np.concatenate([coverage.readings for coverage in layers])
    used, heard = len(np.unique(log.row[readings])), readings[np.isfinite(log.db[readings])]
    rare = len(np.unique(log.row)) - used
    depth_m = np.concatenate([_depth_m(coverage.map, log.xy[coverage.readings]) for coverage in layers])
    mapped = np.unique(np.concatenate([coverage.fit.transmitters for coverage in layers]))
    return {
        "read": log.rows,
        "dropped": log.dropped | ({f"transmitter heard at fewer than {FEWEST} places": rare} if rare else {}),
        "exact_repeats": log.repeats,
        "used": used,
        "not_heard": used - len(np.unique(log.row[heard])),
        "readings": len(heard),
        "places": sum(len(coverage.fit.evidence.db) for coverage in layers),
        "rare_transmitters": len(log.transmitters) - len(mapped),
        "drifted_into_buildings": len(np.unique(log.row[readings[(depth_m > 0) & (depth_m <= DRIFT_M)]])),
        "deep_in_buildings": len(np.unique(log.row[readings[depth_m > DRIFT_M]])),
    }


def _depth_m(drawn: Map, xy: np.ndarray) -> np.ndarray:
    """How far inside a building each position lies."""
    if not drawn.building.any():
        return np.zeros(len(xy))
    return np.maximum(ndimage.distance_transform_edt(drawn.building)[drawn.grid.cells(xy)] - 0.5, 0) * drawn.grid.cell_m


def _layer(coverage: Coverage, best: Validation | None, checked: Sequence[Validation | None]) -> dict[str, Any]:
    drawn, layer, threshold_db = coverage.map, coverage.layer, coverage.criterion.threshold_db
    cells = drawn.grid.cells(coverage.next_xy)
    return {
        "name": layer.name,
        "operator": layer.labels.get("operator") or None,
        "technology": layer.technology or None,
        "floor": layer.labels.get("floor") or None,
        "measure": layer.measure,
        "log": coverage.fit.evidence.kind,
        "readings": len(coverage.readings),
        "square_m": coverage.fit.evidence.square_m,
        "devices": _devices(coverage),
        "reference_device": coverage.log.devices[coverage.offsets.reference] or None,
        "fading_db": round(coverage.fit.fading_db, 2),
        "plan": coverage.drawing.plan and coverage.drawing.plan.name,
        **dataclasses.asdict(coverage.criterion),
        **_area(drawn, threshold_db),
        "hole_count": len(coverage.holes),
        "holes": describe_holes(coverage, coverage.holes, LISTED_HOLES),
        "share_not_heard": float(1 - drawn.heard[drawn.surveyed].mean()),
        "thresholds": [
            {"db": level, "share": drawn.share_above(level), "sure_share": drawn.share_above(level, Z90)}
            for level in ([] if threshold_db is None else [threshold_db + step for step in _LADDER_DB])
        ],
        "validation": _pooled([validation for validation in checked if validation]),
        "best_server_validation": best and dataclasses.asdict(best),
        "next": [
            {"rank": rank + 1, **_place(coverage, xy), "predicted_db": round(db, 1), "std_db": round(std_db, 1)}
            for rank, (xy, db, std_db) in enumerate(
                zip(coverage.next_xy, drawn.db[cells].tolist(), drawn.std_db[cells].tolist(), strict=True)
            )
        ],
    }


def _area(drawn: Map | None, threshold_db: float | None) -> dict[str, float | None]:
    if drawn is None:
        return dict.fromkeys(("cell_m", "area_km2", "share_above"))
    share = None if threshold_db is None else drawn.share_above(threshold_db)
    return {
        "cell_m": drawn.grid.cell_m,
        "area_km2": int(drawn.surveyed.sum()) * drawn.grid.cell_m**2 / 1e6,
        "share_above": share,
    }


def _place(coverage: Coverage, xy: np.ndarray) -> dict[str, float]:
    """A position as the survey gives them, and in degrees if it can be."""
    place, log = {}, coverage.log
    if not log.positions.in_degrees:
        place["x"], place["y"] = coverage.as_given(xy[None])[0].round(2).tolist()
    if log.plane is not None:
        place["latitude"], place["longitude"] = convert(xy[None], log.plane, WGS84)[0, ::-1].round(6).tolist()
    return place


def _devices(coverage: Coverage) -> list[dict[str, Any]]:
    names, offsets = coverage.log.devices, coverage.offsets
    counts = np.bincount(coverage.log.device[coverage.readings], minlength=len(names))
    return [
        {
            "name": names[index],
            "readings": int(counts[index]),
            "reference": index == offsets.reference,
            "offset_db": round(float(offsets.db[index]), 2) if offsets.known[index] else None,
        }
        for index in np.flatnonzero(counts).tolist()
        if np.count_nonzero(counts) > 1
    ]


def _sites(coverage: Coverage, before: int, checked: dict[int, Validation | None]) -> list[dict[str, Any]]:
    described, titles = [], coverage.log.transmitters.title.to_numpy()
    for index, site in enumerate(coverage.sites):
        field, validation = site.fit.field, checked.get(index)
        model = round(field.weight, 3) if isinstance(field, Joined) else 0.0
        trend = coverage.fit.settings.power_law
        weights = {"kriging": (1 - model) * (not trend), "power_law": round(1 - model, 3) * trend, "model": model}
        own_file = index in checked and len(coverage.sites) > 1
        described.append(
            {
                "number": before + index + 1,
                "name": site.name,
                "id": titles[site.fit.transmitter],
                "layer": coverage.layer.name,
                "file": f"cells/{file_stem(before + index + 1, site.name)}.tif" if own_file else None,
                "readings": int(coverage.fit.evidence.readings[site.fit.rows].sum()),
                "places": len(site.fit.rows),
                **_area(site.map if index in checked else None, coverage.criterion.threshold_db),
                "share_served": float(coverage.share_served[index]),
                "noise_floor_db": site.fit.floor_db,
                "transmitter": None if field.transmitter is None else _place(coverage, field.transmitter),
                "listed": _listed(site),
                # Version 0.1.0 weighted differently near the readings and far from them, and its keys stay.
                "weights": {name: {"near": weight, "far": weight} for name, weight in weights.items()},
                "validation": validation and dataclasses.asdict(validation),
            }
        )
    return described


def _pooled(checked: Sequence[Validation]) -> dict[str, Any] | None:
    if not checked:
        return None
    counts = [validation.readings for validation in checked]

    def mean(key: str, power: int) -> float:
        return float(np.average([getattr(each, key) ** power for each in checked], weights=counts) ** (1 / power))

    errors = {key: mean(key, 2) for key in ("rmse_db", "kriging_rmse_db", "model_rmse_db")}
    return {"readings": sum(counts), **errors, "inside_90": mean("inside_90", 1)}
