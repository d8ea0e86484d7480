"""Keeps a bad batch out of what the forward pass writes, whichever optimizer the model has."""

from contextlib import AbstractContextManager
from typing import Any

from keras_optx.callbacks.base import CallbackOrder, Logs, OptimizerCallback
from keras_optx.engine import train_function, training
from keras_optx.engine.training import Fit


class Rollback(OptimizerCallback):
    """Undoes what a batch wrote in the forward pass, such as batch normalization's statistics, if any is not finite.

    A guard that skips, such as `SkipNonFinite`, does that by itself. This callback does it for any optimizer, Keras's
    own too, and counts the batches. Reading the count waits for the device after each batch.

    Args:
        optimizer: If one is given, every batch whose step it has skipped is undone too, even by loss scaling.

    Attributes:
        count: The number of batches that have been undone.
    """

    turn = CallbackOrder.FIRST

    def __init__(self, *, optimizer: Any = None) -> None:
        super().__init__(optimizer)
        self.count = 0

    def around(self, fit: Fit) -> AbstractContextManager[Any]:
        self.set_model(fit.model)
        fit.rollbacks.append(None if self.optimizer is None else self._engine)
        return super().around(fit)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        fit = training.current.get()  # On JAX, `self.model` would bring back the state on every batch.
        function = train_function.installed_in(fit.model) if fit else None
        if function is None or function.undoing is None:
            raise RuntimeError("`Rollback` works only among the `callbacks` of Keras's own `fit`.")
        self.count += function.undoing.newly_undone()
