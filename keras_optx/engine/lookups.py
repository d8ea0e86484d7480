"""Sparse gradients for tables on JAX and PyTorch, whose lookups would give dense ones.

Keras's `take` is wrapped once. It does as it always did, unless one of our optimizers is about to get the gradient.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_optx.backends import Tensor, Variable, backend, keras_internals
from keras_optx.engine import scaling
from keras_optx.engine.stepper import Stepper

_asked_for: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("asked_for", default=frozenset())


@contextlib.contextmanager
def sparse_gradients(model: keras.Layer) -> Iterator[None]:
    """A scope for the forward pass of your own loop, in which tables get sparse gradients, as they do in `fit`.

    A table is a matrix of the model's whose rows are looked up with `keras.ops.take`, as `Embedding` does. On JAX, hand
    the gradient to the optimizer unchanged, and within the same `jit`. On PyTorch it is a sparse tensor, which Keras's
    own optimizers do not take. TensorFlow needs no such scope.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Argument `model` must be a Keras model or layer. Received: model={model!r}")
    watch()
    token = _asked_for.set(_asked_for.get() | set(map(id, model.weights)))
    try:
        yield
    finally:
        _asked_for.reset(token)


@functools.cache
def watch() -> None:
    if not backend.has_sparse_lookups:
        keras_internals.wrap_take(_take)


def _take(original: Callable[..., Tensor], x: Any, indices: Any, axis: int | None = None) -> Tensor:
    is_table = isinstance(x, keras.Variable) and x.trainable and len(x.shape) == 2 and axis in (0, -2)
    if is_table and backend.can_look_up(x) and _gets_rows(x):
        return backend.look_up(x, indices)
    return original(x, indices, axis)


def _gets_rows(table: Variable) -> bool:
    training, is_asked_for = keras_internals.find_training_model(), id(table) in _asked_for.get()
    compiled = getattr(training and training.model, "optimizer", None)
    stepper = _stepper_for(table, keras_internals.unwrap(compiled))
    if training is None or stepper is None:
        return is_asked_for
    obstacle = None if is_asked_for or backend.hides_rows else _stranger_between(training, stepper)
    obstacle = obstacle or _clear_the_way(table, training.model, stepper)
    stepper.engine.lookups[id(table)] = obstacle
    return obstacle is None


def _stranger_between(training: keras_internals.Training, stepper: Stepper) -> str | None:
    """Code that would get a sparse tensor where it has always had a dense one."""
    if not training.has_stock_step:
        return "the model has a `train_step` of its own, which needs `keras_optx.sparse_gradients(self)`"
    for cls in map(type, (training.model.optimizer, stepper.engine.owner)):
        if not cls.__module__.startswith("keras.") and not cls.apply.__module__.startswith("keras_optx."):  # type: ignore[attr-defined]
            return f"`{cls.__name__}.apply` gets the gradient first, which needs `keras_optx.sparse_gradients(model)`"
    return None


def _clear_the_way(table: Variable, model: keras.Model, stepper: Stepper) -> str | None:
    """Takes over from what only knows dense gradients, or says why that cannot be done."""
    compiled, inner = model.optimizer, keras_internals.unwrap(model.optimizer)
    if stepper.engine.owner is not inner and (compiled is not inner or backend.synchronizes(model)):
        return "a `MultiOptimizer` has it, under loss scaling or `DistributedDataParallel`"
    if backend.synchronizes(model):
        average = backend.take_over_synchronizing(model) if _is_worth_syncing_alone(table, model, stepper) else None
        if average is None:
            return "it is looked up after the forward pass of `DistributedDataParallel`"
        stepper.average_next = average
    if keras_internals.is_stock_loss_scaling(compiled):
        scaling.take_over(compiled, stepper)
    return None


def _stepper_for(table: Variable, optimizer: Any) -> Stepper | None:
    """That of the optimizer of ours which trains the table, alone or within a `MultiOptimizer`."""
    if stepper := Stepper.of(optimizer):
        return stepper
    steppers = filter(None, map(Stepper.of, getattr(optimizer, "optimizers", ())))
    return next((stepper for stepper in steppers if stepper.engine.store.find(table)), None)


def _is_worth_syncing_alone(table: Variable, model: keras.Model, stepper: Stepper) -> bool:
    """The framework would overlap its all-reduce with the backward pass, which a small table does not make up for."""
    engine = stepper.engine
    entry = engine.store.find(table)
    is_lazy = entry is not None and engine.settings.get(entry.group, "lazy")
    return is_lazy or 2 * math.prod(table.shape) > sum(math.prod(w.shape) for w in model.trainable_weights)
