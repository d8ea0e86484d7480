"""Loads our TensorFlow ops: on its C++ interface where they can be built, and otherwise on its C interface."""

import ctypes
import functools
import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

from keras_optx.frameworks.tensorflow import internals
from keras_optx.interface import system
from keras_optx.native import host_library
from keras_optx.native.cache import Library
from keras_optx.native.kernels import Registry
from keras_optx.native.toolchain import NativeUnavailableError, find_compiler, read

_loading = threading.Lock()


class OpLibrary(NamedTuple):
    ops: Any
    kernels: Registry
    why_not_cpp: str | None = None  # Set if the ops are those on the C interface, which cannot use a GPU.


def cpp_library() -> Library:
    compiler = find_compiler()
    if compiler.is_from_a_wheel:
        raise NativeUnavailableError("They need g++ or clang++, since the compiler from a wheel cannot build them.")
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    located = [flag for flag in flags if flag.startswith(("-I", "-L"))]
    framework = sorted(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))
    build = [tf.version.VERSION, tf.version.GIT_VERSION, *(str(path.stat().st_size) for path in framework)]
    return Library(
        "tf_ops",
        read("hosts/tensorflow/ops.cc"),
        compiler,
        flags=["-O2", "-w", *compiler.runtime_flags, *(flag for flag in flags if flag not in located)],
        depends_on=[compiler.identity(), *build],
        located_flags=located,
        announcement="building the TensorFlow op library, once (under a minute).",
    )


def _load_cpp() -> OpLibrary:
    path = str(cpp_library().build())
    try:
        return OpLibrary(tf.load_op_library(path), Registry(ctypes.CDLL(path)))
    except (tf.errors.OpError, OSError, RuntimeError) as error:
        raise NativeUnavailableError(f"They did not load: {error}. CXX must name a compiler for libstdc++.") from error


def _load_c(why_not_cpp: str) -> OpLibrary:
    if internals.FOR_C_OPS.absence:
        raise NativeUnavailableError(internals.FOR_C_OPS.absence)
    find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(lambda name: internals.address_of(name.decode()))
    register = host_library.load().optx_register_tensorflow_ops
    register.restype = ctypes.c_char_p
    if missing := register(find):
        raise NativeUnavailableError(f"TensorFlow {tf.version.VERSION} offers no {missing.decode()}.")
    return OpLibrary(internals.wrappers_of("OptxOrderRows", "OptxPass"), host_library.registry(), why_not_cpp)


@functools.cache
def _load() -> OpLibrary:
    try:
        return _load_cpp()
    except NativeUnavailableError as error:
        return _load_c(str(error))


def _thread_count() -> int:
    """The number of threads that TensorFlow gives to one operation."""
    from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "").strip()
    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    return chosen or (from_environment.isdecimal() and int(from_environment)) or system.usable_cores()


def load() -> OpLibrary:
    with _loading:
        library = _load()
    if library.why_not_cpp:
        host_library.load().optx_set_tensorflow_threads(_thread_count())
    return library
