"""A made-up site of two buildings with two floors each, whose levels follow a log-distance law."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import rme_jax
from rme_jax.cli.main import main
from rme_jax.errors import InputError
from rme_jax.survey.positioning import floors, radio_maps
from rme_jax.survey.positioning.locator import Locator
from rme_jax.survey.positioning.scans import read_scans, read_survey
from rme_jax.survey.read.flags import Flags

POINTS = [f"AP{index:02}" for index in range(24)]


def scans_at(count, seed, offset_db=0.0):
    site, rng = np.random.default_rng(0), np.random.default_rng(seed)
    points = np.column_stack([site.uniform(0, 30, (24, 2)), np.arange(24) % 2])
    points[12:, 0] += 80
    building, floor = rng.integers(0, 2, (2, count))
    xy = rng.uniform(0, 30, (count, 2)).round(2) + np.outer(building, [80, 0])
    distance = np.linalg.norm(xy[:, None] - points[:, :2], axis=-1) + 2
    db = -30 - 35 * np.log10(distance) - 14 * (floor[:, None] != points[:, 2]) + rng.normal(offset_db, 2, (count, 24))
    levels = pd.DataFrame(np.where(db > -92, db.round(), np.nan), columns=POINTS)
    return levels.assign(X=xy[:, 0], Y=xy[:, 1], Building=np.array(["Lab", "=Hall"])[building], Floor=floor)


def saved(folder, frame, name="scans.csv", **form):
    frame.to_csv(folder / name, index=False, **form)
    return folder / name


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(floors, "STEPS", 100)
        yield


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    main(["locate", str(saved(folder, scans_at(600, seed=1))), f"--save={folder / 'fit.npz'}"])
    return folder / "fit.npz"


def test_scans_of_another_phone_are_placed(fit, tmp_path):
    truth = scans_at(200, seed=2, offset_db=-4)
    placed = rme_jax.locate(fit, saved(tmp_path, truth[POINTS])).table
    error = np.hypot(placed.x - truth.X, placed.y - truth.Y)
    assert (placed.building == truth.Building).all()
    assert np.mean(placed.floor == truth.Floor.astype(str)) > 0.97
    assert error.mean() < 3
    assert np.mean(error < placed.radius_m) > 0.85
    assert placed.radius_m.median() < 10


def test_the_network_alone_knows_the_floor(fit):
    locator, truth = Locator.load(fit), scans_at(100, seed=2)
    odds = floors.floor_log_odds(locator.network, truth[POINTS].to_numpy() - locator.weakest_db, locator.floors)
    assert np.mean(locator.floors[odds.argmax(axis=1)] == truth[["Building", "Floor"]].to_numpy(str)) > 0.95


def test_the_command_keeps_own_columns_and_reports_strangers(fit, tmp_path, capsys):
    scans = scans_at(3, seed=3).drop(columns=["AP00", "X", "Y", "Building"]).assign(new=-50, id=["007", "=1+1", "c"])
    scans.loc[2, POINTS[1:]] = np.nan
    main(["locate", str(fit), f"--scans={saved(tmp_path, scans)}", f"--out={tmp_path / 'out.csv'}"])
    out = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert list(out.columns[:6]) == ["given_Floor", "id", "building", "floor", "x", "y"]
    assert list(out.id) == ["007", "'=1+1", "c"]
    assert list(out.x.isna()) == list(out.building.isna()) == [False, False, True]
    printed = capsys.readouterr().out
    for note in ["placed 2 of 3", "not in the survey, and ignored: 1", "counted as not heard: 1"]:
        assert note in printed


@pytest.mark.parametrize("filler", [100, 0, -110, -200, "-"])
def test_every_way_to_write_not_heard_gives_the_same(fit, tmp_path, filler):
    frame = scans_at(40, seed=4)
    clean, other = saved(tmp_path, frame), saved(tmp_path, frame.iloc[:, ::-1], "other.csv", na_rep=str(filler))
    first, second = (read_survey([path], Flags()) for path in (clean, other))
    np.testing.assert_array_equal(first.db, second.db)
    first, second = (rme_jax.locate(fit, path).table[["floor", "x", "y"]] for path in (clean, other))
    pd.testing.assert_frame_equal(first, second)


def test_degrees_row_order_and_repeats_do_not_move_a_place(tmp_path):
    survey = scans_at(600, seed=1).query("Building == 'Lab' and Floor == 0").drop(columns=["Building", "Floor"])
    scans = saved(tmp_path, survey[POINTS].head(20))
    metres = rme_jax.locate(saved(tmp_path, survey, "m.csv"), scans).table
    again = rme_jax.locate(saved(tmp_path, pd.concat([survey[::-1], survey[:50]]), "again.csv"), scans).table
    pd.testing.assert_frame_equal(metres, again)
    survey = survey.assign(lon=10 + survey.pop("X") / 55_800, lat=60 + survey.pop("Y") / 111_412)
    degrees = rme_jax.locate(saved(tmp_path, survey, "deg.csv"), scans).table
    assert np.hypot((degrees.x - 10) * 55_800 - metres.x, (degrees.y - 60) * 111_412 - metres.y).mean() < 0.7
    np.testing.assert_allclose(degrees.radius_m.mean(), metres.radius_m.mean(), rtol=0.15)


def test_a_room_in_metres_is_not_degrees_but_shops_in_two_towns_are(tmp_path):
    room = scans_at(10, seed=5).rename(columns={"X": "longitude", "Y": "latitude"})
    assert not read_survey([saved(tmp_path, room)], Flags()).degrees
    shops = room.assign(
        longitude=10 + 2 * (room.longitude > 20) + room.longitude / 1e5, latitude=50 + room.latitude / 1e5
    )
    assert read_survey([saved(tmp_path, shops)], Flags()).degrees


def test_degrees_are_known_under_any_name_and_swapped_ones_can_be_mended(tmp_path):
    frame = scans_at(10, seed=5)
    frame = frame.assign(X=139.7 + frame.X / 1e5, Y=35.7 + frame.Y / 1e5)
    assert read_survey([saved(tmp_path, frame)], Flags()).degrees
    swapped = saved(tmp_path, frame.rename(columns={"X": "lat", "Y": "lon"}))
    with pytest.raises(InputError, match="--y=lon --x=lat"):
        read_survey([swapped], Flags())
    np.testing.assert_allclose(read_survey([swapped], Flags(x="lat", y="lon")).xy, frame[["X", "Y"]])


@pytest.mark.parametrize(
    "table", ["b11-1,b1-11,B2_1\n-60,-70,-80", "scan,mac,rssi\n1,b11-1,-60\n1,b1-11,-70\n1,B2_1,-80"]
)
def test_beacons_that_differ_only_in_punctuation_stay_apart(tmp_path, table):
    (tmp_path / "scans.csv").write_text(table)
    scans = read_scans(tmp_path / "scans.csv", ["b1-11", "b11-1", "b2-1"], -140.0, Flags())
    assert scans.db.tolist() == [[-70, -60, -80]]


def test_survey_rows_are_left_out_with_a_reason(tmp_path):
    frame = scans_at(10, seed=5)
    frame.loc[0, "X"], frame.loc[1, "Floor"], frame.loc[2, POINTS] = np.nan, np.nan, np.nan
    survey = read_survey(
        [saved(tmp_path, frame.assign(user=3, time=1.3e9, lat=36.0, lon=-78.9 + frame.Y / 1e5))], Flags()
    )
    assert survey.dropped == {"no position": 1, "no building or floor": 1, "nothing heard": 1}
    assert set(survey.floor[:, 1]) == {"0", "1"}  # pandas wrote 0.0 and 1.0
    assert set(survey.access_points) <= set(POINTS)


@pytest.mark.parametrize("places", [1, 2, 5000])
def test_maps_of_any_number_of_places_stay_bounded(places):
    xy_m = np.random.default_rng(0).uniform(0, 200, (places, 2))
    maps = radio_maps.fit_maps(xy_m, np.full((places, 2), 30.0))
    assert 0 < len(maps.xy_m) < 9 * radio_maps.MAX_PLACES
    np.testing.assert_allclose(maps.strength, 28, atol=1)  # shrunk a little towards faint


def test_bad_input_names_the_cause_and_loses_nothing(fit, tmp_path):
    frame = scans_at(5, seed=6)
    scans = saved(tmp_path, frame)
    np.savez(tmp_path / "newer.npz", locator_version=99)
    dataclasses.replace(Locator.load(fit), maps=()).save(tmp_path / "cut.npz")
    cases = {
        "no position found": (saved(tmp_path, frame.drop(columns="X"), "a.csv"), scans),
        "needs at least 2": (saved(tmp_path, frame[["X", "Y"]].assign(AP01=-70), "b.csv"), scans),
        "no column or row for any of the survey's": (fit, saved(tmp_path, frame[["X", "Y"]], "c.csv")),
        "line 2: 'loud'": (fit, saved(tmp_path, frame.assign(AP03="loud"), "d.csv")),
        "exists": (fit, scans, tmp_path / "a.csv"),
        "this command's files": (fit, scans, scans),
        "format version 99": (tmp_path / "newer.npz", scans),
        "or not a fit kept by": (tmp_path / "cut.npz", scans),
    }
    for cause, arguments in cases.items():
        with pytest.raises(InputError, match=cause):
            rme_jax.locate(*arguments)
    with pytest.raises(InputError, match="--unit must be"):
        rme_jax.locate(fit, scans, unit="watts")
    assert len(pd.read_csv(scans)) == len(pd.read_csv(tmp_path / "a.csv")) == 5


def test_a_row_for_each_access_point_gives_the_same(fit, tmp_path):
    wide = scans_at(30, seed=7)
    long = wide.assign(scan=range(30)).melt(
        ["scan", "X", "Y", "Building", "Floor"], var_name="BSSID", value_name="RSSI"
    )
    long = long.dropna().sort_values("scan")
    for frame in (long, long.drop(columns="scan")):
        first, second = (read_survey([saved(tmp_path, table)], Flags()) for table in (wide, frame))
        for field in ("access_points", "db", "xy", "floor"):
            np.testing.assert_array_equal(getattr(first, field), getattr(second, field))
    first, second = (
        rme_jax.locate(fit, saved(tmp_path, table)).table for table in (wide, long[["scan", "BSSID", "RSSI"]])
    )
    pd.testing.assert_frame_equal(first.iloc[:, -7:], second.iloc[:, 1:])
    with pytest.raises(InputError, match="add a column 'scan'"):
        rme_jax.locate(fit, saved(tmp_path, long[["BSSID", "RSSI"]]))


def test_in_a_small_room_the_radius_is_small(tmp_path):
    survey, scans = (
        scans_at(count, seed).query("Building == 'Lab' and Floor == 0") for count, seed in [(1600, 1), (300, 2)]
    )
    survey = survey.assign(X=survey.X / 5, Y=survey.Y / 5)
    placed = rme_jax.locate(saved(tmp_path, survey, "room.csv"), saved(tmp_path, scans[POINTS])).table
    error = np.hypot(placed.x - scans.X.to_numpy() / 5, placed.y - scans.Y.to_numpy() / 5)
    assert np.mean(error < placed.radius_m) > 0.85 and placed.radius_m.median() < 2
