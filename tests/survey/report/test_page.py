"""The report in headless Chromium. No request leaves the browser: each is recorded and refused."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect, sync_playwright

import rme_jax
from rme_jax.survey.read.positions import WGS84, convert
from rme_jax.survey.simulated import PLANE

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium on PATH")
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def visit(browser):
    context, faults = browser.new_context(viewport={"width": 1200, "height": 1000}), []

    def visit(folder):
        page = context.new_page()
        page.requested = []
        page.route(re.compile("^http"), lambda route: (page.requested.append(route.request.url), route.abort()))
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("body[data-drawn]")
        return page

    yield visit
    context.close()
    assert not faults


def point(page, right=0, down=0):
    """What the page says so many pixels from the map's middle."""
    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2 + right, box["y"] + box["height"] / 2 + down)
    return page.inner_text("#pointer")


def position(text):
    latitude, longitude = map(float, re.search(r"(-?\d+\.\d{6}), (-?\d+\.\d{6})", text).groups())
    return convert(np.array([[longitude, latitude]]), WGS84, PLANE)[0]


def level(text):
    return float(re.search(r"(-[\d.]+) dBm", text)[1])


def test_the_pointer_reads_the_map_as_it_pans_and_zooms(visit, district):
    page, drawn = visit(district.out), district.result.coverage.map
    for offset in [(0, 0), (120, -90), (-150, 60)]:
        text = point(page, *offset)
        assert level(text) == pytest.approx(drawn.db[drawn.grid.cells(position(text))], abs=1.5)
    middle, east, south = (position(point(page, *offset)) for offset in [(0, 0), (100, 0), (0, 100)])
    np.testing.assert_allclose([east - middle, south - middle] / (east - middle)[0], [[1, 0], [0, -1]], atol=0.05)

    point(page, 100, 0)
    page.mouse.down()
    point(page, 50, 0), point(page)
    page.mouse.up()
    assert np.linalg.norm(position(point(page, 1)) - east) < 5
    page.mouse.wheel(0, -300)
    page.wait_for_timeout(200)
    assert np.linalg.norm(position(point(page, 100)) - position(point(page))) < 0.8 * np.linalg.norm(east - middle)


def test_a_holes_row_leads_to_its_place(visit, district, tmp_path):
    page = visit(district.out)
    page.uncheck("[data-glyphs='readings']")
    page.click("tr[data-hole='0']")
    page.wait_for_timeout(300)
    text = point(page)
    assert np.linalg.norm(position(text) - district.dip) < 20 and "fail" in text
    page.locator("#map").screenshot(path=tmp_path / "map.png")
    with Image.open(tmp_path / "map.png") as shot:
        red, green, _ = shot.convert("RGB").getpixel((shot.width // 2 + 30, shot.height // 2 + 30))
    assert red > 200 and green < 90


def test_names_stay_text_and_only_a_base_map_makes_requests(visit, district):
    page = visit(district.out)
    page.select_option("#view", "server")
    expect(page.locator("#legend")).to_contain_text(district.names[0])
    page.select_option("#transmitter", label=f"#1 {district.names[0]}")
    expect(page.locator("body")).to_have_attribute("data-drawn", "0 0 coverage")
    text = point(page, 150)
    assert level(text) == pytest.approx(district.levels(position(text)[None])[0, 0], abs=3)
    assert not page.requested and not page.locator("img[src='x']").count()
    with page.expect_request("https://tile.openstreetmap.org/**") as asked:
        page.select_option("#base", "Streets")
    zoom, column, row = map(int, re.findall(r"\d+", asked.value.url))
    tile = (np.array([column, row]) + 0.5) / 2**zoom
    middle = np.degrees([[np.pi * (2 * tile[0] - 1), np.arctan(np.sinh(np.pi * (1 - 2 * tile[1])))]])
    assert zoom > 14 and np.linalg.norm(convert(middle, WGS84, PLANE) - district.dip) < 1500


def test_each_network_and_floor_can_be_chosen_and_all_are_printed(visit, save, tmp_path):
    plan = Image.new("RGB", (220, 120), "white")
    ImageDraw.Draw(plan).rectangle((10, 10, 210, 110), outline="black", width=2)
    plan.save(tmp_path / "plan.png")
    x, y = np.random.default_rng(0).uniform([15, 15], [205, 105], (12, 2)).round().T
    levels = {("Staff", 1): -50, ("Staff", 2): -60, ("Guest", 1): -70}
    rows = pd.concat(
        pd.DataFrame({"x": x, "y": y, "ssid": ssid, "bssid": f"{ssid}{floor}", "floor": floor, "rssi": db + x % 2})
        for (ssid, floor), db in levels.items()
    )
    plans = dict.fromkeys((1, 2), tmp_path / "plan.png")
    rme_jax.predict_survey(save(rows), out=tmp_path / "out", plan=plans, pixel_m=0.1, suggest=0)
    page = visit(tmp_path / "out")
    for (ssid, floor), db in levels.items():
        page.select_option("#network", f"{ssid}, Wi-Fi")
        if page.is_visible("#floor"):
            page.select_option("#floor", str(floor))
        page.wait_for_timeout(200)
        text = point(page)
        assert level(text) == pytest.approx(db, abs=2)
        assert [float(number) for number in re.match(r"x (\S+), y (\S+)", text).groups()] == pytest.approx(
            [110, 60], abs=3
        )
        expect(page.locator(".cards:visible")).to_contain_text(
            "100% passes" if db > -67 else re.compile(r"\b0% passes")
        )
    page.emulate_media(media="print")
    assert page.locator("img:visible").count() == 3 and not page.is_visible("#map")
