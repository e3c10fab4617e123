import numpy as np
import pandas as pd
import pyproj
import pytest

from rme_jax.errors import InputError
from rme_jax.survey.read.flags import Flags
from rme_jax.survey.read.log import read_log
from rme_jax.survey.read.positions import convert
from rme_jax.survey.simulated import PLANE


def read(*paths, crs=None, **flags):
    return read_log(paths, Flags(**flags), crs and pyproj.CRS(crs))


def levels(log):
    """Each transmitter's levels from west to east, by its layer and title."""
    names = [
        (log.layers[layer].name, log.transmitters.title[number])
        for layer, number in zip(log.layer, log.transmitter, strict=True)
    ]
    return {name: log.db[[name == other for other in names]].tolist() for name in set(names)}


def assert_same(one, other):
    np.testing.assert_allclose(one.xy, other.xy, atol=0.01, rtol=0)
    np.testing.assert_array_equal(one.db, other.db)


def test_degrees_become_metres_in_the_local_zone(town, save):
    readings = read(save(town.rows))
    assert readings.plane == PLANE
    np.testing.assert_allclose(readings.xy, town.xy[np.argsort(town.xy[:, 0])], atol=0.01, rtol=0)


@pytest.mark.parametrize(("place", "zone"), [((-13.9, 141.2), 32754), ((-17.0, 179.9999), 32760), ((1.0, 36.5), 32637)])
def test_other_zones_and_the_date_line(save, place, zone):
    longitude = (place[1] + np.array([0, 0.00005, 0.001]) + 180) % 360 - 180
    readings = read(save(pd.DataFrame({"lat": place[0], "lon": longitude, "dbm": -80})))
    assert readings.plane.to_epsg() == zone
    assert 100 < np.ptp(readings.xy[:, 0]) < 115


def test_a_file_as_people_save_it_reads_like_a_clean_one(town, save, tmp_path):
    clean = read(save(town.rows))
    renamed = town.rows.sample(frac=1, random_state=0).set_axis(["LAT", "Lng", "RSRP (dBm)"], axis=1).iloc[:, ::-1]
    lines = renamed.to_csv(index=False, sep=";", decimal=",").splitlines()
    (tmp_path / "messy.csv").write_text("\r\n".join(["Drive test, 3 May", "", *lines[:9], ";;", "", *lines[9:]]))
    renamed.to_excel(tmp_path / "book.xlsx", index=False, startrow=2)
    for path in (tmp_path / "messy.csv", tmp_path / "book.xlsx", save(town.rows, "packed.csv.gz")):
        assert_same(read(path), clean)


@pytest.mark.parametrize("crs", ["EPSG:32631", "EPSG:3857", "EPSG:4326"])
def test_x_and_y_in_a_named_system_give_true_metres(town, save, crs):
    x, y = convert(town.xy, PLANE, pyproj.CRS(crs)).T
    assert_same(read(save(pd.DataFrame({"X": x, "Y": y, "rssi": town.rows.rsrp})), crs=crs), read(save(town.rows)))


def test_every_row_is_accounted_for(town, save):
    here = town.rows.latitude[0], town.rows.longitude[0]
    faulty = [(0, 0, -80), (None, 5, -80), (200, 5, -80), (*here, "-"), (*here, 2147483647), (*here, 0), (48, 2, -90)]
    faulty.append((*here, "loud"))
    rows = pd.concat([town.rows, town.rows[:5], pd.DataFrame(faulty, columns=town.rows.columns)])
    readings = read(save(rows))
    assert (readings.rows, readings.repeats, len(readings.db)) == (73, 5, 60)
    assert readings.dropped == {
        "no position": 1,
        "position at (0, 0)": 1,
        "impossible position": 1,
        "no signal value": 1,
        "text in place of a signal value": 1,
        "placeholder for a signal value": 2,
        "stray position far from the rest": 1,
    }


def test_an_empty_signal_column_is_passed_over(town, save):
    assert read(save(town.rows.assign(rssi=town.rows.rsrp, rsrp="-"))).signals == ["rssi"]


