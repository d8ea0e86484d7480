"""PyTorch's gradients, dense and sparse."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import torch

from keras_optx.frameworks.torch import lookups, memory
from keras_optx.frameworks.torch.handover import Handover
from keras_optx.interface import keras_internals
from keras_optx.interface.gradients import Gradients
from keras_optx.interface.sparse import RowOperations
from keras_optx.interface.types import Rows, Tensor, Variable

_FORM = operator.attrgetter("shape", "dtype", "layout")


class TorchGradients(Gradients):
    are_handed_over = True

    def standardized(self, given: Any, shape: tuple[int, ...], dtype: str, name: str) -> Tensor | Rows:
        if type(given) is torch.Tensor and given.layout is torch.strided and given.dtype is getattr(torch, dtype):
            return given
        if lookups.has_rows(given) and given.shape == shape:
            rows = given.rows()
            return Rows(rows.indices, self.converted(rows.values, dtype))
        given = given.value if isinstance(given, keras.Variable) else lookups.plain(given)
        if not isinstance(given, torch.Tensor):
            given = self.backend.constant(given, "complex128" if np.iscomplexobj(given) else dtype)
        if given.is_sparse and given.sparse_dim() == 1 and tuple(given.shape) == shape:
            return Rows(given._indices()[0], self.converted(given._values(), dtype))  # noqa: SLF001
        return self.converted(given if given.layout is torch.strided else given.to_dense(), dtype)

    def form(self, shape: tuple[int, ...], dtype: str) -> Hashable:
        return shape, getattr(torch, dtype), torch.strided

    def forms_of(self, given: Sequence[Any]) -> list[Hashable] | None:
        return list(map(_FORM, given)) if set(map(type, given)) == {torch.Tensor} else None

    def is_dense(self, given: Any, dtype: str) -> bool:
        return not lookups.has_rows(given) and super().is_dense(given, dtype) and given.layout is torch.strided

    def apart_from(self, gradients: list[Any], variables: Sequence[Variable]) -> list[Any]:
        if not all(memory.are_plain([x], x.device) for x in memory.tensors_in(gradients)):
            return memory.map_parts(torch.clone, gradients)  # There is no telling where they lie.
        return memory.Memory(keras_internals.tensors_of(variables)).copied_out(gradients)

    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        assert variables is not None
        with torch.enable_grad():
            loss = loss_fn()
            gradients = torch.autograd.grad(scale(loss).sum(), [v.value for v in variables], allow_unused=True)
        return loss.detach(), gradients, variables

    def handing_over(self, variables: Sequence[Variable], take: Callable[[int, Any], None] | None) -> Handover:
        return Handover(variables, take)

    def drop(self, variables: Sequence[Variable]) -> None:
        for x in keras_internals.tensors_of(variables):
            x.grad = None


class TorchRows(RowOperations):
    def as_gradient(self, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Any:
        return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=False)

    def sum_duplicates(self, gradient: Rows, row_count: int) -> Rows:
        valid = (gradient.indices >= 0) & (gradient.indices < row_count)
        rows, run = torch.unique(gradient.indices[valid], return_inverse=True)
        sums = gradient.values.new_zeros((len(rows), *gradient.values.shape[1:]))
        return Rows(rows, sums.index_put_((run,), gradient.values[valid], accumulate=True))

    def sort(self, indices: Tensor) -> Tensor:
        return torch.stack(torch.sort(indices, stable=True))

    def dense(self, gradient: Rows, shape: Sequence[int]) -> Tensor:
        total = gradient.values.new_zeros(shape)
        if total.is_cpu:
            return total.index_add_(0, *gradient)
        return total.index_put_((gradient.indices,), gradient.values, accumulate=True)  # It adds in a fixed order.

    def scatter(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        return x.index_copy(0, indices, rows)

    def write(self, variable: Variable, indices: Tensor, rows: Tensor) -> None:
        if keras_internals.value_in_stateless_scope(variable) is None:
            variable.value.index_copy_(0, indices, rows)
        else:
            super().write(variable, indices, rows)
