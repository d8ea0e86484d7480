"""Builds `tf_ops/hosts/xla.cc`. JAX and TensorFlow each ship their own version of XLA's interface."""

from pathlib import Path

from keras_optx.native.cache import Library
from keras_optx.native.toolchain import SOURCES, find_compiler

TARGET = "keras_optx_pass"
INTERFACE = "xla/ffi/api"


def library(include: str) -> Library:
    compiler = find_compiler()
    interface = [path.read_text() for path in sorted(Path(include, INTERFACE).glob("*.h"))]
    return Library(
        "xla",
        (SOURCES / "hosts/xla.cc").read_text(),
        compiler,
        flags=["-O2", "-w", "-pthread", "-ldl", *compiler.runtime_flags],
        depends_on=[compiler.identity(), *interface],
        located_flags=[f"-I{include}"],
        announcement="building the native library for XLA, once (a few seconds).",
    )
