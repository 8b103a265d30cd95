"""What this installation can run."""

import dataclasses
from collections.abc import Mapping

import jax

from jaxlstm._runtime import cards, extension

# Loading on import registers the targets, which a deserialised `jax.export` program relies on.
for _name in extension.PLATFORMS:
    extension.load(_name)


@dataclasses.dataclass(frozen=True)
class Features:
    """The result of `features`. Printing it gives one line per implementation.

    Attributes:
        implementations: The names that `implementation=` can run here.
        missing: Why each other name cannot.
        instruction_set: The one that `simd` uses: "avx512_bf16", "avx512_vnni", "avx512",
            "avx2" or "baseline".
        details: A line about each usable implementation.

    Examples:
        >>> why_not_cuda = jaxlstm.features().missing.get("cuda")  # None if it can run
    """

    implementations: tuple[str, ...]
    missing: Mapping[str, str]
    instruction_set: str | None
    details: Mapping[str, str]

    def __str__(self) -> str:
        lines = [f"{name:7} available: {text}" for name, text in self.details.items()]
        lines += [f"{name:7} missing: {text}" for name, text in self.missing.items()]
        return "\n".join(lines)


def features() -> Features:
    """Reports which implementations are usable, and why the others are not.

    Examples:
        >>> "xla" in jaxlstm.features().implementations
        True
    """
    details, missing = {"xla": "plain JAX"}, {}
    for name in extension.PLATFORMS:
        loaded = extension.load(name)
        if loaded.module is None:
            missing[name] = str(loaded.error)
        elif name != "cuda":
            details[name] = loaded.module.describe()
        elif reason := cards.why_unusable(loaded.module):
            missing[name] = reason
        else:
            details[name] = cards.planning_device(loaded.module)[0]
    simd = extension.load("simd").module
    return Features(tuple(details), missing, simd.instruction_set() if simd else None, details)


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` that let `jax.export.export` accept our custom calls.

    The process that runs the exported program must import a `jaxlstm` that was built from the
    same sources. With any other, the program raises an error that says to export it again.

    Examples:
        >>> x, checks = jnp.ones((2, 1000)), jaxlstm.export_checks()
        >>> exported = jax.export.export(jax.jit(jaxlstm.softmax), disabled_checks=checks)(x)
        >>> exported.call(x).shape
        (2, 1000)
    """
    modules = filter(None, (extension.load(name).module for name in extension.PLATFORMS))
    allow = jax.export.DisabledSafetyCheck.custom_call
    return [allow(target) for module in modules for target in module.targets()]
