import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest

from rme_jax.errors import InputError
from rme_jax.survey.read import formats
from rme_jax.survey.read.formats import read_tables
from rme_jax.survey.read.tables import write_table

SAVED = {
    "clean": "lat,rsrp,id\n36.0041,-80,007\n36.5,,NA\n",
    "windows": "\ufefflat,rsrp,id\r\n36.0041,-80,007\r\n36.5,-,NA\r\n",
    "decimal commas": "lat;rsrp;id\n36,0041;-80,0;007\n36,5;-;NA\n",
    "quoted decimal commas": 'lat,rsrp,id\n"36,0041",-80,007\n"36,5",n/a,NA\n',
    "tabs and units": "LAT\tRSRP (dBm)\tid\n36.0041\t\N{MINUS SIGN}80 dBm\t007\n36.5\t\tNA\n",
    "title": 'Walk, May, north, "campus"\n\nlat,rsrp,id\n36.0041,-80,007\n36.5,,NA\n',
    "padded": ",Walk,,,\n,,,,\n,lat,rsrp,id,\n,36.0041,-80,007,\n,,,,\n \n,36.5,,NA,\n",
    "trailing separators": "lat,rsrp,id\n36.0041,-80,007,\n36.5,,NA,\n",
    "old Mac line ends": "lat,rsrp,id\r36.0041,-80,007\r36.5,,NA\r",
    "joined logs": "lat,rsrp,id\n36.0041,-80,007\nlat,rsrp,id\n36.5,,NA\n",
}


def read_table(path, **options):
    (table,) = read_tables(path, **options)
    return table


def table_of(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "t.csv")


def assert_is_the_walk(table):
    np.testing.assert_array_equal(table.numbers(table.find("lat"))[0], [36.0041, 36.5])
    np.testing.assert_array_equal(table.numbers(table.find("rsrp"))[0], [-80, np.nan])
    assert list(table.frame()["id"]) == ["007", "NA"]
    assert len(table.columns) == 3


@pytest.mark.parametrize("form", SAVED)
def test_every_saved_form_reads_alike(tmp_path, form):
    assert_is_the_walk(table_of(tmp_path, SAVED[form]))


def test_labels_that_look_alike_are_alike(tmp_path):
    table = table_of(tmp_path, "lat,id\n1,Main Hall\n2, Main\N{NO-BREAK SPACE}Hall \n3,-")
    assert table.labels("id").codes.tolist() == [0, 0, -1]


def test_gzip_and_workbook_read_alike(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(SAVED["title"].encode()))
    assert_is_the_walk(read_table(tmp_path / "t.csv.gz"))
    book = openpyxl.Workbook()
    book.active.append(["A cover sheet"])
    sheet = book.create_sheet()
    for row in [["Walk"], [], ["Lat", "RSRP", "id"], [36.0041, -80, "007"], [], [36.5, None, "NA"]]:
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    assert_is_the_walk(read_table(tmp_path / "t.xlsx"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('lat,rsrp\n"4,864,920.5",1', 4864920.5),
        ("lat;rsrp\n4.864.920,5;1", 4864920.5),
        ("lat;rsrp\n1.234;-80,5", 1234),
        ('lat,rsrp\n"1,234",-80.5', 1234),
        ("lat;rsrp\n1,234;-80", 1.234),
        ("lat,rsrp\n1.234,-80", 1.234),
    ],
)
def test_the_rest_of_the_table_settles_the_decimal_mark(tmp_path, text, value):
    assert table_of(tmp_path, text).numbers("lat")[0][0] == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("lat,rsrp\n1,2\nrsrp,lat\n3,4", "line 3: other columns begin"),
        ("lat,rsrp\n", "no rows"),
        ("a,rsrp\n1,2", "no column called 'lat'"),
        ("Lat,LAT\n1,2", "2 columns"),
        ("title\nlat,rsrp\n\n1,2\nnorth,2", "line 5: 'north'"),
        ("lat,rsrp\ninf,2", "not a number"),
        ('lat,rsrp\n"1,234",2', "decimal comma or a thousands"),
        ("lat,rsrp\n36,5,-80", "line 2: more cells"),
        ("lat,rsrp\n1,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        table = table_of(tmp_path, text)
        table.numbers(table.pick("lat", "latitude")[0])


def test_degrees_may_have_minutes_seconds_and_a_hemisphere(tmp_path):
    cells = ["47°18'36\"N", "S 47° 18\N{PRIME} 36,0\N{DOUBLE PRIME}", "47°18.6'W", "-0°30'", "47.31°S", "47.31"]
    table = table_of(tmp_path, "lat;rsrp\n" + "".join(f"{cell};-80\n" for cell in cells))
    np.testing.assert_allclose(table.numbers("lat")[0], [47.31, -47.31, -47.31, -0.5, -47.31, 47.31])


@pytest.mark.parametrize("name", ["out.csv", "out.csv.gz", "out.xlsx"])
def test_written_text_is_never_a_formula(tmp_path, name):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "+cmd", "-80,5", "-", "007"]
    write_table(tmp_path / name, pd.DataFrame({"=note": cells, "lat": -1.5}))
    table = read_table(tmp_path / name)
    assert list(table.frame()["'=note"]) == ["'=1+1", "' @SUM(A1)", "'-2+3", "'+cmd", "-80,5", "-", "007"]
    assert (table.numbers("lat")[0] == -1.5).all()