@pytest.mark.parametrize(
    ("columns", "by", "names"),
    [
        ({"PCI": [10, 9, 10.0, 9]}, None, ["9", "10"]),
        ({"cell": ["a", "A", "\u00e9", "e\u0301"]}, None, ["a", "\u00e9"]),
        ({"cell": ["a", "a", "a", "Total"], "latitude": [50.55, 50.55, 50.55, 151.65]}, None, ["a"]),
        ({"pci": [1, 1, 2, 2], "earfcn": [5, 6, 5, 5], "cell_id": [7, 7, 8, 8]}, None, ["1 / 5", "1 / 6", "2 / 5"]),
        ({"pci": ["-"] * 4, "CellID": [7, 7, 8, 8]}, None, ["7", "8"]),
        ({"pci": [1, 1, 2, 2], "mast": list("uvuv")}, "MAST", ["u", "v"]),
        ({"pci": [1, 1, 2, 2]}, "none", [""]),
    ],
)
def test_radio_cells_are_told_apart(town, save, columns, by, names):
    assert read(save(town.rows[:4].assign(**columns)), by=by).transmitters.title.tolist() == names


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.assign(latitude=rows.longitude + 100, longitude=rows.latitude), "swapped"),
        (lambda rows: rows.assign(latitude=rows.longitude - 80, longitude=rows.latitude), "swapped"),
        (lambda rows: rows.rename(columns={"latitude": "y", "longitude": "x"}), "seem to be degrees"),
        (lambda rows: rows.assign(latitude=5e6, longitude=6e5), "name them with --x and --y"),
        (lambda rows: rows.rename(columns={"rsrp": "a"}).assign(b=rows.rsrp - 3), "any of 'a', 'b'.*--signal"),
        (lambda rows: rows.set_axis(["u", "v", "w"], axis=1).assign(w=3), "no position.*'u', 'v'.*no signal"),
        (lambda rows: rows.assign(rsrp=rows.rsrp * 10), "'rsrp' holds -1[0-9]+ to"),
        (lambda rows: rows.assign(rsrp="seq 1", snr=5), "line 2: 'seq 1' in column 'rsrp'"),
        (lambda rows: rows.assign(rssi=rows.rsrp + 25, rsrp=rows.rsrp[:2]), "'rsrp' is nearly empty beside 'rssi'"),
        (lambda rows: rows.assign(rsrp=range(45, 105)).clip(upper=90), "'rsrp' holds 45 to 90.*--unit=minus"),
        (
            lambda rows: pd.concat([rows.assign(mast="u"), rows.assign(mast="v", rsrp=rows.rsrp - 20)]),
            "told apart by 'mast'.*--by",
        ),
        (lambda rows: rows.assign(rsrp=range(60)).rename(columns={"rsrp": "RxLev (dB\u00b5V)"}), "not dBm.*--unit"),
        (lambda rows: rows.assign(rsrp=range(60)).rename(columns={"rsrp": "RSRP (%)"}), "not dBm.*--unit"),
        (lambda rows: rows.assign(rsrp=range(60)).rename(columns={"rsrp": "RSCP"}), "not dBm.*--unit"),
        (lambda rows: rows.drop(columns="latitude"), "no position found.*--latitude"),
        (lambda rows: rows.assign(rsrp="-"), "no signal value: 60"),
        (lambda rows: rows.assign(latitude=0, longitude=0), "no row with a position"),
        (lambda rows: pd.concat([rows, rows.assign(latitude=rows.latitude + 4)]), "limit is 300 km"),
    ],
)
def test_bad_files_are_named(town, save, change, message):
    with pytest.raises(InputError, match=message):
        read(save(change(town.rows)))


def two(**columns):
    return pd.DataFrame({"lat": [50.0, 50.001], "lon": [4.0, 4.001], **columns})


