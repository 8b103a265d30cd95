"""`scan`, `fuse` and `explain_loops`."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar, get_args

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import partial_eval as pe

from jaxlstm._loops import choice, explaining, lowering, marking, source, transforms  # noqa: F401
from jaxlstm._loops.explaining import LoopExplanations
from jaxlstm._runtime import arguments

Carry = TypeVar("Carry")
Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

Implementation = Literal["auto", "simd", "xla"]


def scan(
    f: Callable[[Carry, Inputs], tuple[Carry, Outputs]],
    init: Carry,
    xs: Inputs | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: Implementation = "auto",
) -> tuple[Carry, Outputs]:
    """`jax.lax.scan`, with all the steps fused into one native call, and so for its derivatives.

    The results are those of `lax.scan`, up to rounding. Under `grad` it saves the carries and the
    results of the step's products, and forms the rest again.

    Args:
        f: The step, from a carry and one slice of `xs` to the next carry and an output.
        init: The first carry.
        xs: The sequences, with time as their first axis.
        length: The number of steps, which is needed if there are no `xs`.
        reverse: Whether to start at the last step.
        unroll: As in `lax.scan`, wherever the loop stays as it was.
        implementation: "auto" leaves a loop as it was unless it can make it faster. "simd" runs it
            natively on a CPU, or raises an error that names the operation in the way and its
            line. "xla" is `lax.scan` itself.

    Returns:
        The last carry, and the outputs stacked along a first axis.

    Examples:
        >>> w, xs = jnp.eye(32), jnp.ones((10, 4, 32))
        >>> def step(h, x):
        ...     h = 0.9 * h + 0.1 * jnp.tanh(h @ w + x)
        ...     return h, h
        >>> h, ys = jaxlstm.scan(step, jnp.zeros((4, 32)), xs)
    """
    arguments.implementation(implementation, get_args(Implementation))
    return call(
        implementation, functools.partial(jax.lax.scan, f, init, xs, length, reverse, unroll)
    )


def call(implementation: str, run: Callable[[], Result]) -> Result:
    """Calls a function, and gives the scans in it one of `scan`'s implementations."""
    # Whoever disables `jit` wants to see the values inside each step.
    if implementation == "xla" or (
        jax.config.values["jax_disable_jit"] and implementation == "auto"
    ):
        return run()
    with jax.disable_jit(False):
        jaxpr, rebuild = marking.trace(run)
    located = marking.with_equations(jaxpr, list(map(source.with_present_line, jaxpr.eqns)))
    marked = marking.mark(located, implementation)
    if implementation == "simd":
        _check_native(marked)
    return rebuild(*jaxpr_as_fun(marked)())


def _check_native(marked: ClosedJaxpr) -> None:
    """Raises now, at the user's call, what lowering would raise later."""
    for equation in marked.eqns:
        if equation.primitive is marking.loop_p:
            choice.choose(equation.params["held"], "cpu")
        elif equation.primitive.name == "scan":
            raise choice.refusal(marking.cause_of_effects(equation))


def fuse(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes every `lax.scan` that a function runs a `jaxlstm.scan`, whoever wrote it.

    It reaches the loops of Flax, Haiku, Equinox and Keras, and those inside `jit`, `cond`, other
    loops, `checkpoint`, `shard_map` and custom derivatives. A loop that it cannot run, or would run
    more slowly, stays as it was: `explain_loops` tells which. It goes inside or outside any
    transform. Like `jit`, it traces the function, so Python cannot read the values inside.

    Args:
        function: It may take and return any pytrees. If it updates the NNX variables of an
            argument, the caller sees the change.

    Examples:
        >>> model, x = nn.RNN(nn.GRUCell(32)), jnp.ones((4, 10, 8))
        >>> params = model.init(jax.random.key(0), x)
        >>> gradient = jax.grad(lambda params: model.apply(params, x).sum())
        >>> gradients = jax.jit(jaxlstm.fuse(gradient))(params)
    """
    if not callable(function):
        raise TypeError(f"`function` must be callable, but is a {type(function).__name__}.")

    @functools.wraps(function, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        auto = functools.partial(call, "auto")
        if "flax.nnx" in sys.modules:  # or no argument can be from NNX, whose import is slow
            nnx_state = importlib.import_module("jaxlstm._loops.nnx_state")
            return nnx_state.call(auto, function, args, kwargs)
        # As under `jit`, the function gets its own lists and dicts, and leaves no tracer in ours.
        args, kwargs = jax.tree.map(lambda leaf: leaf, (args, kwargs))
        return auto(lambda: function(*args, **kwargs))

    return fused


def explain_loops(
    function: Callable[..., object], /, *args: object, **kwargs: object
) -> LoopExplanations:
    """Tells what would run each loop of `fuse(function)` on the default device, and why.

    Nothing is computed and no argument changes. A `jax.ShapeDtypeStruct` may stand for an array.

    Returns:
        A tuple with the `source`, `implementation` and `reason` of each loop, in the order in
        which they run. Printing it gives a report.

    Examples:
        >>> model, x = nn.RNN(nn.GRUCell(32)), jnp.ones((4, 10, 8))
        >>> params = model.init(jax.random.key(0), x)
        >>> report = str(jaxlstm.explain_loops(model.apply, params, x))
    """
    leaves, structure = jax.tree.flatten((function, args, kwargs))
    kinds = jax.Array, jax.ShapeDtypeStruct
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def run(arrays: dict[int, jax.Array]) -> list[object]:
        called, args, kwargs = jax.tree.unflatten(
            structure, [arrays.get(*pair) for pair in enumerate(leaves)]
        )
        # What the function writes to its arguments is a result too.
        results = fuse(called)(*args, **kwargs), called, args, kwargs
        return [leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array)]

    with jax.disable_jit(False):
        jaxpr = jax.make_jaxpr(run)(arrays).jaxpr
    used, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))  # as `jit` does before it lowers
    return LoopExplanations(explaining.explain(used, arguments.platform(None)))
