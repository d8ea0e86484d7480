"""A loss as a function of one vector, which holds all the variables."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.interface import Rows, Tensor, Variable, backend, keras_internals
from keras_optx.optimizers import batches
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
    """The model's loss on all of `data`, as `evaluate` gives it. Dropout would keep changing the function."""
    for layer in keras_internals.all_layers(model):
        if layer.compute_dtype in ("float16", "bfloat16"):
            raise ValueError(f"Layer '{layer.name}' computes in {layer.compute_dtype}, too coarsely for a line search.")

    def on_batch(x: Any, y: Any, sample_weight: Any) -> tuple[Tensor, list[Tensor]]:
        def loss_fn() -> Tensor:
            return model.compute_loss(x=x, y=y, y_pred=model(x, training=False), sample_weight=sample_weight)

        return _differentiated(loss_fn, model.trainable_variables)

    def regularized() -> Tensor:
        terms = [v.regularizer(v) for v in model.trainable_variables if getattr(v, "regularizer", None)]
        return sum(map(keras.ops.sum, terms), 0 * keras.ops.sum(model.trainable_variables[0]))

    traced, examples = backend.tracing.traced(on_batch, model.variables), batches.Examples(data)
    size = len(examples) if batch_size is None else check_integer(batch_size, "batch_size", 1)

    def on(batch: Any) -> np.ndarray:
        return _with_loss_last(*_on_host(*traced(*batch)))

    def penalty() -> np.ndarray:
        return _with_loss_last(*of_function(regularized, model.trainable_variables)())

    evaluate = batches.added_up(on, penalty, examples, size, lambda: _nearby(model.trainable_variables))
    return lambda: (float((both := evaluate())[-1]), both[:-1])


def _with_loss_last(loss: float, gradient: np.ndarray) -> np.ndarray:
    return np.concatenate((gradient, [loss]), dtype=np.float64)


@contextlib.contextmanager
def _nearby(variables: Sequence[Variable]) -> Iterator[None]:
    """A scope with other weights, at which no term of the loss is 0 by chance."""
    start = read(variables)
    try:
        write(variables, start + 0.05 * (np.abs(start) + 0.5) * np.random.default_rng(0).normal(size=start.shape))
        yield
    finally:
        write(variables, start)


def _differentiated(loss_fn: Callable[[], Tensor], variables: Sequence[Variable]) -> tuple[Tensor, list[Tensor]]:
    def dense(given: Any, variable: Variable) -> Tensor:
        shape, dtype = tuple(variable.shape), backend.dtype_of(variable)
        if given is None:
            return backend.full(shape, 0, dtype)
        gradient = backend.gradients.standardized(given, shape, dtype, path_of(variable))
        return backend.rows.dense(gradient, shape) if type(gradient) is Rows else gradient

    loss, gradients, _ = backend.gradients.differentiate(loss_fn, variables, lambda loss: loss)
    return loss, list(map(dense, gradients, variables))


def _on_host(loss: Tensor, gradients: Sequence[Tensor]) -> tuple[float, np.ndarray]:
    return float(backend.on_host(loss).sum()), _joined(list(map(backend.on_host, gradients)))


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays])
