"""A small survey of a known field, and stand-ins for a model that need no compiling."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import shapely

from rme_jax import predict_survey
from rme_jax.survey.read.positions import WGS84, convert
from rme_jax.survey.simulated import PLANE

ORIGIN = np.array([640_000.0, 5_600_000.0])
MAST = ORIGIN + np.array([31.0, 67.0])
HOUSES = [shapely.box(*(ORIGIN + low), *(ORIGIN + high)) for low, high in [((48, 16), (72, 32)), ((8, 8), (16, 40))]]


def level(xy, mast=MAST):
    return -45 - 30 * np.log10(5 + np.linalg.norm(xy - mast, axis=-1))


def in_degrees(xy, **columns):
    longitude, latitude = convert(xy, PLANE, WGS84).round(8).T
    return pd.DataFrame({"latitude": latitude, "longitude": longitude, **columns})


class Fitting:
    """Fits the fall with distance from the best of some cells, and records what it was asked."""

    name = "fitting"

    def __init__(self):
        self.calls = []

    def predict(self, db, sampled, building, cell_m=None, transmitter=None):
        assert not (sampled & building).any()
        self.calls.append(SimpleNamespace(sampled=sampled, building=building, transmitter=transmitter))
        cells, everywhere = np.argwhere(sampled), np.indices(db.shape).transpose(1, 2, 0)

        def loss(places, source):
            return np.log10(5 + cell_m * np.linalg.norm(places - source, axis=-1))

        if transmitter is None:
            sources = everywhere.reshape(-1, 1, 2) + 0.01
            losses, values = loss(cells, sources), db[sampled] - db[sampled].mean()
            transmitter = sources[np.argmin(losses @ values / losses.std(axis=1)), 0]
        line = np.polyfit(loss(cells, transmitter), db[sampled], 1)
        fitted = np.where(building, np.nan, np.polyval(line, loss(everywhere, transmitter)))
        return SimpleNamespace(db=fitted, std_db=np.full(db.shape, 2.0), transmitter=transmitter)


@pytest.fixture
def fitting():
    return Fitting()


@pytest.fixture(scope="session")
def town():
    """`town.level(xy)` is the truth round `town.mast`; `town.xy` are 60 places outdoors and `town.rows` their table."""
    xy = ORIGIN + np.random.default_rng(0).uniform(0, 100, (90, 2))
    xy = xy[~shapely.dwithin(shapely.union_all(HOUSES), shapely.points(xy), 3)][:60]
    rows = in_degrees(xy, rsrp=level(xy).round(1))
    return SimpleNamespace(
        origin=ORIGIN, mast=MAST, houses=HOUSES, level=level, in_degrees=in_degrees, xy=xy, rows=rows
    )


@pytest.fixture
def save(tmp_path):
    def save(rows, name="survey.csv", **options):
        rows.to_csv(tmp_path / name, index=False, **options)
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def houses_path(tmp_path_factory):
    shapes = shapely.transform(HOUSES, lambda xy: convert(xy, PLANE, WGS84))
    features = [{"type": "Feature", "properties": {}, "geometry": shape.__geo_interface__} for shape in shapes]
    path = tmp_path_factory.mktemp("buildings") / "houses.geojson"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.fixture(scope="session")
def district(tmp_path_factory):
    """Two cells with awkward names, and a round dip in both; mapped into `district.out`."""
    folder, masts = tmp_path_factory.mktemp("district"), ORIGIN + np.array([[80.0, 300.0], [320.0, 300.0]])
    dip, names = ORIGIN + np.array([260.0, 110.0]), ["</script><img src=x onerror=alert(1)> & $$x$$", "plain"]

    def levels(xy):
        shadow = 45 * np.exp(-((xy - dip) ** 2).sum(axis=1) / 50**2)
        return np.stack([level(xy, mast) + 30 - shadow for mast in masts])

    xy = ORIGIN + np.random.default_rng(0).uniform(0, 400, (300, 2))
    rows = pd.concat(in_degrees(xy, cell=name, rsrp=db.round(1)) for name, db in zip(names, levels(xy), strict=True))
    rows.to_csv(folder / "survey.csv", index=False)
    result = predict_survey(folder / "survey.csv", out=folder / "out")
    dip_m2 = (levels(ORIGIN + np.indices((400, 400)).reshape(2, -1).T).max(axis=0) < -100).sum()
    facts = {"masts": masts, "dip": dip, "dip_m2": dip_m2, "names": names, "xy": xy, "rows": rows, "levels": levels}
    return SimpleNamespace(result=result, out=folder / "out", best=lambda xy: levels(xy).max(axis=0), **facts)
