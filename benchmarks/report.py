"""The command line that every benchmark shares. It runs a script's parts, keeps their times, and
writes the tables into the pages of the manual.

A page marks the place of a table with two lines, and all that is between them is replaced:

    <!-- benchmark: NAME -->
    <!-- end of benchmark -->
"""

import argparse
import dataclasses
import importlib.metadata
import json
import pathlib
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import layouts
import timing
from timing import Row

import jaxlstm

ROOT = pathlib.Path(__file__).resolve().parents[1]
TIMES = "runs/benchmarks"  # with SCRIPT/PART.json for each part
REGION = re.compile(r"^<!-- benchmark: (\S+) -->\n.*?^<!-- end of benchmark -->$", re.M | re.S)
# Each peer by its name in the tables, and that of its package.
PEERS = {
    "Flax": "flax",
    "Optax": "optax",
    "PyTorch": "torch",
    "ONNX Runtime": "onnxruntime",
    "Equinox": "equinox",
    "Haiku": "dm-haiku",
    "Keras": "keras",
}

Part = Callable[[argparse.Namespace], Iterable[Row]]


class Table(NamedTuple):
    """A table of the manual.

    Attributes:
        parts: Those whose rows it shows. A part of another script is named "SCRIPT/PART".
        layout: From those rows to its lines.
        draw: Saves a chart of the rows under the repository's root, and returns its Markdown.
    """

    parts: Sequence[str]
    layout: Callable[[Sequence[Row]], Sequence[layouts.Line]]
    draw: Callable[[Sequence[Row], pathlib.Path], str] | None = None


class Result(NamedTuple):
    """What one part measured. `versions` is by the name of each library."""

    machine: str
    versions: dict[str, str]
    rows: list[Row]


def pages(root: pathlib.Path) -> list[pathlib.Path]:
    return [root / "README.md", *sorted(root.glob("docs/*.md"))]


def write_region(root: pathlib.Path, name: str, text: str) -> None:
    region = f"<!-- benchmark: {name} -->\n\n{text}\n\n<!-- end of benchmark -->"
    for page in pages(root):
        old = page.read_text("utf-8")
        new = REGION.sub(lambda match: region if match[1] == name else match[0], old)
        if new != old:
            page.write_text(new, "utf-8")


def progress(row: Row) -> str:
    """Every figure of a row, where a table may give only a range."""
    fields = [row.work, layouts.sizes(row), *["left to XLA"] * row.is_left_to_xla]
    for name in row.seconds:
        fields.append(f"{name}: {layouts.duration(row, name)}")
        fields[-1] += f", {row.memory[name] / 1e6:.3g} MB" if name in row.memory else ""
        fields[-1] += f", {layouts.speed_ups([row], name)}" if name != row.ours else ""
    if row.peak:
        fields.append(f"{row.gflops:.0f} GFLOP/s, {row.gflops / row.peak:.0%} of the peak")
    return " | ".join(fields)


def measure(name: str, part: Part, options: argparse.Namespace) -> Result:
    print(f"\n{name}", flush=True)
    rows, start = [], time.monotonic()
    for row in part(options):
        rows.append(dataclasses.replace(row, part=name))
        print(" ", progress(row), flush=True)
    print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    jax.clear_caches()  # hundreds of programs would use up the process's memory mappings

    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = {"jaxlstm": jaxlstm.__version__, "JAX": jax.__version__}
    versions |= {
        peer: installed[p].partition("+")[0] for peer, p in PEERS.items() if p in installed
    }
    machine = timing.machine()
    if not timing.on_gpu():
        machine += f", `{jaxlstm.features().instruction_set}`"
    return Result(machine, versions, rows)


def save(result: Result, path: pathlib.Path) -> None:
    saved = result._asdict() | {"rows": [dataclasses.asdict(row) for row in result.rows]}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved, indent=1) + "\n", "utf-8")


def load(path: pathlib.Path) -> Result:
    saved = json.loads(path.read_text("utf-8"))
    return Result(saved["machine"], saved["versions"], [Row(**row) for row in saved["rows"]])


def with_highest_peak(results: Mapping[str, Result]) -> dict[str, Result]:
    """A busy host can lower any one measurement of the peak, and that would flatter our share."""
    best = max((row.peak or 0 for result in results.values() for row in result.rows), default=0)

    def corrected(result: Result) -> Result:
        rows = [dataclasses.replace(row, peak=row.peak and best) for row in result.rows]
        return result._replace(rows=rows)

    return {name: corrected(result) for name, result in results.items()}


