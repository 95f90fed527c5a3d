"""Files as people save them give the clean file's result, or a message that names the cause."""

import bz2
import csv
import datetime as dt
import gzip
import io
import lzma
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from data.saved_files import parquet, plain, read, workbook

from downslope.data import records
from downslope.data.categories import Categories, recode
from downslope.data.files import Files
from downslope.data.inputs import as_table

CLEAN = "x,y\n1,2.5\n2,-4.25\n3,6\n"
EXPECTED = {"x": [1, 2, 3], "y": [2.5, -4.25, 6]}


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("data.csv", content)
    return buffer.getvalue()


SHEET = [["x", "y"], [1, 2.5], [2, -4.25], [3, 6]]
SAME_AS_CLEAN = {
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'x,y\n1,"2,5"\n2,"-4,25"\n3,6',
    "aligned": "  x      y \n  1    2.5\n\n  2\t -4.25  \r\n  3      6",
    "savetxt": "# A fit of y against x\n# x y\n1 2.5\n2 -4.25\n3 6\n",
    "write.table": '"x" "y"\n"1" 1 2.5\n"2" 2 -4.25\n"3" 3 6\n',
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "empty rows": 'x,y\n,\n1,2.5\n\n  \n2,-4.25\n"",""\n3,6\n , \n,,,\n',
    "title": "Plot of y against x and a,\n,\n" + CLEAN,
    "settings above": "Operator,Ada\na,0.5\n\n" + CLEAN,
    "separator line": "sep=:\n" + CLEAN.replace(",", ":"),
    "unnamed index": ",x,y\n0,1,2.5\n1,2,-4.25\n2,3,6\n",
    "numbers as names": "Sales,by year\nx,y,2024\n1,2.5,0\n2,-4.25,0\n3,6,0\n",
    "spaces": ' x , y ,note\n1, 2.5, "a, b"\n2 , -4.25,\n3, 6 ,5" pipe\n',
    "separator after rows": "x,y\n1,2.5,\n2,-4.25,\n3,6,\n",
    "separator after header": CLEAN.replace("y", "y,"),
    "letter case": CLEAN.upper(),
    "minus sign": CLEAN.replace("-", "−"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(CLEAN),
    "Parquet": parquet(**EXPECTED),
    "workbook": workbook(notes=[["Read me"]], data=[["Title"], [], *SHEET[:2], [], *SHEET[2:]]),
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_variants_give_the_clean_result(save, variant):
    assert read(save(SAME_AS_CLEAN[variant])) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        (CLEAN.encode("utf-16"), "`encoding`", {"encoding": "utf-16"}),
        (CLEAN.encode("utf-16-le"), "`encoding`", {"encoding": "utf-16-le"}),
        (("Größe\n" + CLEAN).encode("cp1252"), "`encoding`", {"encoding": "cp1252"}),
        (CLEAN[4:], "line 1 holds only numbers.*`header`", {"header": ["x", "y"]}),
        ("note\n" * 400 + CLEAN, "no column 'x'", {"header": 401}),
        (CLEAN.replace(",", "~"), "no column 'x'", {"separator": "~"}),
        (CLEAN + "Total,4.25\n\n", "line 5 .*`footer`", {"footer": 1}),
        (CLEAN + "\nSource: us\nEnd\n", "Line 6 .*`footer`", {"footer": 2}),
        ("x;y\n1,000;2,500\n2;-4,250\n3;6\n", "line 2 .*`decimal`", {"decimal": ","}),
        (workbook(a=SHEET[:2], b=SHEET), "'a', 'b'.*`sheet`", {"sheet": "b"}),
        (workbook(a=[*SHEET, ["Sum", 4.25]]), "row 5 .*`footer`", {"footer": 1, "sheet": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_an_option_settles_what_is_unclear(save, content, message, options):
    with pytest.raises(ValueError, match=message):
        read(save(content))
    assert read(save(content), **options) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows"),
        ("x,y,y\n1,2,3\n", "Several columns"),
        (CLEAN + "\n4,5,6\n7,8\n", "Line 6 of .* has 3 fields where the header has 2"),
        (CLEAN + "4\n7,8\n", "Line 5 of .* has 1 field where"),
        ("x,y\n1,2,5\n2,3,5\n", "Line 2 of .* has 3 fields"),
        (CLEAN + "4,#DIV/0!\n", "'#DIV/0!' at line 5"),
        (CLEAN + CLEAN, "'x' at line 5"),
        ("x,y\n1,5 kg\n2,6 kg\n", "'5 kg' at line 2"),
        ("x;y\n1;2,5\n2;3,5\n3;1.234\n", r"'1\.234' at line 4.*`decimal`"),
        ("x,y\n2024-02-28,1\n2024-02-30,2\n", "'2024-02-30' at line 3"),
        ("x,y\n01/02/2024,1\n", "`date_format`"),
        ('x,y,z\n1,2,"a\n3,4,b\n', "Line 2 of .* quote that is never closed"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged"),
        (parquet(**EXPECTED)[:-9], "damaged"),
        (workbook(a=SHEET)[:-99], "damaged"),
        (workbook(a=[[], *SHEET, [4, "high"]]), "'high' at row 6 of sheet 'a'"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_faults_are_named(save, content, message):
    with pytest.raises(ValueError, match=message):
        read(save(content))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "NA", "", "-", "inf"], {}, [1, None, None, None, np.inf]),
        (["TRUE", "false"], {}, [True, False]),
        (["None", " b", "NA", "a", "7"], {}, ["None", "b", None, "a", "7"]),
        (["1970-01-02", "1970-01-02 12:00"], {}, [1, 1.5]),
        (["1970-01-02T06:00:00+06:00", "1970-01-02T12:00:00Z"], {}, [1, 1.5]),
        (["1970/01/02", "1970-01-02T18:00:00.000000001+0600"], {}, [1, 1.5]),
        (["03/01/1970"], {"date_format": "%d/%m/%Y"}, [2]),
        (["06:00", "36:00:00"], {}, [0.25, 1.5]),
        (["1,234", "1,234,567.5"], {"decimal": "."}, [1234, 1234567.5]),
        (["1.234", "1 234,5"], {"decimal": ","}, [1234, 1234.5]),
        (["9007199254740993", "1"], {}, [9007199254740993, 1]),
        (["3", "7.0", "7", ""], {"labels": "y"}, [3, 7, 7, None]),
        (["1", "2", "3+"], {"labels": "y"}, ["1", "2", "3+"]),
        (["1.1", "1.10"], {"labels": "y"}, ["1.1", "1.10"]),
    ],
)
def test_cells(save, cells, options, expected):
    path = save("x;y\n" + "".join(f"0;{cell}\n" for cell in cells))
    assert read(path, **options)["y"] == expected


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ([1e-12, 0.1234567890123, "2", None], {}, [1e-12, 0.1234567890123, 2, None]),
        ([1.234, "1.234", "2,5"], {"decimal": ","}, [1.234, 1234, 2.5]),
        ([dt.datetime(1970, 1, 2, 12), dt.date(1970, 1, 4)], {}, [1.5, 3]),
        ([dt.timedelta(hours=36), dt.time(6)], {}, [1.5, 0.25]),
        ([dt.time(6), "NA"], {}, [0.25, None]),
    ],
)
def test_workbook_cells(save, cells, options, expected):
    path = save(workbook(a=[["x", "y"], *([0, cell] for cell in cells)]))
    assert read(path, **options)["y"] == expected


