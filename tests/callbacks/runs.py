"""Models that are hard to resume, for tests that stop them. Processes of their own import it too."""

import time

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_same_bits, small_data, small_model
from keras import layers

import keras_optx as ox
from keras_optx.callbacks import Checkpoint


def dropping(optimizer=None, seed=0, **compiled):
    """With dropout, batch normalization, and LoRA on a quantized layer."""
    keras.utils.set_random_seed(seed)
    stack = [
        layers.Dense(6),
        layers.BatchNormalization(),
        layers.Dropout(0.3),
        layers.Dense(8, "tanh"),
        layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack])
    if model.dtype_policy.name == "float32":
        stack[3].quantize("int8")
    stack[3].enable_lora(2)
    optimizer = optimizer or ox.AdamW(ox.schedules.Warmup(0.05, 2), slot_dtype="8bit", use_ema=True)
    model.compile(optimizer, "mse", metrics=["mae"], **compiled)
    return model


class Adversaries(keras.Model):
    """Two parts, each with an optimizer that Keras does not know of."""

    def __init__(self, seed=0, second=ox):
        super().__init__()
        keras.utils.set_random_seed(seed)
        self.maker = keras.Sequential([keras.Input((4,)), layers.Dense(3, name="made")], name="maker")
        self.judge = keras.Sequential([keras.Input((3,)), layers.Dense(1, name="judged")], name="judge")
        self.of_maker, self.of_judge = ox.Adam(0.05, use_ema=True, ema_momentum=0.5), second.Adam(0.02)
        self.built = True
        self.compile()

    def call(self, x):
        return self.judge(self.maker(x))

    def train_step(self, data):
        from keras_optx.interface import backend

        for part, optimizer in ((self.maker, self.of_maker), (self.judge, self.of_judge)):
            loss_fn = lambda: keras.ops.mean((self(data[0]) - data[1]) ** 2)  # noqa: E731
            loss, gradients, variables = backend.gradients.differentiate(loss_fn, part.trainable_variables, lambda x: x)
            optimizer.apply(gradients, variables)
        return {"loss": loss}


class Crash(Exception):
    pass


def crash_after(batches):
    """As the next one begins."""
    begun = []

    def count(batch, logs):
        begun.append(batch)
        if len(begun) > batches:
            raise Crash

    return keras.callbacks.LambdaCallback(on_train_batch_begin=count)


def train(model, callbacks, epochs=3, **arguments):
    arguments = arguments or dict(zip("xy", small_data(), strict=True), batch_size=6, validation_data=small_data(6))
    return model.fit(epochs=epochs, verbose=0, callbacks=callbacks, **arguments)


def bits(model, *more_optimizers):
    owners = model, model.optimizer, *more_optimizers
    return [np.array(v.numpy()) for owner in owners if owner.built for v in owner.variables]


def files(folder):
    return sorted(path.name for path in folder.glob("*.zip"))


def assert_resumes(folder, make, crashes, callbacks=lambda model: [], data=dict, every=1, bits=bits):
    """Each start has other first weights and seeds, which the checkpoint has to replace."""

    def start(seed):
        keras.utils.set_random_seed(seed)  # An older Keras shuffles with the global generators.
        return make(seed)

    straight = start(0)
    expected = train(straight, callbacks(straight), **data()).history
    for seed, batches in enumerate(crashes):
        with pytest.raises(Crash):
            model = start(seed)
            train(model, [Checkpoint(folder, every), *callbacks(model), crash_after(batches)], **data())
    model = start(9)
    history = train(model, [Checkpoint(folder, every), *callbacks(model)], **data()).history
    assert_same_bits(bits(model), bits(straight))
    np.testing.assert_equal(history, expected)
    return model


def plain(seed, **compiled):
    keras.utils.set_random_seed(seed)
    model = small_model(seed)
    model.compile(ox.SGD(0.05, 0.9), "mse", **compiled)
    return model


def shuffled_source():
    """The backend's own kind of data, in another order each epoch."""
    x, y = small_data()
    if BACKEND == "tensorflow":
        import tensorflow as tf

        tf.random.set_seed(0)
        return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(24, seed=1).batch(6)
    if BACKEND == "torch":
        import torch

        return torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 6, shuffle=True)
    return Shuffling(np.random.default_rng(0))


class Shuffling(keras.utils.PyDataset):
    num_batches = 4

    def __init__(self, random):
        super().__init__()
        self.order, self.random = np.arange(24), random

    def __getitem__(self, index):
        return tuple(part[self.order[6 * index :][:6]] for part in small_data())

    def on_epoch_end(self):
        self.order = self.random.permutation(self.order)


def endless_source():
    x, y = small_data()
    random = np.random.default_rng(0)
    while True:
        yield x[rows := random.integers(24, size=6)], y[rows]


def noisy_source():
    """With the global generator, as augmentation often is. TensorFlow reads ahead on a thread, and so gets no noise."""
    x, y = small_data(6)
    while True:
        yield x + (np.random.normal(size=x.shape).astype("float32") if BACKEND != "tensorflow" else 0), y


def source_of_global_order():
    """Arguments of `fit`, for four batches that the global generators shuffle. Before 3.16, they shuffle arrays."""
    return {"x": shuffled_source()} if BACKEND == "torch" else dict(zip("xy", small_data(), strict=True), batch_size=6)


class Slow(keras.utils.PyDataset):
    """Its workers are always busy."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(0.3)
        return small_data(6)
