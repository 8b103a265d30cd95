"""One recurrent layer in each library that the benchmark compares, all with the same weights.

Each builder returns a function that runs the layer and blocks until it is done, or None if the
library cannot do that work. Inference gives [y]. Training gives the gradients of sum(y * dy) in x,
the kernel, the recurrent kernel, the bias and any projection. Sequences are time-major, which suits
the peers best. The GRU has no recurrent bias, since Flax's has none.
"""

import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from flax import nnx

import jaxlstm
from jaxlstm._recurrence import cuda
from jaxlstm._runtime import extension

# Those that can run on a GPU may be given a number of calls, which they queue before they wait.
Runner = Callable[..., Iterable[Any]]

GATES = {"lstm": 4, "gru": 3, "projected": 4}  # the last is an LSTM with P = H / 2


@dataclasses.dataclass(frozen=True)
class Work:
    training: bool
    x: np.ndarray
    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    bias: np.ndarray
    dy: np.ndarray
    projection: np.ndarray | None = None
    cell: str = "lstm"

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        common = self.x, self.kernel, self.recurrent_kernel, self.bias
        return common if self.projection is None else (*common, self.projection)

    @property
    def units(self) -> int:
        return len(self.bias) // GATES[self.cell]

    @property
    def flops(self) -> int:
        """Of the matrix products. The backward pass has two for each of the forward pass."""
        weights = sum(array.size for array in self.arrays[1:] if array.ndim == 2)
        return 2 * self.x[..., 0].size * weights * (3 if self.training else 1)

    def in_float32(self) -> "Work":
        arrays = {k: v for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return dataclasses.replace(self, **{k: v.astype(np.float32) for k, v in arrays.items()})


def make_work(shape: Sequence[int], dtype: str, training: bool, cell: str = "lstm") -> Work:
    steps, batch, inputs, units = shape
    gates, outputs = GATES[cell] * units, max(units // 2, 1) if cell == "projected" else units
    rng = np.random.default_rng(0)

    def normal(*size: int, scale: float = 1) -> np.ndarray:
        return (scale * rng.standard_normal(size, np.float32)).astype(jnp.dtype(dtype))

    return Work(
        training,
        x=normal(steps, batch, inputs),
        kernel=normal(inputs, gates, scale=inputs**-0.5),
        recurrent_kernel=normal(outputs, gates, scale=outputs**-0.5),
        bias=normal(gates, scale=0.1),
        dy=normal(steps, batch, outputs),
        projection=normal(units, outputs, scale=units**-0.5) if cell == "projected" else None,
        cell=cell,
    )


def jitted(layer: Callable[..., jax.Array], work: Work, arrays: Any = None) -> Runner:
    def run(arrays: Any, dy: jax.Array) -> Sequence[jax.Array]:
        return jax.vjp(layer, *arrays)[1](dy) if work.training else [layer(*arrays)]

    return timing.jitted(run, arrays or work.arrays, work.dy)


def ours(implementation: str, work: Work) -> Runner | None:
    options: dict[str, Any] = {"time_major": True, "implementation": implementation}
    layer: Any = jaxlstm.gru if work.cell == "gru" else jaxlstm.lstm

    def weights(kernel: Any, recurrent: Any, bias: Any, projection: Any = None) -> Any:
        if work.cell == "gru":
            return jaxlstm.GRUWeights(kernel, recurrent, bias)
        return jaxlstm.LSTMWeights(kernel, recurrent, bias, projection=projection)

    try:
        jaxlstm.explain(work.x, weights(*work.arrays[1:]), **options)
    except ValueError:
        return None
    return jitted(lambda x, *w: layer(x, weights(*w), **options)[1], work)


def our_cuda_kernel(kernel: str, work: Work) -> Runner | None:
    with cuda.force(kernel):
        if run := ours("auto" if kernel == cuda.LEAN_LOOP else "cuda", work):
            run()  # traced while the kernel is forced
        return run


def scan(work: Work) -> Runner:
    """`lax.scan` as an expert writes it, with the input projection outside the loop."""

    def layer(x: Any, kernel: Any, recurrent: Any, bias: Any, projection: Any = None) -> jax.Array:
        def lstm(carry: Any, from_x: jax.Array) -> tuple[Any, jax.Array]:
            i, f, g, o = jnp.split(from_x + carry[1] @ recurrent, 4, axis=-1)
            c = jax.nn.sigmoid(f) * carry[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            h = h if projection is None else h @ projection
            return (c, h), h

        def gru(h: jax.Array, from_x: jax.Array) -> tuple[jax.Array, jax.Array]:
            (xr, xz, xn), (hr, hz, hn) = (jnp.split(a, 3, -1) for a in (from_x, h @ recurrent))
            z = jax.nn.sigmoid(xz + hz)
            h = (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h
            return h, h

        c, h = (jnp.zeros((x.shape[1], size), x.dtype) for size in (work.units, len(recurrent)))
        step, start = (gru, h) if work.cell == "gru" else (lstm, (c, h))
        return jax.lax.scan(step, start, x @ kernel + bias[None, None])[1]

    return jitted(layer, work)


def flax(work: Work) -> Runner | None:
    if work.cell == "projected":
        return None
    is_gru = work.cell == "gru"
    kind = nnx.GRUCell if is_gru else nnx.OptimizedLSTMCell
    cell = kind(len(work.kernel), work.units, dtype=work.x.dtype, rngs=nnx.Rngs(0))
    graph, params, rest = nnx.split(nnx.RNN(cell, time_major=True), nnx.Param, ...)

    def layer(x: jax.Array, kernel: jax.Array, recurrent: jax.Array, bias: jax.Array) -> jax.Array:
        rnn = nnx.merge(graph, params, rest, copy=True)
        weights = {"dense_i": {"kernel": kernel}, "dense_h": {"kernel": recurrent}}
        weights["dense_i" if is_gru else "dense_h"]["bias"] = bias
        nnx.update(rnn.cell, weights)
        zero = jnp.zeros((x.shape[1], work.units), x.dtype)
        return rnn(x, initial_carry=zero if is_gru else (zero, zero))

    return jitted(layer, work)


def jax_cudnn(work: Work) -> Runner | None:
    """`jax.experimental.rnn`, which is float32 and batch-major. Only its own call is timed."""
    if work.cell != "lstm" or work.x.dtype != np.float32 or not timing.on_gpu():
        return None
    from jax.experimental import rnn

    steps, batch, inputs = work.x.shape
    units = len(work.recurrent_kernel)
    parts = work.kernel.T, work.recurrent_kernel.T, work.bias, np.zeros_like(work.bias)
    flat = np.concatenate([part.ravel() for part in parts])

    def layer(x: jax.Array, flat: jax.Array) -> jax.Array:
        zero, lengths = jnp.zeros((1, batch, units)), jnp.full(batch, steps, jnp.int32)
        return rnn.lstm(x, zero, zero, flat, lengths, inputs, units, 1, 0.0, False)[0]

    batch_major = dataclasses.replace(work, dy=work.dy.swapaxes(0, 1))
    run = jitted(layer, batch_major, (work.x.swapaxes(0, 1), flat))

    def as_the_others(sequence: jax.Array, *gradient: jax.Array) -> Iterator[jax.Array]:
        yield sequence.swapaxes(0, 1)
        for flat in gradient:
            kernel, recurrent, bias, _ = jnp.split(flat, np.cumsum([p.size for p in parts[:-1]]))
            yield from (kernel.reshape(-1, inputs).T, recurrent.reshape(-1, units).T, bias)

    # A generator, so it does nothing until it is checked.
    return lambda calls=1: as_the_others(*run(calls))


def pytorch(work: Work) -> Runner | None:
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    torch.set_num_threads(timing.cores())
    if timing.on_gpu() and not torch.cuda.is_available():
        return None
    place = {
        "dtype": getattr(torch, work.x.dtype.name),
        "device": "cuda" if timing.on_gpu() else "cpu",
    }
    wait = torch.cuda.synchronize if timing.on_gpu() else torch.cpu.synchronize

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array.astype(np.float32), **place)

    values = [work.kernel.T, work.recurrent_kernel.T, work.bias, np.zeros_like(work.bias)]
    settings = {}
    if work.projection is not None:
        values.append(work.projection.T)
        settings["proj_size"] = len(work.recurrent_kernel)
        warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
    kind = torch.nn.GRU if work.cell == "gru" else torch.nn.LSTM
    layer = kind(len(work.kernel), work.units, **settings, **place)
    layer.load_state_dict(dict(zip(layer.state_dict(), map(tensor, values), strict=True)))
    x, dy = tensor(work.x).requires_grad_(work.training), tensor(work.dy)

    def queue() -> Sequence[torch.Tensor]:
        with torch.set_grad_enabled(work.training):
            y = layer(x)[0]
        results = [y]
        if work.training:
            gradients = torch.autograd.grad(y, [x, *layer.parameters()], dy)
            dx, dkernel, drecurrent, dbias, _, *dprojection = gradients
            results = [dx, dkernel.T, drecurrent.T, dbias, *(d.T for d in dprojection)]
        return results

    def run(calls: int = 1) -> Sequence[torch.Tensor]:
        for _ in range(calls):
            results = queue()
        wait()
        return results

    return run


def onnx_runtime(work: Work) -> Runner | None:
    if work.training or work.x.dtype != np.float32 or timing.on_gpu():
        return None
    if work.cell == "projected" or not importlib.util.find_spec("onnxruntime"):
        return None
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def reordered(weights: np.ndarray) -> np.ndarray:
        ours, theirs = ("rzn", "zrn") if work.cell == "gru" else ("ifgo", "iofg")
        blocks = dict(zip(ours, np.split(weights.T, len(ours)), strict=True))
        return np.concatenate([blocks[gate] for gate in theirs])[None]

    bias = np.concatenate([reordered(work.bias), np.zeros_like(work.bias)[None]], axis=1)
    weights = {"W": reordered(work.kernel), "R": reordered(work.recurrent_kernel), "B": bias}
    attributes = {"hidden_size": work.units} | (
        {"linear_before_reset": 1} if work.cell == "gru" else {}
    )
    graph = helper.make_graph(
        [helper.make_node(work.cell.upper(), ["X", *weights], ["Y"], **attributes)],
        work.cell,
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, work.x.shape)],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = timing.cores()
    # Its threads spin during a run as usual, but not into the next library's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda: [session.run(None, {"X": work.x})[0][:, 0]]


OURS = {
    **{name: functools.partial(ours, name) for name in ("auto", "simd", "onednn", "cuda", "xla")},
    **{
        f"cuda-{kernel}": functools.partial(our_cuda_kernel, kernel)
        for kernel in getattr(extension.load("cuda").module, "kernels", ())
    },
}
BUILDERS: dict[str, Callable[[Work], Runner | None]] = {
    **OURS,
    "lax.scan": scan,
    "Flax": flax,
    "jax.experimental.rnn": jax_cudnn,
    "PyTorch": pytorch,
    "ONNX Runtime": onnx_runtime,
}
