"""Whether the CUDA kernels work on a GPU: found out once, in a child process that is free to crash."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from keras_optx.native import nvrtc
from keras_optx.native.cache import Artifact
from keras_optx.native.toolchain import NativeUnavailableError

IN_CHILD = "KERAS_OPTX_CHECKING_GPU"
NO_VERDICT = 75  # The child's exit status when it could not try, say for want of memory.
COMMAND = [sys.executable, "-m", "keras_optx.commands.gpu_check"]
_TIME_LIMIT_SECONDS = 300
_PASSED = b"passed"


class _Verdict(Artifact):
    announcement = "checking the CUDA kernels on this GPU, once."

    def __init__(self, backend: str, device: str, setup: Sequence[str]) -> None:
        super().__init__("gpu", ".verdict", [backend, *setup])
        self._backend = backend
        self._device = device

    def make(self, scratch: Path) -> bytes:
        environment = {
            IN_CHILD: "1",
            "KERAS_BACKEND": self._backend,
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        }
        try:
            done = subprocess.run(
                [*COMMAND, self._device],
                env=os.environ | environment,
                cwd=scratch,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_TIME_LIMIT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NativeUnavailableError(f"The check of the CUDA kernels did not finish: {error}") from error
        last_words = done.stderr.decode(errors="replace").strip()[-600:]
        # Neither of these says anything of the kernels, so the next process asks again.
        if done.returncode in (NO_VERDICT, -2, -9, -15):
            raise NativeUnavailableError(f"The check of the CUDA kernels could not run: {last_words}")
        return _PASSED if done.returncode == 0 else f"status {done.returncode}: {last_words}".encode()


def require(backend: str, device: str, architecture: int, setup: Sequence[str]) -> None:
    """Raises unless the kernels work. `setup` identifies the GPU's model and the library's build."""
    if (driver := nvrtc.driver_version()) is None:
        raise NativeUnavailableError("The CUDA driver, libcuda.so.1, was not found.")
    compiler = nvrtc.find(architecture)
    target = compiler.target(architecture)
    if os.environ.get(IN_CHILD):
        return
    verdict = _Verdict(backend, device, [*setup, str(driver), compiler.version, target])
    if (outcome := verdict.read()) != _PASSED:
        raise NativeUnavailableError(
            f"The CUDA kernels failed their check on this GPU, with {outcome.decode()}\n"
            f"To check again, delete {verdict.build()}"
        )
