"""Drives along one road of 4 km, whose hole must show, and nothing else."""

import numpy as np
import pandas as pd
import pytest

import rme_jax

X = np.arange(0.0, 4000, 10)
HOLE = (X > 1800) & (X < 2300)
AT = pd.DataFrame({"x": [500, 2050, 3500], "y": 0})


def drive(seed=0, dip_db=25):
    """The serving cell of two, with a dip round the handover."""
    rng = np.random.default_rng(seed)
    db = -78 - dip_db * np.exp(-(((X - 2050) / 500) ** 2)) + rng.normal(0, 2, len(X))
    return pd.DataFrame({"x": X, "y": 0.0, "pci": np.where(X < 2050, 1, 2), "rsrp": db.round(), "tech": "LTE"})


def mapped(save, rows, at=AT):
    return rme_jax.predict_survey(save(rows), at=save(at, "at.csv"))


@pytest.mark.parametrize(
    "written",
    [
        {"rsrp": None, "pci": None},
        {"rsrp": None},
        {"rsrp": "No cell"},
        {"rsrp": -200},
        {"rsrp": None, "pci": None, "state": "EMERGENCY_ONLY"},
        {"rsrp": None, "pci": None, "rsrq": -20},
        {"rsrp": -140, "pci": None},
        {"rsrp": -75, "pci": 9, "tech": "GSM"},
    ],
    ids=str,
)
def test_a_hole_shows_however_it_is_written(save, written):
    rows = drive().astype(object)
    for column, value in written.items():
        rows.loc[HOLE, column] = value
    points = mapped(save, rows).points
    assert (points.predicted_db < -100).tolist() == [False, True, False]


@pytest.mark.parametrize("share", [0, 0.2, 0.5])
def test_a_tunnel_shows_among_rows_that_carry_no_level(save, share):
    blank = HOLE | (np.random.default_rng(1).random(len(X)) < share)
    rows = drive(dip_db=0)
    rows.loc[blank, ["rsrp", "pci"]] = None
    weak = mapped(save, rows, rows[["x", "y"]]).points.predicted_db < -100
    assert weak[HOLE].mean() > 0.9 and not weak[np.abs(X - 2050) > 400].any()


@pytest.mark.parametrize("column", ["floor", "operator"])
def test_a_floor_or_an_operator_with_next_to_no_service_is_mapped(save, column):
    dead = drive()[:40].assign(rsrp=["-119", "-118", *["No service"] * 38], **{column: "B"})
    points = mapped(
        save, pd.concat([drive()[:40].assign(**{column: "A"}), dead]), AT[:2].assign(x=300, **{column: ["A", "B"]})
    ).points
    assert points.heard.tolist() == [True, False] and points.predicted_db[1] < -119


def test_another_message_is_no_hole_even_in_a_stretch(save):
    rows = drive(dip_db=0)
    rows.loc[HOLE, ["rsrp", "pci", "event"]] = None, None, "ping"
    assert (mapped(save, rows).points.predicted_db > -90).all()


def test_one_deaf_phone_does_not_outvote_another(save):
    deaf = drive(1).assign(device="b", x=X + 5)
    deaf.loc[X < 1000, ["rsrp", "tech"]] = None, "NO SERVICE"
    result = mapped(save, pd.concat([drive().assign(device="a"), deaf]), AT.assign(x=AT.x + 5))
    assert result.points.predicted_db[0] > -85


def test_a_serving_log_on_its_floor_is_not_covered_there(save):
    rows = drive(dip_db=40)
    assert mapped(save, rows.assign(rsrp=rows.rsrp.clip(lower=-98))).points.heard.tolist() == [True, False, True]


def test_cells_heard_once_still_show_the_coverage_but_name_no_server(save):
    rows = drive(dip_db=40)
    rows.loc[HOLE, "pci"] = 100 + np.arange(HOLE.sum())
    points = mapped(save, rows).points
    assert points.predicted_db[1] < -112 and points.best_server.tolist() == ["1", "", "2"]


def test_the_order_of_the_rows_tells_handovers_from_separate_walks(save):
    rows = drive(dip_db=0)
    band = (X // 200 % 2).astype(int)
    walks = [rows.assign(pci=street, y=300.0 * street) for street in range(3)]
    for table, kind in [(rows.assign(pci=band, rsrp=rows.rsrp - 15 * band), "serving"), (pd.concat(walks), "walks")]:
        assert mapped(save, table).coverage.fit.evidence.kind == kind


@pytest.mark.parametrize("fading_db", [2, 8])
def test_a_column_that_follows_from_the_level_is_no_second_signal(save, fading_db):
    rows = drive()
    db = rows.rsrp + np.random.default_rng(2).normal(0, fading_db, len(X))
    assert len(mapped(save, rows.assign(rsrp=db, result=db > -85, bucket=db // 6)).layers) == 1


def test_the_surveyed_area_is_as_symmetric_as_the_survey(save):
    across = np.arange(0, 1501, 20)
    xy = np.array([(a, b)[::turn] for a in across for b in range(0, 1501, 250) for turn in (1, -1)]) + np.array([3, 7])
    drawn = rme_jax.predict_survey(
        save(pd.DataFrame({"x": xy[:, 0], "y": xy[:, 1], "dbm": -80})), cell_m=16
    ).coverage.map
    inside = drawn.grid.centres()[drawn.surveyed]
    assert np.ptp([*(xy.min(axis=0) - inside.min(axis=0)), *(inside.max(axis=0) - xy.max(axis=0))]) <= 32


@pytest.mark.parametrize("apart_m", [10, 100, 200])
def test_the_surveyed_area_keeps_to_a_road_however_far_apart_its_fixes_are(save, apart_m):
    along = np.arange(0, 3001, apart_m)
    rows = pd.DataFrame({"x": np.r_[along, 0 * along], "y": np.r_[0 * along, along], "dbm": -80})
    drawn = rme_jax.predict_survey(save(rows), cell_m=16, suggest=0).coverage.map
    inside = drawn.grid.centres()[drawn.surveyed]
    assert 30 < np.abs(inside).min(axis=1).max() < 150
    assert drawn.surveyed[drawn.grid.cells(np.array([[1550.0, 0.0]]))].all()


def test_scattered_readings_survey_their_whole_square(save):
    xy = np.random.default_rng(0).uniform(0, 1000, (30, 2))
    drawn = rme_jax.predict_survey(save(pd.DataFrame({"x": xy[:, 0], "y": xy[:, 1], "dbm": -80}))).coverage.map
    assert drawn.surveyed[drawn.grid.cells(np.array([xy.min(axis=0), xy.max(axis=0)]))].all()


def test_rssi_beside_a_pci_is_that_of_a_cell(town, save):
    summary = rme_jax.predict_survey(save(town.in_degrees(town.xy, rssi=-85 - np.arange(60) % 5, pci=7))).summary
    assert (summary["quantity"], summary["threshold_db"], summary["share_above"]) == ("RSSI", -75, 0)
