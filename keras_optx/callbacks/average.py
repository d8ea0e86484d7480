"""Validating and saving at the average of the weights."""

from typing import Any

import numpy as np

from keras_optx.base.optimizer import parts_of
from keras_optx.callbacks.base import CallbackOrder, Logs, OptimizerCallback
from keras_optx.engine import averaging
from keras_optx.settings.hyperparameters import Flag
from keras_optx.state.entry import Entry


class UseAverage(OptimizerCallback):
    """Has `fit` validate at the weights of `optimizer.averaged()`, and holds them from an epoch's end to the next.

    The other callbacks, such as `ModelCheckpoint` and `EarlyStopping`, so keep the average, wherever they are listed.
    The optimizer keeps the weights in training as part of its state, and training always goes on from those.

    Args:
        keep: Whether `fit` ends at the average. If not, it ends at the weights in training.
        optimizer: The one that keeps the average, such as a generator's, if it is not the model's `optimizer`.
    """

    turn = CallbackOrder.FIRST

    def __init__(self, keep: bool = True, *, optimizer: Any = None) -> None:
        super().__init__(optimizer)
        self.keep = Flag().check(keep, "keep")
        self._before_test: dict[Entry, np.ndarray] = {}

    def on_train_begin(self, logs: Logs = None) -> None:
        averaging.check_has_average(self._engine)
        if fit := self._engine.link.fit:
            fit.showing_averages.add(self._engine)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        averaging.return_to_training(self._engine)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._before_test = self._show()

    def on_test_end(self, logs: Logs = None) -> None:
        values, self._before_test = self._before_test, {}
        averaging.put_back(self._engine, values)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._show()

    def on_train_end(self, logs: Logs = None) -> None:
        if self.keep:
            self._show()
        else:
            averaging.return_to_training(self._engine)

    def _show(self) -> dict[Entry, np.ndarray]:
        engine, _, io = parts_of(self._optimizer)
        io.meet_variables()
        return averaging.show_averages(engine)
