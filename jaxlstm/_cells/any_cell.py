"""The public functions that take an LSTM's or a GRU's weights."""

from collections.abc import Sequence
from types import ModuleType
from typing import Protocol, overload, runtime_checkable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxlstm._cells import gru, lstm
from jaxlstm._recurrence import run, validation
from jaxlstm._runtime import arguments, int8, sharding
from jaxlstm._runtime.dispatch import Explanation
from jaxlstm._runtime.int8 import Matrix, QuantizedMatrix

# Each module has GATES, and the functions check_weights, zeros and prepare.
_MODULES = {lstm.LSTMWeights: lstm, gru.GRUWeights: gru}

Weights = lstm.LSTMWeights[Matrix] | gru.GRUWeights[Matrix]


@runtime_checkable
class Layer(Protocol):
    """An `LSTM` or a `GRU` of `jaxlstm.nnx` or `jaxlstm.linen`."""

    def _explain(self, x: jax.Array, platform: str, **options: object) -> Explanation: ...


@overload
def quantize(
    weights: lstm.LSTMWeights[Matrix], int8_input: bool = False
) -> lstm.LSTMWeights[QuantizedMatrix]: ...
@overload
def quantize(
    weights: gru.GRUWeights[Matrix], int8_input: bool = False
) -> gru.GRUWeights[QuantizedMatrix]: ...
def quantize(weights: Weights, int8_input: bool = False) -> Weights:
    """The same weights for inference, with matrices in int8, at a quarter of float32's bytes.

    Each column of a matrix gets a scale. h gets one for each row as it is multiplied, so no
    calibration data is needed. Biases and peepholes stay as they are, and by default so does the
    kernel, since the features of a model's input may differ too much in size for 8 bits.

    Args:
        weights: They must be finite. Under a transform that cannot be checked, and a matrix that
            is not finite makes the outputs NaN.
        int8_input: Whether the kernel and x are rounded to int8 too. That is faster, and right if
            the features of x have similar sizes, as when x is the output of a layer below.

    Returns:
        The same container, with a `QuantizedMatrix` for each matrix. Every function that takes
        `weights` takes it, but it cannot be differentiated.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> carry, y = jaxlstm.lstm(jnp.ones((2, 10, 3)), jaxlstm.quantize(weights))
    """
    weights = _module_of(weights).check_weights(weights)
    int8_input = arguments.flag("int8_input", int8_input)
    return weights._replace(**quantize_fields("weights", weights, int8_input))


def quantize_fields(name: str, weights: Weights, int8_input: bool) -> dict[str, QuantizedMatrix]:
    """The matrices of weights whose shapes fit, quantised. Errors call the weights `name`."""
    matrices = validation.matrices_of(weights)
    for field, value in weights._asdict().items():
        if value is not None and field not in matrices:
            int8.check_finite(f"{name}.{field}", value)
    gates = _module_of(weights).GATES
    return {
        field: quantize_matrix(
            f"{name}.{field}",
            matrix,
            validation.groups_of(field, gates),
            to_int8=int8_input or field != "kernel",
        )
        for field, matrix in matrices.items()
    }


def quantize_matrix(
    name: str, matrix: Matrix, groups: int = 1, to_int8: bool = True
) -> QuantizedMatrix:
    """The matrix may be sharded. If it is in int8 already, it stays so."""
    if isinstance(matrix, QuantizedMatrix):
        if matrix.is_int8:
            return matrix
        matrix = matrix.values
    floats = jnp.asarray(matrix)
    if not to_int8:
        return int8.keep_floats(name, floats)
    return int8.quantize(name, sharding.replicated(floats, last_axes=2), groups)


@overload
def zero_carry(
    weights: lstm.LSTMWeights[Matrix],
    batch_shape: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
) -> lstm.Carry: ...
@overload
def zero_carry(
    weights: gru.GRUWeights[Matrix],
    batch_shape: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
) -> jax.Array: ...
def zero_carry(
    weights: Weights,
    batch_shape: int | Sequence[int] = (),
    dtype: DTypeLike | None = None,
) -> lstm.Carry | jax.Array:
    """A carry of zeros, as `lstm` or `gru` returns it: a `Carry`, or one array.

    Args:
        weights: The layer's weights, which give the cell and H.
        batch_shape: The batch axes.
        dtype: The type of the input x. The default is that of `weights.kernel`.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> jaxlstm.zero_carry(weights, batch_shape=2).h.shape
        (2, 8)
    """
    module = _module_of(weights)
    weights = module.check_weights(weights)
    dtype = arguments.float_dtype("dtype", weights.kernel.dtype if dtype is None else dtype)
    return module.zeros(weights, arguments.shape("batch_shape", batch_shape), dtype)


