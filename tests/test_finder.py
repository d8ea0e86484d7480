import keras
import numpy as np
import pytest
from helpers import assert_same_bits, fit, inner_of, policy, small_data, small_model, snapshot

import keras_optx as ox


@pytest.mark.parametrize("module", [ox, keras.optimizers], ids=["ours", "stock"])
@pytest.mark.sampled(2)
def test_the_curve_is_that_of_gradient_descent_on_a_parabola(module, capsys):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")])
    model.compile(module.SGD(keras.optimizers.schedules.CosineDecay(1.0, 5)), "mse", steps_per_execution=2)
    curve = ox.find_learning_rate(model, np.ones((8, 1)), np.zeros((8, 1)), start=1e-3, end=100, steps=40, batch_size=2)
    np.testing.assert_allclose(curve.rates, np.geomspace(1e-3, 100, 40)[: len(curve.rates)])
    np.testing.assert_allclose(curve.losses, np.cumprod([1, *(1 - 2 * curve.rates[:-1]) ** 2]), 1e-3)
    assert len(curve.rates) < 40
    assert 0.05 < curve.suggestion < 0.25  # The best rate is 0.5, and it diverges from 1.
    assert "/40" in capsys.readouterr().out


@pytest.mark.parametrize("dtypes", ["float32", "mixed_float16"])
@pytest.mark.sampled(2)
def test_the_model_and_the_optimizer_go_on_as_if_it_had_not_run(dtypes):
    runs = []
    for finds in (False, True):
        with policy(dtypes):
            noisy = [keras.layers.Dropout(0.2, seed=0), keras.layers.BatchNormalization()]
            model = keras.Sequential([keras.Input((4,)), *noisy, small_model()])
        groups = [ox.Group(noisy[1], lr_multiplier=0.5)]
        model.compile(optimizer := ox.Adam(0.01, use_ema=True, groups=groups), "mse", metrics=["mae"])
        history = fit(model)
        if finds:
            before = snapshot([*model.variables, *model.metrics_variables, *model.optimizer.variables])
            assert 1e-4 < ox.find_learning_rate(model, *small_data(), end=1e3, steps=40, verbose=0).suggestion < 1
            assert_same_bits(snapshot([*model.variables, *model.metrics_variables, *model.optimizer.variables]), before)
            assert model.history is history
            assert inner_of(model.optimizer) is optimizer
        fit(model)
        runs.append(snapshot(model.weights))
    assert_same_bits(*runs)


@pytest.mark.once
def test_it_plots_warns_and_refuses():
    from matplotlib.figure import Figure

    model = small_model()
    with pytest.raises(ValueError, match="compiled"):
        ox.find_learning_rate(model, *small_data())
    model.compile(ox.SGD(), "mse")
    with pytest.warns(UserWarning, match="Raise `end`"):
        curve = ox.find_learning_rate(model, *small_data(), end=1e-3, steps=20, verbose=0)
    assert not model.optimizer.built
    np.testing.assert_array_equal(curve.plot(Figure().subplots()).lines[0].get_xydata().T, [curve.rates, curve.losses])
    with pytest.raises(ValueError, match="`end`"):
        ox.find_learning_rate(model, *small_data(), start=1, end=0.1)
    before, (x, y) = snapshot(model.weights), small_data()
    with pytest.raises(ValueError, match="gave a finite loss"):
        ox.find_learning_rate(model, x * np.nan, y, verbose=0)
    assert_same_bits(snapshot(model.weights), before)
