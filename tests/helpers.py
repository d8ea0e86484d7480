import contextlib
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
import pytest

from keras_optx.interface import backend, system
from keras_optx.lowering import Job
from keras_optx.native import toolchain
from keras_optx.step import phase

BACKEND = keras.config.backend()
_probe = keras.Variable(0.0).value
ON_GPU = any(word in str(getattr(_probe, "device", "")).lower() for word in ("gpu", "cuda"))
ON_EMULATOR = "KERAS_OPTX_TEST_ON_EMULATOR" in os.environ  # For the rehearsal of on_gpu.py.
ON_CUDA = ON_GPU or ON_EMULATOR
NATIVE = "native-cuda" if ON_CUDA else "native-cpu"
LOWERINGS = {
    "tensorflow": {"native": NATIVE, "portable": "xla"},
    "jax": {"native": NATIVE, "portable": "xla"},
    "torch": {"native": NATIVE, "portable": "plain"},
}.get(BACKEND, {"portable": "plain"})
# One for each backend, which is enough where the lowering is not what is tested.
OWN_LOWERING = ["native" if BACKEND in ("tensorflow", "jax") or ON_CUDA else "portable"]
KERAS_VERSION = tuple(map(int, keras.__version__.split(".")[:2]))
ON_WINDOWS = sys.platform == "win32"
WITH_ZIG = toolchain.find_compiler().is_from_a_wheel
HAS_XLA_CALLS = BACKEND != "tensorflow" or (sys.platform == "linux" and sys.modules[BACKEND].__version__[:4] != "2.19")
needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="The frameworks survive a fork only on Linux.")
with_cxx = pytest.mark.skipif(system.HERE.brings_compiler, reason="This system takes no compiler from CXX.")
needs_xla_calls = pytest.mark.skipif(not HAS_XLA_CALLS, reason="This TensorFlow's XLA takes no custom calls.")
needs_processes = pytest.mark.skipif(
    ON_GPU or KERAS_VERSION < (3, 16) or sys.platform != "linux", reason="It needs Keras 3.16, on a CPU of Linux."
)
TESTS = Path(__file__).parent
ROOT = TESTS.parent


class Sparse(NamedTuple):
    indices: np.ndarray
    values: np.ndarray

    def dense(self, shape):
        total = np.zeros(shape)
        np.add.at(total, np.asarray(self.indices, int), self.values)
        return total


def has_twin(name):
    """An older Keras lacks some classes, and has another Muon."""
    return hasattr(keras.optimizers, name) and (name != "Muon" or KERAS_VERSION >= (3, 15))


def variable(value, dtype="float32", name=None):
    return keras.Variable(np.asarray(value, dtype), dtype=dtype, name=name)


def tensor(gradient, like):
    """A NumPy gradient as the backend's autodiff would give it."""
    if gradient is None:
        return None
    if not isinstance(gradient, Sparse):
        return keras.ops.convert_to_tensor(np.asarray(gradient, like.dtype), like.dtype)
    shape, indices = tuple(like.shape), np.asarray(gradient.indices)
    values = tensor(np.reshape(gradient.values, (len(indices), *shape[1:])), like)
    return backend.rows.as_gradient(backend.constant(indices, "int64"), values, shape)


def apply(optimizer, gradients, variables):
    optimizer.apply([tensor(g, v) for g, v in zip(gradients, variables, strict=True)], variables)


def snapshot(variables):
    return [np.array(v.numpy()) for v in variables]


def assert_same_bits(actual, expected):
    assert len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_close(variables, expected, float32=2e-5, float64=1e-10):
    for v, wanted in zip(variables, expected, strict=True):
        tolerance = float32 if v.dtype == "float32" else float64
        np.testing.assert_allclose(v.numpy(), wanted, rtol=tolerance, atol=tolerance, err_msg=v.path)


@contextlib.contextmanager
def with_float64():
    if BACKEND == "jax":
        from keras_optx.frameworks.jax import internals

        with internals.with_float64():
            yield
    else:
        yield


@contextlib.contextmanager
def policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")


@contextlib.contextmanager
def no_warning(match):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=f".*{match}")
        yield


def small_model(seed=0):
    """Its first two layers have the same shapes, so that state which goes to the wrong one is not refused."""

    def dense(units, name, index):
        start = keras.initializers.GlorotUniform(seed + index)
        return keras.layers.Dense(units, "tanh" if units > 1 else None, kernel_initializer=start, name=name)

    return keras.Sequential([keras.Input((4,)), dense(4, "low", 1), dense(4, "middle", 2), dense(1, "head", 3)])


def small_data(count=24):
    x = np.random.default_rng(0).normal(size=(count, 4)).astype("float32")
    return x, np.sin(x.sum(axis=1, keepdims=True))


def fit(model, epochs=1, **arguments):
    return model.fit(*small_data(), batch_size=8, epochs=epochs, shuffle=False, verbose=0, **arguments)


@contextlib.contextmanager
def recorded_jobs():
    """Yields a list, which gets each pass that is planned meanwhile."""
    jobs = []
    with mock.patch.object(phase, "Job", lambda *arguments: jobs.append(Job(*arguments)) or jobs[-1]):
        yield jobs


def inner_of(optimizer):
    return getattr(optimizer, "inner_optimizer", optimizer)


def slots_of(optimizer, position=0):
    return optimizer.state_dict()["variables"][position]["slots"]


def updates_of(optimizer):
    return [record["counts"]["updates"] for record in inner_of(optimizer).state_dict()["variables"]]


def summary_of(optimizer):
    lines = []
    optimizer.summary(200, lines.append)
    return lines[0]
