"""Keras's files add LoRA's factors into their kernel, and load both as zeros."""

import keras
import numpy as np
import pytest
from helpers import apply, assert_same_bits, snapshot, updates_of

import keras_optx as ox

X = np.random.default_rng(0).integers(9, size=(8, 4))
Y = np.random.default_rng(1).normal(size=(8, 1)).astype("float32")


def with_lora(optimizer):
    layers = keras.layers
    tuned = [layers.Embedding(9, 3), layers.Conv1D(3, 2), layers.EinsumDense("abc,cd->abd", (3, 2)), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *tuned, layers.Flatten(), layers.Dense(1)])
    for layer in tuned:
        layer.enable_lora(2)
    model.compile(optimizer, "mse")
    return model


def fit(model, epochs=1, **arguments):
    model.fit(X, Y, batch_size=4, epochs=epochs, shuffle=False, verbose=0, **arguments)


def kernels_of(model):
    return [
        keras.ops.convert_to_numpy(getattr(x, "kernel", None) if i else x.embeddings)
        for i, x in enumerate(model.layers[:4])
    ]


def assert_all_moved(model, before):
    assert all(abs(now - then).max() > 1e-3 for now, then in zip(kernels_of(model), before, strict=True))


def updates_by_kind(model):
    """Those of the factors, and those of the other variables."""
    pairs = list(zip(model.trainable_variables, updates_of(model.optimizer), strict=True))
    return [{count for v, count in pairs if v.name.startswith("lora") is is_factor} for is_factor in (True, False)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model, path = with_lora(ox.Adam(0.05)), tmp_path_factory.mktemp("lora") / "model.keras"
    fit(model), model.save(path)
    return model, path


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.once)])
def test_a_loaded_model_learns_with_a_new_optimizer(compile, trained):
    source, path = trained
    model = keras.models.load_model(path, compile=compile)
    model.compile(ox.Adam(0.05), "mse")
    fit(model)
    assert_all_moved(model, kernels_of(source))


@pytest.mark.once
@pytest.mark.parametrize("way", ["load_model", "built", "initial_epoch"])
def test_a_resumed_run_has_the_same_outputs_and_new_state_for_the_factors_alone(way, trained):
    source, path = trained
    model = keras.models.load_model(path) if way == "load_model" else with_lora(ox.Adam(0.05))
    if way == "built":
        model.optimizer.build(model.trainable_variables)
    if way != "load_model":
        model.load_weights(path)
    assert_same_bits(kernels_of(model), kernels_of(source))
    fit(model, 2, initial_epoch=1)
    assert_all_moved(model, kernels_of(source))
    assert updates_by_kind(model) == [{2}, {4}]


@pytest.mark.only("jax", "torch")
def test_a_run_goes_on_learning_after_backup_and_restore(tmp_path):
    first, second = with_lora(ox.Adam(0.05)), with_lora(ox.Adam(0.05))
    for epochs, model in enumerate((first, second), 1):
        fit(model, epochs, callbacks=[keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)])
    assert_all_moved(second, kernels_of(first))
    assert updates_by_kind(second) == [{2}, {4}]


@pytest.mark.once
def test_a_loop_of_ones_own_gets_factors_that_can_learn(trained):
    model = keras.models.load_model(trained[1], compile=False)
    apply(ox.SGD(), [np.zeros(v.shape) for v in model.trainable_variables], model.trainable_variables)
    assert all(v.numpy().any() for v in model.weights if v.name.endswith("_a"))
    assert_same_bits(kernels_of(model), kernels_of(trained[0]))


@keras.saving.register_keras_serializable("tests")
class Forgetful(keras.Model):
    """Its config does not hold its layer's, so it loads without LoRA, as attention layers do."""

    def build(self, shape):
        self.dense = keras.layers.Dense(1, name="tuned")
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:.*afresh")
def test_factors_that_are_added_again_after_loading_do_not_get_the_old_ones_state(tmp_path):
    (model := Forgetful())(X)
    model.dense.enable_lora(2)
    model.compile(ox.Adam(0.05), "mse")
    fit(model), model.save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    model.dense.enable_lora(2)
    fit(model)
    assert updates_by_kind(model) == [{2}, {4}]


@pytest.mark.once
def test_a_model_without_an_optimizer_of_ours_loads_as_in_keras(trained):
    model = keras.models.load_model(trained[1], compile=False)
    assert not any(x.any() for x in snapshot(v for v in model.weights if v.name.startswith("lora")))
