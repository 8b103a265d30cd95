"""The forecasting example, and how it reads CSV files."""

import datetime
import pathlib
import re
import sys

import numpy as np
import pytest

pytest.importorskip("tensorboardX")
sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "examples"))

import forecaster
import series

CLEAN = "day,sales\n2024-02-27,1.5\n2024-02-28,\n2024-02-29,-2\n2024-03-01,1200\n2024-03-02,4\n"
VALUES = [1.5, np.nan, -2, 1200, 4]


def dated(*times):
    cells = "1.5", "", "-2", "1200", "4"
    return "day,sales\n" + "".join(f"{t},{cell}\n" for t, cell in zip(times, cells, strict=True))


LOCAL = dated("27/02/2024", "28/02/2024", "29/02/2024", "1/3/2024", "2/3/2024")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture(autouse=True)
def as_users_run_it(tmp_path, monkeypatch, lenient):
    monkeypatch.chdir(tmp_path)


def write(content):
    pathlib.Path("data.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return ["--data", "data.csv"]


SAVED = {
    "clean": (CLEAN, []),
    "Excel's UTF-8": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), []),
    "old Mac": (CLEAN.replace("\n", "\r"), []),
    "quoted": (re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN), []),
    "spaces": (CLEAN.replace(",", " , "), []),
    "empty margins": (",,,\n" + re.sub(r"(.+)\n", r",\1,\n", CLEAN) + ",,,\n\n", []),
    "#N/A": (CLEAN.replace(",\n", ",#N/A\n"), []),
    "short row": (CLEAN.replace(",\n", "\n"), []),
    "missing row": (CLEAN.replace("2024-02-28,\n", ""), []),
    "scientific": (CLEAN.replace("1200", "1.20E+03"), []),
    "newest first": ("day,sales\n" + "\n".join(CLEAN.splitlines()[:0:-1]), []),
    "compact dates": (re.sub(r"(\d)-", r"\1", CLEAN), []),
    "months": (dated("2023-11-30", "2023-12-31", "2024-01-31", "2024-02-29", "2024-03-31"), []),
    "seconds": (dated(0.1, 0.2, 0.3, 0.4, 0.5), []),
    "nanoseconds": (dated(*range(1_700_000_000_000_000_001, 1_700_000_000_000_000_006)), []),
    "a count with a missing row": (dated(98, 99, 100, 101, 102).replace("99,\n", ""), []),
    "ISO months": (dated("1659-11", "1659-12", "1660-01", "1660-02", "1660-03"), []),
    "ISO weeks": (dated("2020-W52", "2020-W53", "2021-W01", "2021-W02", "2021-W03"), []),
    "summer time": (
        dated(*(f"2024-0{m}-15T00:00+0{int(m > 3)}:00" for m in range(1, 6))),
        [],
    ),
    "pandas' index": (CLEAN.removeprefix("day"), []),
    "blank first line": ("\n" + CLEAN, []),
    "one column": ("sales\n1.5\n\n-2\n1200\n4\n", []),
    "notes": (
        CLEAN.replace("sales\n", "sales,note\n").replace("-2\n", '-2,"a,\nb"\n'),
        ["--column", "sales"],
    ),
    "local dates": (LOCAL, ["--time-format", "%d/%m/%Y"]),
    "no times": (LOCAL, ["--time-column", ""]),
    "European": (EUROPEAN, ["--delimiter", ";", "--decimal", ","]),
}