def test_names_that_differ_by_case_are_two_columns(save):
    assert read(save("t,T\n1,2\n"), names="tT") == {"t": [1], "T": [2]}


def test_a_row_with_only_unused_cells_is_missing_not_blank(save):
    assert read(save("x,y,z\n1,2,3\n,,3\n,,\n")) == {"x": [1, None], "y": [2, None]}


def test_whole_numbers_are_integers_until_a_fraction_comes(save, monkeypatch):
    monkeypatch.setattr(records, "BLOCK_SIZE", 1 << 14)
    columns = as_table(save("x,y,g\n" + "1,2,3\n" * 50_000 + "1.5,2.7,4\n")).read("xyg")
    assert [column[[0, -1]].tolist() for column in columns.values()] == [[1, 1.5], [2, 2.7], [3, 4]]
    assert columns["g"].dtype == np.int64


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1,oops", "'oops' at line 502"),
        (b"1,2,3", "Line 502 .* 3 fields"),
        (b'1,"2', "Line 502 .* never closed"),
    ],
)
def test_late_faults_name_their_line(save, line, message):
    with pytest.raises(ValueError, match=message):
        read(save(b"x,y\n" + b"1,2\n" * 500 + line + b"\n" + b"1,2\n" * 500))


def test_a_late_foreign_byte_names_the_encoding(save):
    with pytest.raises(ValueError, match="`encoding`"):
        read(save(b"x,y\n" + b"1,a\n" * 9000 + b"1,\xe9\n"))


