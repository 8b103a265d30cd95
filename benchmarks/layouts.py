"""Lays out measured rows as Markdown tables."""

import collections
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from timing import Row

Line = dict[str, str]  # a table's line: the text under each heading
Key = TypeVar("Key")

# The promise: `auto` is never more than 10% slower, or 20% larger, than any of these peers.
PLAIN_JAX = (
    "plain JAX",
    "`lax.scan`",
    "`associative_scan`",
    "`xla`",
    "Flax",
    "Optax",
    "its own layer",
)
MOST_TIME, MOST_MEMORY = 1.1, 1.2
NEGLIGIBLE_BYTES = 1 << 16  # as in tests/test_memory.py


def breaks_the_promise(row: Row, peer: str) -> bool:
    if peer not in PLAIN_JAX or row.is_left_to_xla:
        return False
    if (
        peer in row.memory
        and row.memory[row.ours] > MOST_MEMORY * row.memory[peer] + NEGLIGIBLE_BYTES
    ):
        return True
    return row.speed_up(peer) < 1 / MOST_TIME


def bold(text: str, is_bold: bool) -> str:
    return f"**{text}**" if is_bold and text else text


def factor(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def span(values: Sequence[float], show: Callable[[float], str] = factor) -> str:
    least, most = show(min(values)), show(max(values))
    return least if least == most else f"{least} to {most}"


def duration(row: Row, name: str) -> str:
    """The median, and half the interquartile range as a share of it."""
    low, median, high = statistics.quantiles(row.seconds[name], method="inclusive")
    number, unit = (1e6 * median, "µs") if median < 1e-3 else (1e3 * median, "ms")
    digits = f"{number:.3g}" if number < 100 else f"{number:,.0f}"
    return f"{digits} {unit} ±{(high - low) / median / 2:.0%}"


def sizes(row: Row) -> str:
    return ", ".join(f"{name} = {size:,}" for name, size in row.sizes.items())


def grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def by_peer(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {peer: [r for r in rows if peer in r.peers] for row in rows for peer in row.peers}


def speed_ups(rows: Sequence[Row], peer: str) -> str:
    """Their range, in bold if any row breaks the promise."""
    text = span([row.speed_up(peer) for row in rows])
    return bold(text, any(breaks_the_promise(row, peer) for row in rows))


def memory(rows: Sequence[Row]) -> Line:
    """The range of our share of the peer's, if a peer's is known."""
    shares = [row.memory_share(peer) for row in rows for peer in row.peers if peer in row.memory]
    return {"Memory": span(shares, "{:.2f}".format)} if shares else {}


def in_full(row: Row) -> Line:
    """One row, with a column for each size and each peer."""
    line = {name[0].upper() + name[1:]: f"{size:,}" for name, size in row.sizes.items()}
    line["Our time"] = duration(row, row.ours)
    if row.peak:
        line |= {"GFLOP/s": f"{row.gflops:.0f}", "Of the peak": f"{row.gflops / row.peak:.0%}"}
    return line | {f"Against {peer}": speed_ups([row], peer) for peer in row.peers} | memory([row])


def mean(label: str, rows: Sequence[Row]) -> Line:
    """The geometric means, to go under the `in_full` lines of those rows."""
    line = {next(iter(in_full(rows[0]))): label}
    if rows[0].peak:
        line["Of the peak"] = f"{statistics.geometric_mean(r.gflops / r.peak for r in rows):.0%}"
    for peer, group in by_peer(rows).items():
        line[f"Against {peer}"] = factor(statistics.geometric_mean(r.speed_up(peer) for r in group))
    return line


def each_row(rows: Sequence[Row]) -> list[Line]:
    return [*map(in_full, rows), mean("Mean", rows)]


def summary(rows: Sequence[Row], peer: str) -> Line:
    """Many sizes in one line. It names all those that break the promise, or else the slowest."""
    ratios = [row.speed_up(peer) for row in rows]
    line = {"Mean speed-up": factor(statistics.geometric_mean(ratios)), "Range": span(ratios)}
    line |= memory(rows) if peer in rows[0].memory else {}
    broken = [row for row in rows if breaks_the_promise(row, peer)]
    weakest = broken or [min(rows, key=lambda row: row.speed_up(peer))]
    line["Weakest at"] = "; ".join(dict.fromkeys(map(sizes, weakest)))
    return {heading: bold(text, bool(broken)) for heading, text in line.items()}


def each_work(rows: Sequence[Row]) -> list[Line]:
    """A `summary` for each work and peer. The peers are named unless all are the same."""
    has_one_peer = len(by_peer(rows)) == 1
    return [
        {"Work": work} | ({} if has_one_peer else {"Against": peer}) | summary(against, peer)
        for work, group in grouped(rows, lambda row: row.work).items()
        for peer, against in by_peer(group).items()
    ]


def markdown(lines: Sequence[Mapping[str, str]]) -> str:
    headings = list(dict.fromkeys(heading for line in lines for heading in line))
    body = ([line.get(heading, "") for heading in headings] for line in lines)
    table = headings, ["---"] * len(headings), *body
    return "\n".join("| " + " | ".join(cells) + " |" for cells in table)
