"""A folder of numbered checkpoints, on whose numbers all processes of a distributed run agree."""

import contextlib
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np

from keras_optx.interface import backend, keras_internals, system
from keras_optx.saving import archive
from keras_optx.state import blocks

FORMAT_VERSION = 1
_MOST_FAILURES_IN_A_ROW = 3


def _suffix_of(process: int) -> str:
    return f"-process-{process}" if process else ""


class Folder:
    """Reads and writes checkpoints. Each process has its own, or with `is_shared` all read the first process's."""

    def __init__(self, path: Path, keep: int, model: keras.Model, is_shared: bool = False) -> None:
        self._path, self._keep, self._model, self._is_shared = path, keep, model, is_shared
        with keras_internals.strategy_scope(model):
            self._index, self._count = backend.placement.process()
        self._suffix = "" if is_shared else _suffix_of(self._index)
        self._only_reads = is_shared and self._index > 0
        self._newest = self._failures = 0
        self._has_written = False

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            system.make_folder_durably(self._path)
            lock = filelock.FileLock(self._path / f"checkpoint{_suffix_of(self._index)}.lock", timeout=0)
            lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(f"Another run is using the checkpoints in '{self._path}'. Give each its own.") from None
        except OSError as error:
            raise self._refusal("no checkpoint can be written", str(error)) from error
        try:
            for number in self._own_numbers(".partial"):  # What a killed process left.
                self._file(number).with_suffix(".partial").unlink()
            yield
        finally:
            lock.release()

    def from_all(self, number: int) -> list[int]:
        """Returns the number that each process has passed. All of them have to call it."""
        if self._count == 1:
            return [number]
        with keras_internals.strategy_scope(self._model):
            own = np.float32(number) * (np.arange(self._count) == self._index)
            return list(map(int, backend.placement.summed_over_processes(own)))

    def open_newest(self, files: contextlib.ExitStack) -> tuple[Path, Any] | None:
        """The newest file that every process has whole, and its content, which can be read until `files` close."""
        candidates, damage, found = self._numbers(), [], None
        while True:
            while candidates and (found is None or found[0] != self._file(candidates[-1])):
                files.close()  # A file that is passed over gets renamed, which Windows refuses while it is open.
                try:
                    found = self._file(candidates[-1]), self._read(candidates[-1], files)
                except archive.DamagedError as error:
                    damage.append(f"The checkpoint '{self._file(candidates.pop())}' is damaged: {error}.")
            newest = self.from_all(candidates[-1] if candidates else 0)
            if min(newest) == max(newest):
                break
            candidates = [number for number in candidates if number <= min(newest)]
        self._newest = newest[0]
        # A first checkpoint that only some processes finished is no loss.
        if not self._newest and any(self.from_all(bool(damage) or max(self._numbers(), default=0) > 1)):
            causes = " ".join(damage) or "Another process lacks its part."
            raise ValueError(f"No checkpoint in '{self._path}' is whole. {causes} To start afresh, empty the folder.")
        if damage:
            warnings.warn(f"{' '.join(damage)} The run resumes from '{self._file(self._newest)}'.", stacklevel=2)
        return found if self._newest else None

    def _read(self, number: int, files: contextlib.ExitStack) -> Any:
        path = self._file(number)
        try:
            saved = archive.read(files.enter_context(zipfile.ZipFile(path)))
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
            raise archive.DamagedError(str(error)) from error
        if not isinstance(saved, dict) or "format_version" not in saved:
            raise archive.DamagedError("it holds no run")
        if saved["format_version"] != FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint '{path}' has format version {saved['format_version']}, and this keras-optx reads "
                f"version {FORMAT_VERSION}. Upgrade keras-optx."
            )
        if saved.get("processes") != self._count and not self._is_shared:
            raise ValueError(f"The checkpoint '{path}' is of {saved.get('processes')} processes, not {self._count}.")
        return saved

    def set_aside_newer(self) -> None:
        """Renames the files that were passed over, which could later pass for a part of the resumed run."""
        for number in (number for number in self._own_numbers() if number > self._newest):
            self._file(number).replace(self._file(number).with_suffix(".unused"))

    def check_takes(self, run: dict[str, Any]) -> None:
        """Raises unless a checkpoint of `run` can be written. It leaves no file."""
        self._write(archive.try_writing, run)

    def save(self, run: dict[str, Any]) -> None:
        """Adds a checkpoint. A failure is a warning at first, then an error, and leaves the earlier files."""
        path = self._file(self._newest + 1)
        if cause := self._write(archive.write, run):
            self._failures += 1
            if self._failures == _MOST_FAILURES_IN_A_ROW:
                raise self._refusal(f"{self._failures} checkpoints in a row were not saved", cause)
            return warnings.warn(f"The checkpoint '{path}' was not saved: {cause}. Earlier ones stay.", stacklevel=2)
        self._newest, self._failures = self._newest + 1, 0
        for number in self._own_numbers()[: -self._keep]:
            with contextlib.suppress(PermissionError):  # Windows keeps an open file. The next save tries again.
                self._file(number).unlink()

    def _write(self, write: Callable[[Path, Any], None], run: dict[str, Any]) -> str | None:
        """Returns why not every process could write its part. If the disk refuses the first write, it raises."""
        failure, is_first, self._has_written = None, not self._has_written, True
        with self._next_file() as path:
            try:
                write(path, {"format_version": FORMAT_VERSION, "processes": self._count, **run})
            except (OSError, archive.NotFiniteError) as error:
                failure = error
        if not any(self.from_all(failure is not None)):
            return None
        with contextlib.suppress(OSError):
            path.unlink()
        cause = str(failure or "another process could not write its part")
        if is_first and any(self.from_all(isinstance(failure, OSError))):
            raise self._refusal("no checkpoint can be written", cause) from failure
        return cause

    @contextlib.contextmanager
    def _next_file(self) -> Iterator[Path]:
        """Gives the path to write to. A process that only reads still takes part, since saving sums over processes."""
        path = self._file(self._newest + 1)
        if not self._only_reads:
            yield path
            return
        with tempfile.TemporaryDirectory() as discarded, blocks.leaving_out_remote():
            yield Path(discarded, path.name)

    def _refusal(self, problem: str, cause: str) -> RuntimeError:
        return RuntimeError(
            f"The run is stopped, because {problem} in the `folder` '{self._path}': {cause}. Any earlier "
            "checkpoints are still there."
        )

    def _file(self, number: int) -> Path:
        return self._path / f"checkpoint-{number:06}{self._suffix}.zip"

    def _own_numbers(self, ending: str = ".zip") -> list[int]:
        """The numbers of the files that this process may rename or remove."""
        return [] if self._only_reads else self._numbers(ending)

    def _numbers(self, ending: str = ".zip") -> list[int]:
        pattern = rf"checkpoint-([0-9]{{6}}|[1-9][0-9]{{6,}}){self._suffix}{re.escape(ending)}"
        return sorted(int(name[1]) for path in self._path.iterdir() if (name := re.fullmatch(pattern, path.name)))
