import numpy as np
import pandas as pd
import pytest

import rme_jax
from rme_jax.errors import InputError


def named(save, rows, sites, **options):
    result = rme_jax.predict_survey(save(rows), sites=save(sites, "sites.csv", **options), at=save(rows[:1], "at.csv"))
    return result.coverage.fit.sites


def test_a_list_names_the_cells_and_flags_one_that_stands_elsewhere(town, district, save):
    xy = np.vstack([district.masts[0], district.masts[1] - [0, 250], district.dip, district.dip + 9000])
    sites = town.in_degrees(xy, **{"Cell": [*district.names, "x", "y"], "Site name": ["West", "East", "Dark", "Far"]})
    sites = sites.assign(**{"Antenna height (ft)": 100, "Azimuth": ["omni", 90, 0, 0], "Tx power (W)": 20})
    summary = rme_jax.predict_survey(save(district.rows), sites=save(sites, "sites.csv", sep=";", decimal=",")).summary
    west, east = summary["sites"]
    assert (west["name"], east["name"], east["id"]) == ("West", "East", "plain")
    assert not west["listed"]["misplaced"] and east["listed"]["misplaced"]
    assert east["listed"]["apart_m"] == pytest.approx(250, abs=60)
    assert [west["listed"][key] for key in ("height_m", "azimuth_deg", "power_dbm")] == [30.5, None, 43.0]
    assert [site["name"] for site in summary["sites_not_heard"]] == ["Dark"]


def test_a_true_position_helps_and_a_false_one_does_little_harm(town, save):
    errors = np.zeros(3)
    for seed in range(6):
        rng = np.random.default_rng(seed)
        given = town.rows.assign(pci=1, rsrp=town.rows.rsrp + rng.normal(0, 3, 60)).sample(10, random_state=seed)
        for index, mast in enumerate([None, town.mast, town.origin + np.array([90, 10])]):
            sites = None if mast is None else save(town.in_degrees(mast[None], pci=1), "sites.csv")
            points = rme_jax.predict_survey(save(given), sites=sites, at=save(town.rows, "at.csv")).points
            errors[index] += ((points.predicted_db - town.rows.rsrp) ** 2).mean()
    assert errors[1] < 0.8 * errors[0] and errors[2] < 1.1 * errors[0]


def test_an_id_that_is_used_again_goes_to_the_nearest_site(town, save):
    rows = pd.concat([town.in_degrees(town.xy + far, rsrp=town.rows.rsrp, pci=7) for far in (50, 4050, 8050)])
    sites = town.in_degrees(town.mast + np.array([[4050], [50], [90_000]]), PCI="007", name=["B", "A", "C"])
    assert {site.name: site.misplaced for site in named(save, rows, sites)} == {
        "A": False,
        "B": False,
        "7, site 3": False,
    }


def test_all_ids_must_agree_and_sectors_keep_apart(town, save):
    rows = pd.concat(
        [town.rows.assign(PhysCellId=pci, earfcn=carrier) for pci, carrier in [(1, 100), (1, 200), (2, 100)]]
    )
    sites = town.in_degrees(np.tile(town.mast, (3, 1)), site=[2, 1, 1], pci=[1, 1, 2], EARFCN=[200, 100, 100])
    found = named(save, rows, sites.assign(name=["Mill", "Hill", "Hill"]))
    assert [site.name for site in found] == ["Hill (1 / 100)", "Mill", "Hill (2 / 100)"]


@pytest.mark.parametrize("column", ["BSSID", "Radio MAC", "id"])
def test_a_mac_address_matches_in_any_spelling(town, save, column):
    sites = town.in_degrees(town.mast[None], **{column: "02-AB-00-00-00-01", "AP name": "Lobby"})
    assert [site.name for site in named(save, town.rows.assign(bssid="02:ab:00:00:00:01"), sites)] == ["Lobby"]


def test_a_list_that_cannot_be_joined_is_refused(town, save):
    one = town.in_degrees(town.mast[None], name="Mill")
    assert named(save, town.rows, one)[0].name == "Mill"
    assert named(save, town.rows.assign(pci=5), one.assign(pci=6))[0].listed is None
    for rows, sites, message in [
        (
            pd.concat([town.rows.assign(pci=5), town.rows.assign(pci=6)]),
            one,
            "no column of the survey's ids, 'pci', such as '5'",
        ),
        (town.rows, pd.concat([one, one]), "the survey has no ids"),
        (town.rows, one[["name"]].assign(pci=5), "no position"),
        (town.rows, one.set_axis(["longitude", "latitude", "name"], axis=1), "swapped"),
    ]:
        with pytest.raises(InputError, match=message):
            named(save, rows, sites)
