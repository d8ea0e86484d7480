"""Builds and loads `tf_ops/hosts/plain_c.cc`: the passes, without TensorFlow."""

import ctypes
import functools
from ctypes import c_char, c_int, c_int64, c_void_p
from typing import Any

from keras_optx.native.cache import Library
from keras_optx.native.toolchain import SOURCES, find_compiler


class Call(ctypes.Structure):
    _fields_ = [
        ("kernel", c_void_p),
        *((name, c_int64) for name in ("visit", "mark_column", "first", "count")),
        *((name, c_void_p) for name in ("sizes", "columns", "gradients", "orders", "scalars", "is_vector", "norms")),
        ("error", c_char * 512),
    ]


def library() -> Library:
    compiler = find_compiler()
    source = (SOURCES / "hosts/plain_c.cc").read_text()
    announcement = "building the native library, once (a few seconds)."
    flags = ["-O2", "-pthread", "-ldl", *compiler.runtime_flags]
    return Library("host", source, compiler, flags, [compiler.identity()], (), announcement)


@functools.cache
def load() -> ctypes.CDLL:
    loaded: Any
    loaded, call = library().load(), ctypes.POINTER(Call)
    for function, arguments in (
        (loaded.optx_order_rows, [c_void_p, c_int64, c_int64, c_void_p]),
        (loaded.optx_run_on_cpu, [call, c_int, c_void_p]),
        (loaded.optx_run_on_cuda, [call, c_void_p, c_int, c_void_p, c_int64]),
    ):
        function.argtypes, function.restype = arguments, c_int64
    return loaded
