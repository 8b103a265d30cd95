"""The forecasting example, and how it reads CSV files."""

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
        (EUROPEAN, "--delimiter ;", "line 2 has '1,5'.* --decimal"),
        (CLEAN.replace("1200", '"1,200"'), "", "line 5 has '1,200'.* thousands"),
        (CLEAN.replace("1200", "1,200"), "", "line 5 has more cells"),
        (CLEAN.replace("1200", "1e999"), "", "line 5 has '1e999'"),
        (CLEAN.replace("1200", '"1200'), "", "is not CSV"),
        (LOCAL, "", "line 2 has the time '27/02/2024'.* --time-format"),
        (CLEAN + "Total,1203.5\n", "", "line 7 has the time 'Total'"),
        (dated(1, 2, 2, 3, 4), "", "lines 3 and 4 have the same time"),
        (dated(1, 2, 3, 4, 4.5), "", "line 6 is not a whole number of steps"),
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
