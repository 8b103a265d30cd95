"""An ONNX model's nodes and values, with those inside `If`, `Loop` and `Scan`."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import onnx

from jaxlstm.convert._onnx import operators

QUANTISED_LSTM = "DynamicQuantizeLSTM"  # what ONNX Runtime's quantiser makes of an LSTM
_CELLS = {"LSTM": "lstm", "GRU": "gru", QUANTISED_LSTM: "lstm"}
# ONNX Runtime's domain also has its own versions of these, which only take more types.
_FROM_THE_RUNTIME = {QUANTISED_LSTM, "AttnLSTM", "QuantizeLinear", "DequantizeLinear"}
# Operators that read only the shape or the type of their inputs from this position on.
_IGNORES_CONTENTS = {"Shape": 0, "Size": 0, "CastLike": 1}


class Value(NamedTuple):
    """A name means nothing without its scope, since two branches may both use it."""

    scope: "Scope"
    name: str

    @property
    def maker(self) -> "Node | None":
        return self.scope.makers.get(self.name)

    @property
    def stored(self) -> onnx.TensorProto | None:
        return self.scope.stored.get(self.name)

    @property
    def is_input(self) -> bool:
        """Whether it is an input of the model, or of a loop's body."""
        return self.maker is None and self.stored is None

    @property
    def first_iteration(self) -> "Value | None":
        """What it starts as, if it is a variable that a loop carries."""
        loop, inputs = self.scope.owner, self.scope.inputs
        if loop is None or self.name not in inputs:
            return None
        position, outer = inputs.index(self.name), loop.proto.input
        carried = range(2, len(outer))  # a Loop's first two are its counter and its condition
        if loop.operator == "Scan":
            carried = range(len(outer) - loop.attributes.get("num_scan_inputs", 0))
        return loop.scope.find(outer[position]) if position in carried else None


@dataclasses.dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    scope: "Scope"
    bodies: dict[str, "Scope"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def operator(self) -> str:
        """Its type. That of another domain has a prefix, so it never passes for ONNX's own."""
        domain, name = self.proto.domain, self.proto.op_type
        is_known = domain == "com.microsoft" and name in _FROM_THE_RUNTIME
        return name if is_known or domain in ("", "ai.onnx") else f"{domain}.{name}"

    @property
    def cell(self) -> str | None:
        """It is "lstm" or "gru" for a node that we can read."""
        return _CELLS.get(self.operator)

    @property
    def attributes(self) -> dict[str, Any]:
        values = {a.name: onnx.helper.get_attribute_value(a) for a in self.proto.attribute}
        return jax.tree.map(
            lambda v: v.decode(errors="replace") if isinstance(v, bytes) else v, values
        )

    def inputs(self, positions: slice = slice(None)) -> list[Value]:
        return [self.scope.find(name) for name in self.proto.input[positions] if name]

    def outputs(self) -> list[Value]:
        return [Value(self.scope, name) for name in self.proto.output if name]

    def reads(self, contents_only: bool = False) -> list[Value]:
        """Its inputs and the results of its bodies, or those of them whose contents matter."""
        end = _IGNORES_CONTENTS.get(self.operator) if contents_only else None
        results = [value for body in self.bodies.values() for value in body.results()]
        return self.inputs(slice(end)) + results


class Scope:
    """The main graph, or a body of the node `owner`."""

    def __init__(self, proto: onnx.GraphProto, owner: Node | None = None) -> None:
        self.proto, self.owner = proto, owner
        self.stored = {tensor.name: tensor for tensor in proto.initializer}
        self.inputs = [info.name for info in proto.input]
        self.types = {i.name: i.type for i in (*proto.value_info, *proto.output, *proto.input)}
        self.nodes = []
        for node in (Node(each, self) for each in proto.node):
            attributes = node.proto.attribute
            if node.operator == "Constant" and [a.name for a in attributes] == ["value"]:
                self.stored |= dict.fromkeys(node.proto.output, attributes[0].t)
                continue
            node.bodies = {a.name: Scope(a.g, node) for a in attributes if a.HasField("g")}
            self.nodes.append(node)
        self.makers = {name: node for node in self.nodes for name in node.proto.output if name}

    def find(self, name: str) -> Value:
        is_local = name in self.makers or name in self.stored or name in self.inputs
        return Value(self, name) if is_local or not self.owner else self.owner.scope.find(name)

    def results(self) -> list[Value]:
        return [self.find(info.name) for info in self.proto.output]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.walk()


class Recurrent(NamedTuple):
    """An LSTM or GRU node."""

    node: Node
    label: str = ""  # for errors

    @property
    def inputs(self) -> dict[str, Value]:
        pairs = zip(operators.INPUTS, self.node.proto.input, strict=False)
        return {role: self.node.scope.find(name) for role, name in pairs if name}

    @property
    def y(self) -> Value:
        return Value(self.node.scope, [*self.node.proto.output, ""][0])

    @property
    def is_batch_major(self) -> bool:
        return bool(self.node.attributes.get("layout"))

    def steps(self, x_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The size of the time axis in a shape of its X, or () if that has no such axis."""
        return x_shape[1:2] if self.is_batch_major else x_shape[:1]

    @property
    def directions(self) -> int:
        return 1 + (self.node.attributes.get("direction") == "bidirectional")


def upstream(last: Value, needs: Callable[[Value], Iterable[Value]]) -> list[Value]:
    """`last` and all that it needs, directly or not. Each comes after those that it needs."""
    done: dict[Value, None] = {}
    started = {last}
    pending = [(last, iter(needs(last)))]  # no recursion: graphs are deeper than Python's stack
    while pending:
        needed = next((value for value in pending[-1][1] if value not in done), None)
        if needed is None:
            done[pending.pop()[0]] = None
        elif needed in started:
            raise ValueError(f"`model` is not valid: {needed.name!r} depends on itself.")
        else:
            started.add(needed)
            pending.append((needed, iter(needs(needed))))
    return list(done)


def contents_read(value: Value) -> list[Value]:
    return value.maker.reads(contents_only=True) if value.maker else []


def variables(value: Value) -> list[Value]:
    """The inputs, and the outputs of the nearest recurrent nodes, that its contents depend on."""

    def is_variable(value: Value) -> bool:
        return value.is_input or bool(value.maker and value.maker.cell)

    origins = upstream(value, lambda value: [] if is_variable(value) else contents_read(value))
    return list(filter(is_variable, origins))


def are_duplicates(first: Value, second: Value) -> bool:
    """Whether the same operators make both from the same inputs, as when code was run twice."""
    numbers: dict[Value, int] = {}
    recipes: dict[Hashable, int] = {}

    def needs(value: Value) -> list[Value]:
        node = value.maker
        return node.inputs() if node and not node.bodies and not node.cell else []

    for value in upstream(first, needs) + upstream(second, needs):
        recipe: Hashable = value
        if (tensor := value.stored) is not None and tensor.raw_data:
            recipe = tensor.data_type, tuple(tensor.dims), tensor.raw_data
        elif (node := value.maker) and needs(value):
            operands = tuple(numbers.get(node.scope.find(name)) for name in node.proto.input)
            recipe = node.operator, str(node.attributes), operands, node.outputs().index(value)
        numbers[value] = recipes.setdefault(recipe, len(recipes))
    return numbers[first] == numbers[second]
