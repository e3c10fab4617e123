"""The answer in files: classes, holes, overlap, and what other tools open."""

import io
import json
import zipfile
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import shapely
from matplotlib.colors import to_hex
from PIL import Image

import rme_jax
from rme_jax.survey.fit.evidence import gather
from rme_jax.survey.grid import Grid
from rme_jax.survey.holes import find_holes
from rme_jax.survey.map import Map
from rme_jax.survey.read.positions import WGS84, convert
from rme_jax.survey.report.bands import polygons
from rme_jax.survey.report.picture import frame_of
from rme_jax.survey.simulated import PLANE

KML = {"": "http://www.opengis.net/kml/2.2"}


def sample(path, xy):
    with rasterio.open(path) as raster:
        return np.array(list(raster.sample(xy.tolist())))[:, 0]


def test_the_holes_are_where_the_signal_fails(district):
    features = json.loads((district.out / "holes.geojson").read_text())["features"]
    shape = shapely.transform(shapely.geometry.shape(features[0]["geometry"]), lambda xy: convert(xy, WGS84, PLANE))
    first = features[0]["properties"]
    assert shape.contains(shapely.Point(district.dip)) and shape.exterior.is_ccw
    assert first["area_m2"] == pytest.approx(shape.area, rel=1e-3) == pytest.approx(district.dip_m2, rel=0.2)
    assert first["depth_db"] == pytest.approx(-100 - district.best(district.dip[None])[0], abs=3)
    assert (first["rank"], first["evidence"]) == (1, "readings") and first["probability"] > 0.8
    summary = district.result.summary
    failing_m2 = 1e6 * summary["area_km2"] * (1 - summary["share_above"])
    assert sum(feature["properties"]["area_m2"] for feature in features) == pytest.approx(failing_m2)
    assert summary["holes"][0] == first and pyogrio.read_info(district.out / "holes.geojson")["features"] == len(
        features
    )


@pytest.mark.parametrize("seed", range(5))
def test_holes_part_the_failing_cells_into_ranked_valid_polygons(seed):
    rng, grid = np.random.default_rng(seed), Grid(0.0, 60.0, 2.0, (30, 20))
    db, everywhere = rng.normal(-99, 4, grid.shape), np.ones(grid.shape, bool)
    xy = rng.uniform([-10, 0], [40, 60], (40, 2))
    evidence = gather(xy, np.where(xy[:, 1] < 30, -110.0, -90.0), np.zeros(40, int), 0.01)
    holes = find_holes(Map(grid, db, 0 * db + 3, everywhere, ~everywhere, everywhere), -100.0, db < -100, evidence)
    shapes = polygons(holes, grid, None, None)
    assert shapely.is_valid(shapes).all() and (np.diff(holes.area_m2) <= 0).all()
    np.testing.assert_allclose(shapely.area(shapes), holes.area_m2)
    assert shapely.contains_xy(shapes, *holes.xy.T).all() and ((holes.rank > 0) == (db < -100)).all()
    for index, shape in enumerate(shapes):
        assert holes.depth_db[index] == pytest.approx(-100 - db[holes.rank == index + 1].min())
        assert holes.failed[index] == shapely.contains_xy(shape, *xy[xy[:, 1] < 30].T).sum()
    assert (holes.probability > 0.5).all()


def test_a_hole_past_the_last_reading_is_the_models_alone(town, save):
    rows = town.rows[town.rows.rsrp > -97]
    summary = rme_jax.predict_survey(save(rows), threshold_db=-97).summary
    assert summary["holes"] and {hole["evidence"] for hole in summary["holes"]} == {"model"}


def test_overlap_counts_the_servers_within_6_db(district):
    apart_db = np.abs(np.diff(district.levels(district.xy), axis=0))[0]
    counted = sample(district.out / "overlap.tif", district.xy)
    assert (counted[apart_db < 4] == 2).mean() > 0.95 and (counted[apart_db > 8] == 1).mean() > 0.95


