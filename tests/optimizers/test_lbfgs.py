import keras
import numpy as np
import pytest
import scipy.optimize
from helpers import assert_close, assert_same_bits, fit, policy, small_data, small_model, snapshot, variable
from keras import ops

import keras_optx as ox

START = [-1.2, 1.0, -0.5, 2.0, 0.3]


def rosenbrock(x):
    return ops.sum(100 * (x[1:] - x[:-1] * x[:-1]) ** 2 + (1 - x[:-1]) ** 2)


def torch_rosenbrock(x):
    return (100 * (x[1:] - x[:-1] * x[:-1]) ** 2 + (1 - x[:-1]) ** 2).sum()


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "arguments",
    [
        {"line_search_fn": "strong_wolfe", "max_iter": 8, "history_size": 3},
        {"line_search_fn": "strong_wolfe", "max_iter": 8, "max_eval": 100, "lr": 30},
        {"line_search_fn": "strong_wolfe", "max_iter": 8, "max_eval": 100, "lr": 0.003},
        {"lr": 0.05, "max_iter": 5},
    ],
    ids=str,
)
def test_follows_pytorch(arguments):
    import torch

    ours, theirs = variable(START, "float64"), torch.tensor(START, dtype=torch.float64, requires_grad=True)
    optimizer, peer = ox.compat.torch.LBFGS(**arguments), torch.optim.LBFGS([theirs], **arguments)

    def closure():
        peer.zero_grad()
        (loss := torch_rosenbrock(theirs)).backward()
        return loss

    for _ in range(3):
        before = optimizer.minimize(lambda: torch_rosenbrock(ours.value), [ours])
        assert float(before) == pytest.approx(peer.step(closure).item(), rel=1e-5)
        assert_close([ours], [theirs.detach().numpy()], float64=1e-5)


def test_reaches_the_minimum_that_scipy_does():
    w, unused, optimizer = variable(START), variable([[7]]), ox.LBFGS(max_iterations=200)
    optimizer.minimize(lambda: rosenbrock(w), [w, unused])
    found = scipy.optimize.minimize(scipy.optimize.rosen, START, jac=scipy.optimize.rosen_der, method="L-BFGS-B")
    assert_close([w, unused], [found.x, [[7]]], 2e-3)
    assert int(optimizer.iterations) < 1.5 * found.nit


def test_fit_lowers_the_loss_that_evaluate_gives_in_any_batches():
    x, y = np.random.default_rng(0).integers(0, 9, (24, 2)), small_data()[1]
    weights, histories = np.linspace(0, 2, 24), []
    for batch_size in (None, 10):
        keras.utils.set_random_seed(0)
        dense = keras.layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(1e-3))
        layers = [keras.layers.Embedding(9, 3), keras.layers.Flatten(), keras.layers.Dropout(0.5), dense]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers, keras.layers.Dense(1)])
        model.compile(loss="mse")
        histories.append(ox.LBFGS().fit(model, x, y, weights, 8, batch_size, verbose=0).history["loss"])
    assert histories[1] == sorted(histories[1], reverse=True)
    assert histories[1][-1] < 0.8 * histories[1][0]
    assert histories[1] == pytest.approx(histories[0], rel=0.01)
    assert histories[1][-1] == pytest.approx(model.evaluate(x, y, sample_weight=weights, verbose=0), rel=1e-5)


def _one_weight(**arguments):
    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", **arguments)
    return keras.Sequential([keras.Input((1,)), dense])


def _root_of_the_mean(y, y_pred):
    return ops.sqrt(ops.mean(ops.square(y - y_pred)))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [  # The minimum of the loss with w**2 added, for x = 1, y = (1, 1, 1, 5) and the weights (1, 2, 3, 2).
        (keras.losses.MeanSquaredError(reduction="sum"), 16 / 9),
        (keras.losses.MeanSquaredError(), 16 / 12),
        (keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"), 1),
    ],
    ids=["sum", "mean", "weighted mean"],
)
@pytest.mark.filterwarnings("error:.*no effect")
@pytest.mark.sampled(2)
def test_batches_add_up_as_the_reduction_does(loss, expected):
    for batch_size in (1, 3):
        model = _one_weight(kernel_regularizer=keras.regularizers.L2(1))
        model.compile(loss=loss)
        ox.LBFGS().fit(model, np.ones((4, 1)), np.c_[[1.0, 1, 1, 5]], np.array([1.0, 2, 3, 2]), 20, batch_size, 0)
        assert_close(model.weights, [[[expected]]], 1e-4)


@pytest.mark.once
def test_a_loss_that_batches_cannot_give_is_taken_whole():
    model = _one_weight()
    model.compile(loss=_root_of_the_mean)
    with pytest.warns(UserWarning, match="`batch_size` has no effect"):
        ox.LBFGS().fit(model, np.ones((4, 1)), np.c_[[1.0, 1, 1, 5]], batch_size=1, verbose=0)
    assert_close(model.weights, [[[2]]], 1e-4)


@pytest.mark.once
def test_a_history_that_no_longer_helps_is_dropped():
    w, optimizer = variable([1, 1]), ox.LBFGS()
    optimizer.minimize(lambda: 1e6 * (w[0] ** 2 + 5 * w[1] ** 2), [w])
    assert_close([w], [[0, 0]])
    optimizer.minimize(lambda: 0.01 * ops.sum((w - 1) ** 2))
    assert_close([w], [[1, 1]])

    x, y = small_data()
    used, new = small_model(), small_model()
    for model in (used, new):
        model.compile(ox.LBFGS(), "mse")
    used.optimizer.fit(used, x, 1e3 * y, iterations=30, verbose=0)
    used.set_weights(new.get_weights())
    losses = [model.optimizer.fit(model, x, y, iterations=30, verbose=0).history["loss"][-1] for model in (used, new)]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


