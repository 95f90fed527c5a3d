"""Dates, durations, units and Parquet's types are read as the values that they stand for."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.saved_files import parquet, plain, read, workbook
from hypothesis import given, settings, strategies as st

import downslope as ds
from downslope.data.categories import as_categories
from downslope.data.file_table import FileTable
from downslope.data.text import Role

EPOCH = dt.datetime(1970, 1, 1)
TWO_MONTHS = [dt.datetime(2024, 1, 1) + dt.timedelta(days=n) for n in range(60)]
SPELLINGS = [
    "{0:%d/%m/%Y}",
    "{0.month}/{0.day}/{0.year}",
    "{0:%d.%m.%Y}",
    "{0:%m-%d-%Y}",
    "{0:%d-%b-%Y}",
    "{0.day} {0:%B %Y}",
    "{0:%b} {0.day}, {0.year}",
    "{0.year}/{0.month}/{0.day}",
    "{0:%Y.%m.%d}",
]


def days(moments):
    return [(moment - EPOCH) / dt.timedelta(days=1) for moment in moments]


def table_of(cells):
    return "x;y\n" + "".join(f"0;{cell}\n" for cell in cells)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_dates_are_read_where_one_spelling_fits(save, spelling):
    cells = [spelling.format(day) for day in TWO_MONTHS]
    assert read(save(table_of(cells)))["y"] == days(TWO_MONTHS)
    sheet = workbook(a=[["x", "y"], *([0, cell] for cell in cells)])
    assert read(save(sheet))["y"] == days(TWO_MONTHS)
    fit = ds.fit("y ~ a*t", {"t": cells, "y": days(TWO_MONTHS)})
    assert fit.params["a"] == pytest.approx(1, rel=1e-9)


@settings(max_examples=40)
@given(
    st.lists(st.datetimes(dt.datetime(1800, 1, 1), dt.datetime(2200, 1, 1)), max_size=5),
    st.sampled_from(SPELLINGS),
    st.sampled_from([" {0:%H:%M:%S}", " {0.hour}:{0:%M:%S}", " {0:%I:%M:%S %p}"]),
)
def test_random_moments_come_back(tmp_path_factory, moments, spelling, clock):
    moments = [each.replace(microsecond=0) for each in [*moments, TWO_MONTHS[30]]]
    path = tmp_path_factory.getbasetemp() / "moments.csv"
    path.write_text(table_of((spelling + clock).format(each) for each in moments))
    assert read(path)["y"] == days(moments)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("spelling", ["%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"])
def test_a_late_date_settles_the_order_for_all_blocks_and_files(save, spelling):
    moments = [TWO_MONTHS[0] + dt.timedelta(hours=n) for n in range(14 * 24)]
    cells = [f"{each:{spelling}}" for each in moments]
    paths = save(table_of(cells[:100]), "a.csv"), save(table_of(cells[100:]), "b.csv")
    assert read(*paths)["y"] == days(moments)
    pieces = FileTable(ds.Files(*paths)).pieces({"y": Role.NUMBERS})
    assert [x for piece in pieces for x in piece.read(["y"])["y"]] == days(moments)


def test_a_wider_spelling_may_come_late(save):
    assert read(save(table_of(["1970/10/10"] * 1500 + ["1970/1/2"])))["y"][-2:] == [282, 1]


@pytest.mark.parametrize(
    ("cells", "date_format", "expected"),
    [
        (["01/01/1970", "01/01/1971"], None, [0, 365]),
        (["01/02/1970"], "%d/%m/%Y", [31]),
        (["01/02/1970 06:00"], "%m/%d/%Y", [1.25]),
        (["01/02/70 6:00:00 PM"], "%m/%d/%y %I:%M:%S %p", [1.75]),
        (["18h 02.01.1970 +0600"], "%Hh %d.%m.%Y %z", [1.5]),
        (["Jan 02 12:00"], "%b %d %H:%M", [-25565.5]),
        (["19700102", "NA"], "%Y%m%d", [1, None]),
        (["1970-02-01"], "%Y-%d-%m", [1]),
        (["1971"], {"Y": "%Y"}, [365]),
    ],
)
def test_date_formats(save, cells, date_format, expected):
    columns = read(save(table_of(cells)), date_format=date_format)
    assert columns == {"x": [0] * len(cells), "y": expected}


@pytest.mark.parametrize(
    ("cells", "date_format", "message"),
    [
        (["01/01/2024", "01/02/2024"], None, "line 3 .* 1 February 2024 or 2 January 2024.*%m/%d"),
        (["1.2.2024"], None, r"1 February 2024 or 2 January 2024.*'%d\.%m\.%Y' or '%m\.%d\.%Y'"),
        (["30/01/2024", "31/01/2024", "1/31/2024"], None, "line 4 .* unlike.*%d/%m/%Y.*%m/%d/%Y"),
        (["31/01/2024", "30/02/2024"], None, "line 3 .* not a valid date"),
        (["31-Jan-24"], None, "four digits.*'%d-%b-%y'"),
        (["31/01/2024", "2024-02-01"], None, "line"),
        (["28/02/24"], "%d/%m/%Y", "'28/02/24' at line 2 .* four digits"),
        (["28/02/24"], "%Y", "'28/02/24' at line 2"),
        (["28/02/2024", "30/02/2024"], "%d/%m/%Y", "'30/02/2024' at line 3"),
        (["1/2/2024 9:00", "1/2/2024 25:00", "1/2/2024 9:61"], "%d/%m/%Y", "25:00' at line 3"),
        (["1/2/2024 9:00", "1/2/2024 9:61"], "%d/%m/%Y %H:%M", "9:61' at line 3"),
        (["1/2/2024", "1/31/2024"], "%d/%m/%Y", "'1/31/2024' at line 3"),
        (["20240101", "20240102", "2024111"], "%Y%m%d", "'2024111' at line 4"),
        (["1"], {"z": "%Y"}, "`date_format` option names 'z'"),
        (["1"], "dd/mm/yyyy", "`date_format` option must be"),
    ],
)
def test_unclear_or_wrong_dates_are_named(save, cells, date_format, message):
    with pytest.raises(ValueError, match=message):
        read(save(table_of(cells)), date_format=date_format)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("prices", [[120] * 3, [120] + [1500] * 200])
def test_only_date_columns_are_dates(save, prices):
    rows = [["x", "y"], *([2000, price] for price in prices)]
    for content in ("".join(f"{x},{y}\n" for x, y in rows), workbook(a=rows)):
        assert read(save(content), date_format="%Y") == {"x": [10957] * len(prices), "y": prices}


def test_numbers_that_all_look_like_years_need_the_columns_name(save):
    path = save("x,y\n2000,1500\n")
    with pytest.raises(ValueError, match=r"'x', 'y' .* date_format=\{'x': '%Y'\}"):
        read(path, date_format="%Y")
    for each in (path, save(parquet(x=[2000], y=[1500]), "data.parquet")):
        assert read(each, date_format={"x": "%Y"}) == {"x": [10957], "y": [1500]}
    assert read(save("x,y\n19700102,19700103\n"), date_format="%Y%m%d") == {"x": [1], "y": [2]}


@pytest.mark.parametrize(
    "content",
    [
        "x,y\nHz,ohm\n1,2.5\n2,5\n",
        "Sweep 3\n\nx;y\n[1/s];Ω\n\n1;2,5\n2;5\n",
        "g,x,y\n,,°C\na,1,2.5\nb,2,5\n",
        "g,x,y\n[-],[s],[m s-1]\na,1,2.5\nb,2,5\n",
        "g,x,y\n,-,-\na,1,2.5\nb,2,5\n",
        "# x y\n# s %\n1 2.5\n2 5\n",
        workbook(a=[["x", "y"], ["Hz", "ohm"], [1, 2.5], [2, 5]]),
    ],
    ids=range(7),
)
def test_a_row_of_units_is_skipped(save, content):
    path = save(content)
    assert read(path) == {"x": [1, 2], "y": [2.5, 5]}
    (note,) = FileTable(ds.Files(path), "xy").notes
    assert note.startswith("A row of units was skipped")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("g,y\ncontrol,n.d.\na,1\nb,2\nc,3\n", "'n.d.' at line 2"),
        ("x,y\n,#DIV/0!\n1,1\n2,2\n", "'#DIV/0!' at line 2"),
        ("x,y\n,<0.1\n1,1\n2,2\n", "'<0.1' at line 2"),
        ("x,y\nHz,ohm\n1,2\n2,oops\n3,4\n", "'oops' at line 4"),
    ],
)
def test_a_flawed_row_is_not_taken_for_units(save, content, message):
    with pytest.raises(ValueError, match=message):
        read(save(content), names="y")


def test_the_report_tells_of_the_units_even_after_saving(save, tmp_path):
    fit = ds.fit("z ~ a*f", save("f,z\nHz,ohm\n1,2\n2,4\n"))
    fit.save(tmp_path / "saved.fit")
    assert fit.params == pytest.approx({"a": 2})
    for each in (fit, ds.load(tmp_path / "saved.fit")):
        assert "A row of units was skipped: 'Hz', 'ohm' at line 2 of" in str(each)


def test_a_header_that_is_not_found_points_to_the_option(save):
    path = save("name,value\n" * 400 + "f,z\n1,2\n2,4\n")
    with pytest.raises(ValueError, match=r"taken from line 1 of .*`header`"):
        ds.fit("z ~ a*f", path)
    assert ds.fit("z ~ a*f", ds.Files(path, header=401)).params == pytest.approx({"a": 2})


def test_a_first_row_of_missing_values_is_data(save):
    assert read(save("x,y\nNA,inf\n1,2\n")) == {"x": [None, 1], "y": [np.inf, 2]}


@pytest.mark.parametrize("lengths", [[2, 100], [0.25, 60, 61, 40_000], [-1.5, -400], [None, 100]])
def test_workbook_durations_are_days(save, lengths):
    cells = ["NA" if each is None else dt.timedelta(days=each) for each in lengths]
    rows = [[], [None, "Title"], [None, "x", "y"], *([None, 0, cell] for cell in cells)]
    assert read(save(workbook(a=rows)))["y"] == lengths


def test_early_workbook_dates_are_not_durations(save):
    moments = [dt.datetime(1900, 1, 5), dt.datetime(1900, 4, 9)]
    assert read(save(workbook(a=[["x", "y"], *([0, x] for x in moments)])))["y"] == days(moments)


@pytest.mark.parametrize("labels", [["1", "2", "10"], [1, 2, 10], ["NA", "EU", " x"]])
def test_parquet_categories_give_the_frames_fit(tmp_path, labels):
    frame = pd.DataFrame({"g": pd.Categorical(labels * 2), "y": [1.0, 5, 2, 1.2, 5.2, 2.2]})
    frame.to_parquet(path := tmp_path / "data.parquet")
    fit, expected = (ds.fit("y ~ linear(g)", data) for data in (path, frame))
    assert (fit.levels, len(fit.params)) == (expected.levels, 3)
    assert fit.predict(path) == pytest.approx([1.1, 5.1, 2.1] * 2)


def test_parquet_decimals_are_the_nearest_floats(save):
    texts = [f"{n / 100:.2f}" for n in range(-200, 200)]
    path = save(parquet(y=[*map(Decimal, texts), None]))
    assert read(path, names="y")["y"] == [*map(float, texts), None]


def test_parquet_int96_reaches_the_year_9999(tmp_path):
    table = pa.table({"y": [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]})
    pq.write_table(table, path := tmp_path / "data.parquet", use_deprecated_int96_timestamps=True)
    assert read(path, names="y")["y"] == [2932896, -719162]


@pytest.mark.parametrize(("frequency", "start"), [("M", 18293), ("Q", 18262), ("W", 18302)])
def test_parquet_periods_are_the_days_on_which_they_start(tmp_path, frequency, start):
    frame = pd.DataFrame({"y": pd.PeriodIndex(["2020-02-14", None], freq=frequency)})
    frame.to_parquet(path := tmp_path / "data.parquet")
    assert read(path, names="y")["y"] == [start, None]


def test_parquet_periods_are_read_before_pandas_is_imported(tmp_path):
    frame = pd.DataFrame({"y": pd.PeriodIndex(["2020-02"], freq="M")})
    frame.to_parquet(path := tmp_path / "data.parquet")
    script = (
        "import sys, downslope as ds; from downslope.data.file_table import FileTable;"
        "assert FileTable(ds.Files(sys.argv[1])).read('y')['y'] == [18293]"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_a_named_range_index_in_parquet_is_a_column(tmp_path):
    frame = pd.DataFrame({"y": [1.0, 2, 3]}, pd.RangeIndex(10, 40, 10, name="x"))
    frame.to_parquet(path := tmp_path / "data.parquet")
    assert read(path) == {"x": [10, 20, 30], "y": [1, 2, 3]}
    assert read(path, names="x") == {"x": [10, 20, 30]}


def test_a_parquet_page_that_fails_its_checksum_is_refused(tmp_path):
    path, values = tmp_path / "data.parquet", np.arange(100.0)
    options = {"compression": None, "use_dictionary": False, "write_page_checksum": True}
    pq.write_table(pa.table({"y": values}), path, **options)
    content = bytearray(path.read_bytes())
    content[content.index(values[50:52].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        read(path, names="y")


@pytest.mark.parametrize("first", [2**53, -(2**53) - 1, 2**63 + 1, 10**25])
def test_long_ids_stay_distinct_beside_a_missing_one(save, first):
    ids = [first, None, first + 1]
    kind = pa.int64() if first < 2**63 else pa.uint64() if first < 2**64 else pa.decimal128(30)
    for content in (table_of(x or "" for x in ids), parquet(y=pa.array(ids, kind))):
        column = FileTable(ds.Files(save(content))).read(["y"], labels=["y"])["y"]
        assert [x and int(x) for x in plain(as_categories(column))] == ids
