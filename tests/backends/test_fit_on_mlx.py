"""`fit` on MLX, where Keras compiles our step together with the model's. `nox -s mlx` runs this file."""

import keras
import numpy as np
import pytest
import table
from helpers import assert_close, assert_same_bits, fit, small_data, small_model, snapshot, variable

import keras_optx as ox

pytestmark = [pytest.mark.only("mlx"), pytest.mark.filterwarnings("ignore:.*lazy group")]


def compiled(optimizer, model=None, **arguments):
    model = model or small_model()
    model.compile(optimizer, "mse", **arguments)
    return model


def trained(optimizer, epochs=2, **arguments):
    fit(model := compiled(optimizer), epochs, **arguments)
    assert model.jit_compile
    return model


def with_batch_norm():
    return keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization(momentum=0.5), small_model()])


@pytest.mark.parametrize("case", table.STOCK, ids=str)
def test_fit_matches_stock_keras(case):
    ours, stock = (trained(getattr(library, case.name)(**case.arguments)) for library in (ox, keras.optimizers))
    assert_close(ours.weights, snapshot(stock.weights))


@pytest.mark.parametrize("case", table.OURS + table.GUARDED, ids=str)
def test_mlx_can_fuse_the_step(case):
    """Nothing is evaluated, since building the fused kernels would take seconds for each case."""
    import mlx.core as mx

    variables = [variable(np.ones(shape)) for shape in table.SHAPES]
    (optimizer := case.optimizer(variables)).build(variables)
    state, weights = ([v.value for v in own] for own in (optimizer.variables, variables))
    moved, _ = mx.compile(optimizer.stateless_apply)(state, [x * 2 for x in weights], weights)
    assert [x.shape for x in moved] == table.SHAPES


@pytest.mark.parametrize("make", [ox.SOAP, ox.Shampoo, ox.Prodigy, lambda: ox.Adam(slot_dtype="bfloat16")])
def test_a_compiled_step_matches_an_eager_one(make):
    fit(eager := compiled(make(), run_eagerly=True), 2)
    assert_close(trained(make()).weights, snapshot(eager.weights), float32=2e-3)


def test_a_group_has_its_own_rate_which_can_change_between_fits():
    model = trained(ox.SGD(0.1, groups=[ox.Group("low", lr_multiplier=0.0, name="low")]))
    stock = small_model()
    stock.layers[0].trainable = False
    fit(compiled(keras.optimizers.SGD(0.1), stock), 2)
    assert_close(model.weights, snapshot(stock.weights))
    model.optimizer.groups["low"].lr_multiplier = 1.0
    fit(model)
    stock.layers[0].trainable = True
    fit(compiled(keras.optimizers.SGD(0.1), stock))
    assert_close(model.weights, snapshot(stock.weights))


def test_a_layer_that_is_frozen_between_fits_stands_still():
    model = trained(ox.Adam(0.1))
    model.layers[0].trainable = False
    before = snapshot(model.weights)
    fit(model)
    assert list(map(np.array_equal, snapshot(model.weights), before)) == [True] * 2 + [False] * 4


def test_a_callback_sets_the_rate():
    ours, stock = (
        trained(library.Adam(), callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch))])
        for library in (ox, keras.optimizers)
    )
    assert_close(ours.weights, snapshot(stock.weights))


@pytest.mark.parametrize("accumulated", [None, 2])
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_skipped_step_leaves_no_trace_in_batch_normalization(accumulated, steps_per_execution):
    x, y = small_data(48)
    x[20], size = np.nan, 8 * (accumulated or 1)
    is_clean = np.arange(48) // size != 20 // size
    optimizer = ox.Adam(0.1, gradient_accumulation_steps=accumulated, guards=[ox.guards.SkipNonFinite()])
    ours = compiled(optimizer, with_batch_norm(), steps_per_execution=steps_per_execution)
    stock = compiled(keras.optimizers.Adam(0.1, gradient_accumulation_steps=accumulated), with_batch_norm())
    ours.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    stock.fit(x[is_clean], y[is_clean], batch_size=8, shuffle=False, verbose=0)
    assert optimizer.stats()["skipped_steps"] == 1
    assert_close(ours.weights, snapshot(stock.weights))


def test_validation_sees_the_average():
    def losses(library, callback):
        model = compiled(library.SGD(0.1, use_ema=True, ema_momentum=0.5))
        return fit(model, 2, validation_data=small_data(), callbacks=[callback]).history["val_loss"]

    expected = losses(keras.optimizers, keras.callbacks.SwapEMAWeights())
    np.testing.assert_allclose(losses(ox, ox.callbacks.UseAverage()), expected, rtol=1e-5)


def scheduled():
    return ox.AdamW(ox.schedules.Warmup(0.1, 12), groups=[ox.Group("head", lr_multiplier=0.5)])


def test_a_saved_model_goes_on_bit_for_bit(tmp_path):
    trained(scheduled()).save(tmp_path / "model.keras")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras"), 2)
    assert_same_bits(snapshot(loaded.weights), snapshot(trained(scheduled(), 4).weights))


class Crash(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 5:
            raise RuntimeError("crash")


def test_a_checkpoint_resumes_bit_for_bit(tmp_path):
    def run(*callbacks):
        keras.utils.set_random_seed(0)
        model = compiled(scheduled(), with_batch_norm())
        epochs = model.fit(*small_data(), batch_size=8, epochs=3, verbose=0, callbacks=list(callbacks)).epoch
        return snapshot(model.weights), epochs

    with pytest.raises(RuntimeError, match="crash"):
        run(ox.callbacks.Checkpoint(tmp_path, every=2), Crash())
    weights, epochs = run(ox.callbacks.Checkpoint(tmp_path, every=2))
    assert epochs[-2:] == [1, 2]
    assert_same_bits(weights, run()[0])
