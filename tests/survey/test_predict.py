import io
import json
import re
import resource
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import rasterio.warp
from PIL import Image

import rme_jax
from rme_jax.cli.main import main
from rme_jax.errors import InputError
from rme_jax.survey.simulated import FILES, write_drive_test


def read_at(path, rows):
    """A GeoTIFF's bands at these latitudes and longitudes, by GDAL's own reckoning."""
    with rasterio.open(path) as raster:
        xy = rasterio.warp.transform("EPSG:4326", raster.crs, rows.longitude.tolist(), rows.latitude.tolist())
        return np.array(list(raster.sample(zip(*xy, strict=True))))


@pytest.fixture
def two_cells(town):
    """Two masts at opposite corners, and the first one's id again 3 km away."""
    other, far = town.origin + np.array([95.0, 5.0]), town.xy[:12] + 3000
    return pd.concat(
        [
            town.rows.assign(pci="<script>alert(1)</script>"),
            town.in_degrees(town.xy, rsrp=town.level(town.xy, other), pci="../x $^$ 基地"),
            town.in_degrees(far, rsrp=-120.0, pci="<script>alert(1)</script>"),
        ]
    )


def test_the_command_writes_a_map_that_lands_in_the_right_place(town, save, houses_path, tmp_path, capsys):
    out = tmp_path / "out"
    points = pd.concat([town.rows[:3].assign(note="=1+1"), pd.DataFrame({"note": ["no position"]})]).drop(
        columns="rsrp"
    )
    flags = [f"--buildings={houses_path}", f"--out={out}", f"--at={save(points, 'where.csv', sep=';')}"]
    main(["predict", str(save(town.rows)), *flags, "--model=kriging", "--suggest=4", "--threshold_db=-95"])
    assert "60 read" in capsys.readouterr().out
    assert {path.name for path in out.iterdir()} == {
        *("signal.tif", "coverage.png", "report.html", "summary.json", "next.csv", "points.csv"),
        *("signal.qml", "coverage.tif", "coverage.qml", "holes.geojson", "coverage.kmz"),
    }
    db, std_db = read_at(out / "signal.tif", town.rows).T
    assert np.abs(db - town.rows.rsrp).mean() < 0.4 and (std_db > 0).all()
    assert np.isnan(read_at(out / "signal.tif", town.in_degrees(town.origin + np.array([[60.0, 24.0]])))).all()
    with Image.open(out / "coverage.png") as picture:
        assert picture.width > 1000

    suggested = pd.read_csv(out / "next.csv")
    np.testing.assert_allclose(read_at(out / "signal.tif", suggested)[:, 0], suggested.predicted_db, atol=0.06)
    assert len(suggested) == 4
    predicted = pd.read_csv(out / "points.csv", sep=";")
    np.testing.assert_allclose(predicted.predicted_db, [*town.rows.rsrp[:3], np.nan], atol=0.5)
    assert predicted.note[0] == "'=1+1"
    assert 0.2 < json.loads((out / "summary.json").read_text())["share_above"] < 0.7


def test_radio_cells_get_their_own_maps_and_names_stay_text(town, save, two_cells, tmp_path):
    out = tmp_path / "deep" / "out"
    result = rme_jax.predict_survey(save(two_cells), out=out, cell_m=4)
    files = ["001-x.tif", "002-script-alert-1-script-site-1.tif", "003-script-alert-1-script-site-2.tif"]
    assert sorted(path.name for path in tmp_path.rglob("0*.tif")) == files
    own = np.stack([read_at(out / "cells" / name, town.rows)[:, 0] for name in files[:2]])
    assert np.abs(own[1] - town.rows.rsrp).max() < 3
    np.testing.assert_allclose(read_at(out / "signal.tif", town.rows)[:, 0], own.max(axis=0), atol=2)
    assert np.mean(read_at(out / "best_server.tif", town.rows)[:, 0] == own.argmax(axis=0) + 1) > 0.95
    mast = town.in_degrees(town.mast[None]).iloc[0].to_dict()
    assert result.summary["sites"][1]["transmitter"] == pytest.approx(mast, abs=5e-5)

    tags, text, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append((tag, attributes)), text.append
    parser.feed((out / "report.html").read_text(encoding="utf-8"))
    assert "<script>alert(1)</script>, site 2" in text and "alert(1)" not in text
    links = [value for _, attributes in tags for key, value in attributes if key in ("src", "href")]
    assert all(re.match("data:|#", link) for link in links) and len(links) > 1


