"""What Flax's cells call their linear layers. The drop-ins and `convert.from_flax` read those."""

from typing import NamedTuple


class Linears(NamedTuple):
    """The layers that a cell applies to its input and to h, each in the order of our gates."""

    on_input: tuple[str, ...]
    on_h: tuple[str, ...]

    def with_bias(self, is_gru: bool) -> tuple[str, ...]:
        """Those that have a bias. Linen's GRU has one more, in its layer "hn"."""
        return self.on_input if is_gru else self.on_h


LINEN_LSTM = Linears(("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho"))
LINEN_GRU = Linears(("ir", "iz", "in"), ("hr", "hz", "hn"))
NNX_LSTM = Linears(("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho"))
NNX_JOINED = Linears(("dense_i",), ("dense_h",))  # of `OptimizedLSTMCell` and `GRUCell`
