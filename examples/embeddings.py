"""Stock Adam, our default and our lazy Adam on a text classifier whose weights are nearly all one table.

The model is fastText's: the mean of the embeddings of a line's hashed words and word pairs. The text is the
prose of scikit-learn's docstrings, and the task is to say which of its subpackages a line comes from.
"""

import argparse
import ast
import itertools
import re
import time
import zlib
from pathlib import Path

import keras
import numpy as np
import sklearn

import keras_optx as ox

TOPICS = ("cluster", "datasets", "decomposition", "ensemble", "linear_model", "metrics", "neighbors", "preprocessing")
FEATURES, BATCH_SIZE = 24, 128


def lines_of(topic):
    for path in sorted((Path(sklearn.__file__).parent / topic).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                for line in (ast.get_docstring(node) or "").splitlines():
                    if ">>>" not in line and len(words := re.findall("[a-z]+", line.lower())) >= 6:
                        yield tuple(words)


def load(rows):
    topic_of = {words: index for index, topic in enumerate(TOPICS) for words in lines_of(topic)}

    def features(words):
        grams = [*words, *map(" ".join, itertools.pairwise(words))]
        return np.resize([zlib.crc32(gram.encode()) % rows for gram in grams], FEATURES)

    order = np.random.default_rng(0).permutation(len(topic_of))
    x, y = np.array([features(words) for words in topic_of])[order], np.array(list(topic_of.values()))[order]
    split = len(x) * 4 // 5 // BATCH_SIZE * BATCH_SIZE
    return (x[:split], y[:split]), (x[split:], y[split:])


def train(optimizer, data, rows, epochs):
    """Returns the milliseconds of a step, and the held-out loss and accuracy after each epoch."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(rows, 32), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(len(TOPICS))]
    model = keras.Sequential([keras.Input((FEATURES,), dtype="int32"), *layers])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
    marks = []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: marks.append(time.perf_counter()))
    history = model.fit(*data[0], BATCH_SIZE, epochs, validation_data=data[1], verbose=0, callbacks=[clock]).history
    return 1e3 * np.median(np.diff(marks)), history["val_loss"], history["val_accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2**18)
    parser.add_argument("--epochs", type=int, default=8)
    arguments = parser.parse_args()
    data = load(arguments.rows)
    print(f"{len(data[0][0])} lines to train on, {len(data[1][0])} held out, {arguments.rows} rows")
    print(f"{'optimizer':24}{'ms a step':>10}{'best loss':>11}{'at epoch':>10}{'accuracy':>10}")
    optimizers = {
        "keras.optimizers.Adam": keras.optimizers.Adam(0.01),
        "keras_optx.Adam": ox.Adam(0.01),
        "keras_optx.LazyAdam": ox.LazyAdam(0.01),
    }
    for name, optimizer in optimizers.items():
        step, losses, accuracies = train(optimizer, data, arguments.rows, arguments.epochs)
        best = int(np.argmin(losses))
        print(f"{name:24}{step:10.2f}{losses[best]:11.3f}{best + 1:10}{accuracies[best]:10.3f}")


if __name__ == "__main__":
    main()
