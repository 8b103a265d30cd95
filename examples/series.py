"""Reads the time series of `forecaster.py` from a CSV file, or makes one up.

Tables and columns keep the numbers of their rows in the file as their index, for the errors.
"""

import argparse
import decimal
import io
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import training

GAPS = {"", "na", "n/a", "#n/a", "nan", "null"}
MOST_STEPS = 1_000_000
# Where a part of a date can lie among a number's digits: how many digits follow it, how many it
# has, and its largest value. These are a quarter; a month, week, day, hour, minute or second; a day
# of the year; and a year that comes last.
DATE_PARTS = [
    (0, 1, 4),
    *((following, 2, 59) for following in (0, 2, 4, 6, 8)),
    *((following, 3, 366) for following in (0, 2, 4, 6)),
    (0, 4, 2100),
]
ADVICE = (
    "pass --time-format with a pattern such as %d/%m/%Y, %Y%m or %Y%m%d%H, or with 'number' if the "
    "times are plain numbers, or pass --time-column '' to take the rows as evenly spaced"
)


class Series(NamedTuple):
    name: str
    values: np.ndarray  # at evenly spaced times, with NaN in the gaps


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--column", help="the heading of the values; the default is the last column")
    add("--time-column", help="that of the times; the default is the first, and '' means none")
    add("--time-format", help="a pattern for strptime, such as %%d/%%m/%%Y, or 'number'")
    add("--delimiter", default=",", choices=[",", ";", "|", "tab"], metavar="{, ; | tab}")
    add("--decimal", default=".", choices=[".", ","], metavar="{. ,}", help="the decimal mark")


def made_up() -> Series:
    """Ninety days of hours, with a daily and a weekly cycle, stray gaps and two outages."""
    rng, hours = np.random.default_rng(0), np.arange(90 * 24)
    daily, weekly = (np.sin(2 * np.pi * hours / period) for period in (24, 7 * 24))
    values = 50 + (10 + 4 * weekly) * daily + 5 * weekly + rng.normal(0, 1, len(hours))
    values[rng.random(len(hours)) < 0.1] = np.nan
    values[500:540] = values[-50:-42] = np.nan
    return Series("demand", values)


def read(args: argparse.Namespace) -> Series:
    """An empty cell is a gap, and so is a time that has no row."""
    try:
        table = read_table(training.read_text(args.data), args.delimiter.replace("tab", "\t"))
        headings = table.columns.tolist()
        column = find(headings, "--column", args.column, default=len(headings) - 1)
        values = parse_values(table.iloc[:, column], args.decimal)
        if args.time_column == "" or len(headings) == 1:
            return Series(headings[column], values.to_numpy())
        time_column = find(headings, "--time-column", args.time_column, default=0)
        if time_column == column:
            raise ValueError("the values cannot also be the times; pass --time-column")
        cells = table[table.ne("").any(axis=1)].iloc[:, time_column]
        steps = count_steps(parse_times(cells, args.time_format, args.decimal))
    except ValueError as error:
        raise SystemExit(f"{args.data}: {error}") from error
    spaced = values[steps.index].set_axis(steps).reindex(range(steps.max() + 1))
    return Series(headings[column], spaced.to_numpy())


def read_table(text: str, delimiter: str) -> pd.DataFrame:
    """The cells as text, under their headings, without the margins that spreadsheets leave."""
    widest = max(line.count(delimiter) for line in text.split("\n")) + 1
    try:
        table = pd.read_csv(
            io.StringIO(text),
            sep=delimiter,
            names=range(widest),
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,  # which are the gaps, in a file of one column
            engine="python",  # the other lets a stray quote swallow the rows that follow
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"it is not CSV with the --delimiter {delimiter!r}: {error}") from error
    table = table.fillna("").map(str.strip).set_axis(range(1, len(table) + 1))
    filled = table.index[table.ne("").any(axis=1)]
    if len(filled) < 2:
        raise ValueError("it needs a row of headings, and values below it")
    # A column with cells stays even with no heading, which is how pandas writes its index.
    table = table.loc[filled[0] : filled[-1], table.ne("").any()]
    headings, table = table.iloc[0], table.iloc[1:]
    named = headings[headings != ""]
    other = re.search(r"[,;|\t]", named.iloc[0])
    if len(named) == 1 and other and other[0] != delimiter:
        raise ValueError(f"its columns seem to be separated by {other[0]!r}; pass --delimiter")
    if (is_long := table.loc[:, named.index[-1] + 1 :].ne("").any(axis=1)).any():
        raise ValueError(f"row {is_long.idxmax()} has more cells than there are headings")
    return table.set_axis(headings.tolist(), axis=1)


def find(headings: list[str], flag: str, name: str | None, default: int) -> int:
    if name is None and re.fullmatch(number_pattern("."), headings[-1]):
        raise ValueError(f"its first row must hold headings, but ends in the number {headings[-1]}")
    if name is not None and headings.count(name) != 1:
        raise ValueError(f"{flag} must name one of its headings, {headings}, but is {name!r}")
    return default if name is None else headings.index(name)


