"""Floor plans, and Wi-Fi networks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageOps

import rme_jax
from rme_jax.errors import InputError

EXPORT = Path(__file__).parent / "exports/floor-plan"
CORNERS = [(100, 100), (500, 100), (500, 250), (300, 250), (300, 400), (100, 400)]  # an L of 40 by 30 m, at 0.1 m


def drawing(fill=None):
    image = Image.new("RGB", (600, 500), "white")
    pen = ImageDraw.Draw(image)
    pen.polygon(CORNERS, fill, "black", width=3)
    pen.line((300, 100, 300, 230), "black", 3)
    pen.rectangle((150, 395, 165, 405), "white")  # the entrance
    pen.text((130, 150), "Meeting room", "black")
    pen.text((330, 440), "Second floor, scale 1:100", "black", font_size=18)
    pen.line((100, 60, 500, 60), "black")  # a dimension line
    return image


def framed(image):
    ImageDraw.Draw(image).rectangle((5, 5, 594, 494), outline="black", width=2)
    return image


def annotated(image):
    """Dimension lines that start at the walls, and a title close to one."""
    pen = ImageDraw.Draw(image)
    pen.line([(500, 250), (540, 250), (540, 430), (300, 430), (300, 400)], "black")
    pen.text((120, 72), "GROUND FLOOR WEST", "black", font_size=16)
    return image


def gridded(image):
    pen = ImageDraw.Draw(image)
    for at in range(20, 600, 60):
        pen.line((at, 0, at, 500), "grey")
        pen.line((0, at, 600, at), "grey")
    return image


def shaded(image):
    """As a photocopier leaves it: darker towards one side, and grainy."""
    grey = np.asarray(image.convert("L")) * np.linspace(0.95, 0.65, image.width)
    return Image.fromarray((grey + np.random.default_rng(0).normal(0, 6, grey.shape)).clip(0, 255).astype(np.uint8))


def transparent(image):
    return Image.merge("LA", [Image.new("L", image.size), ImageOps.invert(image.convert("L"))])


@pytest.fixture(scope="module")
def walk():
    xy = np.random.default_rng(0).uniform([11, 11], [49, 39], (90, 2)).round(1)
    xy = xy[(xy[:, 0] < 29) | (xy[:, 1] > 26)]
    return pd.DataFrame(
        {"x": xy[:, 0], "y": xy[:, 1], "rssi": (-35 - 25 * np.log10(1 + np.hypot(*(xy - 15).T))).round()}
    )


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (drawing(), "plan.png"),
        (drawing("lightblue"), "plan.jpg"),
        (framed(drawing()), "plan.png"),
        (ImageOps.invert(drawing()), "plan.bmp"),
        (transparent(drawing()), "plan.png"),
        (drawing("orange").convert("P"), "plan.png"),
        (drawing().convert("1", dither=None), "plan.tif"),
        (annotated(drawing()), "plan.png"),
        (gridded(drawing()), "plan.png"),
        (shaded(framed(drawing())), "plan.jpg"),
    ],
    ids=["lines", "coloured", "framed", "dark", "transparent", "palette", "scanned", "annotated", "gridded", "shaded"],
)
def test_the_map_fills_the_building_and_stays_in_it(save, tmp_path, walk, image, name):
    image.save(tmp_path / name)
    drawn = rme_jax.predict_survey(save(walk), plan=tmp_path / name, pixel_m=0.1, at=save(walk, "at.csv")).coverage.map
    x, y = drawn.grid.positions(np.argwhere(np.isfinite(drawn.db))).T
    assert len(x) * drawn.grid.cell_m**2 == pytest.approx(900, rel=0.04)
    assert ((x > 9.5) & (x < 50.5) & (y > 9.5) & (y < 40.5) & ((x < 30.5) | (y > 24.5))).all()


def test_readings_outdoors_do_not_make_the_frame_a_wall(save, tmp_path, walk):
    framed(drawing()).save(tmp_path / "plan.png")
    rows = pd.concat([walk, walk[:6].assign(x=55)])
    summary = rme_jax.predict_survey(save(rows), plan=tmp_path / "plan.png", pixel_m=0.1).summary
    assert summary["area_km2"] == pytest.approx(900e-6, rel=0.06)


def test_a_plan_cropped_to_its_walls_is_all_building(save, tmp_path, walk):
    drawing().crop((100, 100, 302, 401)).save(tmp_path / "plan.png")
    rows = walk[walk.x < 29].assign(x=walk.x - 10, y=walk.y - 10)
    assert rme_jax.predict_survey(save(rows), plan=tmp_path / "plan.png", pixel_m=0.1).summary["area_km2"] > 580e-6


def test_metres_and_pixels_give_one_map(save):
    metres, pixels = (
        rme_jax.predict_survey(path, plan=EXPORT / "plan.png", pixel_m=0.05, at=path)
        for path in (EXPORT / "survey.csv", EXPORT / "pixels.csv")
    )
    drawn = metres.coverage.map
    np.testing.assert_allclose(pixels.coverage.map.db, drawn.db, atol=0.3)
    np.testing.assert_allclose(pixels.points.predicted_db, metres.points.predicted_db, atol=0.3)
    west, east = drawn.db[drawn.grid.cells(np.array([[14.0, 13.0], [17.0, 13.0]]))]
    assert drawn.grid.cell_m == 0.25 and west - east == pytest.approx(15, abs=3)
    (hole,), (same,) = metres.summary["holes"], pixels.summary["holes"]
    assert metres.summary["threshold_db"] == -67 and hole["area_m2"] == pytest.approx(14 * 19, rel=0.1)
    assert (same["x"], same["y"]) == pytest.approx((20 * hole["x"], 400 - 20 * hole["y"]), abs=10)


def test_each_floor_takes_its_own_plan(save, tmp_path, walk):
    drawing().save(tmp_path / "floor-B1.png")
    drawing().resize((300, 250)).save(tmp_path / "level 2.png")
    survey, plans = (
        save(pd.concat([walk.assign(floor="2"), walk[1:].assign(floor="B1")])),
        sorted(tmp_path.glob("*.png")),
    )
    for given in (plans, [f"b1={plans[0]}", f"Floor 2={plans[1]}"]):
        layers = rme_jax.predict_survey(survey, plan=given, pixel_m=(0.1, 0.2)).summary["layers"]
        assert [layer["plan"] for layer in layers] == ["level 2.png", "floor-B1.png"]
        assert [layer["area_km2"] for layer in layers] == pytest.approx([900e-6] * 2, rel=0.06)
    with pytest.raises(InputError, match="say which with --plan=FLOOR=FILE"):
        rme_jax.predict_survey(survey, plan=EXPORT / "plan.png", pixel_m=0.1)


def test_a_plan_that_does_not_fit_is_refused(save, tmp_path, walk):
    drawing().save(plan := tmp_path / "plan.png")
    Image.new("L", (50, 50), 255).save(tmp_path / "blank.png")
    for name in ("plan.pdf", "cut.png"):
        (tmp_path / name).write_bytes(plan.read_bytes()[:200])
    down = walk.assign(y=50 - walk.y)
    for rows, options, message in [
        (walk, {"pixel_m": None}, "no scale"),
        (walk, {"pixel_m": 0.03}, "check --pixel_m"),
        (down, {}, "--positions=metres-down"),
        (walk, {"positions": "feet"}, "--positions must be"),
        (walk, {"plan": tmp_path / "blank.png"}, "blank"),
        (walk, {"plan": tmp_path / "plan.pdf"}, "save the plan as"),
        (walk, {"plan": tmp_path / "cut.png"}, "cannot be read"),
        (walk, {"buildings": plan}, "not both"),
    ]:
        with pytest.raises(InputError, match=message):
            rme_jax.predict_survey(save(rows), **{"plan": plan, "pixel_m": 0.1} | options)
    summary = rme_jax.predict_survey(save(down), plan=plan, pixel_m=0.1, positions="metres-down").summary
    assert summary["area_km2"] == pytest.approx(900e-6, rel=0.06)


@pytest.fixture(scope="module")
def scans():
    """A corridor of 100 m. The staff's network has two access points in its first half; a shop's is heard all along."""
    x, y = np.tile(np.arange(0.0, 100), 2), np.repeat([0.0, 2.0], 100)
    points = [("Staff", "a1", 5, -40), ("Staff", "a2", 30, -40), ("Shop", "b1", 70, -5), ("", "c1", 90, -30)]
    rows = pd.concat(
        pd.DataFrame({"x": x, "y": y, "SSID": ssid, "BSSID": bssid, "RSSI": db - 30 * np.log10(3 + np.abs(x - at))})
        for ssid, bssid, at, db in points
    )
    return rows[rows.RSSI > -85].round()


@pytest.mark.parametrize("options", [{}, {"by": "BSSID"}])
def test_an_ssid_is_one_network_and_fails_where_only_others_are_heard(save, scans, options):
    at = pd.DataFrame({"x": [5, 30, 90, 90], "y": 1, "ssid": ["Staff", "staff", "Staff", "Shop"]})
    result = rme_jax.predict_survey(save(scans), at=save(at, "at.csv"), **options)
    layers = {layer["name"]: layer for layer in result.summary["layers"]}
    assert list(layers) == ["Shop", "Staff", "other networks"] and layers["other networks"]["share_above"] is None
    assert [site["name"] for site in result.summary["sites"] if site["layer"] == "Staff"] == ["a1", "a2"]
    assert (result.points.predicted_db > -67).tolist() == [True, True, False, True]
    assert layers["Staff"]["area_km2"] == layers["Shop"]["area_km2"] and 0.08 < layers["Staff"]["share_above"] < 0.25


def test_choosing_one_ssid_keeps_the_places_where_it_was_not_heard(save, scans):
    whole, chosen = (rme_jax.predict_survey(save(scans), where=where) for where in ((), "ssid=staff"))
    assert len(chosen.layers) == 1 and chosen.summary["rows"]["not_heard"] > 50
    np.testing.assert_array_equal(chosen.coverage.map.db, whole.layers[1].map.db)


def test_a_network_heard_only_outside_the_building_is_no_error(save, tmp_path, walk):
    drawing().save(tmp_path / "plan.png")
    rows = pd.concat([walk.assign(ssid="Ours"), walk[:6].assign(ssid="Cafe", x=lambda rows: 53 + rows.x / 10)])
    layers = rme_jax.predict_survey(save(rows), plan=tmp_path / "plan.png", pixel_m=0.1).summary["layers"]
    assert [layer["name"] for layer in layers] == ["Ours", "Cafe"] and layers[0]["area_km2"] < 940e-6


def test_ssids_can_be_blended_and_hundreds_are_no_error(save, scans):
    assert len(rme_jax.predict_survey(save(scans), network="none").layers) == 1
    many = pd.concat(scans[:4].assign(SSID=f"home {number}", BSSID=f"d{number}") for number in range(300))
    at = save(pd.DataFrame({"x": [1], "y": 0, "bssid": "d299", "ssid": "home 299"}), "at.csv")
    result = rme_jax.predict_survey(save(pd.concat([scans, many])), at=at)
    assert len(result.layers) == 13 and result.points.predicted_db[0] == pytest.approx(scans.RSSI.iloc[1], abs=1)
