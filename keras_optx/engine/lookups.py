"""Sparse gradients for tables on JAX and PyTorch, whose lookups would give dense ones.

Keras's `take` is wrapped once. It gives dense gradients, unless one of our optimizers is likely to get the gradient.
A wrong guess changes no number: to all other code, that gradient is the dense one.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_optx.engine import training
from keras_optx.engine.stepper import Stepper
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.interface.trainer import Tables

_asked_for: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("asked_for", default=frozenset())


@contextlib.contextmanager
def sparse_gradients(model: keras.Layer) -> Iterator[None]:
    """A scope for the forward pass of your own loop, in which tables get sparse gradients, as they do in `fit`.

    A table is a matrix of the model's whose rows are looked up with `keras.ops.take`, as `Embedding` does. On JAX, hand
    the gradient to the optimizer unchanged, and within the same `jit`. On PyTorch it is a sparse tensor, which Keras's
    own optimizers do not take, unless the table has a hook or there is a process group. TensorFlow needs no such scope.
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"Argument `model` must be a Keras model or layer. Received: model={model!r}")
    token = _asked_for.set(_asked_for.get() | set(map(id, model.weights)))
    try:
        yield
    finally:
        _asked_for.reset(token)


def take(original: Callable[..., Tensor], x: Any, indices: Any, axis: int | None = None) -> Tensor:
    is_table = isinstance(x, keras.Variable) and x.trainable and len(x.shape) == 2 and axis in (0, -2)
    if is_table and backend.lookups and backend.lookups.are_visible():
        is_asked_for = id(x) in _asked_for.get()
        if (_is_wanted_in_training(x) or is_asked_for) and backend.lookups.can_look_up(x):
            return backend.lookups.look_up(x, indices, is_asked_for)
    return original(x, indices, axis)


def _is_wanted_in_training(table: Variable) -> bool:
    step = training.model_step()
    if step is None or (stepper := _stepper_for(table, model := step.model)) is None:
        return False
    compiled, obstacle = model.optimizer, None
    if compiled is not keras_internals.unwrap(compiled) is not stepper.engine.owner:
        obstacle = "a `MultiOptimizer` has it, under loss scaling"
    elif backend.placement.averages_densely(model, table):
        obstacle = "`DistributedDataParallel` averages all of it"
    stepper.engine.lookups[id(table)] = obstacle
    return obstacle is None


def _stepper_for(table: Variable, model: keras.Model) -> Stepper | None:
    """The stepper of the model's optimizer that trains the table, if that optimizer is ours."""
    steppers = Stepper.all_in(getattr(model, "optimizer", None))
    is_alone = steppers and steppers[0].engine.owner is keras_internals.unwrap(model.optimizer)
    return next((stepper for stepper in steppers if is_alone or stepper.engine.store.find(table)), None)


def tables_to_send_by_rows(model: keras.Model) -> Tables:
    """The tables whose gradients processes exchange as rows: the lazy ones, and any that is most of the model.

    All processes have to agree, so this goes by the model and not by what each has looked up. The framework overlaps
    its own all-reduce with the backward pass, which a small table does not make up for.
    """
    if not Stepper.all_in(getattr(model, "optimizer", None)):
        return None
    lazy, large, size = [], [], sum(math.prod(w.shape) for w in model.trainable_weights)
    for layer in keras_internals.all_layers(model):
        is_embedding = isinstance(layer, keras.layers.Embedding)
        may_look_up = is_embedding or not type(layer).__module__.startswith("keras.")
        for table in keras_internals.own_weights(layer) if may_look_up else ():
            stepper = _stepper_for(table, model) if table.trainable and len(table.shape) == 2 else None
            if stepper and (entry := stepper.engine.store.find(table)):
                if stepper.engine.settings.get(entry.group, "lazy"):
                    lazy.append(table)
                elif is_embedding and 2 * math.prod(table.shape) > size:
                    large.append(table)
    return lazy, large
