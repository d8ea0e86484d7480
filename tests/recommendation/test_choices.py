"""What `recommended` chooses for each variable, and the steps that it then takes."""

import json
import pickle

import keras
import numpy as np
import pytest
from helpers import OWN_LOWERING, apply, assert_close, fit, inner_of, small_data, small_model, summary_of, variable
from keras import layers

import keras_optx as ox


def rules_of(model):
    optimizer = inner_of(model.optimizer)
    return [optimizer.describe_rule(v).split(",")[0] for v in model.trainable_weights if len(v.shape) > 1]


def _wide(**compiled):
    model = keras.Sequential([layers.Dense(160, "relu"), layers.Dense(160, "relu"), layers.Dense(1)])
    model.compile(ox.recommended(**compiled), "mse")
    return model


@pytest.mark.parametrize(
    ("arguments", "batch_size", "rule"),
    [({}, 32, "AdamW"), ({}, 1024, "Muon"), ({"gradient_accumulation_steps": 4}, 256, "Muon")],
)
@pytest.mark.sampled(3)
def test_muon_takes_a_matrix_if_a_step_has_rows_enough(arguments, batch_size, rule):
    model, (x, y) = _wide(**arguments), small_data(1024)
    model.fit(((x[:batch_size], y[:batch_size]) for _ in range(4)), shuffle=False, verbose=0)
    assert rules_of(model) == [rule, rule, "AdamW"]
    rows = batch_size * arguments.get("gradient_accumulation_steps", 1)
    assert f"{rows:,} rows" in model.optimizer.describe_rule(model.weights[2])
    assert "the model's output" in " ".join(summary_of(model.optimizer).split())


@pytest.mark.once
def test_sequences_and_images_have_more_rows():
    inputs = keras.Input((50, 8))
    x = layers.Conv1D(16, 3, strides=2, padding="same")(layers.Dense(8)(inputs))
    x = layers.MultiHeadAttention(2, 8)(x, x)
    x = layers.Dense(4)(layers.Bidirectional(layers.GRU(4))(x))
    model = keras.Model(inputs, layers.Dense(1)(x))
    (optimizer := ox.recommended(model, batch_size=10)).build(model.trainable_variables)
    kernels = [v for v in model.trainable_variables if optimizer.role_of(v).kind == "matrix"]
    reasons = ["cheap for 500 rows", *5 * ["cheap for 250 rows"], *4 * ["recurrent"], "cheap for 10 rows"]
    assert all(reason in optimizer.describe_rule(v) for v, reason in zip(kernels, reasons, strict=True))


@pytest.mark.once
def test_a_group_can_choose_the_rule_and_the_decay():
    groups = [ox.Group("low/kernel", role="matrix", weight_decay=0.0), ox.Group("middle", lr_multiplier=0.0)]
    model = small_model()
    model.compile(ox.recommended(groups=groups), "mse")
    before = model.layers[1].get_weights()
    fit(model, 3)
    assert rules_of(model) == ["Muon", "Muon", "AdamW"]
    assert_close(model.layers[1].weights, before)


def _by_formula(w, gradients, rate, decay, steps):
    """Adam with a warm-up, ageing, a fall, decay by age and an average, as the manual gives them."""
    m = v = average = 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g * g
        is_in_run = t <= steps
        share = min(t / (min(20, steps / 10) if is_in_run else 20), 1) / np.sqrt(1 + t / (1000 if is_in_run else 100))
        share *= min((steps - t + 1) / (0.7 * steps), 1) if is_in_run else 1
        step = np.sqrt(1 - 0.99**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-7)
        w = w - share * (rate * step + decay / (t + 1000) * w)
        average += (w - average) * (1 - (1 - 1 / t) ** 9)
    return w, average


@pytest.mark.parametrize("lowering", OWN_LOWERING, indirect=True)
def test_the_steps_follow_the_manuals_formulas(lowering):
    random = np.random.default_rng(0)
    starts = [random.normal(size=(256, 200)), random.normal(size=5)]
    gradients = [[random.normal(size=w.shape) for w in starts] for _ in range(30)]
    weights, optimizer = (
        [variable(starts[0], name="kernel"), variable(starts[1], name="bias")],
        ox.recommended(steps=25),
    )
    for own in gradients:
        apply(optimizer, own, weights)
    kernel = _by_formula(starts[0], [own[0] for own in gradients], 0.01 * 64 / 256, 2, 25)
    bias = _by_formula(starts[1], [own[1] for own in gradients], 0.02, 0, 25)
    assert optimizer.lowering == lowering
    assert_close(weights, [kernel[0], bias[0]])
    with optimizer.averaged():
        assert_close(weights, [kernel[1], bias[1]])


@pytest.mark.once
def test_muons_step_has_the_rate_as_its_largest_singular_value():
    w, optimizer = variable(np.zeros((8, 8)), name="kernel"), ox.recommended(warmup_steps=1, ageing=0.0)
    apply(optimizer, [np.random.default_rng(0).normal(size=(8, 8))], [w])
    assert np.linalg.svd(w.numpy(), compute_uv=False)[:4] == pytest.approx(0.02, rel=0.35)


@pytest.mark.once
def test_copies_wrappers_and_the_other_functions():
    model = small_model()
    model.compile(ox.Lookahead(ox.recommended(beta_2=0.9)), "mse")
    losses = fit(model, 20).history["loss"]
    assert (
        losses[-1] < losses[0] and rules_of(model) == ["AdamW", "Muon", "AdamW"] and model.optimizer.adam_beta_2 == 0.9
    )
    config = json.loads(json.dumps(keras.optimizers.serialize(ox.recommended(steps=np.int64(9)))))
    assert keras.optimizers.deserialize(config).steps == pickle.loads(pickle.dumps(ox.recommended(steps=9))).steps == 9
    model.compile(ox.recommended(), "mse")
    assert 0 < ox.find_learning_rate(model, *small_data(), steps=30, end=1e3, verbose=0).suggestion < 1e3
    with pytest.warns(UserWarning, match="Keras's `Adam`.*rate of 0.001"):
        assert not ox.to_keras(model).optimizer.use_ema


@pytest.mark.once
def test_bad_arguments_are_named():
    for steps in (0, -1, 2.5, "9", True):
        with pytest.raises((ValueError, TypeError), match="`steps`"):
            ox.recommended(small_model(), steps)
    bad = {"learning_rate": ox.schedules.Warmup(0.1, 1), "pretrained": 2.5, "groups": "head", "batch_size": 0}
    for name, value in (bad | {"model": 0.01}).items():
        with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
            ox.recommended(**{name: value})
    with pytest.raises((ValueError, TypeError), match="amsgrad"):
        ox.recommended(amsgrad=True)
