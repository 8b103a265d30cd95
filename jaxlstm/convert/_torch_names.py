"""What the readers of PyTorch's modules and of its state dictionaries share."""

from jaxlstm.convert._named import Naming

NAMING = Naming(
    kernel="weight_ih",
    recurrent_kernel="weight_hh",
    biases=("bias_ih", "bias_hh"),
    projection="weight_hr",
    templates=("{field}_l{layer}", "{field}_l{layer}_reverse"),
    layout=(
        "It is `time_major=True` for PyTorch's default layout, [T, B, D], and `time_major=False` "
        "for a module with `batch_first=True`."
    ),
)
QUANTISED = (
    "PyTorch's quantised modules pack their weights and round their inputs in a way of their own. "
    "Convert the float model that it was made from, and then use `jaxlstm.nnx.quantize` or "
    "`jaxlstm.linen.quantize`."
)
