"""What a framework with sparse gradients offers."""

import abc
from collections.abc import Sequence
from typing import Any

from keras_optx.interface.types import BackendPart, Rows, Tensor, Variable

SPARSE_BACKENDS = ("tensorflow", "jax", "torch")
NO_SPARSE_GRADIENTS = "only the tensorflow, jax and torch backends have sparse gradients"


class RowOperations(BackendPart, abc.ABC):
    @abc.abstractmethod
    def as_gradient(self, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Any:
        """A sparse gradient in the framework's own form."""

    @abc.abstractmethod
    def sum_duplicates(self, gradient: Rows, row_count: int) -> Rows:
        """The gradient with each valid row once. Unused entries have the index `row_count`."""

    @abc.abstractmethod
    def sort(self, indices: Tensor) -> Tensor:
        """For the kernels on a GPU: an int64 matrix of the sorted indices, above the position of each."""

    @abc.abstractmethod
    def dense(self, gradient: Rows, shape: Sequence[int]) -> Tensor: ...

    @abc.abstractmethod
    def scatter(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        """`x` with some rows replaced, dropping indices past the end. May reuse the memory of `x`."""

    def write(self, variable: Variable, indices: Tensor, rows: Tensor) -> None:
        self.backend.write(variable, self.scatter(self.backend.read(variable), indices, rows))


class Lookups(abc.ABC):
    """Looks up a table's rows in place of `keras.ops.take`, on a framework that would give it a dense gradient."""

    def are_visible(self) -> bool:
        """Whether our code may run within a lookup now. A compiler may forbid that."""
        return True

    @abc.abstractmethod
    def can_look_up(self, table: Variable) -> bool:
        """Whether `look_up` can stand in for the framework's own lookup here."""

    @abc.abstractmethod
    def look_up(self, table: Variable, indices: Tensor, is_asked_for: bool) -> Tensor:
        """Rows of `table`, whose gradient the optimizer then gets as rows, unless the table has other uses."""
