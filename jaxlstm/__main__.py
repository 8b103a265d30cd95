"""`python -m jaxlstm` reports what this installation can run."""

import argparse
import sys

import jax

import jaxlstm
from jaxlstm._check import command

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m jaxlstm", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    command.add_arguments(commands.add_parser("check", help="try the CUDA kernels on this GPU"))
    args = parser.parse_args()
    print(f"jaxlstm {jaxlstm.__version__} on JAX {jax.__version__}")
    print(jaxlstm.features())
    if args.command == "check":
        sys.exit(command.run(args))
