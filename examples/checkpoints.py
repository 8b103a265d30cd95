"""Saves and restores the training state of `word_lm.py` with Orbax."""

import pathlib
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import training


def open_folder(folder: pathlib.Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"cannot keep checkpoints in {folder}: {error.strerror}") from error
    return ocp.CheckpointManager(folder.resolve(), options=options)


def save(folder: pathlib.Path, step: int, state: training.State, settings: dict[str, Any]) -> None:
    """Replaces the folder's checkpoint, once the new one is complete."""
    if not all(jnp.isfinite(array).all() for array in jax.tree.leaves(state)):
        raise SystemExit(f"training has diverged by step {step}, so {folder} is left as it was")
    items = {"state": ocp.args.StandardSave(state), "settings": ocp.args.JsonSave(settings)}
    with open_folder(folder) as manager:
        if not manager.save(step, args=ocp.args.Composite(**items)):
            raise SystemExit(
                f"cannot save step {step}: another run has saved step {manager.latest_step()} "
                f"in {folder}"
            )


def restore(
    folder: pathlib.Path, initial: training.State, settings: dict[str, Any]
) -> tuple[int, training.State]:
    """The number of steps taken and the state after them: 0 and `initial` if none was saved."""
    with open_folder(folder) as manager:
        if (step := manager.latest_step()) is None:
            return 0, initial

        def read(item: str, how: ocp.args.CheckpointArgs) -> Any:
            try:
                return manager.restore(step, args=ocp.args.Composite(**{item: how}))[item]
            except Exception as error:  # for a truncated array, Orbax raises this very class
                reason = str(error.__cause__ or error).partition("\n")[0][:200]
                raise SystemExit(
                    f"cannot read the checkpoint in {folder}, which is damaged or incomplete: "
                    + reason
                ) from error

        saved = read("settings", ocp.args.JsonRestore())
        if changed := [name for name, value in settings.items() if saved.get(name) != value]:
            changes = (f"{name} {saved.get(name)}, not {settings[name]}" for name in changed)
            raise SystemExit(f"the checkpoint in {folder} was made with {'; '.join(changes)}")
        return step, read("state", ocp.args.StandardRestore(initial))
