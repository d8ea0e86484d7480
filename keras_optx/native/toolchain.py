"""The C++ compiler, and the sources that it builds."""

import dataclasses
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_optx.interface import system

_PACKAGE = Path(__file__).resolve().parent.parent
# Inside the package in a wheel; beside it in a checkout.
SOURCES = _PACKAGE / "tf_ops" if (_PACKAGE / "tf_ops").is_dir() else _PACKAGE.parent / "tf_ops"

_CURE = (
    "Install the compiler again: `pip install --force-reinstall ziglang`."
    if system.HERE.brings_compiler
    else "Install g++ or clang++ (on Debian or Ubuntu: `apt-get install g++`), name one in CXX, or get one as a wheel: "
    '`pip install "keras-optx[compiler]"`.'
)
_TIME_LIMIT_SECONDS = 900


def read(source: str | Path) -> str:
    """The text of a source file. A relative path starts from `SOURCES`."""
    return (SOURCES / source).read_text("utf-8")


@functools.cache
def headers() -> dict[str, str]:
    return {path.relative_to(SOURCES).as_posix(): read(path) for path in sorted(SOURCES.rglob("*.h"))}


def run_captured(command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[str]:
    """Runs a command with no input from the user, and returns its output, even if that is not valid text."""
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", **options
    )


class NativeUnavailableError(RuntimeError):
    """Our own kernels cannot run here. The message gives the cause and the cure."""


@dataclasses.dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    is_from_a_wheel: bool = False  # Zig's clang, which links a C++ library of its own into all that it builds.
    target: system.System = system.HERE

    def run(self, arguments: Sequence[str]) -> str:
        try:
            done = run_captured([*self.command, *arguments], timeout=_TIME_LIMIT_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NativeUnavailableError(f"`{self.command[0]}` did not run: {error}. {_CURE}") from error
        if done.returncode != 0:
            output = done.stderr.strip()[-1500:]
            raise NativeUnavailableError(
                f"`{self.command[0]}` failed with status {done.returncode}. {_CURE}\n{output}".strip()
            )
        return done.stdout

    @functools.cache  # noqa: B019 - compilers are few, and live as long as the process.
    def identity(self, *flags: str) -> str:
        """The compiler's predefined macros, which give its version and the CPU features that `flags` turn on."""
        macros = self.run([*flags, "-dM", "-E", "-xc++", str(SOURCES / "core/portability.h")])
        return "\n".join(sorted(macros.splitlines()))

    @functools.cached_property
    def flags_for_this_cpu(self) -> tuple[str, ...]:
        for flag in ("-march=native", "-mcpu=native"):
            try:
                self.identity(flag)
            except NativeUnavailableError:
                continue
            return (flag,)
        return ()

    @property
    def bare_flags(self) -> tuple[str, ...]:
        """The flags for a library that needs no C++ library, as `tf_ops/core/system.h` describes."""
        unlinked = ("-s", "-nostdlib", *self.target.bare_flags) if self.is_from_a_wheel else ()
        return ("-DOPTX_BARE", "-fno-exceptions", *unlinked)

    @functools.cached_property
    def runtime_flags(self) -> tuple[str, ...]:
        """A compiler from conda may have a newer C++ library than this process, which could not load a second."""
        if self.is_from_a_wheel:
            return ("-s", *self.target.host_flags)
        own = Path(self.run(["-print-file-name=libstdc++.so"]).strip()).resolve().name
        versions = [re.search(r"libstdc\+\+\.so\.6\.0\.(\d+)", text) for text in (own, system.loaded_libraries())]
        is_newer = versions[0] and versions[1] and int(versions[0][1]) > int(versions[1][1])
        return (*self.target.host_flags, *(("-static-libstdc++", "-Wl,--exclude-libs,ALL") if is_newer else ()))


def _of_the_machine() -> Compiler | None:
    if named := os.environ.get("CXX", "").strip():
        try:
            return Compiler(tuple(shlex.split(named)))
        except ValueError as error:
            raise NativeUnavailableError(f"CXX is not a command: {error}. {_CURE}") from error
    return next((Compiler((path,)) for path in map(shutil.which, ("g++", "clang++", "c++")) if path), None)


def from_a_wheel() -> Compiler:
    if (wheel := importlib.util.find_spec("ziglang")) and wheel.origin:
        return Compiler((str(Path(wheel.origin).with_name("zig")), "c++"), is_from_a_wheel=True)
    raise NativeUnavailableError(f"No C++ compiler was found. {_CURE}")


@functools.cache
def find_compiler() -> Compiler:
    return (None if system.HERE.brings_compiler else _of_the_machine()) or from_a_wheel()
