"""What guards promise beyond their formulas, which test_conformance.py checks."""

import csv

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    ON_GPU,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    inner_of,
    no_warning,
    small_data,
    small_model,
    snapshot,
    tensor,
    variable,
)

import keras_optx as ox
from keras_optx import guards


def _scaled_step(optimizer, gradients, variables):
    if not optimizer.built:
        optimizer.build(variables)
    scale = float(optimizer.scale_loss(1.0))
    tensors = [tensor(np.multiply(g, scale), v) for g, v in zip(gradients, variables, strict=True)]
    if BACKEND != "jax":
        return optimizer.apply(tensors, variables)
    # Keras's wrapper has no stateful step on JAX.
    results = optimizer.stateless_apply([v.value for v in optimizer.variables], tensors, [v.value for v in variables])
    for v, value in zip(variables + optimizer.variables, [*results[0], *results[1]], strict=True):
        v.assign(value)


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_skipped_step_changes_only_the_counts(bad, scaling, lowering):
    variables = [variable([1, 2]), variable([3])]
    inner = ox.AdamW(0.1, global_clipnorm=1, use_ema=True, guards=[guards.SkipNonFinite(), guards.ClipMoment()])
    optimizer = scaling(inner)
    _scaled_step(optimizer, [[1, 1], [1]], variables)
    weights, before = snapshot(variables), inner.state_dict()
    _scaled_step(optimizer, [[1, bad], [1]], variables)
    assert_same_bits(snapshot(variables), weights)
    before["variables"][0]["counts"] |= {"non_finite_steps": 1, "first_non_finite_step": 2}
    np.testing.assert_equal(inner.state_dict()["variables"], before["variables"])
    reached_guard = optimizer is inner
    assert (int(optimizer.iterations), inner.stats()["skipped_steps"]) == (1 + reached_guard, 1)


def test_a_negative_spike_stays_negative(scaling, lowering):
    w, optimizer = variable([0]), scaling(ox.SGD(1, guards=[guards.ClipMoment(factor=1.5, after=3, decay=0.9)]))
    for gradient in (1, 1, 1, -100):
        _scaled_step(optimizer, [[gradient]], [w])
    limit = 1.5 * np.sqrt((0.9 * (1 - 0.9**3) + 0.1 * 100**2) / (1 - 0.9**4))
    assert_close([w], [[-3 + limit]])


def test_a_nan_in_one_micro_batch(scaling, lowering):
    w, optimizer = variable([0]), scaling(ox.SGD(1, gradient_accumulation_steps=2, guards=[guards.SkipNonFinite()]))
    for gradient in (np.nan, 1, 3, 7, 100):
        _scaled_step(optimizer, [[gradient]], [w])
    assert_close([w], [[-5 if optimizer is inner_of(optimizer) else -2 - 53.5]])


def test_a_lasting_change_of_scale_does_not_lock_training_out(lowering):
    w, optimizer = variable([0]), ox.SGD(1, guards=[guards.SkipOnMomentNorm(factor=2, after=5, decay=0.9)])
    for gradient in [1] * 20 + [100] * 10:
        apply(optimizer, [[gradient]], [w])
    assert optimizer.stats()["skipped_steps"] == 2
    assert_close([w], [[-820]])


def test_stats_are_measured_only_when_asked_for():
    w = variable([0, 0])
    for arguments, expected in (({}, None), ({"clipvalue": 1}, None), ({"track_grad_norm": True}, 5)):
        optimizer = ox.SGD(**arguments)
        assert optimizer.stats()["grad_norm"] is None
        apply(optimizer, [[3, 4]], [w])
        assert optimizer.stats() == {"grad_norm": expected, "clipped_steps": 0, "skipped_steps": 0}


def test_a_run_that_skips_every_step_says_so():
    for limit, expectation in ((1e-9, pytest.warns(UserWarning, match="last 3 steps")), (1e9, no_warning("skipped"))):
        model = small_model()
        model.compile(ox.SGD(guards=[guards.SkipOnNorm(limit)]), "mse")
        with expectation:
            fit(model)


@pytest.mark.skipif(ON_GPU, reason="Looking would mean waiting for the device.")
def test_an_eager_loop_that_skips_every_step_says_so():
    w, optimizer = variable([0]), ox.SGD(guards=[guards.SkipNonFinite()])
    with pytest.warns(UserWarning, match="last 50 steps"):
        for _ in range(50):
            apply(optimizer, [[np.nan]], [w])


def test_log_stats_reaches_the_bar_the_history_and_the_csv(scaling, tmp_path, capsys):
    model, (x, y) = small_model(), small_data()
    model.compile(scaling(ox.SGD(0.5, groups=[ox.Group("low", lr_multiplier=0.25)])), "mse")
    fit(model)  # The callback has to cope with a step that is already traced.
    callbacks = [ox.callbacks.LogStats(), keras.callbacks.CSVLogger(str(tmp_path / "log.csv"))]
    before = snapshot(model.weights)
    history = model.fit(x, y, batch_size=len(x), callbacks=callbacks).history
    rates = [0.125] * 2 + [0.5] * 4
    gradients = [((old - w.numpy()) / rate).ravel() for old, w, rate in zip(before, model.weights, rates, strict=True)]
    assert history["grad_norm"] == [pytest.approx(np.linalg.norm(np.concatenate(gradients)), rel=1e-4)]
    (row,) = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row[key]) for key in ("learning_rate", "learning_rate_low", "skipped_steps")] == [0.5, 0.125, 0]
    assert "grad_norm" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: guards.ClipNorm(0), "limit"),
        (lambda: guards.ClipNorm(1, order=0.5), "order"),
        (lambda: guards.SkipOnNorm(1, scope="layer"), "scope"),
        (lambda: guards.SkipNonFinite(mode="drop"), "mode"),
        (lambda: guards.ClipMoment(decay=1), "decay"),
        (lambda: guards.ClipMoment(after=-1), "after"),
    ],
)
@pytest.mark.once
def test_a_bad_argument_is_named(make, named):
    with pytest.raises(ValueError, match=f"`{named}`"):
        make()


@pytest.mark.once
def test_misuse_is_not_silent():
    with pytest.warns(UserWarning, match="can never act"):
        guards.ClipMoment(factor=5, decay=0.96)
    with pytest.raises(AttributeError, match="schedule"):
        guards.ClipNorm(1).limit = 2
    with pytest.raises(TypeError, match="`guards`"):
        ox.SGD(guards=[guards.SkipNonFinite])
    with pytest.raises(AttributeError):
        ox.SGD().guards = [guards.SkipNonFinite()]