def test_a_table_is_written_back_in_its_own_form(tmp_path):
    table = table_of(tmp_path, SAVED["decimal commas"])
    write_table(tmp_path / "out.csv", table.frame().assign(std=[0.5, np.nan]), like=table)
    assert (tmp_path / "out.csv").read_text() == "lat;rsrp;id;std\n36,0041;-80,0;007;0,5\n36,5;-;NA;\n"


ROWS = [f"36.{1000 + index},-{70 + index % 30},note {index},7" for index in range(100)]


def walk(tmp_path, changes, end="\n"):
    rows = [changes.get(index, row) for index, row in enumerate(ROWS)]
    return table_of(tmp_path, "\n".join(["lat,rsrp,note,pci", *rows]).encode("latin-1") + end.encode())


@pytest.mark.parametrize(
    ("changes", "skipped"),
    [
        ({5: "36.1,-80,caf\xe9,7"}, {}),
        ({5: '36.1,-80,"Lobby,7', 90: '36.1,-80,TV 55",7'}, {}),
        ({5: '36.1,-80,"never closed,7'}, {}),
        ({5: '36.1,-80,"two,\nlines",7', 9: '36.1,-80, "a,b",7'}, {}),
        ({5: "36.1,-80,a,b,7"}, {"more cells than the header": 1}),
        ({5: "36.1,-8", 99: "Number of rows dumped: 99"}, {"fewer cells than the header": 2}),
        ({50: "LAT,RSRP,Note,PCI"}, {"repeated header": 1}),
    ],
)
def test_every_line_is_a_row_or_counted(tmp_path, changes, skipped):
    table = walk(tmp_path, changes)
    assert table.skipped == skipped and len(table) + sum(skipped.values()) == 100
    assert (table.numbers("pci")[0] == 7).all()


def test_many_bad_lines_are_an_error(tmp_path):
    with pytest.raises(InputError, match=r"line 12: more cells .*\(10 of 100 lines"):
        walk(tmp_path, dict.fromkeys(range(10, 20), "36.1,-80,a,b,7"))


def test_rows_may_leave_out_their_blank_last_cells(tmp_path):
    table = walk(tmp_path, {index: "36.5,-80" + ",x" * (index % 2) for index in range(10, 60)} | {3: "36.5,-80,,"})
    assert (len(table), table.skipped, table.lines.tolist()) == (100, {}, list(range(2, 102)))


@pytest.mark.parametrize(("last", "cut"), [("-1", True), ("-10", True), ("-", True), ("-105", False), ("-51", False)])
def test_a_last_number_without_its_line_end_may_be_cut(tmp_path, last, cut):
    table = table_of(tmp_path, "lat,rssi\n" + "".join(f"36.1,-{80 + index}\n" for index in range(30)) + f"36.1,{last}")
    assert table.skipped == ({"last line cut short": 1} if cut else {})


def test_the_limits_hold_and_are_not_met_early(tmp_path, monkeypatch):
    def wide(count):
        return ",".join(["x", *(f"02:00:00:00:{index:05}" for index in range(count - 1))]) + "\n" + "-70," * count

    assert len(table_of(tmp_path, wide(20_000)[:-1]).columns) == 20_000
    with pytest.raises(InputError, match="limit of 20,000 columns"):
        table_of(tmp_path, wide(20_001)[:-1])
    monkeypatch.setattr(formats, "MAX_ROWS", 99)
    with pytest.raises(InputError, match="past the limit"):
        walk(tmp_path, {})


def test_points_of_kml_are_rows_and_lines_are_counted(tmp_path):
    point = "<Point><coordinates>5.1,47.{0}</coordinates></Point>"
    data = '<ExtendedData><Data name="RSRP"><value>-8{0}</value></Data></ExtendedData>'
    marks = [(data + point).format(index) for index in (1, 2)] + [
        "<LineString><coordinates>5,47 6,48</coordinates></LineString>"
    ]
    body = "".join(f"<Placemark>{mark}</Placemark>" for mark in marks)
    (tmp_path / "t.kml").write_text(f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{body}</Document></kml>')
    table = read_table(tmp_path / "t.kml")
    assert [table.numbers(name)[0].tolist() for name in ("latitude", "RSRP")] == [[47.1, 47.2], [-81, -82]]
    assert table.skipped == {"not a point": 1}


def test_a_file_that_points_to_other_data_is_refused(tmp_path):
    (tmp_path / "t.geojson").write_text("<OGRVRTDataSource></OGRVRTDataSource>")
    with pytest.raises(InputError, match="only points to other data"):
        read_table(tmp_path / "t.geojson")
