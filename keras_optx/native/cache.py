"""Built libraries, kept between runs. Nothing is loaded that does not match its key and its seal."""

import abc
import atexit
import ctypes
import functools
import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import filelock
import platformdirs

from keras_optx.interface import system
from keras_optx.native.toolchain import SOURCES, Compiler, NativeUnavailableError, headers

_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")


def directory() -> Path:
    root = os.environ.get("KERAS_OPTX_CACHE") or platformdirs.user_cache_dir("keras-optx")
    return Path(root).expanduser().absolute() / "libraries"


class Artifact(abc.ABC):
    """A built file, named by all that goes into it, our headers included."""

    announcement: str | None = None

    def __init__(self, name: str, suffix: str, ingredients: Sequence[str]) -> None:
        self.key = hashlib.sha256("\0".join([*headers().values(), *ingredients]).encode()).digest()
        self._file_name = f"{name}-{self.key.hex()[:32]}{suffix}"

    @abc.abstractmethod
    def make(self, scratch: Path) -> bytes: ...

    def read(self) -> bytes:
        return self.build().read_bytes()

    def cached(self) -> Path | None:
        path = directory() / self._file_name
        return path if system.is_private(path.parent) and self._is_sealed(path) else None

    def build(self) -> Path:
        """The file's path. Where the cache cannot be written, it is built for this process alone."""
        if path := self.cached():
            return path
        try:
            return self._build_in(_writable_cache())
        except OSError as cache_error:
            try:
                return self._build_in(_temporary_directory(), cache_error)
            except OSError as error:
                raise NativeUnavailableError(
                    f"There is nowhere to build: {cache_error}; {error}. "
                    "Set KERAS_OPTX_CACHE to a folder that you can write."
                ) from error

    def _build_in(self, folder: Path, cache_error: OSError | None = None) -> Path:
        path = folder / self._file_name
        with filelock.FileLock(path.with_suffix(".lock")):
            if self._is_sealed(path):
                return path
            for abandoned in folder.glob(f"{path.stem}.building-*"):
                shutil.rmtree(abandoned, ignore_errors=True)
            if self.announcement:
                kept = f"It cannot be kept ({cache_error}): set KERAS_OPTX_CACHE." if cache_error else ""
                print(f"keras-optx: {self.announcement} {kept}".strip(), file=sys.stderr, flush=True)
            prefix = f"{path.stem}.building-"
            with tempfile.TemporaryDirectory(prefix=prefix, dir=folder, ignore_cleanup_errors=True) as aside:
                content, finished = self.make(Path(aside)), Path(aside, "finished")
                finished.write_bytes(content)
                finished.replace(path)
                # The seal is a separate file, since adding it to the library would void the signature for macOS.
                path.with_suffix(".seal").write_bytes(self._seal(content))
        return path

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self.key + content).digest()

    def _is_sealed(self, path: Path) -> bool:
        try:
            return path.with_suffix(".seal").read_bytes() == self._seal(path.read_bytes())
        except OSError:
            return False


class Library(Artifact):
    """A shared library.

    `located_flags` only say where things are, so they stay out of the key; `depends_on` says what is there.
    """

    def __init__(
        self,
        name: str,
        source: str,
        compiler: Compiler,
        flags: Sequence[str],
        depends_on: Sequence[str],
        located_flags: Sequence[str] = (),
        announcement: str | None = None,
    ) -> None:
        ingredients = [source, *compiler.command[1:], *_COMMON_FLAGS, *flags, *depends_on]
        super().__init__(name, compiler.target.library_suffix, ingredients)
        self._source = source
        self._compiler = compiler
        self._flags = [*_COMMON_FLAGS, *flags, *located_flags]
        self.announcement = announcement
        if announcement and compiler.is_from_a_wheel:
            self.announcement = f"{announcement} Zig may first take a few minutes for its own C++ library."

    def make(self, scratch: Path) -> bytes:
        source, output = scratch / "source.cc", scratch / self._file_name
        source.write_text(self._source, "utf-8")
        self._compiler.run([str(source), "-o", str(output), f"-I{SOURCES}", *self._flags])
        if not output.is_file():
            raise NativeUnavailableError(f"`{self._compiler.command[0]}` wrote no library. Check CXX.")
        return output.read_bytes()

    def load(self) -> ctypes.CDLL:
        try:
            return ctypes.CDLL(str(self.build()))
        except OSError as error:
            raise NativeUnavailableError(
                f"A library did not load: {error}. Set KERAS_OPTX_CACHE to a folder from which code may run."
            ) from error


def _writable_cache() -> Path:
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not system.is_private(folder):  # Whoever can write there can run code in this process.
        raise PermissionError(f"other users can write to {folder}")
    return folder


@functools.cache
def _temporary_directory() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="keras-optx-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not in a forked child.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
