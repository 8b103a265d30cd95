"""`Stream`. ffi/cpu/stream_binding.cc is the other side."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._loops import keys, stream_program
from jaxlstm._loops.loop import Refusal
from jaxlstm._loops.stream_program import NativeStream
from jaxlstm._loops.types import Structure, structure_of

Carry = TypeVar("Carry")
Frame = TypeVar("Frame")
Output = TypeVar("Output")

_IMPORTED_BY = os.getpid()
_PYTHON_NUMBERS = {bool: "bool", int: "integral", float: "real floating"}


class Stream(Generic[Carry, Frame, Output]):
    """A model's step that is called straight from Python, in microseconds.

    It owns its carry and a packed copy of whatever the step closes over. Once it is built it never
    enters XLA, so it works in a child of `fork`. It serves one call at a time: give each thread,
    or each caller whose state it keeps, its own `copy()`.

    Args:
        step: From a carry and a frame to the next carry and an output, each any pytree of arrays.
            It may be any function that `jaxlstm.scan` could run wholly natively.
        carry: The first carry. A random key in it is read back as its `jax.random.key_data`.
        frame: An example of a frame. Only its shapes and types matter.

    Raises:
        ValueError: If the step cannot run natively. The message names the operation and its line.

    Example:
        >>> weights = jaxlstm.GRUWeights(jnp.ones((3, 3 * 8)), jnp.ones((8, 3 * 8)))
        >>> frame = np.ones((1, 3), np.float32)
        >>> step = lambda h, x: jaxlstm.gru_step(x, weights, h)
        >>> stream = jaxlstm.Stream(step, jnp.zeros((1, 8)), frame)
        >>> stream(frame).shape
        (1, 8)
    """

    def __init__(
        self, step: Callable[[Carry, Frame], tuple[Carry, Output]], carry: Carry, frame: Frame
    ) -> None:
        if os.getpid() != _IMPORTED_BY:
            raise RuntimeError(
                "A Stream cannot be built in a child of `fork`, where JAX would hang. Build it "
                "before the fork, or start the process with `spawn`."
            )
        try:
            built = stream_program.build(step, carry, frame)
        except Refusal as refusal:
            raise ValueError(f"A Stream cannot run this step: {refusal}.") from None
        self._built = built._replace(native=None)
        self._of_carry = _Expected.like("carry", carry)
        self._of_frame = _Expected.like("frame", frame)
        self._first = [np.array(array) for array in self._of_carry.check(carry)]
        self._attach(built.native)
        self.reset()

    def __call__(self, frame: Frame) -> Output:
        """Takes one step, and returns its output in new NumPy arrays."""
        arrays = self._of_frame.check(frame)
        if not self._lock.acquire(False):
            _refuse_second_use()
        try:
            if self._is_bare:  # the same as below, in a third of the time
                self._frames[0][...] = arrays[0]
                self._run()
                return self._outputs[0].copy()  # type: ignore[return-value]
            for view, array in zip(self._frames, arrays, strict=True):
                view[...] = array
            self._run()
            return self._built.output_structure.unflatten([y.copy() for y in self._outputs])
        finally:
            self._lock.release()

    @property
    def carry(self) -> Carry:
        """A copy of the carry, in NumPy arrays. Assigning to it checks and copies a new one."""
        with self._in_use():
            arrays = [slot.read(self._native) for slot in self._built.carries]
        return self._of_carry.structure.unflatten(arrays)

    @carry.setter
    def carry(self, carry: Carry) -> None:
        self._write_carry(self._of_carry.check(carry))

    def reset(self) -> None:
        """Goes back to the first carry."""
        self._write_carry(self._first)

    def copy(self) -> "Stream[Carry, Frame, Output]":
        """Another stream on the same weights, which goes on from the present carry."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        with self._in_use():
            other._attach(type(self._native)(self._native))
        return other

    def __copy__(self) -> "Stream[Carry, Frame, Output]":
        return self.copy()

    def __deepcopy__(self, _: object) -> "Stream[Carry, Frame, Output]":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Stream cannot be pickled, since its weights are packed for this CPU. Build it again "
            "in the other process, and send its `carry`."
        )

    def _attach(self, native: NativeStream) -> None:
        self._native, self._run, self._lock = native, native.run, threading.Lock()
        self._frames = [slot.view(native) for slot in self._built.frames]
        self._outputs = [slot.first_view(native) for slot in self._built.outputs]
        self._is_bare = self._built.output_structure == _ARRAY and len(self._frames) == 1

    def _write_carry(self, arrays: Sequence[np.ndarray]) -> None:
        with self._in_use():
            for slot, array in zip(self._built.carries, arrays, strict=True):
                slot.view(self._native)[...] = array

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if not self._lock.acquire(False):
            _refuse_second_use()
        try:
            yield
        finally:
            self._lock.release()


def _refuse_second_use() -> NoReturn:
    raise RuntimeError("This Stream is in use by another call. Give each thread its own `copy()`.")


_ARRAY = structure_of(0)


class _Leaf(NamedTuple):
    """`dtypes` are the example's type, and the one that JAX makes of it."""

    name: str
    shape: tuple[int, ...]
    dtypes: tuple[np.dtype, np.dtype]

    def check(self, value: object) -> np.ndarray:
        array, wanted = np.asarray(keys.unwrapped(value)), self.dtypes[0]
        if type(value) in _PYTHON_NUMBERS and jnp.isdtype(wanted, _PYTHON_NUMBERS[type(value)]):
            array = np.asarray(value, self.dtypes[1])
        if array.shape != self.shape or array.dtype not in self.dtypes:
            error = TypeError if array.shape == self.shape else ValueError
            raise error(
                f"`{self.name}` must be {wanted} of shape {self.shape}, as when the Stream was "
                f"built, but is {array.dtype} of shape {array.shape}."
            )
        return array


class _Expected(NamedTuple):
    """The structure, shapes and types that a carry or a frame must have."""

    name: str
    structure: Structure
    leaves: list[_Leaf]
    is_bare: bool

    @classmethod
    def like(cls, name: str, example: object) -> "_Expected":
        pairs, structure = jax.tree.leaves_with_path(example), structure_of(example)
        leaves = []
        for path, leaf in pairs:
            array = (
                leaf if isinstance(leaf, jax.ShapeDtypeStruct) else np.asarray(keys.unwrapped(leaf))
            )
            dtypes = array.dtype, jax.dtypes.canonicalize_dtype(array.dtype)
            leaves.append(_Leaf(name + jax.tree_util.keystr(path), array.shape, dtypes))
        return cls(name, structure, leaves, structure == _ARRAY)

    def check(self, tree: object) -> list[np.ndarray]:
        """Returns its leaves."""
        if self.is_bare:
            values: list[Any] = [tree]
        else:
            try:
                values = self.structure.flatten_up_to(tree)
            except ValueError:
                raise TypeError(
                    f"`{self.name}` must have the structure {self.structure}, as when the Stream "
                    f"was built, but has {structure_of(tree)}."
                ) from None
        index = 0  # `enumerate` and `zip` would each cost as much as a small model's step
        for value in values:
            _, shape, dtypes = leaf = self.leaves[index]
            if type(value) is not np.ndarray or value.shape != shape or value.dtype not in dtypes:
                values[index] = leaf.check(value)
            index += 1  # noqa: SIM113
        return values
