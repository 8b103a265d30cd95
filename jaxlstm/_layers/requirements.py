"""A layer's `requires`: the arguments that its source model always supplied.

Without one of them the layer would still run, but it would not compute what that model did.
"""

from collections.abc import Sequence

_NAMES = ("initial_carry", "seq_lengths", "mask")


def checked(requires: object) -> tuple[str, ...]:
    if not isinstance(requires, tuple | list):
        raise TypeError(f"`requires` must be a tuple of names from {_NAMES}, but is {requires!r}.")
    if not all(isinstance(name, str) and name in _NAMES for name in requires):
        raise ValueError(f"`requires` may hold only {_NAMES}, but is {requires!r}.")
    return tuple(requires)


def check_call(requires: Sequence[str], carry: object, seq_lengths: object, mask: object) -> None:
    _check_carry(requires, carry, "initial_carry")
    if seq_lengths is None and mask is None:
        if "mask" in requires:
            raise _missing("a mask", "`mask`, which is True at the real steps, or `seq_lengths`")
        if "seq_lengths" in requires:
            raise _missing("the lengths of its rows", "them as `seq_lengths`, or pass `mask`")


def check_step(requires: Sequence[str], carry: object, mask: object) -> None:
    """Lengths are not demanded, since the caller of `step` decides how many steps there are."""
    _check_carry(requires, carry, "carry")
    if "mask" in requires and mask is None:
        raise _missing("a mask", "`mask`, which is True in the rows that take this step")


def _check_carry(requires: Sequence[str], carry: object, name: str) -> None:
    if "initial_carry" in requires and carry is None:
        advice = f"that state as `{name}`, or `initialize_carry(batch_shape)` to start afresh"
        raise _missing("its initial state", advice)


def _missing(supplied: str, advice: str) -> ValueError:
    return ValueError(
        f"The source model always supplied {supplied} to this layer, and this call does not. "
        f"Pass {advice}. To lift this demand, build the layer with `requires=()`."
    )
