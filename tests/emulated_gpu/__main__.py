"""`python -m emulated_gpu ARGS` is `python ARGS` on the emulated GPU."""

import os
import sys

import emulated_gpu

path = os.pathsep.join([str(emulated_gpu.SITE), *sys.path])
environment = os.environ | emulated_gpu.environment() | {"PYTHONPATH": path}
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
