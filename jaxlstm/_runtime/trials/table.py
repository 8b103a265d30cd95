"""Tables of verdicts, for when no trial can be made.

The package ships one, which `make gpu-check` writes. `python -m jaxlstm check --save` writes a
user's, and JAXLSTM_TABLE names it. Under the name of each card, a table has the digest of the
"kernels" that were tried, the "setup" that last tried them, and the "verdicts" by their cases.
"""

import functools
import json
import os
import pathlib
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from jaxlstm._runtime.trials import cache, machine
from jaxlstm._runtime.trials.types import Setup, Verdict

SHIPPED = pathlib.Path(__file__).with_name("measured.json")

_MOST_BYTES = 1 << 24  # room for 50,000 verdicts
_REMEDY = "Make it again on the card, with `python -m jaxlstm check --save FILE`."


class Entry(NamedTuple):
    """What a table has for one card."""

    kernels: str
    setup: dict[str, str]
    verdicts: dict[str, Verdict]


Table = dict[str, Entry]


def read(card: str, name: str) -> Verdict | None:
    """The verdict on the named case, if these kernels were tried on that card.

    After a table that cannot be trusted, no other is read, since that one may have overruled it.
    """
    paths, has_card = _paths(), False
    for path in paths:
        if isinstance(table := _load_once(path), str):
            _warn(path, f"it cannot be read: {table}")
            return None
        if (entry := table.get(card)) is None:
            continue
        if entry.kernels != machine.kernels():
            _warn(path, "it was measured on another version of the CUDA kernels")
            return None
        if name in entry.verdicts:
            return entry.verdicts[name]
        has_card = True
    if not has_card and paths != [SHIPPED]:
        _warn(paths[0], f"it has nothing for the card {card!r}")
    return None


def contents() -> list[Table | None]:
    """All that `read` goes by, in its order. None stands for a table that is damaged."""
    return [None if isinstance(table, str) else table for table in map(_load_once, _paths())]


def load(path: pathlib.Path) -> Table:
    """Raises OSError, or ValueError unless the file is a whole table."""
    with path.open("rb") as file:
        text = file.read(_MOST_BYTES + 1)
    if len(text) > _MOST_BYTES:
        raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MB")
    try:
        cards = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(cards, dict):
        raise ValueError("it does not list cards by name")
    return {card: _entry(card, value) for card, value in cards.items()}


def load_or_start(path: pathlib.Path) -> Table:
    """Like `load`, but a file that is absent or empty is a new table."""
    return load(path) if path.exists() and path.stat().st_size else {}


def add(path: pathlib.Path, setup: Setup, verdicts: Mapping[str, Verdict]) -> None:
    """Adds to a table, and drops whatever was measured on the same card with other kernels.

    It raises as `load` does, so it never overwrites a file of another kind.
    """
    table, kernels = load_or_start(path), machine.kernels()
    old = table.get(setup.card)
    kept = old.verdicts if old and old.kernels == kernels else {}
    table[setup.card] = Entry(kernels, setup._asdict(), {**kept, **verdicts})
    cache.write_json(path, {card: _to_json(entry) for card, entry in table.items()})


def _paths() -> list[pathlib.Path]:
    """The user's table comes first, since it was measured on their own machines."""
    saved = os.environ.get("JAXLSTM_TABLE")
    return [pathlib.Path(os.path.expanduser(saved)), SHIPPED] if saved else [SHIPPED]


@functools.cache  # so that a process goes by one table, and warns once
def _load_once(path: pathlib.Path) -> Table | str:
    """The table, or why there is none."""
    try:
        return load(path)
    except (OSError, ValueError) as error:
        return str(error)


@functools.cache  # so that it warns once
def _warn(path: pathlib.Path, cause: str) -> None:
    message = f"jaxlstm is using plain JAX in place of the table {path}, as {cause}. {_REMEDY}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _entry(card: str, value: object) -> Entry:
    match value:
        case {"kernels": str(kernels), "setup": dict(setup), "verdicts": dict(verdicts)}:
            return Entry(kernels, setup, {k: Verdict.from_json(v) for k, v in verdicts.items()})
    raise ValueError(f"its entry {card[:50]!r} lacks the kernels, the setup or the verdicts")


def _to_json(entry: Entry) -> dict[str, object]:
    return entry._asdict() | {"verdicts": {k: v.to_json() for k, v in entry.verdicts.items()}}