@pytest.mark.parametrize(
    ("names", "signal"),
    [
        (["All-Latitude", "All-Longitude", "Serving RSRP", "RSSI"], "Serving RSRP"),
        (["GPS_LAT", "GPS_LNG", "RSRP (LTE pcell)", "Tx Power (dBm)"], "RSRP (LTE pcell)"),
        (["CURRENTLATITUDE", "CURRENTLONGITUDE", "ssRsrp", "csiRsrp"], "ssRsrp"),
        (["Lattitude", "Long", "PCell_RSRP_max", "PCell_RSRP_1"], "PCell_RSRP_max"),
        (["rx lat", "rx long", "Signal strength (dBm)", "Noise floor"], "Signal strength (dBm)"),
        (["lat", "lon", "Pegel", "altitude"], "Pegel"),
    ],
)
@pytest.mark.parametrize("case", [str, str.upper, str.lower])
def test_columns_are_known_by_their_words_in_any_case_and_order(save, names, signal, case):
    rows = two(a=[-80, -90], b=[-55, -65]).set_axis([case(name) for name in names], axis=1)
    for frame in (rows, rows.iloc[:, ::-1]):
        log = read(save(frame))
        assert (log.signals, log.db.tolist(), log.positions.columns) == (
            [case(signal)],
            [-80, -90],
            (case(names[1]), case(names[0])),
        )


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (  # G-NetTrack: neighbours are ranked, so their columns are no identity
            {
                "NetworkTech": "4G",
                "Level": [-80, -81],
                "LTERSSI": -51,
                "PSC": [1, 2],
                "NCell1": [2, 1],
                "NRxLev1": [-90, -91],
            },
            {("", "1"): [-80, -91], ("", "2"): [-90, -81]},
        ),
        (  # SigCap
            {"lte_primary_pci": 1, "lte_primary_rsrp_dbm": -80, "nr_first_pci": 1, "nr_first_ss_rsrp_dbm": [-95, None]},
            {("LTE", "1"): [-80, -80], ("NR", "1"): [-95]},
        ),
        (  # Tower Collector: only dbm has the level of a UMTS cell
            {
                "net_type": ["LTE", "UMTS"],
                "cell_id": [5, 6],
                "dbm": [-100, -70],
                "rsrp": [-100, None],
                "rssi": [-70, None],
            },
            {("LTE", "5"): [-100], ("UMTS", "6"): [-70]},
        ),
        (  # WiGLE
            {"MAC": ["26201_7_9", "0a:00:00:00:00:01"], "RSSI": [-100, -60], "Type": ["LTE", "WIFI"]},
            {("262-01, LTE", "26201_7_9"): [-100], ("Wi-Fi", "0a:00:00:00:00:01"): [-60]},
        ),
        ({"pci": 1, "rsrp": -80, "nr_rsrp": [-95, None]}, {("LTE", "1"): [-80, -80], ("NR", ""): [-95]}),
        ({"mcc": 262, "mnc": [1, 2], "pci": 7, "rsrp": [-80, -90]}, {("262-01", "7"): [-80], ("262-02", "7"): [-90]}),
        (
            {"gw1_id": ["a", "b"], "gw1_rssi": -80, "gw2_id": ["b", None], "gw2_rssi": [-90, None]},
            {("", "a"): [-80], ("", "b"): [-90, -80]},
        ),
        ({"BS 1": [-100, -200], "BS 2": [-200, -110]}, {("", "BS 1"): [-100], ("", "BS 2"): [-110]}),
        ({"rssi": [-80, -90], "freq": [868.1, 867.5], "provider": ["gps", "network"]}, {("", ""): [-80, -90]}),
        ({"MNO": ["3", "EE"], "BTS": 4, "rsrp": [-80, -90]}, {("3", "4"): [-80], ("EE", "4"): [-90]}),
        (
            {"rsrp_ee": -80, "pci_ee": 1, "rsrp_o2": -90, "pci_o2": 1},
            {("ee", "1"): [-80, -80], ("o2", "1"): [-90, -90]},
        ),
        ({"operator": ["A", "Unlimited Network"], "rsrp": -80}, {("A", ""): [-80], ("Unlimited Network", ""): [-80]}),
        ({"UE Tx Power": [-20, -30], "Pegel": [-80, -90]}, {("", ""): [-80, -90]}),
        ({"Floor No": [0, 1], "rssi": [-60, -80]}, {("floor 0", ""): [-60], ("floor 1", ""): [-80]}),
        (
            {"cell_id": 5, "rsrp": -99, "bssid": ["a", "b"], "rssi": -60},
            {("LTE", "5"): [-99, -99], ("Wi-Fi", "a"): [-60], ("Wi-Fi", "b"): [-60]},
        ),
        ({"ARFCN": [12, 45], "RxLev": [-80, -90]}, {("", "12"): [-80], ("", "45"): [-90]}),
        (
            {"id_1": ["a", "b"], "rssi_1": -80, "id_2": ["b", "a"], "rssi_2": -90},
            {("", "a"): [-80, -90], ("", "b"): [-90, -80]},
        ),
        ({"lte_rsrp": [-80, -90], "nr_status": "No service", "gps_status": "no signal"}, {("", ""): [-80, -90]}),
        ({"rsrp_level": 2, "dbm": [-80, -90], "rssi_min": -99}, {("", ""): [-80, -90]}),
        ({"rssi": [-80, -90], "freq": [900, 2600]}, {("", "900"): [-80], ("", "2600"): [-90]}),
        ({"rssi": [-80, -90], "bssid": "a", "channel": [1, 6]}, {("", "a"): [-80, -90]}),
        ({"rssi": [-80, -90], "from": 5, "hop start": 3, "hop limit": [3, 2]}, {("", "5"): [-80]}),
    ],
)
def test_each_level_goes_with_its_own_id_and_network(save, columns, expected):
    assert levels(read(save(two(**columns)))) == expected


