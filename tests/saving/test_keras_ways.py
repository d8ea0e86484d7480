"""Resetting and moving state as Keras's users do."""

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    TESTS,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    small_model,
    snapshot,
    tensor,
    updates_of,
    variable,
)

import keras_optx as ox


def _zero(optimizer):
    for v in optimizer.variables:
        if v is not optimizer.learning_rate:
            v.assign(keras.ops.zeros(v.shape, v.dtype))


def _zero_with_set_weights(optimizer):
    optimizer.set_weights(
        [v.numpy() if v is optimizer.learning_rate else np.zeros(v.shape) for v in optimizer.variables]
    )


def _zero_in_a_graph(optimizer):
    import tensorflow as tf

    tf.function(_zero)(optimizer)


@pytest.mark.parametrize(
    "reset", [_zero, _zero_with_set_weights, ox.Optimizer.reset, *[_zero_in_a_graph] * (BACKEND == "tensorflow")]
)
def test_zeroing_the_variables_starts_afresh(reset, lowering):
    w, optimizer = variable([5]), ox.Adam(0.1)
    apply(optimizer, [[-3]], [w])
    w.assign([1])
    reset(optimizer)
    apply(optimizer, [[1]], [w])
    assert_close([w], [[0.9]])


@pytest.mark.only("jax", "torch")
def test_a_stateless_step_from_zeroed_state():
    w, optimizer = variable([1]), ox.Adam(0.1)
    optimizer.build([w])
    state = [v.value * (v is optimizer.learning_rate) for v in optimizer.variables]
    (value,), _ = optimizer.stateless_apply(state, [tensor([1], w)], [w.value])
    assert float(value[0]) == pytest.approx(0.9)


@pytest.mark.once
def test_other_values_for_the_hyperparameters_are_refused_with_the_cure():
    optimizer = ox.Adam()
    with pytest.raises(ValueError, match=r"optimizer.reset\(\)"):
        optimizer.variables[-1].assign(np.full(optimizer.variables[-1].shape, 0.01))
    assert optimizer.beta_1 == 0.9


def test_reset_gives_a_new_optimizers_run():
    def make():
        inner = ox.Adagrad(0.1, gradient_accumulation_steps=2, guards=[ox.guards.ClipMoment(1, after=1)], use_ema=True)
        return ox.LossScaleOptimizer(ox.Lookahead(inner, 2), 8.0, 2)

    models = [small_model(3), small_model()]
    for model in models:
        model.compile(make(), "mse")
    fit(models[0])
    models[0].set_weights(models[1].get_weights())
    models[0].optimizer.reset()
    for model in models:
        fit(model, 2)
    assert_same_bits(*(snapshot(model.weights + model.optimizer.variables) for model in models))


@pytest.mark.parametrize("move", ["set_weights", "assign"])
def test_assigned_hyperparameters_move_with_the_variables(move):
    w = variable([1], name="w")
    a, b = (ox.Adam(epsilon=epsilon, groups=[ox.Group("w", l2=0.5)]) for epsilon in (0.25, 0.5))
    a.build([w]), b.build([w])
    a.beta_1, a.groups["w"].beta_2, b.beta_2 = 0.5, 0.9999, 0.7
    del a.groups["w"].l2
    values = snapshot(a.variables)
    if move == "set_weights":
        b.set_weights(values)
    else:
        for v, value in zip(b.variables, values, strict=True):
            v.assign(value)
    assert (b.beta_1, b.beta_2, b.epsilon, b.groups["w"].overrides) == (0.5, 0.999, 0.5, {"beta_2": 0.9999})
    assert b.state_dict()["changed"] == a.state_dict()["changed"]


@pytest.mark.once
def test_the_variables_of_release_0_1_0_are_taken():
    w, optimizer = variable([1]), ox.Adam(0.1)
    optimizer.build([w])
    optimizer.set_weights(list(np.load(TESTS / "saved" / "format_1_variables.npz").values()))
    apply(optimizer, [[-1]], [w])
    assert_close([w], [[1 + 0.1 * (0.01 / 0.19)]])