@pytest.mark.once
@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e-5, 0), (1e20, 0), (1, 1e8), (1, -1e3)])
def test_neither_the_scale_of_the_loss_nor_its_offset_matters(scale, offset):
    w, sizes = variable([0, 0, 0]), ops.array([1.0, 10, 100])
    ox.LBFGS(max_iterations=40).minimize(lambda: scale * ops.sum(sizes * (w - 2) ** 2) + offset, [w])
    assert_close([w], [[2, 2, 2]], 1e-4)


@pytest.mark.once
@pytest.mark.parametrize("start", [0, 1])
def test_small_targets_give_the_scaled_answer(start):
    model, x = _one_weight(), small_data()[0][:, :1]
    model.set_weights([np.full((1, 1), start)])
    model.compile(loss="mse")
    ox.LBFGS().fit(model, x, 3e-5 * x, verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(3e-5, rel=1e-4)


def test_a_penalty_on_activity_counts():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, activity_regularizer=keras.regularizers.L2(1))])
    model.compile(loss="mse")
    ox.LBFGS().fit(model, np.ones((1, 1)), np.ones((1, 1)), verbose=0)
    assert sum(x.item() for x in model.get_weights()) == pytest.approx(0.5, abs=1e-3)


def test_resumes_bit_for_bit_from_a_saved_model(tmp_path, capsys):
    whole, halted = small_model(), small_model()
    for model, iterations in ((whole, 9), (halted, 5)):
        model.compile(ox.LBFGS(history_size=3), "mse")
        model.optimizer.fit(model, *small_data(), iterations=iterations)
    assert "9/9" in capsys.readouterr().out
    halted.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    loaded.optimizer.fit(loaded, *small_data(), iterations=4, verbose=0)
    assert_same_bits(
        snapshot([*loaded.weights, *loaded.optimizer.variables]), snapshot([*whole.weights, *whole.optimizer.variables])
    )


@pytest.mark.once
def test_it_backs_away_from_nan_and_an_interruption_leaves_a_whole_step():
    w = variable([0.3])
    ox.LBFGS(50).minimize(lambda: ops.sum(10 * w - ops.log(w)), [w])
    assert_close([w], [[0.1]], 1e-3)
    with pytest.raises(ValueError, match="not finite at the weights"):
        ox.LBFGS().minimize(lambda: ops.sum(ops.log(-w)), [w])

    w, calls = variable(START), iter([None])
    with pytest.raises(StopIteration):
        ox.LBFGS().minimize(lambda: next(calls) or rosenbrock(w), [w])
    assert_close([w], [START])


def test_model_fit_is_refused_with_the_way_out():
    model = small_model()
    model.compile(ox.LBFGS(), "mse")
    with pytest.raises(TypeError, match=r"optimizer\.fit\(model"):
        fit(model)
    assert_same_bits(snapshot(model.weights), snapshot(small_model().weights))


@pytest.mark.once
def test_what_has_no_meaning_is_refused_with_the_reason():
    for argument, reason in [({"gradient_accumulation_steps": 2}, "whole loss"), ({"clipnorm": 1}, "true gradient")]:
        with pytest.raises(ValueError, match=f"no `{min(argument)}`.*{reason}"):
            ox.LBFGS(**argument)
    with policy("mixed_bfloat16"):
        model = small_model()
    with pytest.raises(ValueError, match="compiled"):
        ox.LBFGS().fit(model, *small_data())
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="too coarsely"):
        ox.LBFGS().fit(model, *small_data())
    (optimizer := ox.LBFGS()).build([variable([1])])
    with pytest.raises(ValueError, match="other `variables`"):
        optimizer.build([variable([1])])


@pytest.mark.exhaustive("tensorflow")
def test_fit_takes_callbacks_validation_and_metrics_and_says_why_it_stopped(capsys):
    (x, y), model, optimizer = small_data(), small_model(), ox.LBFGS()
    model.compile(optimizer, "mse", metrics=["mae"])
    seen = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: predictions.append(model.predict(x, verbose=0)))
    predictions, stopping = [], keras.callbacks.EarlyStopping(patience=2, min_delta=9, restore_best_weights=True)
    history = optimizer.fit(model, x[:16], y[:16], callbacks=[seen, stopping], validation_data=(x[16:], y[16:]))
    errors = np.abs(predictions - y)
    for prefix, own in (("", errors[:, :16]), ("val_", errors[:, 16:])):
        assert history.history[f"{prefix}loss"] == pytest.approx((own**2).mean((1, 2)), 1e-4)
        assert history.history[f"{prefix}mae"] == pytest.approx(own.mean((1, 2)), 1e-4)
    np.testing.assert_array_equal(model.predict(x, verbose=0), predictions[0])
    assert "stopped after 3 steps: a callback has stopped it" in capsys.readouterr().out
    assert "iterations=2" in optimizer.fit(model, x, y, iterations=2, verbose=0).stop_reason
    assert "gradient_tolerance" in ox.LBFGS(gradient_tolerance=9).fit(model, x, y, verbose=0).stop_reason