def test_a_partial_id_takes_the_nearest_full_one(save):
    rows = pd.DataFrame(
        {"x": [0, 10, 900, 910], "y": 0, "pci": 7, "eci": [1001, None, None, 2002], "rsrp": [-70, -71, -90, -91]}
    )
    assert levels(read(save(rows))) == {("", "7 / 1001"): [-70, -71], ("", "7 / 2002"): [-90, -91]}


@pytest.mark.parametrize(
    ("columns", "unit", "db", "measure"),
    [
        ({"rsrp": [30, 60]}, None, [-111, -81], "dBm"),
        ({"ss_rsrp": [30, 110]}, None, [-127, -47], "dBm"),
        ({"rsrp": [85, 110]}, None, [-85, -110], "dBm"),
        ({"rxlev": [10, 40]}, None, [-101, -71], "dBm"),
        ({"rscp": [10, 40]}, "index", [-106, -76], "dBm"),
        ({"rscp": [10, 40]}, "asu", [-110, -80], "dBm"),
        ({"asu": [10, 20], "act": "GSM"}, None, [-93, -73], "dBm"),
        ({"signal": [40, -90], "act": "LTE"}, "asu", [-100, -90], "dBm"),
        ({"rsrp": [125, 127]}, None, [-125, -127], "dBm"),
        ({"rssi": [60, 80]}, "minus", [-60, -80], "dBm"),
        ({"Path loss (dB)": [99, 130]}, None, [-99, -130], "path gain"),
        ({"rx snr": [0, -7.5]}, None, [0, -7.5], "SNR"),
        ({"db": [0, 35]}, None, [0, 35], "dB"),
    ],
)
def test_levels_are_converted_and_that_is_reported(save, columns, unit, db, measure):
    log = read(save(two(**columns)), unit=unit)
    assert (log.db.tolist(), log.layers[0].measure) == (db, measure)
    assert bool(log.notes) == (db != next(iter(columns.values())))


def test_files_join_though_their_columns_differ(town, save):
    first = save(town.rows[:30].assign(PCI=7), "a.csv")
    second = save(
        town.rows[20:].set_axis(["Lat", "Lon", "Serving RSRP"], axis=1).assign(**{"Physical cell id": 7}),
        "b.csv",
        sep=";",
    )
    log = read(first, second)
    assert_same(log, read(save(town.rows)))
    assert (log.rows, log.repeats, log.transmitters.title.tolist()) == (70, 10, ["7"])


def test_columns_of_a_file_with_no_header_go_by_number(town, save):
    path = save(town.rows, header=False)
    with pytest.raises(InputError, match=r"no header.*by number.*'1', '2'"):
        read(path)
    assert_same(read(path, latitude="1", longitude="2"), read(save(town.rows, "headed.csv")))


def test_where_keeps_the_rows_with_no_service(town, save):
    rows = town.rows.assign(operator=["Alpha", "Beta"] * 30, state="in service")
    rows.loc[:3, ["operator", "rsrp", "state"]] = None, None, "OUT_OF_SERVICE"
    log = read(save(rows), where=("Operator=alpha",))
    assert (log.dropped, np.isnan(log.db).sum(), len(log.db)) == ({"left out by --where": 28}, 4, 32)
    with pytest.raises(InputError, match=r"no row has operator = 'gamma'.*'Alpha'"):
        read(save(rows), where=("operator=Gamma",))


@pytest.mark.parametrize("seed", range(3))
def test_blanks_are_holes_only_where_the_signal_round_about_is_weak(town, save, seed):
    rng = np.random.default_rng(seed)
    xy = town.origin + rng.uniform(0, 300, (400, 2))
    rows = town.in_degrees(xy, rsrp=town.level(xy) + rng.normal(0, 2, 400))
    weak, anywhere = rows.rsrp < rows.rsrp.quantile(0.25), rng.random(400) < 0.5
    assert np.isnan(read(save(rows.assign(rsrp=rows.rsrp.mask(weak)))).db).sum() == 100
    assert not np.isnan(read(save(rows.assign(rsrp=rows.rsrp.mask(anywhere)))).db).any()
    assert not np.isnan(read(save(rows.assign(rsrp=rows.rsrp.mask(weak), sinr=rng.normal(12, 3, 400)))).db).any()


def test_the_route_is_the_pair_that_moves_and_masts_tell_sectors_apart(town, save):
    masts = {"cell lat": [50.55] * 30 + [50.56] * 30, "cell lon": 4.97, "CellID": 1}
    log = read(save(town.rows.assign(**masts)))
    assert log.positions.columns == ("longitude", "latitude") and len(log.transmitters.dropna()) == 2
    metres = pd.DataFrame({"lat": 50.55, "lon": 4.97, "x": town.xy[:, 0], "y": town.xy[:, 1], "rsrp": town.rows.rsrp})
    assert read(save(metres)).positions.columns == ("x", "y")


