"""A forward pass as in training, which leaves no trace in the model."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_optx.interface import Tensor, Variable, backend
from keras_optx.interface.types import Function
from keras_optx.state import buffers


def in_training(model: keras.Model, x: Any) -> Any:
    """Calls the model as Keras's `train_step` does."""
    return model(x, **({"training": True} if "training" in inspect.signature(model.call).parameters else {}))


def scope_with(values: Sequence[tuple[Variable, Tensor]]) -> keras.StatelessScope:
    """A scope that forgets what is assigned in it, such as statistics and seeds. It does not see an outer scope."""
    return keras.StatelessScope(list(values), collect_losses=True)


def values_of(variables: Sequence[Variable]) -> list[tuple[Variable, Tensor]]:
    return [(variable, variable.value) for variable in variables]


def compiled(function: Function, model: keras.Model) -> Function:
    """A function that only reads the model's variables, traced if the model's own steps are."""
    is_eager = model.run_eagerly or (backend.trainer.is_stateless and not model.jit_compile)
    return function if is_eager else backend.tracing.traced(function, model.variables)


@contextlib.contextmanager
def keeping_modules(model: keras.Model) -> Iterator[None]:
    """A scope that puts back what PyTorch's own modules have changed: their buffers, and the global generator."""
    copies = buffers.copied(model)
    try:
        with backend.modules.keeping_generators():
            yield
    finally:
        buffers.restore(model, copies)


def examples_in(data: Any) -> int:
    """The number of examples in a batch, or in any part of one."""
    sizes = (x.shape[0] for x in keras.tree.flatten(data) if len(getattr(x, "shape", ())))
    return int(next(sizes, None) or 1)
