"""The verdicts that the package ships, for when no trial can be made.

`make gpu-check` writes measured.json. Under the name of each card it has the "setup" that was last
measured, and the "verdicts" by the names of their cases.
"""

import functools
import json
import pathlib
from collections.abc import Mapping
from typing import Any

from jaxlstm._runtime.trials.types import Setup, Verdict

PATH = pathlib.Path(__file__).with_name("measured.json")


def read(card: str, name: str) -> Verdict | None:
    """The verdict on the named case, if it was measured on that card."""
    found = _load(PATH).get(card, {}).get("verdicts", {}).get(name)
    return None if found is None else Verdict.from_json(found)


def add(path: pathlib.Path, setup: Setup, verdicts: Mapping[str, Verdict]) -> None:
    """Adds to a table, and drops whatever was measured on the same card with another build."""
    table = json.loads(path.read_bytes())
    old = table.get(setup.card)
    kept = old["verdicts"] if old and old["setup"]["build"] == setup.build else {}
    new = {name: verdict.to_json() for name, verdict in verdicts.items()}
    table[setup.card] = {"setup": setup._asdict(), "verdicts": kept | new}
    path.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n", "utf-8")


@functools.cache
def _load(path: pathlib.Path) -> Any:
    return json.loads(path.read_bytes())
