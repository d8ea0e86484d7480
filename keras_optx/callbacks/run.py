"""One call of `fit` under `Checkpoint` or `distribute.Backup`: when it saves, and how it resumes."""

import contextlib
import dataclasses
import signal
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from keras_optx.callbacks import attributes
from keras_optx.callbacks.csv_logs import CsvLogs
from keras_optx.callbacks.folder import Folder
from keras_optx.callbacks.order import DataOrder
from keras_optx.callbacks.snapshot import ModelState
from keras_optx.data import keras_data
from keras_optx.data.keras_data import Moment
from keras_optx.engine.signals import HeldSignals
from keras_optx.engine.training import Fit
from keras_optx.interface import backend, keras_internals, system
from keras_optx.saving import archive

_SAVE, _PAUSE = 1, 2  # The requests that any one process can make of all processes.


@dataclasses.dataclass
class _Position:
    epoch: int = 0  # The epoch that is under way, or comes next.
    batch: int = 0  # How many of its batches are done.
    batches_in_all: int = 0
    batches_per_epoch: int | None = None


def _waits_for_a_save(number: int, handler: Any) -> bool:
    """Whether a signal is held until the run is saved: `SIGTERM`, and any other for which the script has a handler."""
    is_the_scripts = callable(handler) and handler is not signal.default_int_handler
    return is_the_scripts or (number in system.TERMINATIONS and handler is not None)


class Run:
    """Saves the model and its optimizers after each epoch, and has `fit` resume from the newest file.

    It is made before Keras's `fit` begins, and `scope` ends after that.
    """

    def __init__(
        self, model: keras.Model, folder: Folder, optimizers: Sequence[Any], scope: contextlib.ExitStack
    ) -> None:
        self._model, self._folder, self._state = model, folder, ModelState(model, optimizers)
        self._open_file = scope.enter_context(contextlib.ExitStack())
        found = folder.open_newest(self._open_file)
        self._path = found[0] if found else None
        self._saved: dict[str, Any] = found[1] if found else {}  # What the run resumes from, until it has resumed.
        self._position = _Position(**self._saved.get("position", {}))
        scope.callback(keras_internals.resume_at, model, None)

    @property
    def is_resumed(self) -> bool:
        return self._path is not None

    def begin(self) -> None:
        if self._saved:
            try:
                self._state.check(self._saved["model"])
            except ValueError as error:
                raise ValueError(
                    f"The checkpoint '{self._path}' is of another run. {error} Nothing was loaded. To start afresh, "
                    "use another folder."
                ) from None
            self._resume()
        if not self._position.batch:
            self._close_saved()
        self._folder.set_aside_newer()
        self._folder.from_all(0)  # No process may train on shared tables while another still loads them.

    def end_epoch(self, epoch: int) -> None:
        self._close_saved()
        self._position.epoch, self._position.batch = epoch + 1, 0
        self._write(self._folder.save)

    def _resume(self) -> None:
        with keras_internals.strategy_scope(self._model):
            self._state.restore(self._saved["model"])
        keras_internals.resume_at(self._model, self._position.epoch)

    def _close_saved(self) -> None:
        self._saved = {}
        self._open_file.close()

    def _write(self, write: Callable[[dict[str, Any]], None]) -> None:
        keras_internals.attach_state(self._model)
        with keras_internals.strategy_scope(self._model):  # `write` reads the variables, which needs the scope too.
            write(self.content())

    def content(self) -> dict[str, Any]:
        """What a checkpoint holds. Its variables are read only as it is written."""
        return {"position": dataclasses.asdict(self._position), "callbacks": {}, "model": self._state.take()}


