"""The time of a batch in `fit`, with Keras's `AdamW` and with ours: `KERAS_BACKEND=mlx python benchmarks/on_mlx.py`."""

import time

import keras
import numpy as np

import keras_optx as ox

BATCHES, BATCH_SIZE, REPEATS = 50, 32, 7
X = np.random.default_rng(0).normal(size=(BATCHES * BATCH_SIZE, 32)).astype("float32")


def compiled(library, depth, width):
    hidden = [keras.layers.Dense(width, "relu") for _ in range(depth)]
    model = keras.Sequential([keras.Input(X.shape[1:]), *hidden, keras.layers.Dense(1)])
    model.compile(library.AdamW(), "mse")
    return model


def milliseconds(model):
    start = time.perf_counter()
    model.fit(X, X[:, :1], batch_size=BATCH_SIZE, shuffle=False, verbose=0)
    return 1000 * (time.perf_counter() - start) / BATCHES


def main():
    print("| Hidden layers | Keras, ms | Ours, ms |\n|---|--:|--:|")
    for depth, width in ((3, 64), (20, 64), (4, 512)):
        models = [compiled(library, depth, width) for library in (keras.optimizers, ox)]
        stock, ours = np.min([list(map(milliseconds, models)) for _ in range(REPEATS)], axis=0)
        print(f"| {depth} of {width} units | {stock:.2f} | {ours:.2f} |")


if __name__ == "__main__":
    main()
