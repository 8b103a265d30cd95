"""Installs what is committed into fresh environments, and trains a model from another folder."""

import functools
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

OLDEST = "jax==0.10.2", "jaxlib==0.10.2", "flax==0.12.8", "numpy==2.0.0"
NEWEST_JAX = "jax==0.12.1"  # which pip should choose by itself


def run(*command, **options):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment |= options.pop("env", {})
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def make_environment(folder, python=sys.executable):
    run(python, "-m", "venv", folder / "env")
    return folder / "env/bin/python"


def install_and_train(folder, *requirements, python=sys.executable, **environment):
    """Returns what `python -m jaxlstm` says, and then what is installed."""
    python = make_environment(folder, python)
    for_examples = "optax", "tensorboardX", "tqdm"
    run(python, "-m", "pip", "install", *requirements, *for_examples, env=environment)
    train = python, ROOT / "examples/char_lm.py"
    output = run(*train, "--steps", "50", cwd=folder)
    assert "implementation simd" in output
    assert float(re.search(r"validation loss ([\d.]+)", output)[1]) < 3.3
    report = run(python, "-W", "error", "-m", "jaxlstm", cwd=folder)
    if "onednn  available" in report:
        run(*train, "--steps", "2", "--implementation", "onednn", cwd=folder)
    report += run(python, "-m", "pip", "freeze")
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
def python(tmp_path_factory):
    """From a version to an interpreter."""
    folder = tmp_path_factory.mktemp("pythons")
    return functools.cache(lambda name: conda(folder / name, f"python={name}") / "bin/python")


@pytest.fixture(scope="module")
def released_wheel(clone, python):
    """`make wheel` also checks it, on the Python that built it."""
    print(run("make", "wheel", f"PYTHON={python('3.12')}", cwd=clone)[-1500:])
    return next(clone.glob("dist/*-abi3-*.whl"))


@pytest.fixture(scope="module")
def oldest_wheel(clone, python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(python("3.11"), "-m", "pip", "wheel", "--no-deps", NO_CUDA, "-w", folder, clone)
    return next(folder.glob("*.whl"))


def test_the_released_wheel_on_the_newest_versions(released_wheel, python, tmp_path):
    report = install_and_train(tmp_path, released_wheel, python=python("3.15"))
    assert "onednn  available" in report and NEWEST_JAX in report.split()


def test_the_released_wheel_holds_no_path_of_this_machine(released_wheel):
    paths = [pathlib.Path.home() / ".", "/tmp/", "site-packages/", sys.base_prefix]
    with zipfile.ZipFile(released_wheel) as archive:
        assert any(name.endswith(".so") for name in archive.namelist())
        for name in archive.namelist():
            assert not [p for p in paths if str(p).encode() in archive.read(name)], name


def test_a_wheel_on_the_oldest_versions(oldest_wheel, python, tmp_path):
    report = install_and_train(tmp_path, oldest_wheel, *OLDEST, python=python("3.11"))
    assert "onednn  available" in report


def test_installing_into_a_target_folder(oldest_wheel, python, tmp_path):
    bare, target = make_environment(tmp_path, python("3.11")), tmp_path / "target"
    run(bare, "-m", "pip", "install", "--target", target, oldest_wheel)
    report = run(bare, "-W", "error", "-m", "jaxlstm", cwd=tmp_path, env={"PYTHONPATH": target})
    assert "simd    available" in report and re.search("onednn  missing: .*--target", report)


def test_git_url_on_the_newest_versions(clone, python, tmp_path):
    report = install_and_train(tmp_path, f"git+file://{clone}", NO_CUDA, python=python("3.15"))
    assert "onednn  available" in report and NEWEST_JAX in report.split()


def test_sdist_without_onednn(clone, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "-o", tmp_path, clone)
    sdist, off = next(tmp_path.glob("*.tar.gz")), "-Ccmake.define.JAXLSTM_ONEDNN=OFF"
    assert "onednn  missing: not built" in install_and_train(tmp_path, sdist, off, NO_CUDA)


def test_git_url_on_the_oldest_versions_without_nvcc(clone, python, tmp_path):
    # The same programs, less CUDA's.
    (tools := tmp_path / "tools").mkdir()
    for folder in map(pathlib.Path, os.environ["PATH"].split(os.pathsep)):
        for program in folder.glob("*") if "cuda" not in str(folder) else ():
            if program.name != "nvcc" and not (tools / program.name).is_symlink():
                (tools / program.name).symlink_to(program)
    no_nvcc = {"PATH": str(tools), "CUDACXX": "", "CUDA_PATH": ""}
    url = f"git+file://{clone}"
    report = install_and_train(tmp_path, url, *OLDEST, python=python("3.11"), **no_nvcc)
    assert "cuda    missing: not built" in report


def test_a_newer_onednn(clone, tmp_path):
    """With conda-forge's Python too, since its oneDNN needs its C++ runtime."""
    root = conda(tmp_path / "conda", "python=3.13", "onednn>=3.9=omp*")
    own = f"-Ccmake.define.dnnl_ROOT={root}"
    report = install_and_train(tmp_path, clone, own, NO_CUDA, python=root / "bin/python")
    assert int(re.search(r"oneDNN 3\.(\d+)", report)[1]) >= 9
