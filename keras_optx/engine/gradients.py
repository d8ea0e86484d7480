"""Checks the gradients that a caller hands over, before anything is written."""

import warnings
from collections.abc import Sequence
from typing import Any

from keras_optx.interface import Rows, Tensor, backend
from keras_optx.state.entry import Entry

# For each variable of a call.
ABSENT, DENSE, SPARSE, HALF = range(4)  # The last is dense, and in the variable's half-precision type.


def check(given: Sequence[Any], entries: Sequence[Entry]) -> tuple[list[Any], tuple[int, ...]]:
    """The gradients that are not `None`, in standard form, and the kind of each variable's."""
    check_count(given, entries)
    if backend.gradients.forms_of(given) == [entry.usual_gradient for entry in entries]:
        return list(given), (DENSE,) * len(entries)
    gradients, kinds = [], []
    for gradient, entry in zip(given, entries, strict=True):
        if gradient is None:
            kinds.append(ABSENT)
            continue
        dtype = entry.arithmetic_dtype
        # Sums, over replicas or over duplicate rows, are taken at full precision.
        is_half = (
            dtype != entry.dtype
            and backend.gradients.is_dense(gradient, entry.dtype)
            and backend.placement.replica_count() == 1
        )
        try:
            if entry.is_complex:
                gradient = _as_pairs(gradient, entry)
            else:
                gradient = backend.gradients.standardized(
                    gradient, entry.shape, entry.dtype if is_half else dtype, entry.name
                )
        except (TypeError, ValueError) as error:
            raise ValueError(f"The gradient of variable '{entry.name}' is not a tensor for it: {error}") from error
        if type(gradient) is Rows:
            _check_rows(gradient, entry)
            gradient = backend.rows.dense(gradient, entry.shape) if entry.obstacle_to_rows() else gradient
        elif backend.gradients.shape_of(gradient) != entry.shape:
            raise ValueError(
                f"The gradient of variable '{entry.name}' has shape {backend.gradients.shape_of(gradient)}, "
                f"but the variable has shape {entry.shape}."
            )
        gradients.append(gradient)
        kinds.append(SPARSE if type(gradient) is Rows else HALF if is_half else DENSE)
    if not gradients:
        raise ValueError("No gradients provided for any variable.")
    warn_of_absent([entry for entry, kind in zip(entries, kinds, strict=True) if kind == ABSENT])
    return gradients, tuple(kinds)


def check_count(given: Sequence[Any], entries: Sequence[Entry]) -> None:
    if len(given) != len(entries):
        raise ValueError(f"Expected a gradient for each of {len(entries)} variables. Received {len(given)}.")


def warn_of_absent(entries: Sequence[Entry]) -> None:
    if names := [entry.name for entry in entries]:
        # Worded as Keras words it, so that users' warning filters still apply.
        warnings.warn(f"Gradients do not exist for variables {names}, so they are left as they are.", stacklevel=5)


def with_stand_ins(
    gradients: Sequence[Any], kinds: Sequence[int], entries: Sequence[Entry]
) -> tuple[list[Any], tuple[int, ...], Tensor]:
    """Has each variable stand in for a gradient that is `None`, and marks it, so that one plan serves all patterns.

    A table stays out, since a dense stand-in would cost a pass over it.
    """
    given, filled, new_kinds, marks = iter(gradients), [], [], []
    for kind, entry in zip(kinds, entries, strict=True):
        stands_in = kind == ABSENT and not entry.has_been_sparse
        if stands_in or kind != ABSENT:
            filled.append(backend.read(entry.weight) if stands_in else next(given))
            marks.append(stands_in)
        new_kinds.append((DENSE if entry.dtype == entry.arithmetic_dtype else HALF) if stands_in else kind)
    return filled, tuple(new_kinds), backend.constant(marks, backend.scalar_dtype)


def _as_pairs(given: Any, entry: Entry) -> Any:
    gradient = backend.gradients.standardized(given, entry.shape[:-1], backend.dtype_of(entry.variable), entry.name)
    if type(gradient) is Rows:
        return Rows(gradient.indices, backend.as_pairs(gradient.values))
    return backend.as_pairs(gradient)


def _check_rows(gradient: Rows, entry: Entry) -> None:
    indices, values = backend.gradients.shape_of(gradient.indices), backend.gradients.shape_of(gradient.values)
    fits = len(indices) == 1 and len(values) == len(entry.shape) > 0 and values[1:] == entry.shape[1:]
    if not fits or (indices[0] != values[0] and None not in (indices[0], values[0])):
        raise ValueError(
            f"The sparse gradient of variable '{entry.name}' has indices of shape {indices} and values of "
            f"shape {values}, but the variable has shape {entry.shape}."
        )
    if not backend.dtype_of(gradient.indices).startswith("int"):
        raise ValueError(f"The sparse gradient of variable '{entry.name}' has indices that are not integers.")
