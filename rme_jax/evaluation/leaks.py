"""Recognise the maps that a model trained on, by what its record says of them."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rme_jax.data.maps import Maps, MapSource
from rme_jax.data.simulator import Simulation, run_simulation
from rme_jax.data.simulator.scenarios import MAPS_PER_CITY
from rme_jax.data.splits import held_out_cities
from rme_jax.errors import InputError
from rme_jax.storage.weights import TrainedModel

_PROBES = 32  # maps from the start of the training set, and as many from all over it
_CITIES_COMPARED = 4


def describe_training_maps(data: Mapping[str, Any], maps: MapSource, *more: MapSource) -> list[dict[str, Any]]:
    """Entries for `TrainedModel.trained_on`. `data` is that section of the config."""
    if data["path"] or data["simulation"]["buildings"]:  # the cities may not be at hand later, to simulate them again
        return [*map(_probes, (maps, *more))]
    simulation = {name: data["simulation"][name] for name in ("maps", "height", "width", "cell_m", "scenario", "seed")}
    return [{"simulation": simulation, "val_share": 0 if data["val_path"] else data["val_share"]}, *map(_probes, more)]


def _probes(maps: MapSource) -> dict[str, Any]:
    probes = np.union1d(np.arange(min(_PROBES, len(maps))), np.arange(_PROBES) * len(maps) // _PROBES)
    return {"digests": " ".join(digest for index in probes[:, None] for digest in _digests(maps.read(index)))}


def has_training_maps(model: TrainedModel, maps: Maps) -> bool:
    """Whether any of these maps has one of the digests of training maps in the model's record."""
    known = {digest for entry in model.trained_on for digest in entry.get("digests", "").split()}
    return bool(known and known.intersection(_digests(maps)))


def refuse_own_simulation(name: str, model: TrainedModel, maps: MapSource) -> None:
    """Refuse maps that the model simulated for its training. A user could easily take them for a test set."""
    for entry in (entry for entry in model.trained_on if "simulation" in entry):
        simulation, share = Simulation(**entry["simulation"]), entry["val_share"]
        cities = np.setdiff1d(simulation.cities, held_out_cities(simulation.cities, share) if share else [])
        if maps.shape != (simulation.height, simulation.width):
            continue
        for city in np.intersect1d(maps.city, cities)[:_CITIES_COMPARED]:  # other sources may number their cities alike
            index = np.flatnonzero(maps.city == city)[:1]
            if _is_simulated(maps.read(index), simulation):
                raise InputError(
                    f"{name} trained on map {index[0]}, which is simulated with seed {simulation.seed}: "
                    "score it on maps of another seed"
                )


def _is_simulated(one: Maps, simulation: Simulation) -> bool:
    """Whether simulating its city again gives this map."""
    # Only one scenario gives levels in buildings, which rules out most real maps without simulating anything.
    if simulation.scenario != "walls" and np.isfinite(one.db[one.building]).any():
        return False
    city = run_simulation(dataclasses.replace(simulation, maps=MAPS_PER_CITY), int(one.city[0] - simulation.cities[0]))
    # Another device rounds differently, which moves a few shadows.
    return bool(((np.abs(city.db - one.db) < 0.1).sum((1, 2)) > 0.8 * np.isfinite(one.db).sum()).any())


def _digests(maps: Maps) -> list[str]:
    return [hashlib.sha256(db.tobytes()).hexdigest()[:12] for db in maps.db]
