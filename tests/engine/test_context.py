"""An optimizer knows its model and its `fit` from our wrappers alone, whoever calls it and in whichever thread."""

import concurrent.futures
import importlib
import weakref

import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, assert_same_bits, fit, small_data, small_model, snapshot, updates_of

import keras_optx as ox
from keras_optx.base.optimizer import parts_of


def _compiled(optimizer):
    (model := small_model()).compile(optimizer, "mse")
    return model


@pytest.mark.once
def test_a_gradient_that_the_caller_deletes_after_the_first_step_is_freed():
    class Trainer:
        def is_freed(self):
            gradient = keras.ops.ones(3)
            reference = weakref.ref(gradient)
            ox.SGD().apply([gradient], [keras.Variable(np.zeros(3, "float32"))])
            del gradient
            return reference() is None

    assert Trainer().is_freed()


@pytest.mark.only("torch")
def test_a_train_step_gets_sparse_gradients_whatever_its_function_is_called():
    def my_step(model, data):
        model.zero_grad()
        keras.ops.sum(model(data)).backward()
        model.optimizer.apply([w.value.grad for w in model.weights], model.weights)
        return {}

    class Own(keras.Sequential):
        train_step = my_step

    model = Own([keras.Input((), dtype="int32"), keras.layers.Embedding(2, 1, "zeros")])
    model.compile(ox.LazyAdam(0.05))
    model.fit(np.array([0, 1]), batch_size=1, shuffle=False, verbose=0)
    # Adam's first step is the learning rate. A dense second step would move the first row on by its momentum.
    np.testing.assert_allclose(model.get_weights()[0][0], -0.05, 1e-4)


@pytest.mark.once
@pytest.mark.parametrize("library", [ox, keras.optimizers], ids=["ours", "stock"])
@pytest.mark.parametrize("activity", ["sweep", "checkpoint"])
@pytest.mark.filterwarnings("ignore:The suggestion is doubtful")
def test_another_thread_trains_its_own_model_meanwhile(activity, library, tmp_path):
    fit(alone := _compiled(library.SGD(0.1)))
    other, histories = _compiled(library.SGD(0.1)), []

    class Meanwhile(keras.Sequential):
        def train_step(self, data):
            if not histories:
                with concurrent.futures.ThreadPoolExecutor(1) as pool:
                    histories.append(pool.submit(fit, other).result(timeout=120))
            return super().train_step(data)

    model = Meanwhile([keras.Input((4,)), small_model()])
    model.compile(ox.SGD(0.1), "mse")
    if activity == "sweep":
        assert len(ox.find_learning_rate(model, *small_data(), end=0.1, steps=8, verbose=0).rates) == 8
    else:
        fit(model, callbacks=[ox.callbacks.Checkpoint(tmp_path)])
        assert_close(model.weights, snapshot(alone.weights))
    assert_same_bits(snapshot(other.weights), snapshot(alone.weights))


@pytest.mark.once
def test_reloading_the_package_wraps_nothing_again(tmp_path):
    wrapped = keras.Model.fit
    importlib.reload(ox)
    assert keras.Model.fit is wrapped
    assert fit(_compiled(ox.SGD()), 2, callbacks=[ox.callbacks.Checkpoint(tmp_path)]).epoch == [0, 1]


@pytest.mark.parametrize(("arguments", "steps"), [({}, 3), ({"steps_per_epoch": 1}, 1)])
def test_an_optimizer_knows_its_fit_when_it_is_built_and_until_that_ends(arguments, steps):
    seen = []

    class Watching(ox.SGD):
        def build(self, variables):
            running = parts_of(self).engine.link.fit
            seen.append((running.model, running.steps_from(running.initial_epoch)))
            super().build(variables)

    fit(model := _compiled(Watching()), 3, initial_epoch=1, **arguments)
    assert seen == [(model, 2 * steps)]
    assert parts_of(model.optimizer).engine.link.fit is None


@pytest.mark.parametrize("method", ["fit", "train_on_batch", *(["evaluate"] if BACKEND != "tensorflow" else [])])
def test_an_optimizer_of_two_models_is_built_for_the_one_that_is_used(method):
    first, second = small_model(), keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    first.get_layer("low").trainable = False
    optimizer = ox.SGD(groups=[ox.Group("low", lr_multiplier=0.5)])  # Only the first model shows that it matches.
    first.compile(optimizer, "mse"), second.compile(optimizer, "mse")
    getattr(first, method)(*small_data())
    assert len(optimizer.state_dict()["variables"]) == 4


@pytest.mark.parametrize("trainable", [False, True], ids=["frozen", "unfrozen"])
def test_fit_follows_a_layer_that_a_callback_changes_within_an_epoch(trainable):
    class Changing(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch == 1:
                self.model.layers[0].trainable = trainable

    model = _compiled(ox.SGD(0.1, 0.9))
    model.layers[0].trainable = not trainable
    fit(model, callbacks=[Changing()])
    model.layers[0].trainable = True
    model.optimizer.build(model.trainable_variables)
    assert sorted(updates_of(model.optimizer)) == [2 if trainable else 1] * 2 + [3] * 4
