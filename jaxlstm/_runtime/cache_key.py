"""Tells JAX's persistent compilation cache what a sharded call is going to be.

The cache knows a program by its text. A call that XLA has yet to partition is only an address in
that text, and its code is made later. Two programs that differ only inside such a call would share
an entry, so each call is labelled with a digest of all that decides its code.
"""

import hashlib
import pathlib
from collections.abc import Sequence

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxlstm._runtime import extension
from jaxlstm._runtime.trials import choice

# The settings of JAX that change what a given function computes from arrays of given types.
_SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision")


def _digest_of_package() -> str:
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".json"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


# Taken on import, because an upgrade may replace the files under a process that is running.
_PACKAGE = _digest_of_package()


def digest(call: object) -> str:
    """The same in every process. The `repr` of `call` must show all of it, and no address."""
    modules = (extension.load(name).module for name in extension.PLATFORMS)
    builds = [module and module.build for module in modules]
    settings = [jax.config.values[name] for name in _SETTINGS]
    facts = (
        call,
        _PACKAGE,
        builds,
        jax.__version__,
        settings,
        jax.default_backend(),
        choice.grounds(),
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def label(results: Sequence[jax.Array], call: object) -> Sequence[jax.Array]:
    """The results of a call, whose operation now carries the digest. It is for lowering rules."""
    return set_xla_metadata(results, jaxlstm_call=digest(call))
