"""Whether the CUDA kernels work on a GPU: found out once, if possible in a child process that is free to crash."""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from keras_optx.native import nvrtc
from keras_optx.native.cache import Artifact
from keras_optx.native.toolchain import NativeUnavailableError

CHECKING = "KERAS_OPTX_CHECKING_GPU"
MISMATCH = 65  # The child's exit status if the numbers differ.
STARTED = "The native steps begin."  # It prints this once it is known to have the GPU.
_PROGRAM = "keras_optx.commands.gpu_check"  # By name, since it uses the whole package.
COMMAND = [sys.executable, "-m", _PROGRAM]
_TIME_LIMIT_SECONDS = 300
_PASSED = b"passed"


class _Verdict(Artifact):
    """Only a comparison is kept. After any other failure, the next process asks again."""

    announcement = "checking the CUDA kernels on this GPU, once."

    def __init__(self, backend: str, device: str, ordinal: int, setup: Sequence[str]) -> None:
        super().__init__("gpu", ".verdict", [backend, *setup])
        self._backend = backend
        self._device = device
        self._ordinal = ordinal

    def make(self, scratch: Path) -> bytes:
        done = self._run_child(scratch)
        last_words = done.stderr.strip()[-600:]
        if done.returncode in (0, MISMATCH):
            return (last_words or "a mismatch").encode() if done.returncode else _PASSED
        if STARTED in done.stdout:
            raise NativeUnavailableError(
                f"The check of the CUDA kernels ended with status {done.returncode}: {last_words}"
            )
        # The child got no GPU: this process may have all its memory, or the sole right to it.
        os.environ[CHECKING] = "1"
        try:
            difference = pkgutil.resolve_name(f"{_PROGRAM}:compare")(self._device)
        except Exception as error:
            raise NativeUnavailableError(f"The check of the CUDA kernels could not run: {error!r}") from error
        finally:
            del os.environ[CHECKING]
        return difference.encode() if difference else _PASSED

    def _run_child(self, scratch: Path) -> subprocess.CompletedProcess[str]:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment = {
            CHECKING: "1",
            "CUDA_VISIBLE_DEVICES": visible.split(",")[self._ordinal] if visible else str(self._ordinal),
            "KERAS_BACKEND": self._backend,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        }
        try:
            return subprocess.run(
                [*COMMAND, "gpu:0"],
                env=os.environ | environment,
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIME_LIMIT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NativeUnavailableError(f"The check of the CUDA kernels did not finish: {error}") from error


def require(backend: str, device: str, ordinal: int, architecture: int, setup: Sequence[str]) -> None:
    """Raises unless the kernels work.

    `device` is the framework's name for the GPU, and `ordinal` CUDA's number, which differ if the framework was told to
    hide some. `setup` identifies the GPU's model and the library's build.
    """
    if (driver := nvrtc.driver_version()) is None:
        raise NativeUnavailableError("The CUDA driver, libcuda.so.1, was not found.")
    compiler = nvrtc.find(architecture)
    target = compiler.target(architecture)
    if os.environ.get(CHECKING):
        return
    verdict = _Verdict(backend, device, ordinal, [*setup, str(driver), compiler.version, target])
    if (outcome := verdict.read()) != _PASSED:
        raise NativeUnavailableError(
            f"The CUDA kernels failed their check on this GPU: {outcome.decode()}\n"
            f"To check again, delete {verdict.build()}"
        )
