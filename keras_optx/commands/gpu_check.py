"""Takes a few native steps on the device that is named, and compares them with portable ones."""

import sys

import keras
import numpy as np

import keras_optx
from keras_optx.backends import backend
from keras_optx.native.gpu_verdict import NO_VERDICT

_SHAPES = [(5003,), (), (300, 5), (40, 70)]  # The last two are tables.


def _train(mode: str) -> tuple[list[np.ndarray], str | None]:
    keras_optx.set_lowering(mode)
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


def main(device: str) -> None:
    try:
        with keras.device(device):
            expected, _ = _train("portable")
    except Exception as error:
        print(repr(error), file=sys.stderr)
        sys.exit(NO_VERDICT)
    with keras.device(device):
        actual, lowering = _train("native")
    if lowering != "native-cuda":
        print(f"The step ran as {lowering}.", file=sys.stderr)
        sys.exit(NO_VERDICT)
    for native, portable in zip(actual, expected, strict=True):
        np.testing.assert_allclose(native, portable, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    main(*sys.argv[1:])
