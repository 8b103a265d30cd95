"""`python -m jaxlstm check` makes trials ahead of time, and reports every verdict for this GPU."""

import argparse
import pathlib
import platform

import jax

from jaxlstm._check import calls
from jaxlstm._runtime import cards, extension
from jaxlstm._runtime.trials import cache, choice, machine, table
from jaxlstm._runtime.trials.types import Case

_LAYERS = "lstm", "gru"
_ROWS = "softmax", "log_softmax", "cross_entropy"

# What is tried if no call is named. The three widths of the LSTM need different kernels.
_SAMPLE: dict[str, list[tuple[int, ...]]] = {
    "lstm": [(128, 64, 128), (128, 64, 512), (128, 64, 1024)],
    "gru": [(128, 64, 256)],
    "softmax": [(8192, 4096)],
    "cross_entropy": [(1024, 32_000)],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Tries the CUDA kernels on the calls that you name, each of which may be repeated, or else "
        "on a sample. The verdicts are kept for later runs."
    )
    add = parser.add_argument
    for name in (*_LAYERS, *_ROWS):
        sizes = ("T", "B", "H") if name in _LAYERS else ("ROWS", "V")
        add(
            f"--{name}".replace("_", "-"),
            nargs=len(sizes),
            metavar=sizes,
            type=size,
            action="append",
        )
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--masked", action="store_true", help="layers and softmaxes have lengths or masks")
    add("--bidirectional", action="store_true", help="layers run in both directions")
    add("--highest", action="store_true", help='layers have precision="highest"')
    add("--again", action="store_true", help="repeat trials whose verdicts are already kept")
    add(
        "--save",
        metavar="FILE",
        type=pathlib.Path,
        help="add every verdict to a table, which JAXLSTM_TABLE gives to jobs and exports",
    )


def size(text: str) -> int:
    """argparse quotes this function's name when it refuses a value."""
    if int(text) < 1:
        raise ValueError
    return int(text)


def run(args: argparse.Namespace) -> str | None:
    """Prints the report. Returns what went wrong, if anything did."""
    if reason := _why_not():
        return f"No trial can be made, as {reason}."
    if args.save and (reason := _why_not_saved_to(args.save)):  # before the trials' long wait
        return f"No table can be saved to {args.save}, as {reason}."
    device = machine.devices()[0]
    setup = machine.setup(device)
    print(f"\nPython {platform.python_version()} on {platform.platform()}")
    print(f"{setup.card}, driver {setup.driver}, build {setup.build}, jaxlib {setup.jaxlib}")
    print(f"Verdicts are kept in {cache.folder(setup)}\n", flush=True)

    cases = {}
    for call in _calls(args):
        if isinstance(case := calls.case_for(call), str):
            print(f"{call.name}\n  It runs on xla without a trial, as {case}.")
        else:
            cases[case.name] = case
    findings = {name: _report(case, device, args.again) for name, case in cases.items()}
    verdicts = {name: finding.verdict for name, finding in findings.items() if finding.verdict}
    for name, verdict in sorted(cache.read_all(setup).items()):
        if name not in cases:
            print(f"{name}\n  In an earlier trial, {verdict}.")
            verdicts[name] = verdict
    if args.save:
        try:
            table.add(args.save, setup, verdicts)
        except OSError as error:
            return f"No table can be saved to {args.save}, as {error}."
        print(f"\nSaved {len(verdicts)} verdict(s). Set JAXLSTM_TABLE={args.save.absolute()}")
    has_trouble = any(finding.trouble for finding in findings.values())
    if has_trouble or any(verdict.fault is not None for verdict in verdicts.values()):
        return "Not every trial passed. Please send us this report."
    return None


def _why_not_saved_to(path: pathlib.Path) -> str | None:
    try:
        table.load_or_start(path)
    except (OSError, ValueError) as error:
        return f"what is there is not a table, and would be lost: {error}"
    return None if path.parent.is_dir() else "its folder does not exist"


def _why_not() -> str | None:
    loaded = extension.load("cuda")
    if loaded.module is None:
        return f"cuda is missing ({loaded.error})"
    return cards.too_old(loaded.module) or (None if machine.devices() else "JAX has no NVIDIA GPU")


def _calls(args: argparse.Namespace) -> list[Case]:
    named = {name: shapes for name in (*_LAYERS, *_ROWS) if (shapes := getattr(args, name))}
    masked, highest = ("masked",) if args.masked else (), ("highest",) if args.highest else ()

    def call(name: str, shape: tuple[int, ...]) -> Case:
        if name in _ROWS:
            rows, width = shape
            return Case(name, args.dtype, rows, width, traits=masked if "softmax" in name else ())
        steps, rows, width = shape
        models = 2 if args.bidirectional else 1
        return Case(name, args.dtype, rows, width, steps, models, traits=masked + highest)

    return [call(name, shape) for name, shapes in (named or _SAMPLE).items() for shape in shapes]


def _report(case: Case, device: jax.Device, again: bool) -> choice.Finding:
    print(case.name, flush=True)
    if not again and (finding := choice.kept(case, device)):
        print(f"  In an earlier trial, {finding.verdict}.", flush=True)
    else:
        finding = choice.make_trial(case, device, overrule=again)
        print(f"  {finding.trouble or f'In a new trial, {finding.verdict}.'}", flush=True)
    return finding
