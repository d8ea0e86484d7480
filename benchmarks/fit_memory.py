"""Prints the memory of a lazy `fit` on the backend in KERAS_BACKEND, as a multiple of its table and slots.

The bare backend is the same `fit` with a table of one row. `--xla` is TensorFlow's `jit_compile=True`.
"""

import sys

import keras
import numpy as np
from memory import mebibytes, reset_peak
from workloads import TABLE_ROWS, TABLE_WIDTH, skewed_ids

import keras_optx as ox


def peak_of_fit(rows):
    table = keras.layers.Embedding(rows, TABLE_WIDTH, "ones")  # JAX frees a random initializer's copies late.
    model = keras.Sequential([keras.Input((16,), dtype="int32"), table, keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(ox.LazyAdam(), "mse", jit_compile=True if "--xla" in sys.argv else "auto")
    ids = np.concatenate([skewed_ids(seed, rows) for seed in range(24)]).reshape(-1, 16)
    reset_peak()
    model.fit(ids, np.ones(len(ids)), 1024, epochs=2, verbose=0)
    return mebibytes("VmHWM")


if __name__ == "__main__":
    bare, whole = peak_of_fit(1), peak_of_fit(TABLE_ROWS)
    print(f"{keras.config.backend()}: {(whole - bare) / (3 * 4 * TABLE_ROWS * TABLE_WIDTH / 2**20):.2f}")
