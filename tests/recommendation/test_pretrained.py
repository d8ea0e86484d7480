"""`recommended(pretrained=...)` measures the model, and leaves no trace of that."""

import re
import signal

import keras
import numpy as np
import pytest
from forks import on_two_processes
from helpers import KERAS_VERSION, assert_same_bits, fit, inner_of, needs_processes, policy, small_data, small_model
from keras import layers

import keras_optx as ox
from keras_optx.recommendation.probe import Probe

pytestmark = pytest.mark.filterwarnings("error::UserWarning:keras_optx")
X, Y = small_data(64)


def rate_of(model, variable):
    return float(re.search(r"rate of (\S+)\. ", inner_of(model.optimizer).describe_rule(variable))[1])


def is_pretrained(model, variable):
    return "pretrained" in inner_of(model.optimizer).describe_rule(variable)


def _transfer(*after, size=0.01, **mode):
    """A backbone of one small linear map, which is so sensitive that its rate is far below the highest."""
    keras.utils.set_random_seed(0)
    first = layers.Dense(6, use_bias=False, kernel_initializer=keras.initializers.RandomNormal(0, size, seed=1))
    backbone, inputs = keras.Sequential([keras.Input((4,)), first, *after]), keras.Input((4,))
    return keras.Model(inputs, layers.Dense(1)(backbone(inputs, **mode))), backbone


def _expected_rate(model, x, y):
    """For a linear backbone, the features' change is known in closed form."""
    kernel, head, bias = model.get_weights()
    features = x @ kernel
    gradient = x.T @ ((features @ head + bias - y) @ head.T)
    return 0.8 * np.linalg.norm(features - features.mean(0)) / np.linalg.norm(x @ np.sign(gradient))


@pytest.mark.parametrize("way", ["fit", "train_on_batch", "Unfreeze", "compile", "unfrozen by hand"])
@pytest.mark.sampled(3)
def test_the_rate_follows_from_how_far_the_features_move(way):
    (model, backbone), expected = _transfer(size=0.002), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: expected.append(_expected_rate(note.model, X[:8], Y[:8]))
    )
    backbone.trainable = way in ("fit", "train_on_batch")
    model.compile(ox.recommended(pretrained=backbone), "mse")
    if way == "train_on_batch":
        expected.append(_expected_rate(model, X[:8], Y[:8]))
        model.train_on_batch(X[:8], Y[:8])
    elif way == "Unfreeze":
        model.fit(X, Y, 8, 2, 0, [note, ox.callbacks.Unfreeze(backbone, 1)], shuffle=False)
    else:
        if not backbone.trainable:
            model.fit(X, Y, 8, 1, 0, shuffle=False)
            backbone.trainable = True
        if way == "compile":
            model.compile(model.optimizer, "mse")
        model.fit(X, Y, 8, 1, 0, [note], shuffle=False)
    assert rate_of(model, backbone.weights[0]) == pytest.approx(expected[-1], rel=0.06)


@pytest.mark.exhaustive("jax", "tensorflow")
def test_a_new_layers_rate_follows_from_the_size_of_its_inputs():
    model, backbone = _transfer(size=100.0)
    backbone.trainable = False
    model.compile(ox.recommended(pretrained=backbone), "mse")
    fit(model)
    summed = np.abs(small_data()[0][:8] @ backbone.get_weights()[0]).sum(1).mean()
    assert rate_of(model, model.layers[-1].kernel) == pytest.approx(1.25 / summed, rel=0.06)


@pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="An older Keras overrules `training=False`.")
@pytest.mark.parametrize(("mode", "on_batch"), [({}, True), ({"training": False}, False)])
@pytest.mark.sampled(2)
def test_batch_normalization_counts_only_where_it_runs_on_the_batch(mode, on_batch):
    model, backbone = _transfer(layers.BatchNormalization(), **mode)
    model.compile(ox.recommended(pretrained=backbone), "mse")
    fit(model)
    assert ("Batch normalization runs" in model.optimizer.describe_rule(backbone.weights[0])) == on_batch


