"""A drive test through simulated maps, with the faults of a real one: for the demo, the tests and the benchmarks."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyproj
import rasterio.features
import shapely
from jaxtyping import Bool, Int
from scipy import ndimage, sparse

from rme_jax.data.maps import Maps
from rme_jax.survey.grid import Grid
from rme_jax.survey.read.positions import WGS84, convert
from rme_jax.survey.read.tables import write_table

FILES, SITES = ("survey.csv", "buildings.geojson", "truth.csv"), "sites.csv"
PLANE = pyproj.CRS.from_epsg(32631)
_WEST, _NORTH = 499_200.0, 5_600_000.0
_POWER_DB = 15.0  # turns a street map's gain into a level like RSRP
_PHONES = {"phone 1": (0.0, 7), "phone 2": (-4.0, 4)}  # offset in dB, and stops on its route
_FADING_DB, _DRIFT_M = 3.0, 2.0
_TRUTH_POINTS = 500


def grid_of(maps: Maps) -> Grid:
    """Where on `PLANE` simulated maps are put."""
    return Grid(_WEST, _NORTH, float(maps.cell_m[0]), (maps.shape[0], maps.shape[1]))


def write_footprints(path: Path, building: Bool[np.ndarray, "height width"], grid: Grid) -> None:
    """The outlines of a mask on `PLANE`, as GeoJSON."""
    outlines = rasterio.features.shapes(building.astype(np.uint8), building, transform=grid.transform)
    polygons = np.array([shapely.geometry.shape(outline) for outline, _ in outlines], object)
    polygons = shapely.transform(polygons, lambda xy: convert(xy, PLANE, WGS84).round(7))
    features = [{"type": "Feature", "properties": {}, "geometry": shape.__geo_interface__} for shape in polygons]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def write_drive_test(folder: Path, maps: Maps, seed: int = 0) -> None:
    """Write `FILES` and `SITES`. Each of `maps`, all of one city, is a radio cell; `truth.csv` is for `--at`."""
    rng, grid, building = np.random.default_rng(seed), grid_of(maps), maps.building[0]

    def rows(radio_cell: int, xy: np.ndarray, **columns: object) -> pd.DataFrame:
        longitude, latitude = convert(xy, PLANE, WGS84).round(7).T
        return pd.DataFrame({"pci": 101 + radio_cell, "latitude": latitude, "longitude": longitude, **columns})

    parts, truths = [], []
    for phone, (offset_db, stops) in _PHONES.items():
        route = _route(building, stops, rng)
        drift = ndimage.gaussian_filter1d(rng.standard_normal(route.shape), 4.0, axis=0)
        xy = grid.positions(route) + drift * _DRIFT_M / drift.std()
        for radio_cell, db in enumerate(maps.db):
            heard = db[tuple(route.T)] + _POWER_DB + offset_db + rng.normal(0, _FADING_DB, len(route))
            parts.append(rows(radio_cell, xy, device=phone, rsrp=heard.round().astype(int).astype(str)))
    survey = pd.concat(parts, ignore_index=True)
    survey.loc[rng.random(len(survey)) < 0.01, "rsrp"] = "-"
    survey.loc[rng.random(len(survey)) < 0.005, ["latitude", "longitude"]] = 0.0
    survey = survey.loc[survey.index.repeat(rng.geometric(0.8, len(survey)))]  # loggers repeat a row until the next fix
    for radio_cell, db in enumerate(maps.db):
        cells = rng.permutation(np.argwhere(~building))[:_TRUTH_POINTS]
        truths.append(rows(radio_cell, grid.positions(cells), true_db=(db[tuple(cells.T)] + _POWER_DB).round(2)))

    folder.mkdir(parents=True, exist_ok=True)
    write_table(folder / FILES[0], survey)
    write_footprints(folder / FILES[1], building, grid)
    write_table(folder / FILES[2], pd.concat(truths))
    if maps.transmitter is not None:
        masts = enumerate(grid.positions(maps.transmitter.astype(float)))
        write_table(folder / SITES, pd.concat(rows(cell, xy[None], name=f"Mast {cell + 1}") for cell, xy in masts))


def _route(
    building: Bool[np.ndarray, "height width"], stops: int, rng: np.random.Generator
) -> Int[np.ndarray, "steps 2"]:
    """Shortest paths between stops in all parts of the map, keeping to the middle of the streets."""
    area = ndimage.label(~building)[0]
    free = area == np.bincount(area[~building]).argmax()
    cells, clearance = np.argwhere(free), ndimage.distance_transform_edt(free)[free]
    number = np.pad(np.where(free, free.cumsum().reshape(free.shape) - 1, -1), 1, constant_values=-1)
    steps = np.array([[0, 1], [1, -1], [1, 0], [1, 1]])
    ends = number[tuple((cells[:, None] + steps + 1).T)].T
    start, step = np.nonzero(ends >= 0)
    end = ends[start, step]
    cost = np.hypot(*steps.T)[step] * (1 + 4 / np.minimum(clearance[start] + clearance[end], 8))
    graph = sparse.csr_array((cost, (start, end)), shape=(len(cells),) * 2)

    bearings = 2 * np.pi * (rng.random() + 0.382 * np.arange(stops + 1))  # a golden angle apart
    targets = building.shape * (0.5 + 0.5 * np.column_stack([np.sin(bearings), np.cos(bearings)]))
    places = [int(np.linalg.norm(cells - target, axis=1).argmin()) for target in targets]
    route = [places[0]]
    for goal in places[1:]:
        onward = sparse.csgraph.dijkstra(graph, directed=False, indices=goal, return_predecessors=True)[1]
        while route[-1] != goal:
            route.append(int(onward[route[-1]]))
    return cells[route]
