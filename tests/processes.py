"""Runs Python in another process, on the CPU, with the tests' helpers on its path."""

import os
import pathlib
import site
import subprocess
import sys

TESTS = pathlib.Path(__file__).parent


def python(*args, package=None, check=True, timeout=600, **environment):
    """`package` is a folder whose jaxlstm takes the place of the installed one."""
    paths, flags = [TESTS, *filter(None, [os.environ.get("PYTHONPATH")])], []
    if package:  # -S keeps out the import hook of an editable install, and -P the working folder
        paths, flags = [package, TESTS, *site.getsitepackages()], ["-S", "-P"]
    path = os.pathsep.join(map(str, paths))
    defaults = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "", "PYTHONPATH": path}
    result = subprocess.run(
        [sys.executable, *flags, *map(str, args)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | defaults | environment,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout[-5000:] + result.stderr[-9000:]
    return result