def test_google_earth_gets_the_map_in_its_place_and_names_as_text(district):
    with zipfile.ZipFile(district.out / "coverage.kmz") as archive:
        document = ElementTree.fromstring(archive.read(archive.namelist()[0]))
        overlay = document.find(".//GroundOverlay", KML)
        image = Image.open(io.BytesIO(archive.read(overlay.findtext("Icon/href", namespaces=KML))))
    box = {side.tag.partition("}")[2]: float(side.text) for side in overlay.find("LatLonBox", KML)}

    def colour(xy):
        longitude, latitude = convert(xy[None], PLANE, WGS84)[0]
        right = (longitude - box["west"]) / (box["east"] - box["west"])
        down = (box["north"] - latitude) / (box["north"] - box["south"])
        return to_hex(np.array(image.getpixel((int(right * image.width), int(down * image.height)))) / 255)

    assert (colour(district.dip), colour(district.masts[0])) == ("#d7301f", "#2a78b5")
    names = [name.text for name in document.iterfind(".//Placemark/name", KML)]
    assert {"Hole 1", district.names[0]} <= set(names)
    assert not any("alert" in text.text for text in document.iterfind(".//description", KML))


def test_each_raster_has_a_style_whose_classes_are_those_of_the_report(district):
    assert all(path.with_suffix(".qml").exists() for path in district.out.rglob("*.tif"))

    def label(stem, value):
        items = ElementTree.parse(district.out / f"{stem}.qml").iterfind(".//colorrampshader/item")
        return next(item.get("label") for item in items if value <= float(item.get("value")))

    assert (label("signal", -100.0), label("signal", -100.01)) == ("-100 to -95", "-105 to -100")
    assert label("coverage", sample(district.out / "coverage.tif", district.dip[None])[0]) == "fail: below -110"
    assert label("best_server", sample(district.out / "best_server.tif", district.masts)[0]).endswith(district.names[0])


@pytest.mark.parametrize(
    ("columns", "quantity", "threshold_db"),
    [
        ({"rsrp": 0}, "RSRP", -100),
        ({"rssi": 0, "bssid": "02:00:00:00:00:01"}, "Wi-Fi RSSI", -67),
        ({"dbm": 0, "mhz": 5180}, "Wi-Fi RSSI", -67),
        ({"rssi": 0, "gateway id": "a"}, "LoRa RSSI", -120),
        ({"rssi": 0, "SF": 7}, "LoRa RSSI", -120),
        ({"rssi": 0, "beacon": "a", "mhz": 2402}, "Bluetooth RSSI", -85),
        ({"rssi": 0, "tech": "LTE"}, "RSSI", -75),
        ({"dbm": 0, "pci": 3, "mhz": 2450}, "Signal", -100),
        ({"snr": 100}, "SNR", None),
    ],
    ids=str,
)
def test_the_threshold_suits_the_quantity(town, save, tmp_path, columns, quantity, threshold_db):
    (level, offset), *others = columns.items()
    rows = town.in_degrees(town.xy[:7], **{level: town.rows.rsrp[:7] + offset}, **dict(others))
    summary = rme_jax.predict_survey(save(rows), out=tmp_path / "out" if threshold_db is None else None).summary
    assert (summary["quantity"], summary["threshold_db"]) == (quantity, threshold_db)
    assert summary["unit"] == ("dB" if threshold_db is None else "dBm")


@pytest.mark.parametrize("away_m", [400, 3000, 9000])
def test_one_stray_fix_changes_nothing(town, save, away_m):
    stray = town.in_degrees(town.xy[:1] + away_m, rsrp=-70)
    clean, dirty = (rme_jax.predict_survey(save(rows)) for rows in (town.rows, pd.concat([stray, town.rows])))
    np.testing.assert_array_equal(dirty.coverage.map.db, clean.coverage.map.db)
    assert dirty.summary["rows"]["dropped"] == {"stray position far from the rest": 1}


def test_a_lone_fix_that_is_kept_does_not_stretch_the_picture(town, district, save):
    rows = pd.concat([district.rows, town.in_degrees(district.xy[:1] + 700, rsrp=-70)])
    coverage = rme_jax.predict_survey(save(rows), suggest=0).coverage
    west, _, east, _ = frame_of(coverage)
    assert coverage.map.grid.bounds[2] > east + 250 and east - west < 1.5 * np.ptp(district.xy[:, 0])