class ExactRun(Run):
    """Also saves within an epoch and on a signal, with the callbacks and the data's order, so as to repeat the bits."""

    def __init__(
        self, fit: Fit, folder: Folder, optimizers: Sequence[Any], every: int | None, scope: contextlib.ExitStack
    ) -> None:
        super().__init__(fit.model, folder, optimizers, scope)
        self._fit, self._every, self._scope = fit, every, scope
        self._data = keras_data.FitData(fit.model, scope)
        fit.data_watchers.append(self._data.note)
        self._order, self._csv_logs = DataOrder(self._data, self._saved), CsvLogs(fit.callbacks)
        self._signals = HeldSignals(_waits_for_a_save, impatient=[signal.SIGINT])
        if self._saved:
            self._csv_logs.append_within(scope)
        self._epochs = fit.end_epoch
        self._logs: dict[str, Any] = {}  # Of the last batch.
        self._obstacles: set[str] = set()  # The reasons for an inexact resume that have been warned of.
        self._is_due = self._is_cut_short = self._has_tried_saving = False
        self._may_go_on = False  # Whether a stop is only a pause, since it follows a signal or a request to pause.
        self.is_asked_to_pause = False

    def begin(self) -> None:
        model, reader = self._model, self._data.training
        keyed = attributes.callbacks_by_key(self._fit.callbacks)
        self._callbacks = attributes.Attributes(lambda: keyed, self._state.parts, reader.source.data)
        self._layers = attributes.Attributes(lambda: attributes.layers_by_key(model), self._state.parts)
        self._warn_of([*self._order.begin(), *self._callbacks.obstacles()])
        if self._saved and self._state.lacks_parts_of(self._saved["model"]):
            reader.build_model()
        super().begin()
        self._scope.enter_context(self._signals)  # Until now, a signal would have lost no work.

    def _resume(self) -> None:
        position = self._position
        self._restore(with_source=False)  # The data has yet to go through its earlier epochs.
        was_stopped = self._saved.get("has_stopped") or self._has_stopped_early()
        if was_stopped or position.epoch >= self._epochs:
            self._order.go_on()
            keras_internals.resume_at(self._model, self._epochs)
            return warnings.warn("The run in the checkpoint had ended, so `fit` only loads it.", stacklevel=2)
        first, length = self._fit.initial_epoch, self._data.training.declared_batches_per_epoch
        self._csv_logs.restore(self._saved.get("csv_logs", {}))
        self._order.pass_epochs(first, position.epoch)
        has_other_length = length and position.batches_per_epoch and length != position.batches_per_epoch
        if position.epoch < first or (position.batch and has_other_length):
            warnings.warn(
                "The checkpoint was saved with another `initial_epoch` or another number of batches in an epoch, so "
                "the run goes on from the start of an epoch.",
                stacklevel=2,
            )
            position.epoch, position.batch = max(position.epoch, first), 0
        if not position.batch:
            self._go_on()
        keras_internals.resume_at(self._model, position.epoch)

    def _has_stopped_early(self) -> bool:
        """Whether `EarlyStopping` has ended the run. It is asked at each start, so more `patience` lets it go on."""
        stoppers = (c for c in self._fit.callbacks if isinstance(c, keras.callbacks.EarlyStopping))
        return any(stopper.stopped_epoch and stopper.wait >= stopper.patience for stopper in stoppers)

    def _restore(self, with_source: bool = True) -> None:
        keras_internals.attach_state(self._model)
        with keras_internals.strategy_scope(self._model):
            self._state.restore(self._saved["model"])
            self._layers.restore(self._saved.get("layers", {}))
            self._callbacks.restore(self._saved["callbacks"], with_source)

    def _go_on(self) -> None:
        """Undoes what replaying the data has changed besides the data."""
        if self._data.training.rehearse() or self._position.batch:
            self._restore()
        else:
            self._callbacks.restore(self._saved["callbacks"])
        self._order.go_on()

    def begin_epoch(self, epoch: int) -> None:
        if self._saved:
            # Keras has just reset the metrics, and the other callbacks have begun this epoch for the second time.
            self._logs = archive.loaded(self._saved.get("logs", {}))
            # A file of 0.2.0 has no logs. Keras needs only their keys, to take the values from the metrics.
            self._order.pass_batches(epoch, self._position.batch, self._logs or self._model.get_metrics_result())
            self._go_on()
        else:
            self._position.epoch, self._position.batch = epoch, 0
            self._order.note(epoch, Moment.START)

    def begin_batch(self) -> None:
        if not self._position.batch:
            self._order.note(self._position.epoch, Moment.FIRST_BATCH)

    def end_batch(self, batch: int, logs: dict[str, Any]) -> None:
        position, reader = self._position, self._data.training
        if reader.was_idle:
            return self._go_on()
        self._close_saved()
        self._order.end_batch()
        self._logs = logs
        before, position.batches_per_epoch = position.batches_in_all, reader.batches_per_epoch
        position.batches_in_all += (done := keras_data.batches_done(batch, self._model)) - position.batch
        position.batch = done
        self._is_due |= self._every is not None and position.batches_in_all // self._every > before // self._every
        ends_epoch = done >= (position.batches_per_epoch or done + 1)
        ends_run = self._model.stop_training and not self._may_go_on
        if not (ends_epoch or ends_run):  # Otherwise `end_epoch` saves, after the validation and the callbacks.
            self._save_if(self._is_due or self._model.stop_training)
            self._is_cut_short = self._model.stop_training  # The handler of a signal may only now have set it.
        if not self._has_tried_saving:  # A folder that cannot take a file fails now, and not hours into the run.
            self._write(self._folder.check_takes)

    def end_epoch(self, epoch: int) -> None:
        self._close_saved()
        if not self._is_cut_short:
            self._order.end_epoch(epoch, (self._position.batch, self._model.steps_per_execution))
            self._position.epoch, self._position.batch = epoch + 1, 0
            is_last = self._model.stop_training or epoch + 1 == self._epochs
            self._save_if(self._is_due or is_last or self._every is None)

    def _save_if(self, is_due: bool) -> None:
        has_signal = bool(self._signals.waiting)
        requests = self._folder.from_all(_PAUSE if self.is_asked_to_pause else _SAVE if has_signal else 0)
        self._may_go_on |= _PAUSE in requests
        if is_due or any(requests):
            self._is_due = False
            self._write(self._folder.save)
        self._may_go_on |= any(requests)
        if _PAUSE in requests:
            self._model.stop_training = True
        if has_signal:
            self._signals.pass_on()

    def content(self) -> dict[str, Any]:
        self._warn_of(self._callbacks.obstacles())
        if not self._has_tried_saving:
            self._warn_of(backend.trainer.obstacles_to_resuming(self._model))
        self._has_tried_saving = True
        return super().content() | {
            "has_stopped": bool(self._model.stop_training and not (self._may_go_on or self._has_stopped_early())),
            "logs": {name: value for name, value in self._logs.items() if archive.is_plain(value)},
            "csv_logs": self._csv_logs.take(),
            "callbacks": self._callbacks.take(),
            "layers": self._layers.take(),
            **self._order.take(),
        }

    def _warn_of(self, obstacles: Iterable[str]) -> None:
        for obstacle in obstacles:
            if obstacle not in self._obstacles:
                self._obstacles.add(obstacle)
                warnings.warn(f"If this run is resumed, it will not be exactly the same run. {obstacle}", stacklevel=2)
