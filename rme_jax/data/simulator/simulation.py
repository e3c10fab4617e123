"""Simulated maps: seeded, on all cores or on the accelerator, and cached."""

import dataclasses
import functools
import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jaxtyping import Int
from tqdm import tqdm

from rme_jax.data.maps import DEFAULT_CELL_M, Maps
from rme_jax.data.maps_file import load_maps, save_maps
from rme_jax.data.simulator.real_cities import RealCities, open_cities
from rme_jax.data.simulator.scenarios import MAPS_PER_CITY, SCENARIOS, CityMaps, Scenario, simulate_city
from rme_jax.errors import InputError
from rme_jax.files import cache_dir, trim
from rme_jax.ops import backend
from rme_jax.ops.threads import core_count
from rme_jax.propagation.path_loss import DOMINANT_PATH, Physics

VERSION = 2  # raise it whenever the same settings come to give other maps
MAX_SIDE = 4096
MAX_CELLS = 2**31  # 19 GB of arrays
_ACCELERATOR_PIXELS = 2**25  # traced in one call, in about 10 GB
_CACHE_BYTES = 20e9  # besides the newest simulation

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Simulation:
    """What to simulate. More `maps` with the same seed begin with the same ones."""

    maps: int
    height: int = 64
    width: int = 64
    cell_m: float = DEFAULT_CELL_M
    scenario: str = "street"
    seed: int = 0
    buildings: str = ""  # RadioMapSeer, for the real cities of its training split in place of procedural ones
    leave_out: tuple[int, ...] = ()  # of those cities
    fine_building: bool = False  # keep the mask that was traced

    def __post_init__(self) -> None:
        rules = {
            f"the scenario must be one of {', '.join(SCENARIOS)}": self.scenario in SCENARIOS,
            "it needs at least one map": self.maps >= 1,
            f"sides must be 8 to {MAX_SIDE} cells": all(8 <= side <= MAX_SIDE for side in (self.height, self.width)),
            "cells must be 0.25 to 100 m": 0.25 <= self.cell_m <= 100,
            "the walls scenario has procedural cities on cells of 1 m": (
                self.scenario != "walls" or (self.cell_m == 1 and not self.buildings)
            ),
            "leave_out needs buildings": bool(self.buildings) or not self.leave_out,
            "leave_out lists the numbers of real cities": all(isinstance(city, int) for city in self.leave_out),
            "the seed must be 0 to 2**32 - 1": 0 <= self.seed < 2**32,
            f"all maps together may have {MAX_CELLS:,} cells": self.maps * self.height * self.width <= MAX_CELLS,
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"cannot run {self}: {rule}")

    @property
    def factor(self) -> int:
        """Pixels to a cell's side. Tracing finely gives edge cells like real ones; large maps do without."""
        return max(1, min(4, round(self.cell_m), 256 // max(self.height, self.width)))

    @property
    def cities(self) -> Int[np.ndarray, "cities"]:
        """Those of different seeds have different numbers, so that files can be told apart when used together."""
        return (self.seed << 28) + np.arange(-(-self.maps // MAPS_PER_CITY))


def simulate(simulation: Simulation) -> Maps:
    """The maps of `simulation`, from the cache if it has them."""
    settings = dataclasses.replace(simulation, cell_m=float(simulation.cell_m), buildings="", leave_out=())
    real = _real_cities(simulation)
    digest = hashlib.sha256(repr((VERSION, settings, Physics(), DOMINANT_PATH, real and real.digest)).encode())
    path = cache_dir() / "simulated" / f"{simulation.scenario}-{simulation.maps}-{digest.hexdigest()[:16]}.npz"
    try:
        return load_maps(path)
    except InputError:  # not there yet, or damaged
        maps = run_simulation(simulation, real=real)
    try:
        trim(path.parent, _CACHE_BYTES)
        save_maps(path, maps)
    except OSError as error:
        _log.warning("the simulated maps are not cached (%s): set RME_CACHE to a folder with room", error)
    return maps


def _real_cities(simulation: Simulation) -> RealCities | None:
    return open_cities(simulation.buildings, simulation.leave_out) if simulation.buildings else None


@functools.partial(jax.jit, static_argnames=("shape", "factor", "scenario"))
def _cities(
    seed: jax.Array,
    cities: jax.Array,
    cell_m: jax.Array,
    real: jax.Array | None,
    shape: tuple[int, ...],
    factor: int,
    scenario: Scenario,
) -> CityMaps:
    one = functools.partial(simulate_city, shape=shape, factor=factor, scenario=scenario)
    maps = jax.vmap(lambda city, real: one(jax.random.fold_in(jax.random.key(seed), city), cell_m, real))(cities, real)
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), maps)


def run_simulation(simulation: Simulation, skip: int = 0, real: RealCities | None = None) -> Maps:
    """The maps of `simulation`, simulated afresh, or as many that come after its first `skip` cities."""
    count, shape = simulation.maps, (simulation.height, simulation.width)
    cities = -(-count // MAPS_PER_CITY)
    per_call, threads = 1, core_count()
    if not backend.on_cpu():
        pixels = MAPS_PER_CITY * shape[0] * shape[1] * simulation.factor**2
        per_call, threads = min(cities, max(1, _ACCELERATOR_PIXELS // pixels)), 2
    scenario, factor, real = SCENARIOS[simulation.scenario], simulation.factor, real or _real_cities(simulation)
    seed, first = np.uint32(simulation.seed), np.arange(skip, skip + per_call, dtype=np.int32)
    cell_m = float(simulation.cell_m)

    def inputs(city: int) -> tuple:
        pixels = (shape[0] * factor, shape[1] * factor)
        masks = real and np.stack([real.mask(simulation.seed, at, pixels, cell_m / factor) for at in first + city])
        return seed, first + city, cell_m, masks

    compiled = _cities.lower(*inputs(0), shape=shape, factor=factor, scenario=scenario).compile()
    kept = {
        "measured": scenario.field_share > 0,
        "power_db": scenario.dominant_path,
        "frequency_mhz": scenario.dominant_path,
        "fine_building": simulation.fine_building and factor > 1,
    }
    arrays = {
        name: np.empty((count, *info.shape[1:]), info.dtype)
        for name, info in compiled.out_info._asdict().items()
        if kept.get(name, True)
    }

    def fill(city: int) -> int:
        start = city * MAPS_PER_CITY
        size = min(per_call * MAPS_PER_CITY, count - start)
        maps = jax.device_get(compiled(*inputs(city)))
        for name, array in arrays.items():
            array[start : start + size] = getattr(maps, name)[:size]
        return size

    progress = tqdm(total=count, desc="simulating", unit="map", disable=None, leave=False)
    with progress, ThreadPoolExecutor(threads) as pool:
        for size in pool.map(fill, range(0, cities, per_call)):
            progress.update(size)
    numbers = real.city[real.choice(simulation.seed, skip + np.arange(cities))] if real else skip + simulation.cities
    return Maps.of({**arrays, "city": numbers.repeat(MAPS_PER_CITY)[:count]})
