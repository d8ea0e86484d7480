"""A loss as a function of one vector, which holds all the variables."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.backends import Rows, Tensor, Variable, backend, keras_internals
from keras_optx.settings.hyperparameters import check_integer
from keras_optx.settings.selection import path_of
from keras_optx.state import blocks

Objective = Callable[[], tuple[float, np.ndarray]]  # The loss and its gradient, at the variables as they are.


def read(variables: Sequence[Variable]) -> np.ndarray:
    return _joined([backend.to_numpy(variable) for variable in variables])


def write(variables: Sequence[Variable], vector: np.ndarray) -> None:
    ends = list(itertools.accumulate(math.prod(variable.shape) for variable in variables))
    for variable, part in zip(variables, np.split(vector, ends[:-1]), strict=True):
        blocks.assign(variable, part.reshape(tuple(variable.shape)))


def of_function(loss_fn: Callable[[], Tensor], variables: Sequence[Variable]) -> Objective:
    return lambda: _on_host(*_differentiated(loss_fn, variables))


def of_model(model: keras.Model, data: tuple[Any, Any, Any], batch_size: int | None) -> Objective:
    """Its loss on all of `data`, as `evaluate` gives it. With dropout, a search would have no one function to go by."""
    for layer in keras_internals.all_layers(model):
        if layer.compute_dtype in ("float16", "bfloat16"):
            raise ValueError(f"Layer '{layer.name}' computes in {layer.compute_dtype}, too coarsely for a line search.")

    def on_batch(x: Any, y: Any, sample_weight: Any) -> tuple[Tensor, list[Tensor]]:
        def loss_fn() -> Tensor:
            return model.compute_loss(x=x, y=y, y_pred=model(x, training=False), sample_weight=sample_weight)

        return _differentiated(loss_fn, model.trainable_variables)

    traced, batches = backend.traced(on_batch, model.variables), _batches(data, batch_size)

    def evaluate() -> tuple[float, np.ndarray]:
        loss, gradient = 0.0, np.zeros(())
        for share, batch in batches:
            own_loss, own_gradient = _on_host(*traced(*batch))
            loss, gradient = loss + share * own_loss, gradient + share * own_gradient
        return loss, gradient

    return evaluate


def _batches(data: tuple[Any, Any, Any], size: int | None) -> list[tuple[float, Any]]:
    """Each with its share of the examples."""
    arrays = [part for part in keras.tree.flatten(data) if part is not None]
    counts = {part.shape[0] if len(getattr(part, "shape", ())) else 0 for part in arrays}
    if len(counts) != 1 or not (count := min(counts)):
        raise ValueError("Arguments `x`, `y` and `sample_weight` must be arrays with the same number of examples.")
    size = count if size is None else check_integer(size, "batch_size", 1)

    def batch(first: int) -> Any:
        def rows_of(part: Any) -> Tensor:
            part = part if part is None or keras.ops.is_tensor(part) else np.asarray(part)
            return None if part is None else keras.ops.convert_to_tensor(part[first : first + size])

        return keras.tree.map_structure(rows_of, data)

    return [(min(size, count - first) / count, batch(first)) for first in range(0, count, size)]


def _differentiated(loss_fn: Callable[[], Tensor], variables: Sequence[Variable]) -> tuple[Tensor, list[Tensor]]:
    def dense(given: Any, variable: Variable) -> Tensor:
        shape, dtype = tuple(variable.shape), backend.dtype_of(variable)
        if given is None:
            return backend.full(shape, 0, dtype)
        gradient = backend.gradient(given, shape, dtype, path_of(variable))
        return backend.dense(gradient, shape) if type(gradient) is Rows else gradient

    loss, gradients, _ = backend.differentiate(loss_fn, variables, lambda loss: loss)
    return loss, list(map(dense, gradients, variables))


def _on_host(loss: Tensor, gradients: Sequence[Tensor]) -> tuple[float, np.ndarray]:
    return float(backend.on_host(loss).sum()), _joined(list(map(backend.on_host, gradients)))


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])
