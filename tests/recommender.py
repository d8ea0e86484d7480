"""One small model with a table, and one recipe with every feature, for all the ways of distributing it."""

import keras
import numpy as np

import keras_optx as ox

ROWS, WIDTH, BATCH = 23, 3, 8
TABLE = np.random.default_rng(1).normal(size=(ROWS, WIDTH)).astype("float32")
IDS = np.random.default_rng(2).integers(0, ROWS, (4 * BATCH, 2))
TARGETS = np.sin(IDS.sum(axis=1, keepdims=True)).astype("float32")


def optimizer(**arguments):
    return ox.AdamW(
        keras.optimizers.schedules.ExponentialDecay(0.05, 4, 0.5),
        groups=[ox.Group("table", lazy=True, beta_1=0.5)],
        guards=[ox.guards.SkipNonFinite(), ox.guards.ClipMoment(1.2, after=1, decay=0.9), ox.guards.ClipNorm(0.7)],
        **arguments,
    )


def model(embedding=keras.layers.Embedding, compiled_with=None, **arguments):
    table = embedding(ROWS, WIDTH, name="table", **arguments)
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(0), name="head")
    result = keras.Sequential([keras.Input((2,), dtype="int64"), table, keras.layers.Flatten(), head])
    table.set_weights([TABLE[shard :: len(table.weights)] for shard in range(len(table.weights))])
    result.compile(compiled_with or optimizer(gradient_accumulation_steps=2), "mse", jit_compile=False)
    return result


def fit(model, epochs=2, **arguments):
    return model.fit(IDS, TARGETS, batch_size=BATCH, epochs=epochs, shuffle=False, verbose=0, **arguments)


def weights(model):
    """With the table in one piece, whatever its shards."""
    *shards, kernel, bias = model.get_weights()
    table = np.zeros_like(TABLE)
    for shard, rows in enumerate(shards):
        table[shard :: len(shards)] = rows
    return [table, kernel, bias]
