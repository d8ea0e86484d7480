"""Keeps a bad batch out of what the forward pass writes, whichever optimizer the model has."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras

from keras_optx.backends import keras_internals
from keras_optx.callbacks.base import Fit, Logs, OptimizerCallback, Place
from keras_optx.engine import undoing
from keras_optx.optimizer import parts_of


class Rollback(OptimizerCallback):
    """Undoes what a batch wrote in the forward pass, such as batch normalization's statistics, if any is not finite.

    A guard that skips, such as `SkipNonFinite`, does that by itself. This callback does it for any optimizer, Keras's
    own too, and counts the batches. Reading the count waits for the device after each batch.

    Args:
        optimizer: If one is given, every batch whose step it has skipped is undone too, even by loss scaling.

    Attributes:
        count: The number of batches that have been undone.
    """

    place = Place.FIRST

    def __init__(self, *, optimizer: Any = None) -> None:
        super().__init__(optimizer)
        self.count = 0
        self._trained: keras.Model | None = None  # On JAX, `self.model` would bring back the state on every batch.

    @contextlib.contextmanager
    def around(self, fit: Fit) -> Iterator[None]:
        engine = None if self.optimizer is None else parts_of(keras_internals.unwrap(self.optimizer)).engine
        self._trained = fit.model
        try:
            with undoing.requested(fit.model, engine):
                yield
        finally:
            self._trained = None

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._trained is None or (installed := undoing.installed_in(self._trained)) is None:
            raise RuntimeError("`Rollback` works only among the `callbacks` of Keras's own `fit`.")
        self.count += installed.newly_undone()
