"""Reads the time series of `forecaster.py` from a CSV file, or makes one up."""

import argparse
import calendar
import csv
import datetime
import decimal
import io
import itertools
import math
import re
import statistics
from typing import NamedTuple

import numpy as np
import training

GAPS = {"", "na", "n/a", "#n/a", "nan", "null"}
MOST_STEPS = 1_000_000


class Series(NamedTuple):
    name: str
    values: np.ndarray  # at evenly spaced times, with NaN in the gaps


class Row(NamedTuple):
    line: int
    cells: list[str]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--column", help="the heading of the values; the default is the last column")
    add("--time-column", help="that of the times; the default is the first, and '' means none")
    add("--time-format", help="as for strptime, such as %%d/%%m/%%Y; the default is ISO 8601")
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
        headings, rows = read_table(training.read_text(args.data), args.delimiter)
        column = find(headings, "--column", args.column, default=len(headings) - 1)
        values = np.array([parse_value(row, column, args.decimal) for row in rows])
        if np.isnan(values).all():
            raise ValueError(f"the column {headings[column]!r} has no numbers")
        if args.time_column == "" or len(headings) == 1:
            return Series(headings[column], values)
        time_column = find(headings, "--time-column", args.time_column, default=0)
        if time_column == column:
            raise ValueError("the values cannot also be the times; pass --time-column")
        is_filled = [any(row.cells) for row in rows]
        steps = count_steps(list(itertools.compress(rows, is_filled)), time_column, args)
    except ValueError as error:
        raise SystemExit(f"{args.data}: {error}") from error
    spaced = np.full(max(steps) + 1, np.nan)
    spaced[steps] = values[is_filled]
    return Series(headings[column], spaced)


def read_table(text: str, delimiter: str) -> tuple[list[str], list[Row]]:
    """The headings and the rows, without the empty margins that spreadsheets leave."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter.replace("tab", "\t"), strict=True)
    try:
        rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        reason = f"line {reader.line_num} is not CSV with the --delimiter {delimiter!r}: {error}"
        raise ValueError(reason) from error
    filled = [index for index, row in enumerate(rows) if any(row.cells)]
    if len(filled) < 2:
        raise ValueError("it needs a row of headings, and values below it")
    (_, headings), *rows = rows[filled[0] : filled[-1] + 1]
    columns = [index for index, heading in enumerate(headings) if heading]
    other = re.search(r"[,;|\t]", headings[columns[0]])
    if len(columns) == 1 and other and other[0] != reader.dialect.delimiter:
        raise ValueError(f"its columns seem to be separated by {other[0]!r}; pass --delimiter")
    for row in rows:
        if any(row.cells[columns[-1] + 1 :]):
            raise ValueError(f"line {row.line} has more cells than there are headings")
        row.cells.extend([""] * (len(headings) - len(row.cells)))
    # A column with cells stays even with no heading, which is how pandas writes its index.
    columns = [i for i in range(columns[-1] + 1) if headings[i] or any(r.cells[i] for r in rows)]
    kept = [Row(row.line, [row.cells[i] for i in columns]) for row in rows]
    return [headings[i] for i in columns], kept


def find(headings: list[str], flag: str, name: str | None, default: int) -> int:
    if name is None and parse_number(headings[-1], ".") is not None:
        raise ValueError(f"its first row must hold headings, but ends in the number {headings[-1]}")
    if name is not None and headings.count(name) != 1:
        raise ValueError(f"{flag} must name one of its headings, {headings}, but is {name!r}")
    return default if name is None else headings.index(name)


def parse_number(cell: str, mark: str) -> decimal.Decimal | None:
    """None unless it is a plain number. Separators of thousands could be decimal marks."""
    is_number = re.fullmatch(rf"[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d{{1,3}})?", cell)
    return decimal.Decimal(cell.replace(mark, ".")) if is_number else None


def parse_value(row: Row, column: int, mark: str) -> float:
    if (cell := row.cells[column]).lower() in GAPS:
        return math.nan
    if (number := parse_number(cell, mark)) is None or abs(number) > 1e100:
        raise ValueError(
            f"line {row.line} has {cell!r}, which is not a plain number up to 1e100 with the "
            f"--decimal {mark!r}, and no unit or separator of thousands"
        )
    return float(number)


def parse_date(row: Row, column: int, pattern: str | None) -> datetime.datetime:
    cell, kind = row.cells[column], datetime.datetime
    try:
        date = kind.strptime(cell, pattern) if pattern else kind.fromisoformat(cell)
    except (ValueError, re.error) as error:
        raise ValueError(
            f"line {row.line} has the time {cell!r}, which does not fit {pattern or 'ISO 8601'}; "
            "pass --time-format, or --time-column '' to take the rows as evenly spaced"
        ) from error
    return date if date.tzinfo else date.replace(tzinfo=datetime.UTC)


def parse_times(rows: list[Row], column: int, args: argparse.Namespace) -> list:
    """Numbers, dates, or for a monthly series the count of months."""
    cells = [row.cells[column] for row in rows]
    numbers = [parse_number(cell, args.decimal) for cell in cells]
    is_compact_date = all(re.fullmatch(r"(19|20)\d{6}", cell) for cell in cells)  # 20240131
    if not (args.time_format or None in numbers or is_compact_date):
        return numbers
    if not args.time_format and numbers[0] is not None and not is_compact_date:
        row = rows[numbers.index(None)]
        raise ValueError(f"line {row.line} has the time {row.cells[column]!r}, which is no number")
    dates = [parse_date(row, column, args.time_format) for row in rows]
    months = [12 * date.year + date.month for date in dates]
    at_month_end = all(date.day == calendar.monthrange(date.year, date.month)[1] for date in dates)
    is_monthly = at_month_end or len({date.day for date in dates}) == 1
    return months if is_monthly and len(set(months)) == len(months) else dates


def count_steps(rows: list[Row], column: int, args: argparse.Namespace) -> list[int]:
    """Each row's place on an even grid, whose step is the commonest time between two rows."""
    times = parse_times(rows, column, args)
    order = sorted(range(len(rows)), key=times.__getitem__)
    for a, b in itertools.pairwise(order):
        if times[a] == times[b]:
            raise ValueError(f"lines {rows[a].line} and {rows[b].line} have the same time")
    if len(rows) == 1:
        return [0]
    start = times[order[0]]
    step = statistics.mode(times[b] - times[a] for a, b in itertools.pairwise(order))
    if (times[order[-1]] - start) / step >= MOST_STEPS:
        raise ValueError(f"its times span more than {MOST_STEPS} steps of {step}")
    for row, time in zip(rows, times, strict=True):
        if (time - start) % step:
            raise ValueError(
                f"the time on line {row.line} is not a whole number of steps of {step}"
            )
    return [int((time - start) // step) for time in times]
