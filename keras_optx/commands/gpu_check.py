"""Takes a few native steps on the device that is named, and compares them with portable ones."""

import sys
from collections.abc import Callable

import keras
import numpy as np

import keras_optx
from keras_optx import lowering
from keras_optx.backends import backend
from keras_optx.native.gpu_verdict import MISMATCH, STARTED

_SHAPES = [(5003,), (), (300, 5), (40, 70)]  # The last two are tables.


def _train() -> tuple[list[np.ndarray], str | None]:
    random = np.random.default_rng(0)

    def normal(shape: tuple[int, ...]) -> np.ndarray:
        return random.normal(size=shape).astype("float32")

    variables = [keras.Variable(normal(shape)) for shape in _SHAPES]
    lazy = keras_optx.Group(variables[-1:], lazy=True, rowwise=True)
    optimizer = keras_optx.Adagrad(0.1, weight_decay=0.1, global_clipnorm=1.0, groups=[lazy])
    for _ in range(3):
        gradients = [backend.constant(normal(shape), "float32") for shape in _SHAPES[:2]]
        for shape in _SHAPES[2:]:
            indices = backend.constant(random.zipf(1.5, 200) % shape[0], "int64")
            gradients.append(backend.sparse(indices, backend.constant(normal((200, shape[1])), "float32"), shape))
        optimizer.apply(gradients, variables)
    return [backend.to_numpy(variable) for variable in variables], optimizer.lowering


def compare(device: str, announce: Callable[[], None] = lambda: None) -> str | None:
    """Says how the native steps differ, if they do."""
    with backend.eagerly(), keras.device(device):
        with lowering.using("portable"):
            expected, _ = _train()
        announce()
        with lowering.using("native"):
            actual, name = _train()
    if name != "native-cuda":
        raise RuntimeError(f"The step ran as {name}.")
    for native, portable in zip(actual, expected, strict=True):
        if not np.allclose(native, portable, rtol=1e-4, atol=1e-5):
            return f"a variable of shape {native.shape} is off by {np.max(abs(native - portable)):.3g}."
    return None


def main(device: str) -> None:
    if difference := compare(device, lambda: print(STARTED, flush=True)):
        print(difference, file=sys.stderr)
        sys.exit(MISMATCH)


if __name__ == "__main__":
    main(*sys.argv[1:])