def caption(script: str, results: Sequence[Result], table: str) -> str:
    """Names the machine, its peak if the table uses it, and the libraries that the table names."""
    machine, versions, _ = results[0]
    if any((result.machine, result.versions) != (machine, versions) for result in results):
        raise ValueError("its parts come from different machines or versions: time them all again")
    if peaks := [row.peak for result in results for row in result.rows if row.peak]:
        machine += f", with a float32 peak of {peaks[0]:.0f} GFLOP/s"
    named = table + " Flax Optax" * ("plain JAX" in table)
    shown = (f"{name} {v}" for name, v in versions.items() if name not in PEERS or name in named)
    return f"*From `benchmarks/{script}.py` on {machine}. {', '.join(shown)}.*"


def parse(
    parser: argparse.ArgumentParser, parts: Iterable[str], rounds: int, quick: Mapping[str, Any]
) -> argparse.Namespace:
    usual_work = vars(parser.parse_args([]))
    add = parser.add_argument
    add("parts", nargs="*", help=f"the default is all: {', '.join(parts)}")
    add("--rounds", type=int, default=rounds)
    add("--quick", action="store_true", help="tiny sizes and two rounds, to try the script")
    add("--write", action="store_true", help=f"keep the times in {TIMES}, and rewrite the pages")
    add("--saved", action="store_true", help="time nothing, and lay out the times that were kept")
    add("--root", type=pathlib.Path, default=ROOT, help="the folder of README.md, docs and runs")
    options = parser.parse_args()
    if options.quick:
        vars(options).update(quick, rounds=2)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part called {min(unknown)}: choose from {', '.join(parts)}")
    if options.rounds < 2 or min(map(min, vars(options).get("shape") or [[1]])) < 1:
        parser.error("--rounds must be at least 2, and each size of --shape at least 1")
    is_usual = not options.quick and all(vars(options)[k] == v for k, v in usual_work.items())
    if options.write and options.root.resolve() == ROOT and (timing.on_gpu() or not is_usual):
        parser.error("the manual describes the usual work on a CPU, so give --write another --root")
    return options


def main(
    parser: argparse.ArgumentParser,
    parts: Mapping[str, Part],
    tables: Mapping[str, Table],
    rounds: int = 5,
    **quick: Any,
) -> None:
    """`parser` has the script's own options, and `quick` has their values under --quick.

    A failure costs only the tables of its own part. The others go on, and the exit status is 1.
    """
    options, script = parse(parser, parts, rounds, quick), pathlib.Path(sys.argv[0]).stem
    chosen = {} if options.saved else {name: parts[name] for name in options.parts or parts}
    folder, results, failures = options.root / TIMES, {}, []
    for name, part in chosen.items():
        name = f"{script}/{name}"
        try:
            if options.write:  # so that no table mixes this run with an older one
                (folder / f"{name}.json").unlink(missing_ok=True)
            results[name] = measure(name, part, options)
            if options.write:
                save(results[name], folder / f"{name}.json")
        except Exception:
            traceback.print_exc()
            failures.append(f"the part {name} failed")

    is_kept = options.write or not chosen
    if is_kept:
        results = {f"{p.parent.name}/{p.stem}": load(p) for p in folder.glob("*/*.json")}
    results = with_highest_peak(results)
    for name, table in tables.items():
        needed = [part if "/" in part else f"{script}/{part}" for part in table.parts]
        if options.parts and not set(options.parts) & set(table.parts):
            continue
        if missing := [part for part in needed if part not in results]:
            failures += [f"the table {name} lacks {', '.join(missing)}"] * is_kept
            continue
        if not (rows := [row for part in needed for row in results[part].rows]):
            continue
        try:
            text = layouts.markdown(table.layout(rows))
            text += "\n\n" + caption(script, [results[part] for part in needed], text)
            print(f"\n{name}\n\n{text}", flush=True)
            if options.write:
                chart = "\n\n" + table.draw(rows, options.root) if table.draw else ""
                write_region(options.root, name, text + chart)
        except Exception:
            traceback.print_exc()
            failures.append(f"the table {name} failed")
    if failures:
        sys.exit(f"{script}.py: " + "; ".join(failures))
