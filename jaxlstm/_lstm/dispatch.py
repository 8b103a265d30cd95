"""Which implementation runs on each platform, and why another cannot."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from jaxlstm import _cards, _extension
from jaxlstm._lstm import cuda
from jaxlstm._lstm.types import Operands, Options


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The result of `explain`.

    Attributes:
        implementation: The one that would run: never "auto".
        reason: Why that one.
    """

    implementation: str
    reason: str

    def __str__(self) -> str:
        return f"{self.implementation}: {self.reason}"


def choose(options: Options, platform: str) -> Explanation:
    """The implementation for one platform. Raises ValueError if a named one cannot run there."""
    name = options.implementation
    if name == "xla":
        return Explanation(name, "it was asked for by name")
    if name != "auto":
        if (own := _extension.PLATFORMS[name]) != platform:
            raise _cannot_run(name, f"it is for the {own} platform, not {platform}")
        if refusal := _refusal(name, options):
            raise _cannot_run(name, refusal)
        return Explanation(name, "it was asked for by name")
    fastest = {"cpu": "simd", "cuda": "cuda"}.get(platform)
    if fastest is None:
        return Explanation("xla", f"there is no native kernel for {platform}")
    if refusal := _refusal(fastest, options):
        return Explanation("xla", f"{fastest} cannot run: {refusal}")
    if fastest == "simd" and options.single_step:
        return Explanation("xla", "one step is too little to repay packing the weights for simd")
    return Explanation(fastest, f"it is the native kernel for {platform}")


def explain(options: Options, call: Operands, platform: str) -> Explanation:
    """`choose`, with a native implementation's own account of what it will run."""
    choice = choose(options, platform)
    if choice.implementation == "xla":
        return choice
    module: Any = _extension.load(choice.implementation).module
    detail = cuda.describe(options, call) if choice.implementation == "cuda" else module.describe()
    return Explanation(choice.implementation, f"{choice.reason} ({detail})")


def native_choices(options: Options) -> dict[str, str]:
    """The native implementation of each platform that has one for this call."""
    named = _extension.PLATFORMS.get(options.implementation)
    platforms = [named] if named else dict.fromkeys(_extension.PLATFORMS.values())
    choices = {platform: choose(options, platform).implementation for platform in platforms}
    return {platform: name for platform, name in choices.items() if name != "xla"}


def _refusal(name: str, options: Options) -> str | None:
    extension = _extension.load(name)
    if extension.module is None:
        return extension.error
    if options.dtype == jnp.float64:
        return "it has no float64"
    if not isinstance(options.precision, tuple):
        return f"it cannot follow the dot algorithm in `precision`, {options.precision}"
    if name == "cuda":
        return _cards.too_old(extension.module)
    if name == "onednn":
        if options.masking:
            return "it does not support " + " or ".join(f"`{o}`" for o in options.masking)
        if options.dtype == jnp.float16:
            return "it has no float16"
        if options.dtype == jnp.bfloat16 and not extension.module.has_bfloat16():
            return "it has no bfloat16 on this CPU"
    return None


def _cannot_run(name: str, reason: str) -> ValueError:
    return ValueError(f"`implementation={name!r}` cannot run: {reason}.")
