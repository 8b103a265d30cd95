"""An ONNX model's nodes and values, with those inside `If`, `Loop` and `Scan`."""

import dataclasses
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import jax

QUANTISED_LSTM = "DynamicQuantizeLSTM"  # what ONNX Runtime's quantiser makes of an LSTM
_CELLS = {("", "LSTM"): "lstm", ("", "GRU"): "gru", ("com.microsoft", QUANTISED_LSTM): "lstm"}
# Operators that read only the shape or the type of their inputs from this position on.
_IGNORES_CONTENTS = {"Shape": 0, "Size": 0, "CastLike": 1}


def import_onnx() -> ModuleType:
    try:
        import onnx
        import onnx.inliner
        import onnx.reference
    except ModuleNotFoundError as error:
        error.add_note("Reading and writing ONNX needs the onnx package: pip install onnx")
        raise
    return onnx


class Value(NamedTuple):
    """A name means nothing without its scope, since two branches may both use it."""

    scope: "Scope"
    name: str

    @property
    def maker(self) -> "Node | None":
        return self.scope.makers.get(self.name)

    @property
    def is_input(self) -> bool:
        """Whether it is an input of the model, or of a loop's body."""
        return self.maker is None and self.name not in self.scope.stored


@dataclasses.dataclass(eq=False)
class Node:
    proto: Any
    scope: "Scope"
    bodies: dict[str, "Scope"] = dataclasses.field(default_factory=dict)

    @property
    def cell(self) -> str | None:
        """It is "lstm" or "gru" for a recurrent node."""
        return _CELLS.get((self.proto.domain.removeprefix("ai.onnx"), self.proto.op_type))

    @property
    def attributes(self) -> dict[str, Any]:
        values = {a.name: import_onnx().helper.get_attribute_value(a) for a in self.proto.attribute}
        return jax.tree.map(lambda v: v.decode() if isinstance(v, bytes) else v, values)

    def reads(self, contents_only: bool = False) -> list[Value]:
        """Its inputs and the results of its bodies, or those of them whose contents matter."""
        end = _IGNORES_CONTENTS.get(self.proto.op_type) if contents_only else None
        inputs = [self.scope.find(name) for name in self.proto.input[:end] if name]
        return inputs + [value for body in self.bodies.values() for value in body.results()]


class Scope:
    """The main graph, or a body of the node `owner`."""

    def __init__(self, proto: Any, owner: Node | None = None) -> None:
        self.proto, self.owner = proto, owner
        self.stored = {tensor.name: tensor for tensor in proto.initializer}
        self.inputs = [info.name for info in proto.input]
        self.types = {i.name: i.type for i in (*proto.value_info, *proto.output, *proto.input)}
        self.nodes = [Node(node, self) for node in proto.node]
        self.makers = {name: node for node in self.nodes for name in node.proto.output if name}
        for node in self.nodes:
            bodies = [attribute for attribute in node.proto.attribute if attribute.HasField("g")]
            node.bodies = {attribute.name: Scope(attribute.g, node) for attribute in bodies}

    def find(self, name: str) -> Value:
        is_own = name in self.makers or name in self.stored or name in self.inputs
        return Value(self, name) if is_own or not self.owner else self.owner.scope.find(name)

    def results(self) -> list[Value]:
        return [self.find(info.name) for info in self.proto.output]

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.walk()


def load(model: Any) -> Any:
    """From what `from_onnx` is given, a model with its functions written out."""
    onnx = import_onnx()
    if isinstance(model, str | os.PathLike):
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

        try:
            model = onnx.load(model)
        except (DecodeError, onnx.checker.ValidationError) as error:
            raise ValueError(f"{model} is not a whole ONNX model: {error}") from error
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"`model` must be an onnx.ModelProto or a path, but is a {type(model).__name__}."
        )
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def origins(value: Value) -> list[Value]:
    """The value and all whose contents it depends on, back to the nearest recurrent nodes."""
    found, pending = {value: None}, [value]
    while pending:
        maker = pending.pop().maker
        for other in maker.reads(contents_only=True) if maker and not maker.cell else ():
            if other not in found:
                found[other] = None
                pending.append(other)
    return list(found)


def variables(value: Value) -> list[Value]:
    """Those of its origins that change from run to run: inputs, and recurrent nodes' outputs."""
    return [own for own in origins(value) if own.is_input or (own.maker and own.maker.cell)]
