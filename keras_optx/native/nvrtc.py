"""Compiles programs for a GPU with NVRTC, which needs neither a GPU nor the CUDA toolkit."""

import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from keras_optx.interface import system
from keras_optx.ir.program import Program
from keras_optx.native.cache import Artifact
from keras_optx.native.source import kernel_source
from keras_optx.native.toolchain import NativeUnavailableError, headers

# As on the CPU: no contraction, and denormals flushed.
OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ftz=true")
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


def driver_version() -> int | None:
    """The newest CUDA that the driver runs, as 12040 for 12.4, or `None` if there is no driver."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL(system.HERE.cuda_driver).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else version.value


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library: Any = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.architectures = sorted(architectures)
        # It opens this by name, and a wheel's folder is not on the search path.
        if (builtins := Path(path).with_name(f"libnvrtc-builtins.so.{self.version}")).is_file():
            ctypes.CDLL(str(builtins))

    def target(self, architecture: int) -> str:
        """Machine code if it knows the GPU. For a newer one, PTX, which the driver then compiles."""
        if architecture in self.architectures:
            return f"sm_{architecture}"
        if older := [known for known in self.architectures if known < architecture]:
            return f"compute_{older[-1]}"
        raise NativeUnavailableError(
            f"NVRTC {self.version} does not know the architecture sm_{architecture}; its oldest is "
            f"sm_{self.architectures[0]}. An older NVRTC may: `pip install nvidia-cuda-nvrtc-cu12`."
        )

    def compile(self, source: str, target: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
        """The image, and what the compiler had to say."""
        program, included = ctypes.c_void_p(), headers()
        texts, names = _strings(list(included.values())), _strings(list(included))
        self._call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", len(names), texts, names)
        try:
            arguments = _strings([*OPTIONS, *options, f"--gpu-architecture={target}"])
            failed = self._library.nvrtcCompileProgram(program, len(arguments), arguments)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise NativeUnavailableError(f"NVRTC {self.version} could not compile for {target}:\n{log[:1500]}")
            return self._output(program, "CUBIN" if target.startswith("sm_") else "PTX"), log
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise NativeUnavailableError(f"{name} failed: {self._library.nvrtcGetErrorString(status).decode()}")


def _strings(values: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))


def _candidates() -> Iterator[str]:
    newest = (driver_version() or sys.maxsize) // 1000
    for major, folder in _WHEEL_FOLDERS.items():
        if major <= newest:  # A driver cannot load the code of a newer CUDA.
            name = system.HERE.nvrtc.format(major=major)
            yield from (str(path) for root in sys.path if root and (path := Path(root, folder, name)).is_file())
            yield name


@functools.cache
def find(architecture: int | None = None) -> Nvrtc:
    """The newest NVRTC, unless only an older one knows so old a GPU."""
    found = []
    for path in _candidates():
        try:
            found.append(Nvrtc(path))
        except (OSError, AttributeError):
            continue
        if architecture is None or architecture >= found[-1].architectures[0]:
            break
    if not found:
        raise NativeUnavailableError(
            "NVRTC, of CUDA 12 or 13 and no newer than the driver, was not found. `tensorflow[and-cuda]` and "
            "PyTorch's CUDA builds bring it, as does `pip install nvidia-cuda-nvrtc-cu12`."
        )
    return found[-1]


class _Image(Artifact):
    def __init__(self, source: str, compiler: Nvrtc, target: str) -> None:
        super().__init__(target, ".cuda", [source, compiler.version, target, *OPTIONS])
        self._compile = functools.partial(compiler.compile, source, target)

    def make(self, scratch: Path) -> bytes:
        return self._compile()[0]


@functools.cache
def image(program: Program, architecture: int) -> bytes:
    """What the driver loads, for a compute capability such as 90."""
    compiler = find(architecture)
    return _Image(kernel_source(program, "cuda"), compiler, compiler.target(architecture)).read()
