"""How close the tracer comes to real RadioMapSeer maps, given the transmitter, and how fast the simulator is.

    python -m benchmarks.calibrate RadioMapSeer          # the zip or its folder, whole or in part
    python -m benchmarks.calibrate RadioMapSeer --fit    # first refit `DOMINANT_PATH` on the validation cities

The buildings are the black pixels in or beside those of the building image, as the data set's simulation had them.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Array

from rme_jax.data.maps import DB_RANGE, Maps
from rme_jax.data.simulator import Simulation, run_simulation
from rme_jax.data.simulator.scenarios import RAY_PROBES
from rme_jax.data.sources.radiomapseer import PIXELS, decode_city, open_archive, split_of_cities
from rme_jax.propagation.path_loss import DOMINANT_PATH, FIRST_METRE_DB, Physics
from rme_jax.propagation.tracer import trace
from rme_jax.runtime import core_count

_MAPS_PER_CITY = 10
# A first guess, and the step by which each constant is varied. The data set's buildings are 25 m high.
_GUESS = {
    "shadow_db": (6.0, 0.5),
    "shadow_decade_db": (3.0, 0.4),
    "edge_db": (3.0, 0.3),
    "edge_turn": (0.015, 0.003),
    "diffraction_db": (8.0, 0.6),
    "square_db": (0.5, 0.4),
    "merge_m": (3.0, 0.7),
    "repeat": (0.005, 0.002),
    "roof_m": (23.5, 2.0),
    "roof_db": (0.0, 0.7),
    "blocked_db": (0.03, 0.015),
    "crossing_db": (1.0, 0.4),
    "widest_turn": (1.2, 0.06),
}


@jax.jit
def _gain_db(building: Array, transmitter: Array, physics: Physics) -> Array:
    return -FIRST_METRE_DB - trace(building * physics.roof_m, transmitter, 1.0, physics, points=RAY_PROBES).loss_db


def errors_db(cities: list[Maps], physics: Physics) -> np.ndarray:
    """Traced minus real gain, over the free pixels of all maps."""
    parts = []
    for maps in cities:
        for db, building, transmitter in zip(maps.db, maps.building, maps.sources()[:, 0], strict=True):
            solid = np.isnan(db) | (building & (db == DB_RANGE[0]))
            parts.append((np.maximum(_gain_db(solid, transmitter, physics), DB_RANGE[0]) - db)[~solid])
    return np.concatenate(parts)


def refit(cities: list[Maps], physics: Physics) -> Physics:
    """One damped, robust Gauss-Newton step. Differences are wide, since a constant can switch a whole path."""
    error, steps = errors_db(cities, physics), {name: step for name, (_, step) in _GUESS.items()}
    moved = (physics._replace(**{name: getattr(physics, name) + step}) for name, step in steps.items())
    slopes = np.stack([errors_db(cities, each) - error for each in moved], axis=1)
    weighted = slopes.T / np.sqrt(1 + (error / 3) ** 2)
    change = np.linalg.solve(weighted @ slopes + 1e-3 * len(error) * np.eye(len(steps)), weighted @ error)
    values = (getattr(physics, name) - step * count for (name, step), count in zip(steps.items(), change, strict=True))
    return physics._replace(**{name: float(f"{value:.3g}") for name, value in zip(steps, values, strict=True)})


def main() -> None:
    """Print the figures."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--fit", action="store_true")
    flags = parser.parse_args()
    with open_archive(flags.source, "DPM") as archive:
        files = [archive.files(city) for city in archive.cities]
    parts: dict[bool, list[Maps]] = {True: [], False: []}
    for each in files:
        few = each._replace(gains=dict(list(each.gains.items())[:_MAPS_PER_CITY]))
        parts[split_of_cities().get(each.city) == "validation"].append(decode_city(few, PIXELS))

    physics = DOMINANT_PATH
    if flags.fit:
        physics = physics._replace(**{name: value for name, (value, _) in _GUESS.items()})
        for _ in range(6):
            physics = refit(parts[True], physics)
        print(physics)
    for name, cities in (("validation", parts[True]), ("other", parts[False])):
        print(f"RMSE in {len(cities)} {name} cities: {np.sqrt(np.mean(errors_db(cities, physics) ** 2)):.2f} dB")
    for side, count in () if flags.fit else ((256, 256), (1024, 16)):
        run_simulation(Simulation(1, side, side, 1.0))
        start = time.perf_counter()
        run_simulation(Simulation(count, side, side, 1.0))
        rate = count / (time.perf_counter() - start) / core_count()
        print(f"simulator, {side}x{side}: {rate:.1f} maps a second a core, on {core_count()} cores")


if __name__ == "__main__":
    main()