@pytest.mark.filterwarnings("error:.*slots")
def test_a_legacy_h5_model_resumes(tmp_path):
    model = small_model()
    model.compile(ox.Adam(0.05), keras.losses.MeanSquaredError())
    fit(model)
    model.save(tmp_path / "m.h5")
    loaded = keras.models.load_model(tmp_path / "m.h5")
    for each in (model, loaded):
        each.optimizer.learning_rate = 0.02
        fit(each)
    assert_same_bits(snapshot(loaded.weights), snapshot(model.weights))


@pytest.mark.once
def test_a_legacy_h5_model_loses_only_a_stock_optimizers_slots(tmp_path):
    def reloaded(optimizer):
        model = small_model()
        model.compile(optimizer, keras.losses.MeanSquaredError())
        fit(model)
        model.save(tmp_path / "m.h5")
        return keras.models.load_model(tmp_path / "m.h5")

    with pytest.warns(UserWarning, match=r"no state.*`\.keras` file"):
        ox.from_keras(reloaded(keras.optimizers.Adam()).optimizer)
    model = reloaded(ox.Adam())
    model.layers[0].trainable = False
    fit(model)
    assert updates_of(model.optimizer) == [6] * 4


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("adam", lambda: ox.Adam(0.05, amsgrad=True)),
        ("sgd", lambda: ox.SGD(0.05)),
        ("rmsprop", lambda: ox.RMSprop(0.02, momentum=0.5, centered=True)),
    ],
)
@pytest.mark.filterwarnings("error:Skipping")
def test_a_run_of_keras_2_goes_on(name, make):
    """Keras 2.15 wrote the files after an epoch. The other has the first kernel an epoch later."""
    model = small_model()
    model.compile(make(), "mse")
    model.optimizer.build(model.trainable_variables)
    model.load_weights(TESTS / "saved" / f"keras_2_{name}.weights.h5")
    fit(model)
    assert int(model.optimizer.iterations) == 6
    assert_close(model.weights[:1], [np.load(TESTS / "saved" / "keras_2_ends.npz")[name]], 1e-4)


@pytest.mark.once
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "use_ema": True, "gradient_accumulation_steps": 2}], ids=str)
def test_a_model_with_a_stock_optimizer_loads_our_weights(options, scaling, tmp_path):
    model, stock = small_model(1), small_model()
    for each, library in ((model, ox), (stock, keras.optimizers)):
        each.compile(scaling(library.Adam(**options)), "mse")
        each.optimizer.build(each.trainable_variables)
    model.save_weights(tmp_path / "m.weights.h5")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        stock.load_weights(tmp_path / "m.weights.h5")
    assert_same_bits(stock.get_weights(), model.get_weights())


@pytest.mark.once
@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda o, state, _: o.load_state_dict(state | {"learning_rate": np.nan}), "learning_rate"),
        (lambda o, state, _: o.load_state_dict(state | {"learning_rate": -1}), "learning_rate"),
        (
            lambda o, state, _: state["variables"][0]["slots"].update(velocity=None) or o.load_state_dict(state),
            "`velocity` of 'w'",
        ),
        (lambda o, _, arrays: o.set_weights([arrays[0], np.array(np.nan), *arrays[2:]]), "learning_rate"),
        (lambda o, _, arrays: o.set_weights([arrays[0], np.array(np.inf), *arrays[2:4]]), "learning_rate"),
        (lambda o, _, arrays: o.set_weights([*arrays[:2], None, *arrays[3:]]), "`weights`.*None"),
    ],
)
def test_values_that_no_run_can_go_on_from_are_refused(load, message):
    w, optimizer = variable([1], name="w"), ox.Adam()
    optimizer.build([w])
    state, arrays = optimizer.state_dict(), snapshot(optimizer.variables)
    apply(optimizer, [[1]], [w])
    before = snapshot(optimizer.variables)
    with pytest.raises(ValueError, match=message):
        load(optimizer, state, arrays)
    assert_same_bits(snapshot(optimizer.variables), before)
