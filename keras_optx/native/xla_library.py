"""Builds `tf_ops/hosts/xla_adapter.cc`. JAX and TensorFlow each ship their own version of XLA's interface."""

import ctypes
from pathlib import Path

from keras_optx.native import host_library
from keras_optx.native.cache import Library
from keras_optx.native.toolchain import Compiler, find_compiler, read

TARGET = "keras_optx_pass"
INTERFACE = "xla/ffi/api/c_api.h"


def library(include: str, compiler: Compiler) -> Library:
    depends_on = [compiler.identity(), read(Path(include, INTERFACE))]
    flags = ["-O2", "-w", *compiler.bare_flags]
    return Library("xla", read("hosts/xla_adapter.cc"), compiler, flags, depends_on, [f"-I{include}"])


def load(include: str) -> ctypes.CDLL:
    """Loads the adapter, and connects it to the kernels in the host library's registry."""
    adapter = library(include, find_compiler()).load()
    adapter.optx_connect(host_library.load().optx_run_xla_call)
    return adapter