@pytest.mark.parametrize(("south", "west"), [("S", "W"), ("south", "West")])
def test_a_hemisphere_in_the_next_column_gives_the_sign_though_the_first_fix_comes_late(save, south, west):
    fixes = pd.DataFrame({"lat": [34.1, 34.101], "NS": south, "lon": 58.5, "EW": west, "rssi": -80})
    log = read(save(pd.concat([fixes[:0], pd.DataFrame({"rssi": [-80] * 30}), fixes])))
    np.testing.assert_allclose(log.positions.values[0], [-58.5, -34.1], atol=0.002)


def test_a_heading_in_the_next_column_is_no_hemisphere(town, save):
    rows = town.rows[["rsrp", "latitude", "longitude"]].assign(direction=[*"NESW"] * 15)
    assert_same(read(save(rows)), read(save(town.rows)))


def test_a_level_below_the_receivers_range_was_not_heard(town, save):
    log = read(save(town.rows.assign(rsrp=[*town.rows.rsrp[:58], "<-140", "< -140 dBm"])))
    assert (np.isnan(log.db).sum(), log.dropped) == (2, {})


@pytest.mark.parametrize(
    ("columns", "signal", "technologies"),
    [
        ({"RSSI 2.4G": -60}, None, ["Wi-Fi"]),
        ({"ssid": "a", "rssi_2g": -60, "rssi_5g": -70}, "rssi_5g", ["Wi-Fi"]),
        ({"rssi_2g": -60, "rssi_5g": -70}, "rssi_2g", ["Wi-Fi"]),
        ({"rssi_2g": -60}, None, ["GSM"]),
        ({"radio": ["2.4G", "5G"], "rssi": -60}, None, ["Wi-Fi"]),
        ({"radio": ["2G", "5G"], "dbm": -60}, None, ["GSM", "NR"]),
        ({"ssid": "a", "rsrp_5g": -90}, None, ["NR"]),
    ],
)
def test_wifi_bands_are_not_cellular_generations(save, columns, signal, technologies):
    assert [layer.technology for layer in read(save(two(**columns)), signal=signal).layers] == technologies


def test_two_wifi_bands_are_a_question(save):
    path = save(two(**{"RSSI 2.4G": -60, "RSSI 5G": -70}))
    with pytest.raises(InputError, match=r"any of 'RSSI 2\.4G', 'RSSI 5G'"):
        read(path)
    assert len(read(path, signal="RSSI*").transmitters) == 2


def test_a_technology_is_not_offered_as_the_transmitter(town, save):
    assert not read(save(town.rows.assign(tech=["LTE", "NR"] * 30))).notes


def test_ids_that_lag_or_are_written_only_on_a_change_split_nothing(town, save):
    cell = np.repeat([1, 2, 3], 20)
    lagging = town.rows.assign(eci=1000 + cell, pci=np.r_[1, cell[:-1]])
    sparing = town.rows.assign(pci=pd.Series(cell).where(np.arange(60) % 20 == 0))
    for rows in (lagging, sparing):
        assert np.bincount(read(save(rows)).transmitter).tolist() == [20, 20, 20]


def test_files_that_disagree_are_a_question_and_one_may_lack_what_is_wanted(town, save):
    first, second = (
        save(town.rows.assign(pci=1), "a.csv"),
        save(town.rows.assign(pci=1, rsrp=town.rows.rsrp - 20), "b.csv"),
    )
    with pytest.raises(InputError, match="told apart by 'file'"):
        read(first, second)
    assert [layer.name for layer in read(first, second, network="file").layers] == ["a.csv", "b.csv"]
    assert read(first, second, where=("file=b.csv",)).dropped == {"left out by --where": 60}


@pytest.mark.parametrize("role", ["floor", "operator"])
def test_a_floor_or_an_operator_with_no_service_anywhere_is_named(town, save, role):
    live, dead = town.rows.assign(**{role: "A1"}), town.rows.assign(rsrp="No service", **{role: "B1"})
    path = save(pd.concat([live, dead]))
    with pytest.raises(InputError, match=f"{role} B1 had no service at all of its 60 places"):
        read(path)
    assert np.isfinite(read(path, where=(f"{role}=A1",)).db).all()
    assert np.isnan(read(save(pd.concat([live[:30], dead[30:].assign(**{role: "a1"})]))).db).sum() == 30