def gates_and_states(
    x: ArrayLike,
    weights: Weights,
    carry: ArrayLike | Sequence[ArrayLike] | None = None,
    **options: object,
) -> dict[str, jax.Array]:
    """Runs `lstm` or `gru`, and returns the gates and the state after every step.

    It is differentiable, so a loss may depend on a gate or on c. It runs in `jaxlstm.scan`.

    Args:
        x: As in `lstm`.
        weights: They say which of the two functions is meant.
        carry: As in that function.
        **options: Any other arguments of that function, except `implementation`,
            `checkpoint_every` and `return_sequences`.

    Returns:
        For an LSTM, the gates "i", "f", "g" and "o" after their activations, the cell state "c"
        and the output "h". For a GRU, "r", "z", "n" and "h". Each has the axes of y, and is 0 at
        a skipped step. "h" is y. The others are float32 when the input has 16 bits.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> jaxlstm.gates_and_states(jnp.ones((2, 10, 3)), weights)["f"].shape
        (2, 10, 8)
    """
    for name in options.keys() & {"implementation", "checkpoint_every", "return_sequences"}:
        raise TypeError(f"`gates_and_states` takes no `{name}`: it keeps every step, in a scan.")
    return run.gates_and_states(*_module_of(weights).prepare(x, weights, carry, **options))


def explain(
    x: ArrayLike | jax.ShapeDtypeStruct,
    weights: Weights | Layer,
    *,
    platform: str | None = None,
    **options: object,
) -> Explanation:
    """Says which implementation `lstm`, `gru` or a layer would run, and why, or raises as it would.

    On a GPU it makes the trial that the call would make, and reports the verdict and the times.
    Where inference and training differ, the implementation is that of inference.

    Args:
        x: As in `lstm`. Any array here may be a `jax.ShapeDtypeStruct`.
        weights: They say which of the two functions is meant. An `LSTM` or a `GRU` of NNX or Linen
            may stand here. The reason then has a line for each of its layers, and if they differ,
            the implementation lists theirs, as in "simd, xla".
        platform: "cpu", "cuda", "rocm" or "tpu". The default is that of JAX's default device.
        **options: Any other arguments of that function, or of a call of the layer.

    Examples:
        >>> weights = jaxlstm.LSTMWeights(jnp.ones((3, 4 * 8)), jnp.ones((8, 4 * 8)))
        >>> jaxlstm.explain(jnp.ones((2, 10, 3)), weights, platform="tpu").implementation
        'xla'
    """
    platform, layer = arguments.platform(platform), weights if isinstance(weights, Layer) else None
    leaves, structure = jax.tree.flatten((x, weights if layer is None else None, options))
    abstract = {i: a for i, a in enumerate(leaves) if isinstance(a, jax.ShapeDtypeStruct)}
    explanations = []

    def trace(arrays: dict[int, jax.Array]) -> None:
        filled = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        x, weights, options = jax.tree.unflatten(structure, filled)
        if layer is not None:
            explanations.append(layer._explain(x, platform, **options))
        else:
            checked, call = _module_of(weights).prepare(x, weights, **options)
            operands = checked.named(call.present())
            explanations.append(run.explain(checked, operands, platform))

    jax.eval_shape(trace, abstract)
    return explanations[0]


def _module_of(weights: object) -> ModuleType:
    for container, module in _MODULES.items():
        if isinstance(weights, container):
            return module
    names = " or ".join(f"a jaxlstm.{container.__name__}" for container in _MODULES)
    hint = (
        " A layer has the methods `gates_and_states` and `initialize_carry`, and "
        "`jaxlstm.nnx.quantize` and `jaxlstm.linen.quantize` take models."
    ) * isinstance(weights, Layer)
    raise TypeError(f"`weights` must be {names}, but is a {type(weights).__name__}.{hint}")
