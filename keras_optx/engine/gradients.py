"""Checks the gradients that a caller hands over, before anything is written."""

import warnings
from collections.abc import Sequence
from typing import Any

from keras_optx.backends import Rows, backend
from keras_optx.state.store import Entry

# For each variable of a call.
ABSENT, DENSE, SPARSE, HALF = range(4)  # The last is dense, and in the variable's half-precision type.


def check(given: Sequence[Any], entries: Sequence[Entry]) -> tuple[list[Any], tuple[int, ...]]:
    """The gradients that are not `None`, in standard form, and the kind of each variable's."""
    if len(given) != len(entries):
        raise ValueError(f"Expected a gradient for each of {len(entries)} variables. Received {len(given)}.")
    gradients, kinds = [], []
    for gradient, entry in zip(given, entries, strict=True):
        if gradient is None:
            kinds.append(ABSENT)
            continue
        dtype = entry.arithmetic_dtype
        # Sums, over replicas or over duplicate rows, are taken at full precision.
        is_half = dtype != entry.dtype and backend.is_dense(gradient, entry.dtype) and backend.replica_count() == 1
        try:
            gradient = backend.gradient(gradient, entry.shape, entry.dtype if is_half else dtype, entry.name)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The gradient of variable '{entry.name}' is not a tensor: {error}") from error
        if type(gradient) is Rows:
            _check_rows(gradient, entry)
            gradient = gradient if entry.needs.is_elementwise else backend.dense(gradient, entry.shape)
        elif backend.shape_of(gradient) != entry.shape:
            raise ValueError(
                f"The gradient of variable '{entry.name}' has shape {backend.shape_of(gradient)}, "
                f"but the variable has shape {entry.shape}."
            )
        gradients.append(gradient)
        kinds.append(SPARSE if type(gradient) is Rows else HALF if is_half else DENSE)
    if not gradients:
        raise ValueError("No gradients provided for any variable.")
    if len(gradients) < len(entries):
        names = [entry.name for entry, kind in zip(entries, kinds, strict=True) if kind == ABSENT]
        # Worded as Keras words it, so that users' warning filters still apply.
        warnings.warn(f"Gradients do not exist for variables {names}, so they are left as they are.", stacklevel=4)
    return gradients, tuple(kinds)


def _check_rows(gradient: Rows, entry: Entry) -> None:
    indices, values = backend.shape_of(gradient.indices), backend.shape_of(gradient.values)
    fits = len(indices) == 1 and len(values) == len(entry.shape) > 0 and values[1:] == entry.shape[1:]
    if not fits or (indices[0] != values[0] and None not in (indices[0], values[0])):
        raise ValueError(
            f"The sparse gradient of variable '{entry.name}' has indices of shape {indices} and values of "
            f"shape {values}, but the variable has shape {entry.shape}."
        )
    if not backend.dtype_of(gradient.indices).startswith("int"):
        raise ValueError(f"The sparse gradient of variable '{entry.name}' has indices that are not integers.")
