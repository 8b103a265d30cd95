"""Tells whether a CPU kernel should write its result over an operand.

XLA fuses the op before a softmax into it, and so holds one array where a custom call would hold
two. A call that overwrites its operand holds one too. That is always right, since XLA gives such a
call a copy. The copy is free if XLA can fuse it into the op that makes the operand. Otherwise, as
for an argument of the program, it takes about as long as the kernel.
"""

import jax

# XLA makes no pass over memory for these, so there is none that a copy could join.
_VIEWS = "reshape", "squeeze", "stop_gradient"


def is_temporary(array: object) -> bool:
    """Whether the function that `jit`, or a loop, is tracing has itself computed this array.

    JAX has no function for this, so it reads the tracers' attributes. If a version of JAX lacks
    them, the answer is False, which costs only that second array.
    """
    while isinstance(array, jax.core.Tracer):
        if primitive := getattr(getattr(array, "parent", None), "primitive", None):
            # XLA's product is a matrix, so one of more axes is a view of it.
            is_reshaped_product = primitive.name == "dot_general" and array.ndim > 2
            return primitive.name not in _VIEWS and not is_reshaped_product
        # A derivative's tracer wraps a primal, and that of `vmap` a value.
        array = getattr(array, "primal", getattr(array, "val", None))
    return False
