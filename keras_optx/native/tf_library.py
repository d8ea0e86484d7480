"""Builds and loads the TensorFlow ops, and hands them kernels."""

import atexit
import ctypes
import functools
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf

from keras_optx.ir.program import Program
from keras_optx.native.cache import Library
from keras_optx.native.kernels import add_cuda_image, kernel_address
from keras_optx.native.toolchain import SOURCES, NativeUnavailableError, find_compiler

_Resolver = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)
_loading = threading.Lock()


def library() -> Library:
    compiler = find_compiler()
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    located = [flag for flag in flags if flag.startswith(("-I", "-L"))]
    framework = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))
    build = [tf.version.VERSION, tf.version.GIT_VERSION, *(str(path.stat().st_size) for path in framework)]
    return Library(
        "tf_ops",
        (SOURCES / "hosts/tensorflow/ops.cc").read_text(),
        compiler,
        flags=["-O2", "-w", "-ldl", *(flag for flag in flags if flag not in located)],
        depends_on=[compiler.identity(), *build],
        located_flags=located,
        announcement="building the TensorFlow op library, once (under a minute).",
    )


class OpLibrary:
    def __init__(self, path: Path) -> None:
        try:
            self.ops: Any = tf.load_op_library(str(path))
            self._exports = ctypes.CDLL(str(path))
        except (tf.errors.OpError, OSError, RuntimeError) as error:
            raise NativeUnavailableError(
                f"The op library did not load: {error}. Check that CXX names a compiler that uses "
                "libstdc++, and that code may run from KERAS_OPTX_CACHE."
            ) from error
        self._exports.optx_add_kernel.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p]
        self._resolver = _Resolver(self._resolve)
        self._exports.optx_set_resolver(self._resolver)
        atexit.register(self._exports.optx_set_resolver, None)

    def add_kernel(self, program: Program, architectures: Iterable[int] = (), text: bytes | None = None) -> None:
        text = program.text.encode() if text is None else text
        self._exports.optx_add_kernel(text, len(text), kernel_address(program))
        for architecture in architectures:
            add_cuda_image(self._exports, program, architecture)

    def _resolve(
        self, text_address: int, size: int, architecture: int, error_address: int, error_capacity: int
    ) -> None:
        try:
            text = ctypes.string_at(text_address, size)
            self.add_kernel(Program.from_text(text), [architecture] if architecture else [], text)
        except BaseException as error:  # Nothing may unwind through C++.
            message = (str(error) or repr(error)).encode("ascii", "replace")[:error_capacity] + b"\0"
            ctypes.memmove(error_address, message, len(message))


@functools.cache
def _load() -> OpLibrary:
    return OpLibrary(library().build())


def load() -> OpLibrary:
    with _loading:
        return _load()