def test_points_are_answered_by_their_own_cell_or_by_the_best(town, save, two_cells):
    survey, places = save(two_cells), town.in_degrees(np.array([town.mast, town.xy[0] + 3000, town.mast + 9000]))
    best = rme_jax.predict_survey(survey, at=save(places, "at.csv"), model="kriging").points
    assert best.predicted_db[0] > -85 and abs(best.predicted_db[1] + 120) < 1 and best.std_db[2] > 10
    assert best.best_server[0] == two_cells.pci.iloc[0]
    named = places.assign(PCI=[two_cells.pci.iloc[60], two_cells.pci.iloc[0], "unknown"])
    own = rme_jax.predict_survey(survey, at=save(named, "at.csv"), model="kriging").points
    np.testing.assert_allclose(own.predicted_db, [-104.4, -120, np.nan], atol=1.5)
    with pytest.raises(InputError, match="swapped"):
        rme_jax.predict_survey(survey, at=save(places.set_axis(["longitude", "latitude"], axis=1), "at.csv"))


def test_x_and_y_take_the_system_that_is_named(town, save):
    rows = pd.DataFrame({"easting": town.xy[:, 0], "northing": town.xy[:, 1], "dbm": town.rows.rsrp})
    result = rme_jax.predict_survey(save(rows), at=save(town.rows[:1], "at.csv"), crs="EPSG:32631", model="kriging")
    assert result.points.predicted_db[0] == pytest.approx(town.rows.rsrp[0], abs=0.5)
    assert {"x", "y", "latitude", "longitude"} <= set(result.summary["next"][0])
    with pytest.raises(InputError, match="as the survey does"):
        rme_jax.predict_survey(save(rows), at=save(town.rows[:1], "at.csv"), model="kriging")


def test_a_known_transmitter_reaches_the_model(town, save, fitting):
    mast = town.in_degrees(town.mast[None]).iloc[0]
    result = rme_jax.predict_survey(save(town.rows), model=fitting, transmitter=(mast.latitude, mast.longitude))
    assert fitting.calls and all(call.transmitter is not None for call in fitting.calls)
    assert len({call.sampled.shape for call in fitting.calls}) == 1
    assert result.summary["validation"]["model_rmse_db"] < 1
    with pytest.raises(InputError, match="latitude,longitude"):
        rme_jax.predict_survey(save(town.rows), model=fitting, transmitter=(mast.longitude, mast.latitude))


def test_only_what_an_earlier_run_recorded_is_replaced_or_removed(town, save, two_cells, tmp_path):
    out, survey = tmp_path / "out", save(town.rows[:5], "few.csv")
    rme_jax.predict_survey(save(two_cells), out=out, cell_m=8, max_maps=1)
    mine = [out / name for name in ("points.csv", "cells/101-photo.tif")]
    (out / ".partial-killed").mkdir()
    for path in mine:
        path.write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["predict", str(survey), f"--out={out}"])
    rme_jax.predict_survey(survey, out=out, overwrite=True)
    assert list((out / "cells").iterdir()) == mine[1:] and not (out / "best_server.tif").exists()
    assert not list(out.glob(".partial-*")) and "too few readings" in (out / "report.html").read_text(encoding="utf-8")
    with pytest.raises(InputError, match=r"points\.csv is not a result"):
        rme_jax.predict_survey(survey, out=out, at=survey, overwrite=True)
    with pytest.raises(InputError, match="is an input"):
        rme_jax.predict_survey(survey, out=out, at=out / "next.csv", overwrite=True)
    (out / "report.html").write_text("edited")
    with pytest.raises(InputError, match="has been changed"):
        rme_jax.predict_survey(survey, out=out, overwrite=True)
    assert [path.read_text() for path in mine] == ["mine", "mine"]


def test_a_folder_of_the_first_release_can_be_overwritten(town, save, tmp_path):
    out = tmp_path / "out"
    (out / "cells").mkdir(parents=True)
    (out / "summary.json").write_text(
        json.dumps({"next": [], "sites": [{"number": 1, "name": "A"}, {"number": 2, "name": "B"}]})
    )
    for name in ("signal.tif", "cells/001-A.tif", "cells/101-photo.tif", "points.csv"):
        (out / name).write_text("earlier")
    rme_jax.predict_survey(save(town.rows[:5]), out=out, overwrite=True)
    assert sorted(path.name for path in out.rglob("*.*") if path.read_bytes() == b"earlier") == [
        "101-photo.tif",
        "points.csv",
    ]