def _assert_no_trace(make, data):
    """A run that measures takes the steps of one that is given the rate."""

    def trained(**arguments):
        model, backbone = make()
        model.compile(ox.recommended(pretrained=backbone, **arguments), "mse")
        return model, backbone, model.fit(**data(), epochs=2, verbose=0).history["loss"]

    model, backbone, losses = trained()
    other, _, expected = trained(learning_rate=rate_of(model, backbone.trainable_weights[0]))
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    for ours, theirs in zip(model.variables, other.variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-3, atol=1e-5)


@pytest.mark.exhaustive("jax", "tensorflow")
def test_measuring_leaves_no_trace_in_weights_statistics_seeds_or_data():
    def data():
        draws = np.random.default_rng(0)
        rows = (draws.permutation(64)[:8] for _ in range(100))
        return {"x": ((X[own], Y[own]) for own in rows), "steps_per_epoch": 4, "shuffle": False}

    _assert_no_trace(lambda: _transfer(layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(5, "tanh")), data)


@pytest.mark.only("torch")
def test_measuring_leaves_no_trace_in_pytorchs_modules():
    import torch

    def make():
        torch.manual_seed(0)
        module = torch.nn.Sequential(torch.nn.Linear(6, 6, bias=False), torch.nn.BatchNorm1d(6), torch.nn.Dropout(0.3))
        models = _transfer(layers.TorchModuleWrapper(module, output_shape=(None, 6)))
        norms.append(module[1])
        return models

    norms = []
    _assert_no_trace(make, lambda: {"x": X, "y": Y, "batch_size": 8})
    assert norms[0].num_batches_tracked == norms[1].num_batches_tracked
    np.testing.assert_allclose(norms[0].running_mean, norms[1].running_mean, atol=1e-6)


@pytest.mark.once
def test_loras_rate_falls_as_its_scale_rises():
    def rate(alpha):
        model, backbone = _transfer()
        backbone.layers[0].enable_lora(2, alpha)
        model.compile(ox.recommended(), "mse")
        fit(model)
        return rate_of(model, backbone.layers[0].lora_kernel_b)

    assert rate(8) == pytest.approx(4 * rate(32), rel=0.1)


@pytest.mark.once
def test_what_counts_as_pretrained():
    def marked(selection):
        model = small_model()
        model.compile(ox.recommended(pretrained=selection(model)), "mse")
        fit(model)
        return [is_pretrained(model, variable) for variable in model.weights]

    assert marked(lambda model: True) == marked(lambda model: np.True_) == 4 * [True] + 2 * [False]
    assert marked(lambda model: "low") == marked(lambda model: model.layers[:1]) == 2 * [True] + 4 * [False]
    assert all(marked(lambda model: model)) and not any(marked(lambda model: False))
    for stranger in ("no such layer", small_model().layers[0], []):
        with pytest.raises(ValueError, match="`pretrained` matches none"):
            marked(lambda model, stranger=stranger: stranger)
    with pytest.raises(ValueError, match="`pretrained` matches none"):
        ox.recommended(small_model(), pretrained="yes")


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="An older Keras may not unfreeze what it has loaded frozen.")
def test_a_model_that_was_saved_frozen_still_knows_its_backbone(tmp_path):
    model, backbone = _transfer()
    backbone.trainable = False
    model.compile(ox.recommended(pretrained=backbone), "mse")
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for own in (model, loaded):
        own.layers[1].trainable = True
        fit(own, 2)
    assert is_pretrained(loaded, loaded.weights[0])
    assert_same_bits(loaded.get_weights(), model.get_weights())


