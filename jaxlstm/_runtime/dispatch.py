"""Which implementation of an op runs on each platform, and why another cannot."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxlstm._runtime import axes, cards, extension
from jaxlstm._runtime.trials import choice
from jaxlstm._runtime.trials.types import Case, Lowering

FASTEST = {"cpu": "simd", "cuda": "cuda"}
"""The native implementation that `auto` considers on each platform."""

# What to take a symbolic size of `jax.export` for, when only the speed depends on it.
TYPICAL_SIZE = 32

# A GPU passes over fewer elements than this in less time than it takes to launch a kernel.
_FEWEST_ELEMENTS_FOR_CUDA = 1 << 21
# With this many it is busy, and more would only make a trial need more memory.
_MOST_ELEMENTS_IN_A_TRIAL = 1 << 25


@dataclasses.dataclass(frozen=True)
class Explanation:
    """The result of `explain`.

    Attributes:
        implementation: The one that would run: never "auto".
        reason: Why that one.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> explanation = jaxlstm.explain(jnp.ones((2, 10, 3)), weights)
        >>> message = f"{explanation.implementation} will run: {explanation.reason}"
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
        simd_loses: From one device's operands and the types of the results, why plain JAX is
            faster than `simd`, if it is.
        cuda_case: From one device's operands, the case whose trial decides between `cuda` and
            plain JAX, or else why plain JAX needs no trial to be chosen.
        is_training: From the same as `simd_loses`, whether the pass is known to be for a gradient.
    """

    name: str
    lacks: Callable[[str], str | None]
    simd_loses: Callable[[axes.Arrays, axes.Types], str | None] = lambda *_: None
    cuda_case: Callable[[axes.Arrays], Case | str] = lambda _: "it has no trial"
    is_training: Callable[[axes.Arrays, axes.Types], bool] = lambda *_: False

    def choose(
        self,
        platform: str,
        operands: axes.Arrays | None = None,
        results: axes.Types | None = None,
        lowering: Lowering | None = None,
    ) -> Explanation:
        """The implementation for a platform. Raises ValueError if a named one cannot run there.

        Without the operands, it is the one for sizes at which native code is the faster. With
        them, the choice for a GPU may wait for a trial.
        """
        if self.name != "auto":
            its_platform = extension.PLATFORMS.get(self.name, platform)
            refusal = None if self.name == "xla" else self._refusal(self.name)
            if its_platform != platform:
                refusal = f"it is for the {its_platform} platform, not {platform}"
            if refusal:
                raise ValueError(f"`implementation={self.name!r}` cannot run: {refusal}.")
            return Explanation(self.name, "it was asked for by name")
        fastest = FASTEST.get(platform)
        if fastest is None:
            return Explanation("xla", f"there is no native kernel for {platform}")
        if refusal := self._refusal(fastest):
            if fastest == "cuda" and operands:
                cards.warn_if_not_built()
            return Explanation("xla", f"{fastest} cannot run: {refusal}")
        if fastest == "simd" and operands and (reason := self.simd_loses(operands, results or {})):
            return Explanation("xla", reason)
        if fastest == "cuda" and operands:
            return self._choose_for_gpu(operands, results or {}, lowering)
        return Explanation(fastest, f"it is the native kernel for {platform}")

    def may_be_native(self) -> bool:
        """Whether any platform has native code for this call."""
        named = extension.PLATFORMS.get(self.name)
        platforms = [named] if named else extension.PLATFORMS.values()
        return any(self.choose(platform).implementation != "xla" for platform in platforms)

    def _choose_for_gpu(
        self, operands: axes.Arrays, results: axes.Types, lowering: Lowering | None
    ) -> Explanation:
        if 0 in axes.sizes(operands).values():
            return Explanation("xla", "an array is empty")
        case = self.cuda_case(operands)
        if isinstance(case, str):
            return Explanation("xla", case)
        finding = choice.find(case, lowering)
        mode = "training" if self.is_training(operands, results) else "inference"
        return Explanation(finding.implementation(mode), finding.reason)

    def _refusal(self, name: str) -> str | None:
        loaded = extension.load(name)
        if loaded.module is None:
            return loaded.error
        return self.lacks(name) or (cards.too_old(loaded.module) if name == "cuda" else None)


def is_symbolic(*sizes: int) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def typical_sizes(operands: axes.Arrays) -> dict[str, int]:
    """The sizes from which to judge speed."""
    return {axis: typical_size(size) for axis, size in axes.sizes(operands).items()}


def typical_size(size: int) -> int:
    return TYPICAL_SIZE if is_symbolic(size) else size


def rows_are_too_small(operands: axes.Arrays, axis: str) -> str | None:
    """Why plain JAX is faster for a function that reduces along `axis`, if it is.

    XLA compiles a small reduction into its neighbours, and a whole loop of them into one kernel. It
    stops at rows of 32 entries, and hands 4,096 elements or more to a library.
    """
    sizes = typical_sizes(operands)
    width = sizes[axis]
    elements = width * axes.count(filter(axes.is_batch_or_mapped, sizes), sizes)
    if (width <= 8 and elements < 4096) or (width <= 32 and elements <= 256):
        return f"{elements} elements in rows of {width} are too few to repay a call of simd"
    return None


def case_of_rows(whole: Case) -> Case | str:
    """`Request.cuda_case` for a function of rows, from the case that has the call's own sizes."""
    elements = whole.rows * whole.width * whole.columns
    if elements < _FEWEST_ELEMENTS_FOR_CUDA:
        return f"{elements} elements are too few to repay a launch, which XLA may save by fusing"
    lines = max(_MOST_ELEMENTS_IN_A_TRIAL // whole.width, 1)
    columns = min(whole.columns, lines)
    return dataclasses.replace(whole, rows=min(whole.rows, lines // columns), columns=columns)


def check_size(name: str, *element_counts: int) -> None:
    """oneDNN counts in 32 bits in places. This is for one device's part of a call."""
    elements = max((count for count in element_counts if not is_symbolic(count)), default=0)
    if name == "onednn" and elements >= 2**31:
        raise ValueError(
            "`implementation='onednn'` cannot run: its arrays must have fewer than 2**31 elements, "
            f"but one would have {elements}."
        )


def lacks_type(name: str, *dtypes: DTypeLike) -> str | None:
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