def test_a_full_disk_is_an_error_that_leaves_the_earlier_results(town, save, tmp_path):
    out, survey = tmp_path / "out", save(town.rows)
    rme_jax.predict_survey(survey, out=out)
    before, limits = {path: path.read_bytes() for path in out.iterdir()}, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before[out / "signal.tif"]) - 100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            rme_jax.predict_survey(survey, out=out, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_a_name_that_the_terminal_cannot_encode_is_escaped(town, save, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    main(["predict", str(save(town.rows[:5].assign(cell="基\x1b"))), f"--out={tmp_path / 'out'}"])
    assert b"radio cell \\u57fa?" in terminal.buffer.getvalue()


def test_points_alone_draw_no_map_and_agree_with_the_map(town, save):
    result = rme_jax.predict_survey(save(town.rows[:40]), at=save(town.rows[40:], "at.csv"))
    assert not {"map", "summary"} & {*vars(result), *vars(result.coverage)}
    drawn = result.coverage.map
    np.testing.assert_allclose(drawn.db[drawn.grid.cells(town.xy[40:])], result.points.predicted_db, atol=0.5)


def test_each_floor_has_its_own_files_and_answers_its_own_points(town, save, tmp_path):
    floors = pd.concat([town.rows.assign(floor="G"), town.rows[:50].assign(floor="1", rsrp=town.rows.rsrp - 30)])
    points = save(town.rows[:2].assign(floor=["1", "g"]), "at.csv")
    result = rme_jax.predict_survey(save(floors), out=tmp_path / "out", at=points)
    np.testing.assert_allclose(result.points.predicted_db, town.rows.rsrp[:2] - [30, 0], atol=1)
    upstairs = read_at(tmp_path / "out/layers/02-floor-1/signal.tif", town.rows[:50])[:, 0]
    np.testing.assert_allclose(upstairs, town.rows.rsrp[:50] - 30, atol=1.5)


def test_a_survey_that_is_all_indoors_is_an_error(town, save, houses_path):
    xy = town.origin + np.random.default_rng(0).uniform([56, 22], [64, 26], (20, 2))
    with pytest.raises(InputError, match="buildings cover the whole survey"):
        rme_jax.predict_survey(save(town.in_degrees(xy, rsrp=town.level(xy))), houses_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cell_m": 0.02}, "the limit is 2,048"),
        ({"cell_m": -1}, "--cell_m"),
        ({"suggest": -1}, "--suggest"),
        ({"crs": "nonsense"}, "--crs"),
        ({"by": "sector"}, "no column called 'sector'"),
    ],
)
def test_bad_options_are_named(town, save, options, message):
    with pytest.raises(InputError, match=message):
        rme_jax.predict_survey(save(town.rows), model="kriging", **options)


def test_a_simulated_drive_test_is_mapped_back_to_its_truth(make_maps, tmp_path):
    maps = make_maps(count=2, shape=(30, 30))
    write_drive_test(tmp_path, maps)
    survey, buildings, truth = (tmp_path / name for name in FILES)
    result = rme_jax.predict_survey(survey, buildings, at=truth, model="kriging", cell_m=4)
    errors = result.points.predicted_db - result.points.true_db.astype(float)
    assert np.sqrt(np.mean(errors**2)) < 3.5
    assert result.summary["devices"][1]["offset_db"] == pytest.approx(-4, abs=1.2)
    assert result.coverage.map.building.sum() == maps.building[0].sum()


def test_the_default_model_finds_the_mast_and_beats_kriging(town, save):
    result = rme_jax.predict_survey(save(town.rows[:30]), at=save(town.rows[30:], "at.csv"), cell_m=4)
    assert result.summary["model"] == "pretrained"
    assert np.linalg.norm(result.coverage.sites[0].fit.field.transmitter - town.mast) < 10
    assert result.summary["validation"]["rmse_db"] < 0.8 * result.summary["validation"]["kriging_rmse_db"]
    assert np.abs(result.points.predicted_db - town.rows.rsrp[30:].to_numpy()).mean() < 1


def test_the_pretrained_network_joins_in_on_a_street_map(tmp_path):
    with np.load(Path(__file__).parents[1] / "stored/1/street.npz") as maps:
        db, building = maps["db"][1], maps["building"][1]
    Image.fromarray(building).save(tmp_path / "mask.png")
    cells = np.random.default_rng(0).permutation(np.argwhere(~building & np.isfinite(db)))
    rows = pd.DataFrame({"x": 4 * cells[:, 1] + 2, "y": 4 * (len(db) - cells[:, 0]) - 2, "dbm": db[tuple(cells.T)]})
    rows[:60].to_csv(tmp_path / "survey.csv", index=False)
    rows[60:].to_csv(tmp_path / "at.csv", index=False)
    errors = [
        rme_jax.predict_survey(tmp_path / "survey.csv", mask, at=tmp_path / "at.csv", pixel_m=4).points.predicted_db
        - rows.dbm[60:].to_numpy()
        for mask in (tmp_path / "mask.png", None)
    ]
    assert errors[0].std() < 0.75 * errors[1].std()


def test_points_name_their_network_as_the_survey_does(town, save):
    rows = pd.concat(
        [town.rows.assign(mcc=262, mnc=1, pci=5), town.rows.assign(mcc=262, mnc=2, pci=5, rsrp=town.rows.rsrp - 20)]
    )
    points = save(town.rows[:2].assign(mcc=262, mnc=["02", "1"], address="1 High St", cell=5), "at.csv")
    np.testing.assert_allclose(
        rme_jax.predict_survey(save(rows), at=points).points.predicted_db, town.rows.rsrp[:2] - [20, 0], atol=1
    )
