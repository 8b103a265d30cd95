"""MXNet Gluon's parameter names."""

from collections.abc import Mapping

from jaxlstm.convert import _named
from jaxlstm.convert._converted import Converted

_NAMING = _named.Naming(
    kernel="i2h_weight",
    recurrent_kernel="h2h_weight",
    biases=("i2h_bias", "h2h_bias"),
    projection="h2r_weight",
    templates=("l{layer}_{field}", "r{layer}_{field}"),
    layout='It is True for Gluon\'s default layout, "TNC", and False for "NTC".',
)


def from_gluon(params: Mapping[str, object], prefix: str = "") -> Converted:
    """Reads a Gluon `LSTM`, `GRU` or cell of either.

    The parameters do not record a layer's layout, so `from_converted` needs `time_major`.

    Args:
        params: Names such as `l0_i2h_weight`, with Gluon parameters, MXNet arrays or NumPy arrays.
        prefix: What comes before those names, such as "lstm0_". Keys outside it are ignored.

    Examples:
        >>> params = {"l0_i2h_weight": np.ones((32, 3)), "l0_h2h_weight": np.ones((32, 8))}
        >>> layer = jaxlstm.nnx.LSTM.from_converted(convert.from_gluon(params), time_major=True)
    """
    return _named.read(_NAMING, "params", params, prefix)
