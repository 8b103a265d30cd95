"""Reads and writes ONNX. `reader` and `writer` can be imported without the `onnx` package.

Reading goes down this list:

    loading     opens the file
    nodes       reads the nodes' weights, and their attributes with the help of `operators`
    choice      finds the nodes that were asked for
    wiring      establishes what a node gets as its state and lengths, and from the node before
    front_end   establishes how the first node gets its input
    tracing     follows labelled values through the operators that only move them
    probe       gives every value a shape, for one size of the model's inputs
    evaluator   runs one operator, within limits
    graph       the nodes and values of a model
"""

from types import ModuleType


def import_onnx() -> ModuleType:
    try:
        import onnx
    except ModuleNotFoundError as error:
        error.add_note("Reading and writing ONNX needs the onnx package: pip install onnx")
        raise
    return onnx
