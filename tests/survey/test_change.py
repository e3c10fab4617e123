import json
import shutil

import numpy as np
import pandas as pd
import pytest
import rasterio

import rme_jax
from rme_jax.cli.main import main
from rme_jax.errors import InputError


@pytest.fixture
def survey(town, district):
    """A new drive through the district, with fading, on which `raised(xy)` dB are added."""

    def survey(seed, raised=lambda xy: 0, **columns):
        rng = np.random.default_rng(seed)
        xy = district.xy + rng.normal(0, 2, district.xy.shape)
        return town.in_degrees(xy, rsrp=(district.best(xy) + raised(xy) + rng.normal(0, 3, len(xy))).round(), **columns)

    return survey


def compared(save, tmp_path, before, after, **options):
    rme_jax.predict_survey(save(before), out=tmp_path / "before", suggest=0, cell_m=8)
    return rme_jax.predict_survey(save(after), against=tmp_path / "before", suggest=0, **options).summary["change"]


@pytest.mark.parametrize("seed", range(3))
def test_a_survey_split_at_random_shows_no_change(save, tmp_path, survey, seed):
    rows = pd.concat([survey(seed), survey(seed + 10)]).sample(frac=1, random_state=seed)
    change = compared(save, tmp_path, rows[::2], rows[1::2])
    assert change["share_changed"] <= 0.05 and change["area_km2"] > 0.15


def test_a_hole_that_moved_has_closed_and_opened(town, district, save, tmp_path, survey, capsys):
    there = town.origin + np.array([100.0, 90.0])

    def moved(xy):
        return 45 * np.subtract(*(np.exp(-((xy - dip) ** 2).sum(axis=1) / 50**2) for dip in (district.dip, there)))

    out = tmp_path / "after"
    main(["predict", str(save(survey(0, moved))), f"--against={district.out}", f"--out={out}"])
    assert "holes closed: 1, opened: 1" in capsys.readouterr().out
    with rasterio.open(out / "change.tif") as raster:
        db, _, beyond = np.array(list(raster.sample([district.dip, there, district.masts[1]]))).T
    assert db[0] > 30 and db[1] < -30 and beyond.tolist() == [1, -1, 0]
    features = json.loads((out / "changed_holes.geojson").read_text())["features"]
    assert [feature["properties"]["change"] for feature in features] == ["closed", "opened"]
    assert features[0]["properties"]["area_m2"] == pytest.approx(district.dip_m2, rel=0.25)
    assert [feature["properties"]["evidence"] for feature in features] == [None, "readings"]


def test_a_hole_whose_rim_moved_has_not_closed(town, save, tmp_path):
    xy = town.origin + np.mgrid[0:400:16, 0:400:16].reshape(2, -1).T

    def with_hole(east_m):
        x, y = (xy - town.origin).T
        return town.in_degrees(xy, rsrp=np.where((x > 70) & (x < east_m) & (abs(y - 200) < 100), -115, -85) + x % 3)

    change = compared(save, tmp_path, with_hole(310), with_hole(280))
    assert change["share_better"] > 0 and (change["closed_count"], change["opened_count"]) == (0, 0)


def test_a_small_change_shows_if_it_is_wide(save, tmp_path, survey):
    change = compared(save, tmp_path, survey(0), survey(1, lambda xy: -5))
    assert (
        change["share_worse"] > 0.7 and change["share_better"] == 0 and change["median_db"] == pytest.approx(-5, abs=1)
    )


def test_another_reference_phone_is_no_change(save, tmp_path, survey):
    before = pd.concat([survey(0, phone="A"), survey(1, lambda xy: -10, phone="B")[:200]])
    change = compared(save, tmp_path, before, survey(2, lambda xy: -10, phone="b"))
    assert change["phone_db"] == pytest.approx(-10, abs=1.5) and change["share_changed"] <= 0.05


def test_phones_that_never_met_may_differ(save, tmp_path, survey):
    change = compared(save, tmp_path, survey(0, phone="A"), survey(1, lambda xy: 5, phone="B"))
    assert change["phone_db"] is None and change["share_changed"] <= 0.05


def test_each_network_is_compared_with_itself(town, save, tmp_path):
    def both(first, second):
        return pd.concat([town.rows.assign(operator=first), town.rows[:50].assign(operator=second)]).assign(
            rsrp=lambda rows: rows.rsrp - 20 * (rows.operator == "Beta")
        )

    assert abs(compared(save, tmp_path, both("Alpha", "Beta"), both("Beta", "Alpha"))["median_db"]) < 1


def test_a_network_that_has_vanished_is_named(town, save, tmp_path, capsys):
    alpha, beta = town.rows.assign(operator="Alpha"), town.rows[:50].assign(operator="Beta")
    rme_jax.predict_survey(save(pd.concat([alpha, beta])), out=tmp_path / "before", suggest=0, cell_m=8)
    main(["predict", str(save(alpha)), f"--against={tmp_path / 'before'}", f"--out={tmp_path / 'now'}", "--suggest=0"])
    for text in (capsys.readouterr().out, (tmp_path / "now" / "report.html").read_text()):
        assert "no area in common: Beta" in text


def test_what_cannot_be_compared_is_refused(town, district, save, tmp_path):
    def refused(message, rows=town.rows, **options):
        with pytest.raises(InputError, match=message):
            rme_jax.predict_survey(save(rows), **{"against": earlier} | options)

    earlier = shutil.copytree(district.out, tmp_path / "earlier")
    refused("no summary.json", against=tmp_path)
    refused("is an input", out=earlier, overwrite=True)
    refused("no surveyed area in common", town.in_degrees(town.xy + 5000, rsrp=town.rows.rsrp))
    refused("no network, floor and quantity", town.rows.rename(columns={"rsrp": "rssi"}).assign(bssid="a"))
    refused("different quantities", town.rows.rename(columns={"rsrp": "rssi"}))
    refused("only one has a place on Earth", pd.DataFrame({"x": town.xy[:, 0], "y": town.xy[:, 1], "rsrp": -90}))
    (earlier / "signal.tif").write_text("damaged")
    refused("signal.tif cannot be read")
    (earlier / "summary.json").write_text(json.dumps({"sites": [], "layers": [{"folder": ""}]}))
    refused("older version")
    (earlier / "summary.json").write_text("[1")
    refused("is not as `rme predict` left it")
