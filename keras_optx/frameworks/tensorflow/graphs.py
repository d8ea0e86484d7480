"""Steps as TensorFlow functions of their own."""

import functools
import itertools
from typing import Any

import tensorflow as tf

from keras_optx.frameworks.tensorflow import internals
from keras_optx.interface.types import Rows, StepFunction, Tensor, padding_for

# By then, eager operations have cost about what tracing does.
EAGER_CALLS = 20


def under_xla(step: StepFunction) -> StepFunction:
    traced: list[Any] = []

    def run(gradients: list[Any], scalars: list[Tensor]) -> Any:
        if not traced:
            traced.append(_trace(step, gradients, scalars, jit_compile=True))
        flat = [part for g in gradients for part in (_padded(g) if isinstance(g, Rows) else (g,))]
        return internals.call_unchecked(traced[0], flat + scalars)

    return run


def traced_once_repeated(step: StepFunction, on_cpu: bool) -> StepFunction:
    """`step`, which becomes a graph once an eager loop has repeated it. That is faster than many small operations."""
    calls = itertools.count(1)
    traced: list[Any] = []
    executor = "SINGLE_THREADED_EXECUTOR" if on_cpu else ""  # Handing so little to other threads only adds waiting.

    def run(gradients: list[Any], scalars: list[Tensor]) -> Any:
        if not tf.executing_eagerly() or next(calls) <= EAGER_CALLS or internals.FOR_EAGER_SPEED.absence:
            return step(gradients, scalars)
        flat = [part for g in gradients for part in (_widened(g) if type(g) is Rows else (g,))]
        with internals.call_options(executor, _without_rewrites()):
            if not traced:
                traced.append(_trace(step, gradients, scalars, jit_compile=False))
            return internals.call_unchecked(traced[0], flat + scalars)

    return run


@functools.cache
def _without_rewrites() -> Any:
    """Rewritten arithmetic could round otherwise, and a run that has just resumed would then not repeat the bits."""
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def _trace(step: StepFunction, gradients: list[Any], scalars: list[Tensor], jit_compile: bool) -> Any:
    function = tf.function(step, jit_compile=jit_compile, autograph=False)
    return function.get_concrete_function(list(map(_signature, gradients)), list(map(_signature, scalars)))


def _signature(x: Tensor | Rows) -> Any:
    if isinstance(x, Rows):
        return Rows(tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, *x.values.shape[1:]], x.values.dtype))
    return tf.TensorSpec(x.shape, x.dtype)


def _widened(gradient: Rows) -> Rows:
    return Rows(tf.cast(gradient.indices, tf.int64), gradient.values)


def _padded(gradient: Rows) -> Rows:
    """Pads the gradient to a power of two, with rows that XLA drops."""
    (indices, values), count = _widened(gradient), gradient.indices.shape[0]
    if count is None:
        count = tf.size(indices)
        sizes = tf.constant([1 << bits for bits in range(31)])
        missing = tf.reduce_min(tf.where(sizes >= count, sizes, tf.int32.max)) - count
    elif (missing := padding_for(count)) == 0:
        return Rows(indices, values)
    other_axes = [[0, 0]] * (values.shape.rank - 1)
    return Rows(tf.pad(indices, [[0, missing]], constant_values=-1), tf.pad(values, [[0, missing], *other_axes]))
