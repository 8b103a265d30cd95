"""Opens an ONNX model, with its external data loaded and its functions written out."""

import graphlib
import os
import pathlib
from collections.abc import Iterable, Iterator

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

# Functions that call one another can make a small file stand for billions of nodes.
_MOST_NODES_FROM_FUNCTIONS = 50_000


def load(source: object) -> onnx.ModelProto:
    if isinstance(source, str | os.PathLike):
        model = _open(pathlib.Path(source))
    elif isinstance(source, onnx.ModelProto):
        model = source
    else:
        raise TypeError(
            f"`model` must be an onnx.ModelProto or a path, but is a {type(source).__name__}."
        )
    if not model.functions:
        return model
    _check_functions(model)
    return onnx.inliner.inline_local_functions(model)


def _open(path: pathlib.Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is not a whole ONNX model: {error}") from error
    if not model.HasField("graph"):
        raise ValueError(f"{path} is not a whole ONNX model: it has no graph.")
    try:
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except (ValueError, onnx.checker.ValidationError) as error:
        raise ValueError(
            f"{path} keeps its weights in another file, which the onnx package will not read: "
            f"{str(error).rstrip('.')}. That file must be in the model's folder, whole, and not a "
            "link, as those in a Hugging Face cache are. `cp -L` makes real files of links."
        ) from error
    return model


def _check_functions(model: onnx.ModelProto) -> None:
    def calls(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[str, str, str]]:
        for node in nodes:
            yield node.domain, node.op_type, node.overload
            for attribute in node.attribute:
                yield from calls(attribute.g.node)

    bodies = {(f.domain, f.name, f.overload): list(calls(f.node)) for f in model.functions}
    # Each call copies a function's constants too, so a kilobyte of them counts as a node.
    kilobytes = {(f.domain, f.name, f.overload): f.ByteSize() // 1024 for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for name in graphlib.TopologicalSorter(bodies).static_order():
            if name in bodies:
                sizes[name] = 1 + kilobytes[name] + sum(sizes.get(c, 1) for c in bodies[name])
    except graphlib.CycleError as error:
        raise ValueError("`model` is not valid: one of its functions calls itself.") from error
    if sum(sizes.get(name, 0) for name in calls(model.graph.node)) > _MOST_NODES_FROM_FUNCTIONS:
        raise ValueError(
            f"The functions of `model` stand for more than {_MOST_NODES_FROM_FUNCTIONS:,} nodes, "
            "which is the most that we write out. If you trust it, pass "
            "`onnx.inliner.inline_local_functions(model)`."
        )
