"""All that our Python knows of operating systems. `tf_ops/core/system.h` has the rest."""

import contextlib
import dataclasses
import errno
import multiprocessing
import multiprocessing.context
import os
import platform
import signal
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class System:
    library_suffix: str
    # Then Zig is installed with the package. A `g++` on the path may be a stub, or misalign the stack for wide vectors.
    brings_compiler: bool
    host_flags: tuple[str, ...]
    bare_flags: tuple[str, ...]  # What Zig has to link in place of its C library.
    tensorflow_libraries: str  # A pattern, in TensorFlow's folder.
    torch_openmp: str  # The library through which its threads are found, in PyTorch's folder.
    cuda_driver: str = "libcuda.so.1"
    nvrtc: str = "libnvrtc.so.{major}"


LINUX = System(
    library_suffix=".so",
    brings_compiler=False,
    host_flags=("-pthread", "-ldl"),
    bare_flags=(),
    tensorflow_libraries="libtensorflow_*.so.2",
    torch_openmp="lib/libtorch_cpu.so",
)
MACOS = System(
    library_suffix=".dylib",
    brings_compiler=True,
    host_flags=(),
    bare_flags=(),
    tensorflow_libraries="libtensorflow_*.2.dylib",
    torch_openmp="lib/libtorch_cpu.dylib",
)
WINDOWS = System(
    library_suffix=".dll",
    brings_compiler=True,
    host_flags=(),
    bare_flags=("-lucrtbase", "-lntdll"),
    tensorflow_libraries="python/_pywrap_tensorflow_common.dll",
    torch_openmp="lib/libiomp5md.dll",
    cuda_driver="nvcuda.dll",
    nvrtc="nvrtc64_{major}0_0.dll",
)
HERE = {"win32": WINDOWS, "darwin": MACOS}.get(sys.platform, LINUX)


def _signals(*names: str) -> list[signal.Signals]:
    return [signal.Signals[name] for name in names if hasattr(signal, name)]


# The signals that ask a process to end. On Windows, another process can send only the second, which is Ctrl-Break.
TERMINATIONS = _signals("SIGTERM", "SIGBREAK")
INTERRUPTIONS = _signals("SIGINT", "SIGUSR1")


def is_tried() -> bool:
    """Whether our native code has been tested on real machines of this kind."""
    return sys.platform == "linux" and platform.machine() == "x86_64"


def after_fork(action: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=action)


def replace_durably(written: Path, path: Path) -> None:
    """Renames a file, such that after a power failure `path` is either as it was, or the whole new file."""
    _sync(written, os.O_RDWR)
    written.replace(path)
    if sys.platform == "win32":  # Windows cannot open a folder, and flushes a file's name with the file.
        _sync(path, os.O_RDWR)
    else:
        _sync_folder(path.parent)


def make_folder_durably(folder: Path) -> None:
    """Creates a folder and any missing parents, such that a power failure does not lose them."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    try:
        _sync(folder, os.O_RDONLY)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):  # Not every file system can.
            raise


def _sync(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # Its `fsync` leaves the data in the drive's own cache.
            import fcntl

            with contextlib.suppress(OSError):  # Network drives do not offer it.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def loaded_libraries() -> str:
    path = Path("/proc/self/maps")
    return path.read_text(errors="replace") if sys.platform == "linux" and path.exists() else ""


class _ShieldedProcess(multiprocessing.process.BaseProcess):
    """A process that only its parent can ask to end. A `SIGTERM` to the whole job leaves it running."""

    def start(self) -> None:
        # Every thread of the child inherits the mask, which also keeps the signal from PyTorch's own handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def run(self) -> None:
        signal.signal(signal.SIGUSR2, lambda *_: os._exit(0))  # PyTorch takes any other status for a crash.
        super().run()

    def terminate(self) -> None:
        if self.pid and self.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGUSR2)
            self.join(timeout=2)
            self.kill()


def end_shielded_processes() -> None:
    for child in multiprocessing.active_children():
        if isinstance(child, _ShieldedProcess):
            child.terminate()


if sys.platform == "win32":

    def shielded(context: Any) -> Any:
        """Returns the context as it is, since Windows has no mask of signals."""
        return context

    def is_private(folder: Path) -> bool:
        """Whether nobody can write there but this user and the machine's administrators."""
        import ntsecuritycon as rights
        import pywintypes
        import win32api
        import win32security as security

        parts = security.OWNER_SECURITY_INFORMATION | security.DACL_SECURITY_INFORMATION
        try:
            guard = security.GetNamedSecurityInfo(str(folder), security.SE_FILE_OBJECT, parts)
        except pywintypes.error:
            return False
        token = security.OpenProcessToken(win32api.GetCurrentProcess(), security.TOKEN_QUERY)
        # The system, the administrators, and two names for a file's owner.
        trusted = list(map(security.ConvertStringSidToSid, ("S-1-5-18", "S-1-5-32-544", "S-1-3-0", "S-1-3-4")))
        trusted.append(security.GetTokenInformation(token, security.TokenUser)[0])
        writes = rights.FILE_WRITE_DATA | rights.FILE_APPEND_DATA | rights.FILE_DELETE_CHILD | rights.DELETE
        writes |= rights.WRITE_DAC | rights.WRITE_OWNER | rights.GENERIC_WRITE | rights.GENERIC_ALL
        if (rules := guard.GetSecurityDescriptorDacl()) is None:  # Which allows everything.
            return False
        entries = map(rules.GetAce, range(rules.GetAceCount()))
        writers = [
            who for (kind, _), mask, *_, who in entries if kind != rights.ACCESS_DENIED_ACE_TYPE and mask & writes
        ]
        return all(who in trusted for who in (guard.GetSecurityDescriptorOwner(), *writers))

else:

    class _ShieldedFork(_ShieldedProcess, multiprocessing.context.ForkProcess):
        pass

    class _ShieldedSpawn(_ShieldedProcess, multiprocessing.context.SpawnProcess):
        pass

    def shielded(context: Any) -> Any:
        """A context of `multiprocessing` like the given one, whose processes outlast a `SIGTERM` to the whole job."""
        forks = context.get_start_method() == "fork"  # A fork server would not hand on the mask, so that case spawns.
        own: Any = multiprocessing.context.ForkContext() if forks else multiprocessing.context.SpawnContext()
        own.Process = _ShieldedFork if forks else _ShieldedSpawn
        return own

    def is_private(folder: Path) -> bool:
        try:
            status = folder.stat()
        except OSError:
            return False
        return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