def test_later_files_add_categories_types_and_columns(save, tmp_path):
    save("x,y,g\n1,2,\n", "run1")
    save(parquet(g=["m"], X=np.float32([2]), y=[None]), "run2")
    save("y;x;g;z\n0,5;3;a;9\n", "run10")
    table = as_table(tmp_path / "run*")
    assert table.names == ("x", "y", "g", "z")
    columns = table.read(table.names)
    assert [plain(column) for column in columns.values()] == [
        [1, 2, 3],
        [2, None, 0.5],
        [None, "m", "a"],
        [None, None, 9],
    ]
    assert columns["g"].levels == ("a", "m")
    assert table.locate(1) == f"row 1 of {tmp_path / 'run2'}"
    assert table.locate(2) == f"line 2 of {tmp_path / 'run10'}"


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("x,y\n2024-01-01,1\n", "changes from numbers to dates at line 2 of .*b.csv"),
        ("x,y\nlow,1\n", "'low' at line 2 of .*b.csv"),
        ("u,v\n1,2\n", "b.csv has none of the columns"),
    ],
)
def test_files_that_disagree(save, second, message):
    with pytest.raises(ValueError, match=message):
        read(save(CLEAN, "a.csv"), save(second, "b.csv"))


def test_a_file_named_twice_is_read_once(save, tmp_path):
    path = save(CLEAN, "[1].csv")
    assert plain(as_table([str(path), tmp_path / "*.csv"]).read(["x"])["x"]) == EXPECTED["x"]


def test_bad_paths(tmp_path):
    with pytest.raises(ValueError, match="is a URL"):
        read("file:///data.csv")
    with pytest.raises(ValueError, match="is a folder"):
        read(tmp_path)
    with pytest.raises(FileNotFoundError, match="No file matches"):
        read(tmp_path / "*.csv")


@pytest.mark.parametrize(
    "option",
    [{"encoding": "zip"}, {"separator": ";;"}, {"decimal": ";"}, {"header": 0}, {"footer": -1}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        Files("data.csv", **option)


@pytest.mark.parametrize("variant", ["gzip", "Parquet", "workbook"])
def test_standard_input_can_be_read_twice(monkeypatch, variant):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(SAME_AS_CLEAN[variant])))
    files = Files("-")
    for _ in range(2):
        assert plain(as_table(files, "xy").read(["y"])["y"]) == EXPECTED["y"]


def test_pandas_is_never_imported(save):
    paths = [
        save("x,y,g\n2024-01-01,NA,a\n\n2024/01/02,-,b\n"),
        save(parquet(x=[dt.date.min], y=[1.5], g=["c"]), "data.parquet"),
        save(workbook(a=[["x", "y", "g"], [dt.date.max, 1, "d"]]), "data.xlsx"),
    ]
    script = (
        "import sys; from downslope.data.inputs import as_table;"
        "as_table(sys.argv[1:]).read('xyg'); sys.exit('pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("seed", range(30))
def test_random_files_come_back_with_their_lines(save, seed):
    random = np.random.default_rng(seed)
    separator, line_end = random.choice([",", ";", "\t"]), random.choice(["\n", "\r\n", "\r"])
    encoding = random.choice(["utf-8", "utf-8-sig", "utf-16"])
    words = ["plain", "é", "a,b;c", 'say "no"', "two\nlines"][: random.integers(2, 6)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow("xyg")
    rows, lines = [], []
    for x in range(200):
        if random.random() < 0.03:
            text.write(random.choice(["\n", 2 * separator + "\n"]))
        lines.append(text.getvalue().count("\n") + 1)
        y = None if random.random() < 0.05 else random.normal() * 10.0 ** random.integers(-9, 9)
        rows.append((x, y, str(random.choice(words))))
        writer.writerow(rows[-1])
    path = save(text.getvalue().replace("\n", line_end).encode(encoding))

    table = as_table(Files(path, encoding=encoding))
    assert list(zip(*map(plain, table.read("xyg").values()), strict=True)) == rows
    assert [table.locate(row) for row in range(200)] == [f"line {n} of {path}" for n in lines]


def test_labels_that_look_the_same_are_one(save):
    path = save("x,y\nZ\u00fcrich,1\nZu\u0308rich,2\nZ\u00fcrich\0,3\nBern,4\n")
    assert read(path)["x"] == ["Z\u00fcrich"] * 3 + ["Bern"]
    column = as_table(path).read(["x"])["x"]
    assert list(recode(column, ("Bern", "Zu\u0308rich"), "x")) == [1, 1, 1, 0]


def test_text_stays_as_written_and_an_unclear_number_is_refused(save):
    table = as_table(save("x,y\n007,1\n007,2\n"))
    assert plain(table.read(["x"], text=["x"])["x"]) == ["007", "007"]
    with pytest.raises(ValueError, match="has not seen"):
        recode(Categories(np.zeros(2, int), (7,)), ("007", "7", "A"), "x")
