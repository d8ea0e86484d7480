"""Whether the kernels work where they are untested: found out once, if possible in a process that is free to crash."""

import os
import pkgutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_optx.interface import system
from keras_optx.native import host_library, nvrtc
from keras_optx.native.cache import Artifact
from keras_optx.native.toolchain import NativeUnavailableError, find_compiler, run_captured

CHECKING = "KERAS_OPTX_CHECKING"
MISMATCH = 65  # The child's exit status if the numbers differ.
STARTED = "The native steps begin."  # It prints this once it is known to have the device.
_PROGRAM = "keras_optx.commands.check"  # By name, since it uses the whole package.
COMMAND = [sys.executable, "-m", _PROGRAM]
_TIME_LIMIT_SECONDS = 600
_PASSED = b"passed"
_passed_here: set[bytes] = set()


class _Kind(NamedTuple):
    kernels: str
    lowering: str
    device_of_child: str


_ON_CPU, _ON_GPU = _Kind("native kernels", "native-cpu", "cpu:0"), _Kind("CUDA kernels", "native-cuda", "gpu:0")


class _CheckResult(Artifact):
    """The cached result of the check. Only a pass or a mismatch is kept, so after a crash it is tried again."""

    def __init__(
        self, kind: _Kind, backend: str, device: str, setup: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        versions = [sys.modules[name].__version__ for name in (backend, "keras_optx")]
        super().__init__(kind.lowering, ".verdict", [backend, *versions, host_library.library().key.hex(), *setup])
        self.announcement = f"checking the {kind.kernels} on this machine, once."
        self._kind = kind
        self._device = device
        self._environment = {**environment, "KERAS_BACKEND": backend, CHECKING: "1"}

    def require(self) -> None:
        if os.environ.get(CHECKING) or self.key in _passed_here:
            return
        if (outcome := self.read()) != _PASSED:
            raise NativeUnavailableError(
                f"The {self._kind.kernels} failed their check on this machine: {outcome.decode()}\n"
                f"To check again, delete {self.build()}"
            )
        _passed_here.add(self.key)

    def make(self, scratch: Path) -> bytes:
        host_library.library().build()  # Here, where the user sees why it takes time.
        done = self._run_child(scratch)
        last_words = done.stderr.strip()[-600:]
        if done.returncode in (0, MISMATCH):
            return (last_words or "a mismatch").encode() if done.returncode else _PASSED
        if STARTED in done.stdout:
            raise NativeUnavailableError(
                f"The check of the {self._kind.kernels} ended with status {done.returncode}: {last_words}"
            )
        # The child got no device: this process may have all of a GPU's memory, or the sole right to it.
        os.environ[CHECKING] = "1"
        try:
            difference = pkgutil.resolve_name(f"{_PROGRAM}:in_this_process")(self._device, self._kind.lowering)
        except Exception as error:
            raise NativeUnavailableError(f"The check of the {self._kind.kernels} could not run: {error!r}") from error
        finally:
            del os.environ[CHECKING]
        return difference.encode() if difference else _PASSED

    def _run_child(self, scratch: Path) -> subprocess.CompletedProcess[str]:
        paths = os.pathsep.join(map(os.path.abspath, filter(None, sys.path)))
        try:
            return run_captured(
                [*COMMAND, self._kind.device_of_child, self._kind.lowering],
                env={**os.environ, **self._environment, "PYTHONPATH": paths},
                cwd=scratch,
                timeout=_TIME_LIMIT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise NativeUnavailableError(f"The check of the {self._kind.kernels} did not finish: {error}") from error


def require_on_cpu(backend: str) -> None:
    """Raises unless the kernels work."""
    if not system.is_tried():
        compiler = find_compiler()
        without_gpus = {"CUDA_VISIBLE_DEVICES": "-1", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"}
        _CheckResult(
            _ON_CPU, backend, "cpu:0", [compiler.identity(*compiler.flags_for_this_cpu)], without_gpus
        ).require()


def require_on_gpu(backend: str, device: str, ordinal: int, architecture: int, models: Sequence[str]) -> None:
    """Raises unless the kernels work.

    `device` is the framework's name for the GPU, and `ordinal` CUDA's number, which differ if the framework was told to
    hide some.
    """
    if (driver := nvrtc.driver_version()) is None:
        raise NativeUnavailableError(f"The CUDA driver, {system.HERE.cuda_driver}, was not found.")
    compiler, visible = nvrtc.find(architecture), os.environ.get("CUDA_VISIBLE_DEVICES")
    setup = [*models, str(driver), compiler.version, compiler.target(architecture)]
    alone = visible.split(",")[ordinal] if visible else str(ordinal)
    environment = {"CUDA_VISIBLE_DEVICES": alone, "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    _CheckResult(_ON_GPU, backend, device, setup, environment).require()