@pytest.mark.parametrize("name", SAVED)
def test_how_a_file_was_saved_makes_no_difference(name):
    content, flags = SAVED[name]
    data = series.read(forecaster.parse_arguments([*write(content), *flags]))
    assert data.name == "sales"
    np.testing.assert_array_equal(data.values, VALUES)


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", "", "needs a row of headings"),
        (CLEAN.encode("utf-16"), "", "is not UTF-8"),
        (CLEAN.partition("\n")[2], "", "first row must hold headings"),
        (EUROPEAN, "", "separated by ';'; pass --delimiter"),
        (EUROPEAN, "--delimiter ;", "row 2 has '1,5'.* --decimal"),
        (CLEAN.replace("1200", '"1,200"'), "", "row 5 has '1,200'.* thousands"),
        (CLEAN.replace("1200", "1,200"), "", "row 5 has more cells"),
        (CLEAN.replace("1200", "1e999"), "", "row 5 has '1e999'"),
        (CLEAN.replace("1200", '"1200'), "", "is not CSV"),
        ('t,note,y\n1,"a,1\n2,b,2\n3,"c,3\n4,d,4\n', "", "is not CSV"),
        (LOCAL, "--time-format %Q", "--time-format is not a pattern"),
        (LOCAL, "--time-format mixed", "--time-format is not a pattern"),
        (dated(1, 2, "x", 4, 5), "", "row 4 has 'x', which is no number"),
        (dated(2023.3, 2023.4, 2024.1, 2024.2, 2024.3), "", "skip to 2024.1 in row 4"),
        (LOCAL, "", "row 2 has '27/02/2024'.* --time-format"),
        (CLEAN + "Total,1203.5\n", "", "row 7 has 'Total'"),
        (dated(1, 2, 2, 3, 4), "", "rows 3 and 4 have the same time"),
        (dated(1, 2, 3, 4, 4.5), "", "row 6 is not a whole number of steps"),
        (dated(1, 2, 3, 4, "1e300"), "", "more than 1000000 steps"),
        (CLEAN, "--column Sales", r"one of its headings, \['day', 'sales'\]"),
        ("day,sales\n1,\n2,\n", "", "'sales' has no numbers"),
        (CLEAN, "", "has 5 steps, too few for --window 48"),
        ("day,sales\n1,1\n2,2\n3,3\n4,\n", "--window 1 --horizon 1", "only gaps .* validation"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(content, flags, message):
    with pytest.raises(SystemExit, match=rf"^data\.csv.*{message}.*\Z"):
        forecaster.main([*write(content), *flags.split()])


def every(**step):
    return [datetime.datetime(2019, 12, 1) + i * datetime.timedelta(**step) for i in range(240)]


MONTHS = [datetime.datetime(2004 + i // 12, 1 + i % 12, 1) for i in range(240)]
TIMES_IN_DIGITS = {
    "%Y%m": MONTHS,
    "%Y.%m": MONTHS,
    "%y%m": MONTHS,
    "%m%Y": MONTHS,
    "%m.%Y": MONTHS,
    "%G%V": every(weeks=1),
    "%Y%j": every(days=1),
    "%y%m%d": every(days=1),
    "%d%m%Y": every(days=1),
    "%Y%m%d%H": every(hours=1),
    "%Y%m%d%H%M": every(minutes=10),
    "%Y%m%d%H%M%S": every(hours=1),
    "%H%M": every(minutes=1),
    "%H.%M": every(minutes=5),
}


@pytest.mark.parametrize("pattern", TIMES_IN_DIGITS)
def test_times_in_digits_are_not_taken_for_numbers(pattern):
    rows = [f"{time:{pattern}},{i}\n" for i, time in enumerate(TIMES_IN_DIGITS[pattern]) if i != 7]
    flags = write("time,sales\n" + "".join(rows))
    with pytest.raises(SystemExit, match="as dates would; pass --time-format"):
        series.read(forecaster.parse_arguments(flags))
    data = series.read(forecaster.parse_arguments([*flags, "--time-format", pattern]))
    np.testing.assert_array_equal(data.values, [*range(7), np.nan, *range(8, 240)])


@pytest.mark.parametrize(("first", "step"), [(0, 1), (1850, 1), (1_704_067_200, 3600), (0, 50)])
def test_numbers_with_missing_rows_are_not_taken_for_dates(first, step):
    is_kept = np.random.default_rng(0).random(240) < 0.8
    is_kept[[0, -1]], is_kept[95:105] = True, False
    content = "t,sales\n" + "".join(f"{first + i * step},{i}\n" for i in np.flatnonzero(is_kept))
    data = series.read(forecaster.parse_arguments(write(content)))
    np.testing.assert_array_equal(data.values, np.where(is_kept, np.arange(240), np.nan))


def test_times_that_skip_as_dates_do_can_be_declared_numbers():
    flags = [*write(dated(202411, 202412, 202501, 202502, 202503)), "--time-format", "number"]
    values = series.read(forecaster.parse_arguments(flags)).values
    np.testing.assert_array_equal(values, [*VALUES[:2], *[np.nan] * 88, *VALUES[2:]])


def test_the_ensemble_continues_a_wave_with_gaps(capsys):
    wave = 1000 + 10 * np.sin(np.arange(306) * 2 * np.pi / 12)
    cells = np.where(np.random.default_rng(0).random(300) < 0.2, "", wave[:300].astype(str))
    content = "t,$ of \\x $\n" + "".join(f"{t},{cell}\n" for t, cell in enumerate(cells))
    flags = "--window 12 --horizon 6 --members 2 --hidden 16 --steps 200 --learning-rate 0.02"
    forecaster.main([*write(content), *flags.split(), "--plot", "plots/wave.png"])
    output = capsys.readouterr().out
    forecast = np.array(re.search(r"^forecast (.*)", output, re.MULTILINE)[1].split(), float)
    np.testing.assert_allclose(forecast, wave[300:], rtol=0, atol=1.5)
    assert pathlib.Path("plots/wave.png").read_bytes().startswith(b"\x89PNG")
