"""Errors for calls that treat a layer as one of Flax's `RNN`s."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FLAX_OPTIONS = {"time_major", "reverse", "keep_order", "init_key"}


def refusing_flax_options(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Python would only name an unexpected keyword, which Flax passed and the user never wrote."""

    @functools.wraps(call)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if given := sorted(kwargs.keys() & _FLAX_OPTIONS):
            raise TypeError(
                f"A call of jaxlstm's LSTM or GRU does not take {given}, which Flax's "
                "`Bidirectional` passes. Set `bidirectional=True`, `reverse` or `time_major` when "
                "you build the layer. Inside `Bidirectional`, use jaxlstm's `RNN` and a Flax cell."
            )
        return call(*args, **kwargs)

    return checked