@pytest.mark.exhaustive("jax", "tensorflow")
def test_checkpoint_resumes_around_an_unfreezing(tmp_path):
    from callbacks.runs import assert_resumes

    def make(seed):
        model, backbone = _transfer(layers.BatchNormalization(), layers.Dropout(0.2))
        backbone.trainable = False
        model.compile(ox.recommended(pretrained=backbone), "mse")
        return model

    assert_resumes(tmp_path, make, [4, 2], lambda model: [ox.callbacks.Unfreeze(model.layers[1], 1)])


@pytest.mark.exhaustive("jax", "tensorflow")
def test_ctrl_c_while_measuring_leaves_the_weights_in_training(monkeypatch):
    def interrupt_next_measuring(epoch, logs):
        seen.append(note.model.get_weights())
        if epoch == 1:
            monkeypatch.setattr(Probe, "_run", lambda self: signal.raise_signal(signal.SIGINT))

    (model, backbone), seen = _transfer(layers.Dense(3)), []
    note = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt_next_measuring)
    backbone.trainable = False
    model.compile(ox.recommended(pretrained=backbone), "mse")
    with pytest.raises(KeyboardInterrupt):
        fit(model, 2, callbacks=[ox.callbacks.Unfreeze(backbone, 1), note])
    assert_same_bits(model.get_weights(), seen[-1])


@pytest.mark.exhaustive("jax", "tensorflow")
def test_an_unbuilt_subclass_with_a_table_under_mixed_precision():
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.backbone = keras.Sequential([layers.Embedding(9, 8), layers.Dense(8, "tanh")])
            self.head = layers.Dense(9)

        def call(self, x):
            return self.head(self.backbone(x))

    with policy("mixed_float16"):
        model = Tagger()
        model.compile(ox.recommended(pretrained=model.backbone), keras.losses.SparseCategoricalCrossentropy(True))
    ids = np.arange(64) % 9
    losses = model.fit(ids, (ids * 4) % 9, 8, 8, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and "changed the model's features" in inner_of(model.optimizer).describe_rule(
        model.weights[0]
    )


@pytest.mark.once
def test_a_model_that_cannot_be_measured_gets_a_low_rate_and_a_warning():
    model, backbone = _transfer()
    model.compile(ox.recommended(pretrained=backbone, guards=[ox.guards.SkipNonFinite()]), "mse")
    before = backbone.get_weights()
    with pytest.warns(UserWarning, match="could not measure.*no finite gradient"):
        model.train_on_batch(X * np.nan, Y)
    assert rate_of(model, backbone.weights[0]) == 5e-5
    assert_same_bits(backbone.get_weights(), before)


@pytest.mark.only("tensorflow")
@pytest.mark.exhaustive
def test_on_two_replicas(strategy):
    with strategy.scope():
        model, backbone = _transfer(size=0.002)
        model.compile(ox.recommended(pretrained=backbone), "mse")
    expected = _expected_rate(model, X[:8], Y[:8])
    model.fit(X, Y, 16, shuffle=False, verbose=0)
    assert rate_of(model, backbone.weights[0]) == pytest.approx(expected, rel=0.06)


@pytest.mark.only("torch")
@pytest.mark.exhaustive
@needs_processes
def test_processes_with_other_batches_come_to_one_rate(tmp_path):
    code = """
    keras.utils.set_random_seed(0)
    backbone = keras.layers.Dense(6, kernel_initializer=keras.initializers.RandomNormal(0, 0.002))
    model = keras.Sequential([keras.Input((4,)), backbone, keras.layers.Dense(1)])
    model.compile(ox.recommended(pretrained=backbone), "mse")
    x = np.random.default_rng(rank).normal(size=(32, 4)).astype("float32") ** (1 + 2 * rank)
    model.fit(x, x[:, :1], 8, shuffle=False, verbose=0)
    print(model.optimizer.describe_rule(backbone.kernel), [w.tolist() for w in model.get_weights()])
    """
    first, second = on_two_processes(code, tmp_path)
    assert first == second and "changed the model's features" in first
