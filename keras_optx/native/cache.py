"""Built libraries, kept between runs. Nothing is loaded that does not match its key and its seal."""

import atexit
import functools
import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import filelock
import platformdirs

from keras_optx.native.toolchain import SOURCES, Compiler, NativeUnavailableError

_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")
_SEAL_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    root = os.environ.get("KERAS_OPTX_CACHE") or platformdirs.user_cache_dir("keras-optx")
    return Path(root).expanduser().absolute() / "libraries"


class Library:
    """A shared library, named by all that goes into it.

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
        self._source = source
        self._compiler = compiler
        self._flags = [*_COMMON_FLAGS, *flags, *located_flags]
        self._announcement = announcement
        ingredients = [source, _headers(), *_COMMON_FLAGS, *flags, *depends_on]
        self._key = hashlib.sha256("\0".join(ingredients).encode()).digest()
        self._file_name = f"{name}-{self._key.hex()[:32]}.so"

    def cached(self) -> Path | None:
        path = directory() / self._file_name
        return path if _is_trusted(path.parent) and self._is_sealed(path) else None

    def build(self) -> Path:
        """The library's path. Where the cache cannot be written, it is built for this process alone."""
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
            if self._announcement:
                kept = f"It cannot be kept ({cache_error}): set KERAS_OPTX_CACHE." if cache_error else ""
                print(f"keras-optx: {self._announcement} {kept}".strip(), file=sys.stderr, flush=True)
            prefix = f"{path.stem}.building-"
            with tempfile.TemporaryDirectory(prefix=prefix, dir=folder, ignore_cleanup_errors=True) as aside:
                self._compile(Path(aside)).replace(path)
        return path

    def _compile(self, folder: Path) -> Path:
        source, output = folder / "source.cc", folder / "library.so"
        source.write_text(self._source)
        self._compiler.run([str(source), "-o", str(output), f"-I{SOURCES}", *self._flags])
        if not output.is_file():
            raise NativeUnavailableError(f"`{self._compiler.command[0]}` wrote no library. Check CXX.")
        # The loader ignores what follows a library, so one rename publishes it with its seal.
        content = output.read_bytes()
        output.write_bytes(content + self._seal(content))
        return output

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).digest()

    def _is_sealed(self, path: Path) -> bool:
        try:
            content = path.read_bytes()
        except OSError:
            return False
        return content[-_SEAL_BYTES:] == self._seal(content[:-_SEAL_BYTES])


@functools.cache
def _headers() -> str:
    return "".join(path.read_text() for path in sorted(SOURCES.glob("*.h")))


def _is_trusted(folder: Path) -> bool:
    """Whoever can write the folder can run code in this process."""
    try:
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _writable_cache() -> Path:
    folder = directory()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_trusted(folder):
        raise PermissionError(f"other users can write to {folder}")
    return folder


@functools.cache
def _temporary_directory() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="keras-optx-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    return Path(folder)
