"""Keeps the files of `CSVLogger` in step with the checkpoint that a run resumes from."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras


class CsvLogs:
    def __init__(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        self._loggers = [callback for callback in callbacks if isinstance(callback, keras.callbacks.CSVLogger)]

    def append_within(self, scope: contextlib.ExitStack) -> None:
        for logger in self._loggers:
            scope.callback(setattr, logger, "append", logger.append)
            logger.append = True

    def take(self) -> dict[str, Any]:
        local = (logger for logger in self._loggers if os.path.isfile(logger.filename))
        return {logger.filename: {"bytes": os.path.getsize(logger.filename), "keys": logger.keys} for logger in local}

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Drops the rows that were written after the checkpoint, since their epochs are run again."""
        for logger in self._loggers:
            own = saved.get(logger.filename)
            if own and os.path.isfile(logger.filename) and os.path.getsize(logger.filename) >= own["bytes"]:
                os.truncate(logger.filename, own["bytes"])
                logger.keys, logger.append_header = own["keys"], not own["bytes"]
