"""Saving a run, and resuming it."""

import contextlib
import dataclasses
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_optx import system
from keras_optx.backends import keras_data, keras_internals
from keras_optx.callbacks import snapshot
from keras_optx.callbacks.base import Callback, Fit, Logs, Place
from keras_optx.callbacks.folder import Folder
from keras_optx.callbacks.order import Order
from keras_optx.settings.hyperparameters import check_integer


@dataclasses.dataclass
class _Position:
    epoch: int = 0  # The one that is under way, or comes next.
    batch: int = 0  # How many of its batches are done.
    batches_in_all: int = 0
    batches_per_epoch: int | None = None


class Checkpoint(Callback):
    """Saves the run in a folder, and has a `fit` that is started again go on from there, to the same bits.

    It keeps the model's variables, every optimizer that the model holds, the other callbacks' plain attributes, and the
    generators of random numbers. It also saves on `SIGTERM`, or Ctrl-Break on Windows, before that ends the process.
    The files stay when training ends, so the same `fit` would then have nothing left to do.

    Args:
        folder: One that no other run uses. The processes of a distributed run may share it.
        every: How many batches pass between checkpoints. By default there is one after each epoch.
        keep: How many of the newest stay. If the newest is damaged, the one before it is used.
        optimizer: One more to save, or a list, if the model does not hold it as an attribute.
    """

    place = Place.LAST

    def __init__(
        self, folder: str | os.PathLike[str], every: int | None = None, keep: int = 2, *, optimizer: Any = None
    ) -> None:
        super().__init__()
        if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
            raise ValueError(f"Argument `folder` must be a path in the file system. Received: folder={folder!r}")
        self.folder = Path(folder)
        self.every = None if every is None else check_integer(every, "every", 1)
        self.keep = check_integer(keep, "keep", 1)
        self._optimizers = [] if optimizer is None else keras.tree.flatten(optimizer)
        if not all(isinstance(own, keras.optimizers.Optimizer) for own in self._optimizers):
            raise TypeError(f"Argument `optimizer` must be an optimizer or a list of them. Received: {optimizer!r}")
        self._current: _Run | None = None

    @contextlib.contextmanager
    def around(self, fit: Fit) -> Iterator[None]:
        folder = Folder(self.folder, self.keep, fit.model)
        with contextlib.ExitStack() as stack:
            termination = stack.enter_context(_Termination().noted())
            stack.enter_context(folder.locked())
            stack.callback(keras_internals.resume_at, fit.model, None)
            stack.callback(setattr, self, "_current", None)
            for logger in (c for c in fit.callbacks if isinstance(c, keras.callbacks.CSVLogger) and folder.has_files()):
                stack.callback(setattr, logger, "append", logger.append)
                logger.append = True
            data, files = stack.enter_context(keras_data.of_next_fit()), stack.enter_context(contextlib.ExitStack())
            state = snapshot.ModelState(fit.model, self._optimizers)
            self._current = _Run(fit, folder, state, data, termination, files, self.every)
            yield

    @property
    def _run(self) -> "_Run":
        if self._current is None:
            raise RuntimeError("`Checkpoint` works only among the `callbacks` of Keras's own `fit`.")
        return self._current

    def on_train_begin(self, logs: Logs = None) -> None:
        self._run.begin(self.params.get("epochs"))

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._run.begin_epoch(epoch)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._run.end_batch(batch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.end_epoch(epoch)


class _Termination:
    """Puts off a signal to end until the run is at a point that can be saved."""

    def __init__(self) -> None:
        self.signal: int | None = None  # One that waits.
        self._earlier: dict[int, Any] = {}

    @contextlib.contextmanager
    def noted(self) -> Iterator["_Termination"]:
        is_main, process = threading.current_thread() is threading.main_thread(), os.getpid()

        def note(number: int, frame: Any) -> None:
            self.signal = number
            if os.getpid() != process:  # A worker that loads data has been forked with this handler.
                self.pass_on()

        for number in system.TERMINATIONS if is_main else ():
            if (earlier := signal.getsignal(number)) is not None:  # Or it is not Python's to handle.
                self._earlier[number] = earlier
                signal.signal(number, note)
        try:
            yield self
        finally:
            for taken, earlier in self._earlier.items():
                signal.signal(taken, earlier)
            self.pass_on()

    def pass_on(self) -> None:
        """To the handler that was there before, which by default ends the process."""
        number, self.signal = self.signal, None
        if number is not None:
            own = signal.signal(number, self._earlier[number])
            try:
                signal.raise_signal(number)
            finally:
                signal.signal(number, own)


@dataclasses.dataclass
class _Run:
    fit: Fit
    folder: Folder
    state: snapshot.ModelState
    data: keras_data.TrainingData
    termination: _Termination
    files: contextlib.ExitStack  # The checkpoint that it resumes from, until it has.
    every: int | None

    def __post_init__(self) -> None:
        self._position = _Position()
        self._epochs: int | None = None
        self._resumed: Any = None
        self._is_due = self._is_cut_short = self._is_checked = False

    def begin(self, epochs: int | None) -> None:
        others = [callback for callback in self.fit.callbacks if not isinstance(callback, Checkpoint)]
        self._epochs, self._callbacks = epochs, snapshot.CallbackStates(others)
        if found := self.folder.open_newest(self.files):
            path, saved = found
            try:
                if self.state.lacks_parts_of(saved["model"]):
                    self.data.build(self.fit.model)
                self.state.check(saved["model"])
            except ValueError as error:
                raise ValueError(
                    f"The checkpoint '{path}' is of another run. {error} Nothing was loaded. To start afresh, use "
                    "another `folder`."
                ) from None
            self._resume(saved)
        else:
            self._order = Order(self.data, {})
        if self._resumed is None:
            self.files.close()
        self.folder.set_aside_newer()
        self.folder.from_all(0)  # None may train on shared tables while another still loads them.

    def _resume(self, saved: Any) -> None:
        self._position = position = _Position(**saved["position"])
        self._order = Order(self.data, saved)
        self._restore(saved)
        stoppers = (c for c in self.fit.callbacks if isinstance(c, keras.callbacks.EarlyStopping))
        has_stopped = any(stopper.stopped_epoch and stopper.wait >= stopper.patience for stopper in stoppers)
        if self._epochs is not None and (has_stopped or position.epoch >= self._epochs):
            keras_internals.resume_at(self.fit.model, self._epochs)
            return warnings.warn("The run in the checkpoint had ended, so `fit` only loads it.", stacklevel=2)
        self._find_place_in_data(saved)
        keras_internals.resume_at(self.fit.model, position.epoch)

    def _find_place_in_data(self, saved: Any) -> None:
        position, first = self._position, self.fit.initial_epoch
        self._order.pass_epochs(first, position.epoch)
        lengths = {position.batches_per_epoch, self.data.batches_per_epoch} - {None}
        if position.epoch < first or (position.batch and len(lengths) > 1):
            warnings.warn(
                "The checkpoint was saved with another `initial_epoch` or another number of batches in an epoch, so "
                "the run goes on from the start of an epoch.",
                stacklevel=2,
            )
            position.epoch, position.batch = max(position.epoch, first), 0
        if position.batch and self._order.pass_batches(position.batch):
            self._resumed = saved
        elif position.batch:
            position.epoch, position.batch = position.epoch + 1, 0
        self._order.go_on()

    def _restore(self, saved: Any) -> None:
        with keras_internals.strategy_scope(self.fit.model):
            self.state.restore(saved["model"])
        self._callbacks.restore(saved["callbacks"])

    def begin_epoch(self, epoch: int) -> None:
        if self._resumed is None:
            self._position.epoch, self._position.batch = epoch, 0
            self._order.begin_epoch(epoch)
            return
        # The saved state already holds what the other callbacks have just done again, and Keras has reset the metrics.
        self._restore(self._resumed)
        self._order.go_on()
        self._resumed = None
        self.files.close()

    def end_batch(self, batch: int) -> None:
        position, model = self._position, self.fit.model
        if not self._is_checked:  # Now, and not hours into the run.
            self._is_checked = True
            self.state.check_is_whole()
        before, position.batches_per_epoch = position.batches_in_all, self.data.batches_per_epoch
        position.batches_in_all += (done := keras_data.batches_done(batch, model)) - position.batch
        position.batch = done
        self._is_due |= self.every is not None and position.batches_in_all // self.every > before // self.every
        if done < (position.batches_per_epoch or done + 1):  # After the last, it waits for the epoch's end.
            self._save_if(self._is_due or model.stop_training)
            self._is_cut_short = model.stop_training  # The handler of a signal may only now have set it.

    def end_epoch(self, epoch: int) -> None:
        if not self._is_cut_short:
            self._position.epoch, self._position.batch = epoch + 1, 0
            self._order.begin_epoch(epoch + 1)  # Keras may already have made its iterator.
            is_last = self.fit.model.stop_training or epoch + 1 == self._epochs
            self._save_if(self._is_due or is_last or self.every is None)

    def _save_if(self, is_due: bool) -> None:
        was_asked = self.termination.signal is not None
        if any(self.folder.from_all(was_asked)) or is_due:
            self._is_due, model = False, self.fit.model
            keras_internals.attach_state(model)
            run = {"position": dataclasses.asdict(self._position), "callbacks": self._callbacks.take()}
            with keras_internals.strategy_scope(model):
                self.folder.save({**run, **self._order.take(), "model": self.state.take()})
        if was_asked:
            self.termination.pass_on()
