"""The task that the distributed examples share: guessing a digit from which of its pixels have which shade."""

import keras
import numpy as np
from sklearn.datasets import load_digits

import keras_optx as ox

ROWS, WIDTH, BATCH = 64 * 17, 16, 128  # A row for each shade of each pixel.


def data():
    """Training and test sets, in whole batches."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))[: 14 * BATCH]
    ids, labels = (17 * np.arange(64) + images.astype("int64"))[order], labels[order]
    return (ids[: 11 * BATCH], labels[: 11 * BATCH]), (ids[11 * BATCH :], labels[11 * BATCH :])


def compiled(table):
    layers = [keras.Input((64,), dtype="int64"), table, keras.layers.Flatten(), keras.layers.Dense(10)]
    model = keras.Sequential(layers)
    optimizer = ox.AdamW(0.01, groups=[ox.Group(table, lazy=True)], guards=[ox.guards.ClipNorm(1.0)])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def report(logits, labels):
    print(f"Test accuracy: {np.mean(np.argmax(logits, axis=1) == labels):.3f}", flush=True)
