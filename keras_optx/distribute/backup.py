"""Checkpoints that several workers share, and that a crash cannot leave half written."""

import contextlib
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_optx import system
from keras_optx.backends import Copies, keras_internals
from keras_optx.frameworks.tensorflow import replicas
from keras_optx.state import blocks

_SUFFIX = ".weights.h5"
_EPOCH_FILE = rf"epoch-([1-9]\d*){re.escape(_SUFFIX)}"


def save_weights(model: keras.Model, path: str | os.PathLike[str]) -> None:
    """`model.save_weights`, for every worker to call. The first one's file appears at `path`, whole or not at all.

    All must take part, because what each replica keeps for itself is summed on the way.
    """
    path = Path(path)
    if not path.name.endswith(_SUFFIX):
        raise ValueError(f"Argument `path` must end in `{_SUFFIX}`. Received: path={str(path)!r}")
    with keras_internals.strategy_scope(model):
        if replicas.is_first_worker():
            _remove_unfinished(path.parent, re.escape(path.name))
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=path.parent) as aside:
                model.save_weights(Path(aside, path.name))
                system.replace_durably(Path(aside, path.name), path)
        else:
            with tempfile.TemporaryDirectory() as discarded, blocks.leaving_out_remote():
                model.save_weights(Path(discarded, path.name))
        replicas.from_first([tf.zeros(())])  # So that any worker may read it next.


def _remove_unfinished(directory: Path, names: str) -> None:
    """Removes what a killed process left while it was saving a file whose name matches `names`."""
    for folder in directory.glob("unfinished-????????"):
        if folder.is_dir() and all(re.fullmatch(names, file.name) for file in folder.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)


class Backup(keras.callbacks.Callback):
    """Saves the weights and the optimizer after each epoch, and has a restarted `fit` resume from the latest.

    It is `BackupAndRestore` for several workers, all of which are given it. The latest file stays when training ends.

    Args:
        directory: A folder that all workers see.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self.directory = Path(directory)

    def on_train_begin(self, logs: Any = None) -> None:
        system.make_folder_durably(self.directory)
        model, epochs = self.model, max(self._saved_epochs(), default=0)
        with keras_internals.strategy_scope(model):
            self._check_all_see(epochs)
            if replicas.is_first_worker():
                _remove_unfinished(self.directory, _EPOCH_FILE)
            if epochs:
                if not model.optimizer.built:
                    model.optimizer.build(model.trainable_variables)
                model.load_weights(self._path(epochs))
                keras_internals.resume_at(model, epochs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        save_weights(self.model, self._path(epoch + 1))
        with keras_internals.strategy_scope(self.model):
            for earlier in self._saved_epochs() if replicas.is_first_worker() else ():
                if earlier <= epoch:
                    with contextlib.suppress(PermissionError):  # On Windows it is open elsewhere. It goes next time.
                        self._path(earlier).unlink()

    def on_train_end(self, logs: Any = None) -> None:
        keras_internals.resume_at(self.model, None)

    def _path(self, epochs: int) -> Path:
        return self.directory / f"epoch-{epochs}{_SUFFIX}"

    def _saved_epochs(self) -> list[int]:
        names = (re.fullmatch(_EPOCH_FILE, path.name) for path in self.directory.iterdir())
        return [int(name[1]) for name in names if name]

    def _check_all_see(self, epochs: int) -> None:
        if replicas.count() > 1:
            (firsts,) = replicas.from_first([tf.constant(float(epochs))])
            (differences,) = replicas.summed([Copies(abs(first - epochs) for first in firsts)])
            if differences[0]:
                raise ValueError(
                    f"The workers see different backups in '{self.directory}'; this one's latest is of epoch {epochs}. "
                    "Argument `directory` must be a folder that they all share."
                )