def number_pattern(mark: str) -> str:
    """It matches plain numbers only, since a separator of thousands could be a decimal mark."""
    return rf"[-+]?(?:[0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)(?:[eE][-+]?[0-9]{{1,3}})?"


def require(is_right: pd.Series, cells: pd.Series, fault: str) -> None:
    """Raises for the first cell that is not right."""
    if not is_right.all():
        row = is_right.idxmin()
        raise ValueError(f"row {row} has {cells[row]!r}, which {fault}")


def parse_values(cells: pd.Series, mark: str) -> pd.Series:
    numbers = cells.where(cells.str.fullmatch(number_pattern(mark)), "nan")
    values = numbers.str.replace(mark, ".").astype(float)
    require(
        (values.abs() <= 1e100) | cells.str.lower().isin(GAPS),
        cells,
        f"is not a plain number up to 1e100 with the --decimal {mark!r}, and no unit or separator "
        "of thousands",
    )
    if values.isna().all():
        raise ValueError(f"the column {cells.name!r} has no numbers")
    return values


def parse_times(cells: pd.Series, pattern: str | None, mark: str) -> pd.Series:
    """Numbers, dates, or for a monthly series the count of months."""
    is_number = cells.str.fullmatch(number_pattern(mark))
    is_iso = not is_number.iloc[0] or cells.str.fullmatch(r"(?:19|20)\d{6}").all()  # 20240131
    if pattern != "number" and (pattern or is_iso):
        return parse_dates(cells, pattern)
    require(is_number, cells, "is no number, though the times are read as numbers")
    numbers = cells.str.replace(mark, ".").map(decimal.Decimal)  # so that steps of 0.1 are exact
    if not pattern and (row := skip_of_a_calendar(numbers)):
        raise ValueError(f"its times skip to {cells[row]} in row {row}, as dates would; {ADVICE}")
    return numbers


def skip_of_a_calendar(numbers: pd.Series) -> int | None:
    """The first row to which the numbers skip as dates do, from 202412 to 202501, if they do.

    That is when some of their digits stay within the range of a part of a date, and numbers are
    missing wherever the digits before those advance. To read them as numbers would invent gaps.
    """
    places = max(0, *(-number.as_tuple().exponent for number in numbers))
    digits = numbers.sort_values().map(lambda number: int(number.scaleb(places))).astype(object)
    strides = digits.diff().dropna()
    is_skip = strides > strides.min()
    for following, width, largest in DATE_PARTS if is_skip.any() else ():
        part = digits // 10**following % 10**width
        advance = (digits // 10 ** (following + width)).diff().dropna()
        is_in_range = part.min() < part.max() <= largest
        if is_in_range and (advance == 1).any() and is_skip[advance > 0].all():
            return (advance == 1).idxmax()
    return None


def parse_dates(cells: pd.Series, pattern: str | None) -> pd.Series:
    fault, text = f"is not a time that fits {pattern or 'ISO 8601'}; {ADVICE}", cells
    if pattern and "%" not in pattern:  # which pandas might take as leave to guess
        raise ValueError(f"--time-format is not a pattern for strptime: {pattern!r} has no %")
    if not pattern and re.fullmatch(r"\d{4}-?W\d\d(-?\d)?", cells.iloc[0]):  # pandas lacks these
        text = cells.str.replace("-", "").str.ljust(len("2024W011"), "1")
        pattern = "%GW%V%u"
    elif pattern and re.search("%[UVW]", pattern) and not re.search("%[aAuw]", pattern):
        text, pattern = cells + " 1", pattern + " %u"  # a week is read only with one of its days
    try:
        dates = pd.to_datetime(text, format=pattern or "ISO8601", utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise ValueError(f"--time-format is not a pattern for strptime: {error}") from error
    require(dates.notna(), cells, fault)
    if not dates.sort_values().diff().min() > pd.Timedelta(days=27):
        return dates
    # Summer time could move a day of the month in UTC, so each is read again in its own zone.
    local = text.map(
        lambda cell: pd.to_datetime(cell, format=pattern or "ISO8601").tz_localize(None)
    )
    is_monthly = local.dt.is_month_end.all() or local.dt.day.nunique() == 1
    return 12 * local.dt.year + local.dt.month if is_monthly else dates


def count_steps(times: pd.Series) -> pd.Series:
    """Each row's place on an even grid, whose step is the commonest time between two rows."""
    if (is_repeat := times.duplicated()).any():
        first, second = times.index[times == times[is_repeat.idxmax()]][:2]
        raise ValueError(f"rows {first} and {second} have the same time; if they differ, {ADVICE}")
    if len(times) == 1:
        return pd.Series(0, times.index)
    elapsed = times - times.min()
    step = elapsed.sort_values().diff().mode().iloc[0]
    if elapsed.max() / step >= MOST_STEPS:
        raise ValueError(f"its times span more than {MOST_STEPS} steps of {step}")
    steps = (elapsed // step).astype(int)
    if (is_between := steps * step != elapsed).any():
        row = is_between.idxmax()
        fault = f"is not a whole number of steps of {step}"
        raise ValueError(f"the time in row {row} {fault}; if it should be, {ADVICE}")
    return steps
