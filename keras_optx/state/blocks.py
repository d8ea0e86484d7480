"""Arrays in Keras's weight files. One that servers hold is kept in blocks, so no worker needs room for all of it."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_optx.interface import Remote, Variable, backend

_leaves_out_remote = contextvars.ContextVar("leaves_out_remote", default=False)


@contextlib.contextmanager
def leaving_out_remote() -> Iterator[None]:
    """A scope in which remote tables are not read, for a worker whose saved file is thrown away."""
    token = _leaves_out_remote.set(True)
    try:
        yield
    finally:
        _leaves_out_remote.reset(token)


def pieces(source: Any) -> Iterator[Any]:
    """What to save of a variable or an array."""
    if isinstance(source, Remote):
        return (source.read_rows(block) for block in ([] if _leaves_out_remote.get() else source.blocks()))
    return iter([backend.to_numpy(source) if backend.is_variable(source) else source])


class Unread:
    """A saved array that is still in its file."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    outlives_loading = False  # Whether it can still be read afterwards.

    def restore_into(self, variable: Variable) -> bool:
        """Fills the variable if this kind of array has its own way to, and returns whether it did."""
        return False


def kept(array: Any) -> Any:
    """A saved array, such that it is still the same after loading has returned."""
    return array if isinstance(array, Unread) and array.outlives_loading else np.array(array)


class Blocks(Unread):
    """A saved array, as the names of its consecutive blocks of rows. They are read one at a time."""

    def __init__(self, arrays: Any, names: Sequence[str]) -> None:
        self._arrays = arrays
        self._names = names
        layouts = [(block.shape, block.dtype) for block in self]
        if len({(shape[1:], dtype) for shape, dtype in layouts}) != 1 or not all(shape for shape, _ in layouts):
            raise ValueError(f"The saved blocks {list(names)} are not parts of one array.")
        self.shape = (sum(shape[0] for shape, _ in layouts), *layouts[0][0][1:])
        self.dtype = layouts[0][1]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (np.asarray(self._arrays[name]) for name in self._names)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate(list(self), dtype=dtype)


def as_array(value: Any) -> np.ndarray:
    return backend.to_numpy(value) if backend.is_variable(value) else np.asarray(value)


def assign(variable: Variable, value: Any) -> None:
    """Fills `variable` from anything like an array, or from another variable."""
    with backend.tracing.eagerly():
        if isinstance(value, Unread) and value.restore_into(variable):
            return
        if not (isinstance(variable, Remote) and isinstance(value, Blocks | Remote)):
            variable.assign(backend.constant(as_array(value), backend.dtype_of(variable)))
            return
        start = 0
        for block in value if isinstance(value, Blocks) else pieces(value):
            variable.write_rows(range(start, start + len(block)), block)
            start += len(block)
