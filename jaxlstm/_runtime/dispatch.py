"""Which implementation of an op runs on each platform, and why another cannot."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxlstm._runtime import cards, extension

Reason = Callable[[str], str | None]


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


@dataclasses.dataclass(frozen=True)
class Request:
    """One call's wish for an implementation.

    Attributes:
        name: The `implementation` argument.
        lacks: Why a native implementation that is present cannot run this call, if it cannot.
        loses: Why plain JAX is faster than that implementation for this call, if it is.
    """

    name: str
    lacks: Reason
    loses: Reason = lambda _: None

    def choose(self, platform: str) -> Explanation:
        """The implementation for a platform. Raises ValueError if a named one cannot run there."""
        if self.name != "auto":
            own = extension.PLATFORMS.get(self.name, platform)
            refusal = None if self.name == "xla" else self._refusal(self.name)
            if own != platform:
                refusal = f"it is for the {own} platform, not {platform}"
            if refusal:
                raise ValueError(f"`implementation={self.name!r}` cannot run: {refusal}.")
            return Explanation(self.name, "it was asked for by name")
        fastest = {"cpu": "simd", "cuda": "cuda"}.get(platform)
        if fastest is None:
            return Explanation("xla", f"there is no native kernel for {platform}")
        if refusal := self._refusal(fastest):
            return Explanation("xla", f"{fastest} cannot run: {refusal}")
        if reason := self.loses(fastest):
            return Explanation("xla", reason)
        return Explanation(fastest, f"it is the native kernel for {platform}")

    def native_choices(self) -> dict[str, str]:
        """The native implementation of each platform that has one for this call."""
        named = extension.PLATFORMS.get(self.name)
        platforms = [named] if named else dict.fromkeys(extension.PLATFORMS.values())
        choices = {platform: self.choose(platform).implementation for platform in platforms}
        return {platform: name for platform, name in choices.items() if name != "xla"}

    def _refusal(self, name: str) -> str | None:
        loaded = extension.load(name)
        if loaded.module is None:
            return loaded.error
        return self.lacks(name) or (cards.too_old(loaded.module) if name == "cuda" else None)


def check_size(name: str, elements: int) -> None:
    """oneDNN counts in 32 bits in places. This is for one device's part of a call."""
    if name == "onednn" and elements >= 2**31:
        raise ValueError(
            "`implementation='onednn'` cannot run: its arrays must have fewer than 2**31 elements, "
            f"but one would have {elements}."
        )


def lacks_type(name: str, *dtypes: Any) -> str | None:
    """Why a native implementation cannot compute in one of these types."""
    if jnp.float64 in dtypes:
        return "it has no float64"
    if name == "onednn":
        module: Any = extension.load(name).module
        if jnp.float16 in dtypes:
            return "it has no float16"
        if jnp.bfloat16 in dtypes and not module.has_bfloat16():
            return "it has no bfloat16 on this CPU"
    return None
