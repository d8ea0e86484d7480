"""Checkpoints that several workers share, and that a crash cannot leave half written."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

from keras_optx.callbacks.base import Callback, Logs
from keras_optx.callbacks.folder import Folder
from keras_optx.callbacks.run import Run
from keras_optx.engine.training import Fit
from keras_optx.frameworks.tensorflow import replicas
from keras_optx.interface import keras_internals, system
from keras_optx.state import blocks

_SUFFIX = ".weights.h5"
_EPOCH_FILE = re.compile(rf"epoch-([1-9]\d*){re.escape(_SUFFIX)}")


def save_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """`model.save_weights`, for every worker to call. The first one's file appears at `path`, whole or not at all.

    All must take part, because what each replica keeps for itself is summed on the way.
    """
    path = Path(path)
    if not path.name.endswith(_SUFFIX):
        raise ValueError(f"Argument `path` must end in `{_SUFFIX}`. Received: path={str(path)!r}")
    with keras_internals.strategy_scope(model):
        if replicas.is_first_worker():
            _remove_unfinished(path)
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=path.parent) as aside:
                model.save_weights(Path(aside, path.name))
                system.replace_durably(Path(aside, path.name), path)
        else:
            with tempfile.TemporaryDirectory() as discarded, blocks.leaving_out_remote():
                model.save_weights(Path(discarded, path.name))
        replicas.from_first([tf.zeros(())])  # So that any worker may read it next.


def _remove_unfinished(path: Path) -> None:
    """Removes what a killed process left while it was saving to `path`."""
    for folder in path.parent.glob("unfinished-????????"):
        if folder.is_dir() and all(file.name == path.name for file in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)


class Backup(Callback):
    """Saves the weights and the optimizers after each epoch, and has a restarted `fit` resume from the latest.

    It keeps that part of a `Checkpoint` which all workers have in common, in one file, so their number may change.
    Every worker is given it. The latest file stays when training ends.

    Args:
        directory: A folder that all workers see.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self.directory = Path(directory)

    @contextlib.contextmanager
    def around(self, fit: Fit) -> Iterator[None]:
        folder = Folder(self.directory, 1, fit.model, is_shared=True)
        with folder.locked(), contextlib.ExitStack() as scope:
            if len(set(folder.from_all(len([*self._epoch_files(), *self.directory.glob("checkpoint-*.zip")])))) > 1:
                raise ValueError(
                    f"The workers see different backups in '{self.directory}'. Argument `directory` must be a folder "
                    "that they all share."
                )
            self._run = Run(fit.model, folder, (), scope)
            yield

    def on_train_begin(self, logs: Logs = None) -> None:
        if not self._run.is_resumed and (older := self._epoch_files()):
            with keras_internals.strategy_scope(self.model):
                keras_internals.build_optimizer(self.model)
                self.model.load_weights(older[max(older)])
            keras_internals.resume_at(self.model, max(older))
        self._run.begin()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._run.end_epoch(epoch)

    def _epoch_files(self) -> dict[int, Path]:
        """The backups that version 0.2.0 wrote, by the number of finished epochs."""
        return {int(name[1]): path for path in self.directory.iterdir() if (name := _EPOCH_FILE.fullmatch(path.name))}
