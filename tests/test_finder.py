import keras
import numpy as np
import pytest
from helpers import BACKEND, KERAS_VERSION, assert_same_bits, fit, inner_of, policy, small_data, small_model, snapshot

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


@pytest.mark.exhaustive("tensorflow")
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


def _found(x=None, loss="mse", model=None, optimizer=None, **arguments):
    model = model or small_model()
    model.compile(optimizer or ox.Adam(), loss)
    data = small_data(128) if x is None else [x]
    return ox.find_learning_rate(model, *data, start=1e-4, steps=30, verbose=0, shuffle=False, **arguments)


def test_an_update_of_several_batches_is_one_point():
    parts = _found(optimizer=ox.Adam(gradient_accumulation_steps=4), batch_size=16)
    np.testing.assert_allclose(parts.losses[:20], _found(batch_size=64).losses[:20], 1e-3)


@pytest.mark.once
@pytest.mark.parametrize(("scale", "offset"), [(1, -0.6), (1, 100), (1e-3, 0)])
def test_neither_the_offset_of_the_loss_nor_its_scale_matters(scale, offset):
    plain = _found()
    curve = _found(loss=lambda y, y_pred: scale * keras.losses.mean_squared_error(y, y_pred) + offset)
    assert (curve.suggestion, len(curve.rates)) == (plain.suggestion, len(plain.rates))


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.filterwarnings("ignore:.*ran out")
def test_data_of_unknown_length():
    batches = list(zip(*(np.split(part, 4) for part in small_data(128)), strict=True))
    expected = _found().losses
    np.testing.assert_allclose(_found(batch for batch in batches).losses, expected, 1e-3)
    if BACKEND == "tensorflow" and KERAS_VERSION >= (3, 16):  # An older Keras counts a step when the data ends.
        import tensorflow as tf

        def of(source):
            return tf.data.Dataset.from_generator(source, ("float32", "float32"), ((32, 4), (32, 1)))

        np.testing.assert_allclose(_found(of(lambda: batches)).losses, expected, 1e-3)
        once = iter(batches)
        with pytest.raises(ValueError, match="only 4 of 30 updates.*ran out"):
            _found(of(lambda: once))


@pytest.mark.once
def test_a_fit_that_takes_only_keywords():
    class Own(keras.Sequential):
        def fit(self, *, dataset, **arguments):
            return super().fit(((x, y + 1) for x, y in dataset), **arguments)

    class Passing(Own):
        def fit(self, *args, **arguments):
            return super().fit(*args, **arguments)

    x, y = small_data(128)
    shifted = (batch for batch in zip(np.split(x, 4), np.split(y - 1, 4), strict=True))
    for data in (None, shifted):
        assert _found(data, model=Passing([keras.Input((4,)), small_model()])).suggestion == _found().suggestion


@pytest.mark.only("tensorflow", "torch")
@pytest.mark.parametrize("library", [ox, keras.optimizers], ids=["ours", "stock"])
def test_a_model_with_optimizers_of_its_own_is_refused_before_they_step(library):
    own = library.Adam(name="critic")

    class Gan(keras.Sequential):
        def train_step(self, data):
            own.apply([keras.ops.ones_like(w) for w in self.weights], self.weights)
            return {"loss": 0.0}

    model = Gan([keras.Input((4,)), small_model()])
    with pytest.raises(ValueError, match="steps the optimizer 'critic'"):
        _found(model=model)
    assert not own.built
    fit(model)
    assert int(own.iterations) == 3
