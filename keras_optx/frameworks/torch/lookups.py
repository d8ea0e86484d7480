"""Lookups whose gradient the optimizer can have as rows.

The gradient is a dense tensor to all others: to hooks, to `.grad`'s readers and to stock optimizers. Its memory is only
filled once one of them uses it, and from then on it has no rows, since they may have changed it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
import torch.distributed

from keras_optx.interface import keras_internals
from keras_optx.interface.private import PrivateParts
from keras_optx.interface.sparse import Lookups
from keras_optx.interface.types import Rows, Tensor, Variable

_aten = torch.ops.aten
_FACTS = ("shape", "dtype", "device", "layout", "ndim", "is_sparse", "is_cuda", "requires_grad", "grad_fn")
_NEED_NO_VALUES = {getattr(torch.Tensor, name).__get__ for name in _FACTS} | {torch.Tensor.size, torch.Tensor.dim}
FOR_ROWS = PrivateParts(
    "sparse gradients",
    "torch:Tensor._make_wrapper_subclass",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:_C.DisableTorchFunctionSubclass",
    "torch:_C._are_functorch_transforms_active",
    "torch:_C._functorch.is_legacy_batchedtensor",
    "torch:autograd.Variable._execution_engine.queue_callback",
    "torch:autograd.forward_ad._current_level",
)


class RowGradient(torch.Tensor):
    parts: tuple[Rows, ...]  # Empty once it is filled.
    _filled: Tensor

    @staticmethod
    def __new__(cls: type["RowGradient"], parts: Sequence[Rows], shape: Sequence[int]) -> "RowGradient":
        values = parts[0].values
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=values.dtype, device=values.device)
        self.parts, self._shape = tuple(parts), shape
        return self

    def rows(self) -> Rows:
        return self.parts[0] if len(self.parts) == 1 else Rows(*map(torch.cat, zip(*self.parts, strict=True)))

    def filled(self) -> Tensor:
        if self.parts:
            with torch.inference_mode(False):
                self._filled, self.parts = _dense(self.rows(), self._shape), ()
        return self._filled

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Handles calls from Python, which fill the gradient unless they only ask for its shape or the like."""
        if function in _NEED_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        return _on_filled(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Handles autograd's calls, which add up the gradients of several lookups and store the sum in `.grad`."""
        if not kwargs and all(map(has_rows, args)):
            parts = tuple(part for gradient in args for part in gradient.parts)
            if function in (_aten.detach.default, _aten.add.Tensor):
                return cls(parts, args[0]._shape)
            if function is _aten.add_.Tensor:
                args[0].parts = parts
                return args[0]
        return _on_filled(function, args, kwargs)


def has_rows(gradient: Any) -> bool:
    return type(gradient) is RowGradient and bool(gradient.parts)


def plain(x: Any) -> Any:
    return x.filled() if type(x) is RowGradient else x


def _on_filled(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*_all_plain(args), **{name: _all_plain(x) for name, x in (kwargs or {}).items()})


def _all_plain(x: Any) -> Any:
    if isinstance(x, list):
        return list(map(_all_plain, x))
    return tuple(map(_all_plain, x)) if isinstance(x, tuple) else plain(x)


def _dense(gradient: Rows, shape: Sequence[int]) -> Tensor:
    return _aten.embedding_dense_backward(gradient.values, gradient.indices, shape[0], -1, False)


class TorchLookups(Lookups):
    def are_visible(self) -> bool:
        return not (torch.compiler.is_compiling() or keras_internals.is_model_parallel())

    def can_look_up(self, table: Variable) -> bool:
        """Whether plain autograd, and nothing else, is recording."""
        if FOR_ROWS.absence:
            return False
        is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
        is_plain = type(value := table.value) is torch.nn.Parameter and value.device.type in ("cpu", "cuda")
        return is_plain and torch.is_grad_enabled() and not is_transformed

    def look_up(self, table: Variable, indices: Any, is_asked_for: bool) -> Tensor:
        indices = keras.ops.convert_to_tensor(indices).long()
        return _Lookup.apply(table.value, torch.where(indices < 0, indices + table.shape[0], indices), is_asked_for)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, indices: Tensor, is_asked_for: bool) -> Tensor:
        context.table, context.indices, context.is_asked_for = table, indices, is_asked_for
        return torch.nn.functional.embedding(indices, table)

    @staticmethod
    def backward(context: Any, of_rows: Tensor) -> tuple[Tensor, None, None]:
        table, shape = context.table, context.table.shape
        indices, values = context.indices.reshape(-1), of_rows.reshape(-1, shape[1])
        if torch.is_grad_enabled() or _is_batched(values):  # The gradient is itself being transformed.
            return _dense(Rows(indices, values), shape), None, None
        if context.is_asked_for and _takes_sparse(table):
            return torch.sparse_coo_tensor(indices[None], values, shape, check_invariants=False), None, None
        # The rows are copied, since autograd may make the same memory another variable's `.grad`, which gets written.
        return RowGradient([Rows(indices, values.clone())], shape), None, None


def _is_batched(x: Tensor) -> bool:
    return torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(x)


def at_end_of_backward(action: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(action)


def _takes_sparse(table: Tensor) -> bool:
    """Whether only the code that asked for a sparse tensor will get it: neither a hook, nor DDP."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return not (table._backward_hooks or table._post_accumulate_grad_hooks or is_distributed)
