"""Eigenvectors and QR under `jit_compile=True` on a CPU, where XLA's own take tens of times as long as TensorFlow's."""

import functools
import warnings
from collections.abc import Sequence

import tensorflow as tf

from keras_optx import lowering
from keras_optx.frameworks.tensorflow import xla
from keras_optx.interface import Tensor, backend
from keras_optx.native.cache import Library
from keras_optx.native.toolchain import Compiler, NativeUnavailableError, find_compiler, read

_TARGET = "keras_optx_decompose"
_SLOW_IN_XLA = 256


def natively(x: Tensor, with_values: bool) -> Sequence[Tensor] | None:
    """The eigenvalues and their vectors, or else the Q of QR; or `None` where XLA has to do it."""
    if obstacle := _obstacle():
        if x.shape[-1] >= _SLOW_IN_XLA:
            warnings.warn(
                f"This optimizer's decompositions run in XLA, since {obstacle}. They can take seconds for a large "
                "matrix. Use `jit_compile=False`, or a lower `max_precondition_dim`.",
                stacklevel=1,
            )
        return None
    results = [tf.TensorSpec(x.shape[:-1], x.dtype), x] if with_values else [x]
    return xla.custom_call(_TARGET, "CPU", [x], results)


def _obstacle() -> str | None:
    mode, obstacle, _ = lowering.situation()
    if not backend.is_cpu_only():
        return "the step is compiled for a GPU"
    return "the mode is `portable`" if mode == "portable" else obstacle or _failure()


@functools.cache
def _failure() -> str | None:
    try:
        compiler = find_compiler()
        xla.register(_TARGET, "Host", library(compiler, compiler.flags_for_this_cpu).load().optx_decompose)
    except NativeUnavailableError as error:
        return f"ours could not be built ({error})"
    return None


def library(compiler: Compiler, cpu: Sequence[str]) -> Library:
    return Library(
        "decompositions",
        read("hosts/tensorflow/decompositions.cc"),
        compiler,
        flags=["-O2", "-w", *cpu, *compiler.runtime_flags],
        depends_on=[compiler.identity(*cpu), tf.__version__, tf.version.GIT_VERSION],
        located_flags=[f"-I{tf.sysconfig.get_include()}"],
        announcement="building the decompositions for XLA, once (under a minute).",
    )
