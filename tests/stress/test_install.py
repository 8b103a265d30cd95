"""Installs what is committed into fresh environments, and trains a model from another folder."""

import os
import pathlib
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from builds import ROOT

NO_CUDA = "-Ccmake.define.JAXLSTM_CUDA=OFF"  # where only the time that nvcc takes would differ


def run(*command, **options):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment |= options.pop("env", {})
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def install_and_train(folder, *requirement, python=sys.executable, **environment):
    """Returns what `python -m jaxlstm` says."""
    run(python, "-m", "venv", folder / "env")
    python = folder / "env/bin/python"
    run(
        python,
        "-m",
        "pip",
        "install",
        *requirement,
        "optax",
        "tensorboardX",
        "tqdm",
        env=environment,
    )
    output = run(python, ROOT / "examples/char_lm.py", "--steps", "50", cwd=folder)
    assert "implementation simd" in output
    assert float(re.search(r"validation loss ([\d.]+)", output)[1]) < 3.3
    report = run(python, "-W", "error", "-m", "jaxlstm", cwd=folder)
    if "onednn  available" in report:
        run(
            python,
            ROOT / "examples/char_lm.py",
            "--steps",
            "2",
            "--implementation",
            "onednn",
            cwd=folder,
        )
    shutil.rmtree(folder / "env")
    return report


def conda(folder, *packages):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", *packages)
    return folder


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(clone):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", clone / "dist", clone)
    return next(clone.glob("dist/*.whl"))


def test_wheel(wheel, tmp_path):
    assert "onednn  available" in install_and_train(tmp_path, wheel)


def test_the_wheel_holds_no_path_of_this_machine(wheel, clone):
    paths = [clone, pathlib.Path.home() / ".", "/tmp/", "site-packages/", sys.base_prefix]
    with zipfile.ZipFile(wheel) as archive:
        assert any(name.endswith(".so") for name in archive.namelist())
        for name in archive.namelist():
            assert not [p for p in paths if str(p).encode() in archive.read(name)], name


def test_python_3_13_with_its_newest_jax(clone, tmp_path):
    python = conda(tmp_path / "conda", "python=3.13") / "bin/python"
    assert "onednn  available" in install_and_train(tmp_path, clone, NO_CUDA, python=python)


def test_sdist_without_onednn(clone, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "-o", tmp_path, clone)
    sdist, off = next(tmp_path.glob("*.tar.gz")), "-Ccmake.define.JAXLSTM_ONEDNN=OFF"
    assert "onednn  missing: not built" in install_and_train(tmp_path, sdist, off, NO_CUDA)


def test_git_url_without_nvcc(clone, tmp_path):
    # The same programs, less CUDA's.
    (tools := tmp_path / "tools").mkdir()
    for folder in map(pathlib.Path, os.environ["PATH"].split(os.pathsep)):
        for program in folder.glob("*") if "cuda" not in str(folder) else ():
            if program.name != "nvcc" and not (tools / program.name).is_symlink():
                (tools / program.name).symlink_to(program)
    report = install_and_train(
        tmp_path, f"git+file://{clone}", PATH=str(tools), CUDACXX="", CUDA_PATH=""
    )
    assert "cuda    missing: not built" in report


def test_a_newer_onednn(clone, tmp_path):
    """With conda-forge's Python too, since its oneDNN needs its C++ runtime."""
    root = conda(tmp_path / "conda", "python=3.13", "onednn>=3.9=omp*")
    own = f"-Ccmake.define.dnnl_ROOT={root}"
    report = install_and_train(tmp_path, clone, own, NO_CUDA, python=root / "bin/python")
    assert int(re.search(r"oneDNN 3\.(\d+)", report)[1]) >= 9
