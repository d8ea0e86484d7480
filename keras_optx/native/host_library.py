"""Finds or builds `tf_ops/hosts/host.cc`, which runs the kernels for every framework."""

import ctypes
import functools
from ctypes import c_char, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from keras_optx.native.cache import Library
from keras_optx.native.kernels import Registry
from keras_optx.native.toolchain import Compiler, find_compiler, read


class HostCall(ctypes.Structure):
    _fields_ = [
        ("kernel", c_void_p),
        *((name, c_int64) for name in ("visit", "mark_column", "first", "count")),
        *((name, c_void_p) for name in ("sizes", "columns", "gradients", "orders", "scalars", "is_vector", "norms")),
        ("error", c_char * 512),
    ]


class OpenMp(ctypes.Structure):
    _fields_ = [("parallel", c_void_p), ("fork_call", c_void_p)]


class HostLibrary(Library):
    """The host library, which a wheel from `tools/wheels.py` holds already built."""

    def __init__(self, compiler: Compiler) -> None:
        flags, announcement = ["-O2", *compiler.runtime_flags], "building the native library, once (a few seconds)."
        super().__init__("host", read("hosts/host.cc"), compiler, flags, [compiler.identity()], (), announcement)
        self.in_a_wheel = Path(__file__).with_name(f"libhost{compiler.target.library_suffix}")

    def cached(self) -> Path | None:
        return self.in_a_wheel if self.in_a_wheel.is_file() else super().cached()


def library() -> Library:
    return HostLibrary(find_compiler())


@functools.cache
def load() -> ctypes.CDLL:
    loaded: Any
    loaded, call = library().load(), ctypes.POINTER(HostCall)
    for function, arguments in (
        (loaded.optx_order_rows, [c_void_p, c_int64, c_int64, c_void_p]),
        (loaded.optx_run_on_cpu, [call, c_int, ctypes.POINTER(OpenMp)]),
        (loaded.optx_run_on_cuda, [call, c_void_p, c_int, c_void_p, c_int64]),
    ):
        function.argtypes, function.restype = arguments, c_int64
    return loaded


@functools.cache
def registry() -> Registry:
    return Registry(load())
