"""Takes a few steps with each kind of kernel, and compares them with portable ones: `first_use DEVICE LOWERING`."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_optx
from keras_optx import lowering
from keras_optx.backends import backend
from keras_optx.engine.exclusive import in_a_new_thread
from keras_optx.native.verdict import MISMATCH, STARTED

_SHAPES = [(5003,), (), (300, 8), (40, 70)]  # The last two are tables.


class _Case(NamedTuple):
    optimizer: str
    arguments: dict[str, Any]
    of_lazy_table: dict[str, Any]
    dtypes: list[str]
    tolerance: float  # As a share of the distance that a variable moves. A few narrow numbers may round the other way.


class _Run(NamedTuple):
    train: Callable[[], tuple[list[np.ndarray], str | None]]  # It gives the weights, from 0, and the lowering.
    tolerance: float


def _cases() -> list[_Case]:
    widest = backend.scalar_dtype  # It is float64 where the backend has that.
    clipped = {"weight_decay": 0.1, "global_clipnorm": 1.0}
    return [
        _Case("Adagrad", clipped, {"rowwise": True}, ["float32"] * 4, 1e-3),
        _Case("Adam", {"slot_dtype": "bfloat16"}, {}, ["float16", "float16", "bfloat16", "float32"], 0.02),
        _Case("Adam", {"slot_dtype": "8bit"}, {}, ["float32"] * 4, 0.02),
        _Case("SGD", {"clipnorm": 1.0}, {}, [widest] * 4, 1e-3),
    ]


def _movements(case: _Case) -> tuple[list[np.ndarray], str | None]:
    random = np.random.default_rng(0)

    def normal(shape: tuple[int, ...], dtype: str) -> Any:
        return backend.constant(random.normal(size=shape), dtype)

    def gradient(variable: keras.Variable) -> Any:
        shape = tuple(variable.shape)
        if len(shape) < 2:
            return normal(shape, variable.dtype)
        indices = backend.constant(random.zipf(1.5, 200) % shape[0], "int64")
        return backend.rows.as_gradient(indices, normal((200, shape[1]), variable.dtype), shape)

    variables = [keras.Variable("zeros", shape, dtype) for shape, dtype in zip(_SHAPES, case.dtypes, strict=True)]
    lazy = keras_optx.Group(variables[-1:], lazy=True, **case.of_lazy_table)
    optimizer = getattr(keras_optx, case.optimizer)(0.1, groups=[lazy], **case.arguments)
    for _ in range(3):
        optimizer.apply(list(map(gradient, variables)), variables)
    return [backend.to_numpy(variable).astype("float64") for variable in variables], optimizer.lowering


def _inside_tensorflows_xla() -> tuple[list[np.ndarray], str | None]:
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    model.compile(keras_optx.SGD(0.1), "mse", jit_compile=True)
    model.train_on_batch(np.eye(3), np.ones((3, 2)))
    return model.get_weights(), model.optimizer.lowering


def _runs() -> dict[str, _Run]:
    return {
        f"{case.optimizer} with {case.arguments}": _Run(functools.partial(_movements, case), case.tolerance)
        for case in _cases()
    }


def _difference(runs: Mapping[str, _Run], device: str, name: str, announce: Callable[[], None]) -> str | None:
    with keras.device(device):
        with lowering.using("portable"):
            expected = {title: run.train()[0] for title, run in runs.items()}
        announce()
        for title, run in runs.items():
            with lowering.using("native"):
                actual, ran_as = run.train()
            if ran_as != name:
                raise RuntimeError(f"The step ran as {ran_as}.")
            for native, portable in zip(actual, expected[title], strict=True):
                if not (difference := np.linalg.norm(native - portable)) <= run.tolerance * np.linalg.norm(portable):
                    return f"under {title}, a variable of shape {native.shape} is off by {difference:.3g}."
    return None


def compare(device: str, name: str) -> str | None:
    """Says how the steps of the native lowering of that `name` differ, if they do.

    The user's first step calls this, perhaps within a trace or under a strategy, which the check must stay out of.
    """
    return in_a_new_thread(lambda: _difference(_runs(), device, name, lambda: None))


def main(device: str, name: str) -> None:
    runs = _runs()
    if backend.name == "tensorflow" and name == "native-cpu":
        from keras_optx.frameworks.tensorflow import xla

        if xla.has_custom_calls():
            runs["SGD with jit_compile"] = _Run(_inside_tensorflows_xla, 1e-3)
    if difference := _difference(runs, device, name, lambda: print(STARTED, flush=True)):
        print(difference, file=sys.stderr)
        sys.exit(MISMATCH)


if __name__ == "__main__":
    main(*sys.argv[1:])
