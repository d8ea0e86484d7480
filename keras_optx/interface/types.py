"""The kinds of value that a step passes around, and the base of a backend's parts."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    from keras_optx.interface.base import Backend

Tensor: TypeAlias = Any
Variable: TypeAlias = Any  # A `keras.Variable` or, on TensorFlow, a `tf.Variable`.
Function = TypeVar("Function", bound=Callable[..., Any])
StepFunction: TypeAlias = Callable[[list[Any], list[Tensor]], Any]  # (gradients, scalars)


class BackendPart:
    """A part of a `Backend` that needs its arithmetic."""

    def __init__(self, backend: "Backend") -> None:
        self.backend = backend


class Rows(NamedTuple):
    """A sparse gradient: `values[i]` belongs to row `indices[i]`."""

    indices: Tensor
    values: Tensor


def padding_for(count: int) -> int:
    """The rows that are missing to a power of two. XLA compiles once for each size, so sparse gradients are padded."""
    return (1 << max(count - 1, 0).bit_length()) - count


class Copies(tuple[Any, ...]):
    """A value for each of this worker's replicas."""

    __slots__ = ()


class Remote:
    """Marks a variable that other processes hold and update."""

    BLOCK_BYTES = 1 << 26
    shape: Any
    dtype: Any
    constraint: Any

    @property
    def site(self) -> Hashable:
        raise NotImplementedError

    def lowering(self) -> Any:
        """The `Lowering` that runs programs where the variable is held."""
        raise NotImplementedError

    def new_slot(self, name: str, shape: Sequence[int], dtype: str, initial: float) -> Variable:
        raise NotImplementedError

    def read_rows(self, rows: Any) -> np.ndarray:
        raise NotImplementedError

    def write_rows(self, rows: Any, values: np.ndarray) -> None:
        raise NotImplementedError

    def blocks(self) -> list[range]:
        """The variable's rows, in ranges that any process has room for."""
        rows, *row_shape = self.shape
        most = max(self.BLOCK_BYTES // (math.prod(row_shape) * np.dtype(self.dtype).itemsize), 1)
        return [range(start, min(start + most, rows)) for start in range(0, rows, most)]
