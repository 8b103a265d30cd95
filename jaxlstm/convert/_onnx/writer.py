"""Writes a layer as an ONNX model."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from jaxlstm._layers import structure
from jaxlstm._runtime import arguments
from jaxlstm.convert import _assemble, _converted
from jaxlstm.convert._converted import Converted
from jaxlstm.convert._onnx import import_onnx, operators

if TYPE_CHECKING:
    import onnx

_OPSET, _IR_VERSION = 17, 8  # what ONNX Runtime has read since its version 1.13

Arrays = Mapping[str, np.ndarray]  # the parameters of one direction


def to_onnx(layer: object, *, seq_lengths: bool = False, carry: bool = False) -> "onnx.ModelProto":
    """An `onnx.ModelProto` that computes what the layer does in evaluation, in float32.

    Its input is `x` and its output is `y`, in the layer's own layout with one batch axis. They take
    any batch size and length. With `merge="separate"` there is also an output `y_reverse`.

    Args:
        layer: An `LSTM` or `GRU` of `jaxlstm.nnx`, one of `jaxlstm.linen` after `bind`, or a
            `Converted`.
        seq_lengths: Whether the model has an input `seq_lengths`, int32 [B].
        carry: Whether it has inputs `initial_h` and `initial_c`, and outputs `final_h` and
            `final_c`, each [layers * directions, B, H]. A GRU has only the first of each.
            A row of length 0 keeps its state.

    Examples:
        >>> import onnx
        >>> layer = jaxlstm.nnx.LSTM(3, 8, rngs=nnx.Rngs(0))
        >>> onnx.save(convert.to_onnx(layer, seq_lengths=True), "model.onnx")
    """
    converted = _converted.of_any(layer)
    _check_expressible(converted)
    model, settings = _converted.structure_of(converted), converted.settings
    widths = [direction.hidden_features for _, direction in model.directions()]
    if arguments.flag("carry", carry) and len(set(widths)) > 1:
        raise ValueError(f"`carry=True` needs layers of one width, but they have {widths} units.")
    graph = _Graph(converted.cell, arguments.flag("seq_lengths", seq_lengths), carry)
    _check_required(settings.get("requires", ()), seq_lengths, carry)
    time_major = settings.get("time_major", False)
    outer = ["time", "batch"] if time_major else ["batch", "time"]
    graph.declare(graph.inputs, "x", [*outer, converted.in_features])
    if seq_lengths:
        graph.declare(graph.inputs, "seq_lengths", ["batch"], np.int32)

    # ONNX Runtime runs only the time-major layout.
    x = "x" if time_major else graph.add("Transpose", "x", perm=[1, 0, 2])
    for each, names in model.named_layers():
        x = graph.layer(x, each, [converted.params[name] for name in names])
    last = model.layers[-1]
    sizes = [direction.hidden_features for direction in last.directions]
    outputs = {"y": (x, last.width(sizes))}
    if last.merge == "separate":
        outputs["y"] = graph.slice(x, 2, 0, sizes[0]), sizes[0]
        outputs["y_reverse"] = graph.slice(x, 2, sizes[0], sum(sizes)), sizes[1]
    for name, (y, width) in outputs.items():
        if model.flip_output:
            y = graph.slice(y, 0, -1, np.iinfo(np.int64).min, step=-1)
        y = y if time_major else graph.add("Transpose", y, perm=[1, 0, 2])
        graph.declare(graph.outputs, graph.add("Identity", y, output=name), [*outer, width])
    for state, finals in graph.finals.items() if carry else ():
        shape = [len(widths), "batch", widths[0]]
        graph.declare(graph.inputs, f"initial_{state}", shape)
        final = graph.add("Concat", *finals, axis=0)
        if seq_lengths:  # ONNX Runtime gives a row of length 0 zeros, which would end its stream
            is_idle = graph.add("Equal", "seq_lengths", graph.store(0, np.int32))
            rows = graph.add("Unsqueeze", is_idle, graph.store([0, 2]))
            final = graph.add("Where", rows, f"initial_{state}", final)
        graph.declare(graph.outputs, graph.add("Identity", final, output=f"final_{state}"), shape)
    return graph.model()


def _check_expressible(converted: Converted) -> None:
    settings = converted.settings
    for name in ("projection_features", "cell_clip"):
        if settings.get(name) is not None:
            raise ValueError(f"ONNX's LSTM has nothing like `{name}={settings[name]!r}`.")
    if any(a.dtype == np.float64 for arrays in converted.params.values() for a in arrays.values()):
        raise ValueError("The weights are float64, and ONNX Runtime runs these layers in float32.")


def _check_required(requires: Sequence[str], has_lengths: bool, has_carry: bool) -> None:
    """The model may not do without an input that the layer would not do without."""
    if "mask" in requires:
        raise ValueError(
            "The layer requires a `mask`, and ONNX's recurrent nodes take only lengths. If your "
            'masks only pad the rows\' ends, make the layer with `requires=("seq_lengths",)`.'
        )
    if "seq_lengths" in requires and not has_lengths:
        raise ValueError("The layer requires `seq_lengths`, so pass `seq_lengths=True`.")
    if "initial_carry" in requires and not has_carry:
        raise ValueError("The layer requires `initial_carry`, so pass `carry=True`.")


class _Graph:
    """A graph under construction. Sequences in it are [T, B, features]."""

    def __init__(self, cell: str, has_lengths: bool, has_carry: bool) -> None:
        self._onnx = import_onnx()
        self._cell, self._has_lengths, self._has_carry = cell, has_lengths, has_carry
        self._nodes: list[onnx.NodeProto] = []
        self._stored: list[onnx.TensorProto] = []
        self._directions = 0  # how many have been written
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self.finals: dict[str, list[str]] = {s: [] for s in ("hc" if cell == "lstm" else "h")}

    def declare(
        self,
        side: "list[onnx.ValueInfoProto]",
        name: str,
        shape: Sequence[object],
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        kind = self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        side.append(self._onnx.helper.make_tensor_value_info(name, kind, shape))

    def store(self, value: npt.ArrayLike, dtype: npt.DTypeLike = np.int64) -> str:
        name = f"constant_{len(self._stored)}"
        self._stored.append(self._onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add(
        self, operator: str, *inputs: str, output: str = "", **attributes: int | list[int]
    ) -> str:
        output = output or f"{operator}_{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, inputs, [output], **attributes))
        return output

    def slice(self, value: str, axis: int, start: int, end: int, step: int = 1) -> str:
        return self.add("Slice", value, *(self.store([n]) for n in (start, end, axis, step)))

    def model(self) -> "onnx.ModelProto":
        helper = self._onnx.helper
        graph = helper.make_graph(self._nodes, self._cell, self.inputs, self.outputs, self._stored)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(
            graph, producer_name=operators.PRODUCER, ir_version=_IR_VERSION, opset_imports=opsets
        )

    def layer(self, x: str, layer: structure.Layer, params: Sequence[Arrays]) -> str:
        """Adds one layer, as one node if its directions can share one."""
        first, last = layer.directions[0], layer.directions[-1]
        units = first.hidden_features
        if first == last or first._replace(reverse=True, activations=last.activations) == last:
            y = self._recurrent(x, layer.directions, params)
            if layer.is_side_by_side:
                return y
            pair = [self.slice(y, 2, start, start + units) for start in (0, units)]
        else:
            alone = zip(layer.directions, params, strict=True)
            pair = [self._recurrent(x, [direction], [arrays]) for direction, arrays in alone]
        if layer.is_side_by_side:
            return self.add("Concat", *pair, axis=2)
        return self.add({"sum": "Add", "mul": "Mul", "ave": "Mean"}[layer.merge], *pair)

    def _recurrent(
        self, x: str, directions: Sequence[structure.Direction], params: Sequence[Arrays]
    ) -> str:
        """Adds an LSTM or GRU node, and returns its Y with the directions side by side."""
        inputs = {"X": x, "sequence_lens": "seq_lengths" if self._has_lengths else ""}
        each = [_weights(self._cell, arrays) for arrays in params]
        inputs |= {role: self.store([w[role] for w in each], np.float32) for role in each[0]}
        name = f"{self._cell}_{len(self.finals['h'])}"
        for state, finals in self.finals.items():
            inputs[f"initial_{state}"] = self._initial_state(x, f"initial_{state}", params)
            finals.append(f"{name}.final_{state}")
        self._directions += len(params)
        last_role = "P" if self._cell == "lstm" else "initial_h"
        roles = operators.INPUTS[: operators.INPUTS.index(last_role) + 1]
        node = self._onnx.helper.make_node(
            self._cell.upper(),
            [inputs.get(role, "") for role in roles],
            [f"{name}.y", *(finals[-1] for finals in self.finals.values())],
            name,
            **operators.write(self._cell, directions),
        )
        self._nodes.append(node)
        y = self.add("Transpose", f"{name}.y", perm=[0, 2, 1, 3])
        width = len(directions) * directions[0].hidden_features
        return self.add("Reshape", y, self.store([0, 0, width]))

    def _initial_state(self, x: str, field: str, params: Sequence[Arrays]) -> str:
        if self._has_carry:
            return self.slice(field, 0, self._directions, self._directions + len(params))
        if field not in params[0]:
            return ""
        learned = self.store([arrays[field][None] for arrays in params], np.float32)
        batch, one = self.add("Shape", x, start=1, end=2), self.store([1])
        return self.add("Expand", learned, self.add("Concat", one, batch, one, axis=0))


def _weights(cell: str, params: Arrays) -> dict[str, np.ndarray]:
    """One direction's W, R, B and P."""

    def reorder(field: str) -> np.ndarray:
        return _assemble.reorder(params[field], _assemble.GATES[cell], operators.GATES[cell])

    arrays = {"W": reorder("kernel").T, "R": reorder("recurrent_kernel").T}
    if "bias" in params:
        of_x = reorder("bias")
        of_h = reorder("recurrent_bias") if "recurrent_bias" in params else np.zeros_like(of_x)
        arrays["B"] = np.concatenate([of_x, of_h])
    if "peephole" in params:
        arrays["P"] = _assemble.reorder(params["peephole"].ravel(), "ifo", "iof")
    return arrays
