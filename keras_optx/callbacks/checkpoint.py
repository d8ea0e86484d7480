"""Saving a run, and resuming it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from keras_optx.callbacks.base import Callback, CallbackOrder, Logs
from keras_optx.callbacks.folder import Folder
from keras_optx.callbacks.run import ExactRun
from keras_optx.engine.training import Fit
from keras_optx.settings.hyperparameters import check_integer


class Checkpoint(Callback):
    """Saves the run in a folder, and has a `fit` that is started again go on from there, to the same bits.

    It keeps the model's variables, every optimizer that the model holds, the state of the other callbacks, and the
    place in the data. It also saves on `SIGTERM`, or Ctrl-Break on Windows, before that ends the process. The files
    stay when training ends, by its last epoch or by `stop_training`, so the same `fit` would then only load them.

    Args:
        folder: One that no other run uses. The processes of a distributed run may share it.
        every: How many batches pass between checkpoints. By default there is one after each epoch.
        keep: How many of the newest stay. If the newest is damaged, the one before it is used.
        optimizer: One more to save, or a list, if the model does not hold it as an attribute.
    """

    turn = CallbackOrder.LAST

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
        self._current: ExactRun | None = None

    def pause(self) -> None:
        """Has `fit` save and return after the current batch, such that the next start of the script goes on.

        Call it for a time limit, from a callback, a thread or a signal's handler. By contrast, setting
        `model.stop_training` ends the run for good.
        """
        if self._current is not None:
            self._current.is_asked_to_pause = True

    @contextlib.contextmanager
    def around(self, fit: Fit) -> Iterator[None]:
        if (count := sum(isinstance(callback, Checkpoint) for callback in fit.callbacks)) > 1:
            raise ValueError(
                f"Argument `callbacks` can hold only one `Checkpoint`, since a run resumes from one place. Received: "
                f"{count}. To keep more files, raise `keep`, or add a `keras.callbacks.ModelCheckpoint`."
            )
        folder = Folder(self.folder, self.keep, fit.model)
        with folder.locked(), contextlib.ExitStack() as scope:
            scope.callback(setattr, self, "_current", None)
            self._current = ExactRun(fit, folder, self._optimizers, self.every, scope)
            yield

    @property
    def _run(self) -> ExactRun:
        if self._current is None:
            raise RuntimeError("`Checkpoint` works only among the `callbacks` of Keras's own `fit`.")
        return self._current

    def on_train_begin(self, logs: Logs = None) -> None:
        self._run.begin()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._run.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._run.begin_batch()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        self._run.end_batch(batch, logs or {})

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.end_epoch(epoch)
