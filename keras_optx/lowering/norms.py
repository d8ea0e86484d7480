"""Norms as the backend's own operations, in the scalars' type. None overflows unless its result does."""

import math
from collections.abc import Sequence

from keras_optx.interface import Tensor, backend

_where = backend.functions["where"]
_SHRINK = 2.0**-80  # Makes room in float32 for the sum of a billion squares of its largest number.


def of_each(tensors: Sequence[Tensor], order: float) -> Tensor:
    if order == 2:
        return _euclidean(tensors)
    return backend.stack([backend.cast(_norm(abs(x), order, axis=None), backend.scalar_dtype) for x in tensors])


def nan_unless_finite(tensors: Sequence[Tensor]) -> Tensor:
    return _stacked([backend.sum(x - x) for x in tensors])


def pool(norms: Tensor, order: float) -> Tensor:
    """The norm of several tensors together, from their own norms along the last axis."""
    if order == 2 and backend.scalar_dtype == "float64":
        return backend.length(norms)
    total = backend.sum(norms, -1)  # Unlike a maximum, a sum keeps a NaN on every device.
    return _where(total == total, _norm(norms, order, axis=-1), total)


def _stacked(scalars: Sequence[Tensor]) -> Tensor:
    return backend.cast(backend.stack(scalars), backend.scalar_dtype)


def _euclidean(tensors: Sequence[Tensor]) -> Tensor:
    """Plain sums of squares, which XLA has a fast path for, and shrunken ones in place of any that overflow."""
    plain = backend.apply("sqrt", _stacked([backend.sum(x * x) for x in tensors]))

    def mended() -> Tensor:
        # The `where` also keeps XLA from moving the factor outside the square.
        shrunken = [_where(abs(x) <= 1, x * 0, x * _SHRINK) for x in tensors]
        large = backend.apply("sqrt", _stacked([backend.sum(x * x) for x in shrunken])) / _SHRINK
        return _where(plain < math.inf, plain, large)

    return (
        backend.tracing.choose(backend.sum(plain) < math.inf, lambda: plain, mended)
        if backend.is_cpu_only()
        else mended()
    )


def _norm(sizes: Tensor, order: float, axis: int | None) -> Tensor:
    if 0 in tuple(sizes.shape):
        return backend.sum(sizes, axis)
    if math.isinf(order):
        return backend.max(sizes, axis)
    sizes = backend.cast(sizes, backend.scalar_dtype)
    if order == 1:
        return backend.sum(sizes, axis)
    largest = backend.max(sizes, axis)
    unit = _where((largest > 0) & (largest < math.inf), largest, backend.constant(1, backend.scalar_dtype))
    each = unit if axis is None else unit[..., None]
    # XLA divides by multiplying with the reciprocal, which for a huge number is flushed to zero.
    shares = _where(each > 1e30, sizes * _SHRINK, sizes) / _where(each > 1e30, each * _SHRINK, each)
    return unit * backend.sum(shares**order, axis) ** (1 / order)
