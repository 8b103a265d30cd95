"""Checks a wheel as a user would meet it: in a fresh environment that has no compiler.

`make wheel` runs this, with cuobjdump installed beside it.
"""

import argparse
import importlib.metadata
import os
import pathlib
import re
import subprocess
import sys
import tempfile
import zipfile

ROOT = pathlib.Path(__file__).resolve().parents[1]
MOST_MEGABYTES = 50
CARDS = {"sm_80", "sm_90", "sm_100", "sm_120"}
CUDA_TARGETS = {"lstm_forward", "lstm_backward", "softmax_forward", "softmax_backward"}

LOWER_FOR_A_GPU = """
import jax, jax.numpy as jnp, jaxlstm

def loss(weights):
    y = jaxlstm.lstm(jnp.ones((2, 5, 8)), weights, implementation="cuda")[1]
    return jaxlstm.log_softmax(y, implementation="cuda").sum()

weights = jaxlstm.LSTMWeights(jnp.ones((8, 32)), jnp.ones((8, 32)))
print(jax.jit(jax.grad(loss)).trace(weights).lower(lowering_platforms=("cuda",)).as_text())
"""


def require(is_true: object, claim: str) -> None:
    if not is_true:
        raise SystemExit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def check_contents(wheel: pathlib.Path, folder: pathlib.Path) -> None:
    megabytes = wheel.stat().st_size / 1e6
    require(megabytes < MOST_MEGABYTES, f"its {megabytes:.1f} MB are under {MOST_MEGABYTES}")
    with zipfile.ZipFile(wheel) as archive:
        modules = [name for name in archive.namelist() if name.startswith("jaxlstm/_cuda.")]
        require(modules, "it has the CUDA module")
        module = archive.extract(modules[0], folder / "unpacked")
    files = importlib.metadata.files("nvidia-cuda-cuobjdump") or ()
    cuobjdump = next(file.locate() for file in files if file.name == "cuobjdump")
    listing = subprocess.check_output([cuobjdump, "--list-elf", module], text=True)
    require(set(re.findall(r"sm_\d+", listing)) == CARDS, f"it has code for {sorted(CARDS)}")


def check_installed(wheel: pathlib.Path, folder: pathlib.Path) -> None:
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = str(folder / "env/bin")  # which holds no compiler

    def python(*arguments: str | pathlib.Path) -> str:
        command = [folder / "env/bin/python", *arguments]
        return subprocess.check_output(command, cwd=folder, env=environment, text=True)

    python("-m", "pip", "install", "--only-binary=:all:", f"{wheel}[examples]")
    report = python("-W", "error", "-m", "jaxlstm")
    print(report, end="")
    require("simd    available" in report and "onednn  available" in report, "its modules load")
    training = python(ROOT / "examples/char_lm.py", "--steps", "50")
    loss = float(re.findall(r"validation loss ([\d.]+)", training)[-1])
    require("implementation simd" in training, "the character model runs on the CPU kernels")
    require(loss < 3.3, f"it learns, to a loss of {loss}")
    targets = set(re.findall(r"@jaxlstm_cuda_(\w+)", python("-c", LOWER_FOR_A_GPU)))
    require(targets == CUDA_TARGETS, f"training lowers to the CUDA targets {sorted(targets)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=pathlib.Path)
    wheel = parser.parse_args().wheel.resolve()
    with tempfile.TemporaryDirectory() as folder:
        check_contents(wheel, pathlib.Path(folder))
        check_installed(wheel, pathlib.Path(folder))
