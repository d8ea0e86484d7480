"""The optimizer's statistics over time."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_optx.callbacks import picture
from keras_optx.callbacks.base import Callback, CallbackOrder, Logs, OptimizerCallback
from keras_optx.engine import reports
from keras_optx.engine.breakdown import BY, NORMS
from keras_optx.engine.training import Fit
from keras_optx.interface import backend, keras_internals
from keras_optx.settings.hyperparameters import Choice, check_integer

_LOGGED = (*NORMS, "non_finite_steps")
_MOST_READINGS = 2048  # Then neighbours are merged, so that a long run's picture takes no more memory.


class LogStats(OptimizerCallback):
    """Puts `grad_norm`, `clipped_steps`, `skipped_steps`, the learning rates and any `loss_scale` in the logs of `fit`.

    The rates are `learning_rate`, and `learning_rate_<name>` for each group. The callbacks that read the logs,
    such as `CSVLogger` and `TensorBoard`, find them wherever they are listed. If `fit` has a `LogStats` for each of
    several optimizers, the keys start with the optimizer's name and a slash.

    Args:
        every: How many batches pass between readings, each of which waits for the device. With `None`, they
            are taken only at the end of an epoch.
        by: `"variable"` or `"group"` adds `grad_norm/<name>`, `weight_norm/<name>`, `update_norm/<name>` and
            `non_finite_steps/<name>` for each, and keeps them for `plot`. The progress bar leaves them out.
        log_dir: A folder to write each reading to, for TensorBoard. It needs the package `tensorboard`.
        optimizer: The one to read, if it is not the model's `optimizer`.
    """

    turn = CallbackOrder.FIRST

    def __init__(
        self,
        every: int | None = 1,
        *,
        by: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        optimizer: Any = None,
    ) -> None:
        super().__init__(optimizer)
        self.every = None if every is None else check_integer(every, "every", 1)
        self.by = None if by is None else BY.check(by, "by")
        self.log_dir = None if log_dir is None else os.fspath(log_dir)
        self._reading: dict[str, Any] = {}
        self._read_at = 0
        self._last_step = -1
        self._prefix = ""
        self._writer: Any = None
        self._by_name: dict[str, Any] = {}  # The part of the last reading that `by` adds.
        self._rows: list[str] = []
        self._steps: list[int] = []
        self._norms: list[np.ndarray] = []  # For each of those steps, `[norm, row]`.

    @contextlib.contextmanager
    def around(self, fit: Fit) -> Iterator[None]:
        watched = [
            callback.optimizer or fit.model.optimizer for callback in fit.callbacks if type(callback) is type(self)
        ]
        own = keras_internals.unwrap(self.optimizer or fit.model.optimizer)
        others = {keras_internals.unwrap(optimizer) for optimizer in watched} - {own}
        if any(other.name == own.name for other in others):
            raise ValueError(f"Two optimizers are named '{own.name}', so their logs would mix. Give each a `name`.")
        self._prefix = f"{own.name}/" if others else ""
        if self.by:
            fit.callbacks.append(_Hiding(self))
        with contextlib.ExitStack() as stack:
            if self.log_dir is not None:
                from tensorboard.summary import Writer

                self._writer = stack.enter_context(contextlib.closing(Writer(self.log_dir)))
                stack.callback(setattr, self, "_writer", None)
            yield

    def on_train_begin(self, logs: Logs = None) -> None:
        optimizer, option = self._optimizer, "track_variables" if self.by else "track_grad_norm"
        if not (optimizer.track_grad_norm and getattr(optimizer, option)):
            self._engine.traces.forget()
            optimizer.track_grad_norm = True
            setattr(optimizer, option, True)
            self._engine.retrace(self.model)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self.every is not None and logs is not None:
            if not self._reading or not 0 <= batch - self._read_at < self.every:
                self._reading, self._read_at = self._read(), batch
            logs.update(self._reading)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._reading = {}
        if logs is not None:
            logs.update(self._read())
        if self._writer:
            self._writer.flush()

    def plot(self, stat: str = "grad_norm", axes: Any = None) -> Any:
        """Draws a norm as a colour, with a row for each variable or group, against the steps. It returns the axes.

        Args:
            stat: `"grad_norm"`, `"weight_norm"` or `"update_norm"`.
            axes: Matplotlib's, by default those of a new figure.
        """
        index = NORMS.index(Choice(*NORMS).check(stat, "stat"))
        if not self._steps:
            raise ValueError('`plot` needs a `fit` that has run with `LogStats(by="variable")` or `by="group"`.')
        columns = [self._padded(norms)[index] for norms in self._norms]
        return picture.draw(self._rows, self._steps, np.transpose(columns), stat, axes)

    def hide(self, logs: Logs) -> None:
        for key in self._by_name if logs else ():
            logs.pop(self._prefix + key, None)  # type: ignore[union-attr]

    def _read(self) -> dict[str, Any]:
        optimizer, engine = self._optimizer, self._engine
        reading = optimizer.stats()
        reading["grad_norm"] = math.nan if reading["grad_norm"] is None else reading["grad_norm"]
        names = ["learning_rate", *(f"learning_rate_{name}" for name in optimizer.groups.names())]
        reading |= zip(names, reports.effective_rates(engine), strict=True)
        if engine.loss_scale is not None:
            reading["loss_scale"] = float(backend.to_numpy(engine.loss_scale))
        step = reports.batches_seen(engine)
        is_new, self._last_step = step != self._last_step, step  # An epoch ends at its last batch's step.
        if self.by:
            stats = optimizer.stats(self.by)
            self._by_name = {f"{key}/{name}": own[key] for key in _LOGGED for name, own in stats.items()}
            if is_new and stats:
                self._keep(step, stats)
        reading = {self._prefix + key: value for key, value in (reading | self._by_name).items()}
        for key, value in reading.items() if self._writer and is_new else ():
            self._writer.add_scalar(key, value, step)
        return reading

    def _keep(self, step: int, stats: Mapping[str, Mapping[str, Any]]) -> None:
        self._rows = list(dict.fromkeys([*self._rows, *stats]))
        if len(self._steps) == _MOST_READINGS:  # The larger of two keeps a spike, and a NaN.
            padded = list(map(self._padded, self._norms))
            self._steps, self._norms = self._steps[1::2], list(map(np.maximum, padded[::2], padded[1::2]))
        self._steps.append(step)
        self._norms.append(np.array([[stats[row][key] if row in stats else -1 for row in self._rows] for key in NORMS]))

    def _padded(self, norms: np.ndarray) -> np.ndarray:
        """Extends a reading to today's rows. A row that was not being trained then holds -1."""
        return np.pad(norms, [(0, 0), (0, len(self._rows) - norms.shape[1])], constant_values=-1)


class _Hiding(Callback):
    """Takes the statistics of each variable out of the logs before the progress bar, which has no room for them."""

    turn = CallbackOrder.LAST

    def __init__(self, stats: LogStats) -> None:
        super().__init__()
        self._stats = stats

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._stats.hide(logs)

    on_epoch_end = on_train_batch_end
