"""What our callbacks share. `fit` runs each in its turn, wherever it is listed."""

import contextlib
import enum
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_optx.base.optimizer import Optimizer, parts_of
from keras_optx.engine import Engine
from keras_optx.engine.training import Fit
from keras_optx.interface import keras_internals

Logs = dict[str, Any] | None


class CallbackOrder(enum.IntEnum):
    """When a callback runs, among the others."""

    FIRST = enum.auto()  # For a callback that prepares what the others read.
    AS_LISTED = enum.auto()
    LAST = enum.auto()  # After `History` too.


class Callback(keras.callbacks.Callback):
    turn = CallbackOrder.AS_LISTED

    def around(self, fit: Fit) -> AbstractContextManager[Any]:
        """A scope that begins before Keras's `fit` does, and ends after it, even if it raises."""
        return contextlib.nullcontext()


class OptimizerCallback(Callback):
    """A callback that works on one of our optimizers: the one that it is given, or else the model's."""

    def __init__(self, optimizer: keras.optimizers.Optimizer | None) -> None:
        super().__init__()
        if optimizer is not None and not isinstance(keras_internals.unwrap(optimizer), Optimizer):
            raise TypeError(f"Argument `optimizer` must be a keras-optx optimizer. Received: optimizer={optimizer!r}")
        self.optimizer = optimizer

    @property
    def _optimizer(self) -> Optimizer:
        compiled = getattr(self.model, "optimizer", None)  # On JAX, reaching the model brings back the state.
        optimizer = keras_internals.unwrap(compiled if self.optimizer is None else self.optimizer)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"{type(self).__name__} needs a keras-optx optimizer. The model has: {optimizer!r}. If it has "
                "several, pass one as `optimizer=`."
            )
        return optimizer

    @property
    def _engine(self) -> Engine:
        return parts_of(self._optimizer).engine
