"""Keeps verdicts on disk: a folder for each setup, and in it a JSON file for each case.

A file appears whole or not at all, so readers and writers need no lock.
"""

import hashlib
import json
import os
import pathlib
import uuid

from jaxlstm._runtime.trials.types import Setup, Verdict


def folder(setup: Setup) -> pathlib.Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return pathlib.Path(root, "jaxlstm", "trials", _digest(repr(setup)))


def read(setup: Setup, name: str) -> Verdict | None:
    """The verdict on the named case. A damaged file counts as none."""
    return _read_file(_path(setup, name)).get(name)


def read_all(setup: Setup) -> dict[str, Verdict]:
    """Every verdict for this setup, by the name of its case."""
    files = map(_read_file, folder(setup).glob("*.json"))
    return {name: verdict for file in files for name, verdict in file.items()}


def write(setup: Setup, name: str, verdict: Verdict) -> None:
    """Raises OSError if it cannot."""
    path = _path(setup, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"setup": setup._asdict(), "case": name, "verdict": verdict.to_json()}
    write_json(path, record)


def write_json(path: pathlib.Path, value: object) -> None:
    """The file appears whole or not at all."""
    path = path.resolve()  # so that a link stays one
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(json.dumps(value, indent=1, sort_keys=True) + "\n", "utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read_file(path: pathlib.Path) -> dict[str, Verdict]:
    try:
        record = json.loads(path.read_bytes())
        return {str(record["case"]): Verdict.from_json(record["verdict"])}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _path(setup: Setup, name: str) -> pathlib.Path:
    return folder(setup) / f"{_digest(name)}.json"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
