"""`Stream`. ffi/cpu/stream_binding.cc is the other side."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxlstm._loops import keys, stream_program
from jaxlstm._loops.loop import Refusal
from jaxlstm._loops.stream_program import NativeStream
from jaxlstm._loops.types import Structure, structure_of

# Any pytree. The step sees JAX's arrays in it, and the caller NumPy's, which no type can say.
Tree = Any

_IMPORTED_BY = os.getpid()
_PYTHON_NUMBERS = {bool: "bool", int: "integral", float: "real floating"}


class Stream:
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

    Examples:
        >>> weights = jaxlstm.GRUWeights(jnp.ones((3, 3 * 8)), jnp.ones((8, 3 * 8)))
        >>> frame = np.ones((1, 3), np.float32)
        >>> step = lambda h, x: jaxlstm.gru_step(x, weights, h)
        >>> stream = jaxlstm.Stream(step, jnp.zeros((1, 8)), frame)
        >>> stream(frame).shape
        (1, 8)
    """

    def __init__(
        self, step: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, frame: Tree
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

    def __call__(self, frame: Tree) -> Tree:
        """Takes one step, and returns its output in new NumPy arrays."""
        if not self._lock.acquire(False):
            _refuse_second_use()
        try:
            # The usual frame is one array that lies as its buffer does, and needs no more checks.
            if not (
                isinstance(frame, np.ndarray)
                and (frame.shape, frame.dtype) == self._usual
                and self._native.run_on(frame)
            ):
                for view, array in zip(self._frames, self._of_frame.check(frame), strict=True):
                    view[...] = array
                self._native.run()
            if self._gives_one_array:
                return self._outputs[0].copy()
            return self._built.output_structure.unflatten([y.copy() for y in self._outputs])
        finally:
            self._lock.release()

    @property
    def carry(self) -> Tree:
        """A copy of the carry, in NumPy arrays. Assigning to it checks and copies a new one."""
        with self._in_use():
            arrays = [slot.read(self._native) for slot in self._built.carries]
        return self._of_carry.structure.unflatten(arrays)

    @carry.setter
    def carry(self, carry: Tree) -> None:
        self._write_carry(self._of_carry.check(carry))

    def reset(self) -> None:
        """Goes back to the first carry."""
        self._write_carry(self._first)

    def copy(self) -> "Stream":
        """Another stream on the same weights, which goes on from the present carry."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        with self._in_use():
            other._attach(type(self._native)(self._native))
        return other

    def __copy__(self) -> "Stream":
        return self.copy()

    def __deepcopy__(self, _: object) -> "Stream":
        return self.copy()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Stream cannot be pickled, since its weights are packed for this CPU. Build it again "
            "in the other process, and send its `carry`."
        )

    def _attach(self, native: NativeStream) -> None:
        self._native, self._lock = native, threading.Lock()
        self._frames = [slot.view(native) for slot in self._built.frames]
        self._outputs = [slot.first_view(native) for slot in self._built.outputs]
        self._gives_one_array = self._built.output_structure == _ARRAY
        self._usual: tuple[object, ...] = ()
        if self._of_frame.structure == _ARRAY and self._frames[0].flags.c_contiguous:
            self._usual = self._of_frame.leaves[0].shape, self._frames[0].dtype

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
        if type(value) is np.ndarray and value.shape == self.shape and value.dtype in self.dtypes:
            return value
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
        return cls(name, structure, leaves)

    def check(self, tree: object) -> list[np.ndarray]:
        """Returns its leaves."""
        try:
            values = self.structure.flatten_up_to(tree)
        except ValueError:
            raise TypeError(
                f"`{self.name}` must have the structure {self.structure}, as when the Stream was "
                f"built, but has {structure_of(tree)}."
            ) from None
        return list(map(_Leaf.check, self.leaves, values))
