"""State that waits, and refusals, which leave everything as it was."""

import pickle

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    policy,
    small_model,
    snapshot,
    updates_of,
    variable,
)

import keras_optx as ox

pytestmark = pytest.mark.filterwarnings("error:.*(Skipping|afresh)")


def compiled(optimizer, model=None):
    model = model or small_model()
    model.compile(optimizer, "mse")
    return model


def _by_weights(model, twin, folder):
    model.save_weights(folder / "m.weights.h5"), twin.load_weights(folder / "m.weights.h5")


def _by_hand(model, twin, folder):
    twin.set_weights(model.get_weights()), twin.optimizer.load_state_dict(model.optimizer.state_dict())


def _without_positions(model, twin, folder):
    twin.set_weights(model.get_weights())
    twin.optimizer.load_state_dict(model.optimizer.state_dict() | {"model": None})


def _by_checkpoint(model, twin, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "checkpoint"))
    tf.train.Checkpoint(model=twin, optimizer=twin.optimizer).read(path)


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("load", [_by_weights, _by_hand, _without_positions, _by_checkpoint])
def test_a_layer_that_is_frozen_after_loading_waits_with_its_state(load, tmp_path):
    if load is _by_checkpoint and BACKEND != "tensorflow":
        pytest.skip("It is TensorFlow's.")
    model, twin = compiled(ox.Adam(0.05)), compiled(ox.Adam(0.05), small_model(5))
    fit(model)
    load(model, twin, tmp_path)
    for epoch, is_trained in ((1, False), (2, True)):
        for each in (model, twin):
            each.layers[1].trainable = is_trained
            fit(compiled(each.optimizer, each), epoch + 1, initial_epoch=epoch)
        for path in tmp_path.iterdir():
            path.unlink()
    assert updates_of(twin.optimizer) == [9, 9, 6, 6, 9, 9]
    assert_same_bits(snapshot(twin.weights), snapshot(model.weights))


@pytest.mark.once
@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state["variables"][0]["slots"].update(velocity=np.zeros(7)),
        lambda state: state["variables"][0]["slots"].pop("velocity"),
        lambda state: state["variables"][-1]["slots"].pop("velocity"),
        lambda state: state["groups"].append("another"),
        lambda state: state["changed"].append([0, "unknown"]),
    ],
)
def test_a_refusal_unfreezes_nothing(damage):
    def frozen():
        model = small_model()
        model.layers[0].trainable = False
        return compiled(ox.Adam(0.05), model), ox.callbacks.Unfreeze(model.layers[0], 1, amsgrad=True)

    (model, callback), (twin, waiting) = frozen(), frozen()
    fit(model, 2, callbacks=[callback]), fit(twin)
    before, state = twin.optimizer.state_dict(), model.optimizer.state_dict()
    damage(state)

    def load(logs):
        with pytest.raises(ValueError, match="saved"):
            twin.optimizer.load_state_dict(state)
        assert not twin.layers[0].trainable
        np.testing.assert_equal(twin.optimizer.state_dict(), before)
        twin.optimizer.load_state_dict(model.optimizer.state_dict())

    fit(twin, 0, callbacks=[waiting, keras.callbacks.LambdaCallback(on_train_begin=load)])
    assert twin.layers[0].trainable
    assert updates_of(twin.optimizer) == [3, 3, 6, 6, 6, 6]


def test_an_optimizer_that_knows_its_model_refuses_before_it_is_built():
    model, twin, expected = compiled(ox.Adam(0.05, amsgrad=True)), compiled(ox.Adam(0.05)), compiled(ox.Adam(0.05))
    model.optimizer.learning_rate = 0.5
    fit(model), fit(expected)
    with pytest.raises(ValueError, match="velocity_hat"):
        twin.optimizer.load_state_dict(model.optimizer.state_dict())
    assert not twin.optimizer.built
    fit(twin)
    assert_same_bits(snapshot(twin.weights), snapshot(expected.weights))


def test_a_refusal_that_comes_late_leaves_new_state_and_the_loaded_hyperparameters():
    model, late, expected = compiled(ox.Adam(0.05, amsgrad=True)), ox.Adam(0.05), compiled(ox.Adam(0.5))
    model.optimizer.learning_rate = 0.5
    fit(model), fit(expected)
    late.load_state_dict(model.optimizer.state_dict())
    with pytest.raises((ValueError, RuntimeError), match="velocity_hat"):  # Keras wraps what its own `build` raises.
        fit(twin := compiled(late))
    fit(twin)
    assert_same_bits(snapshot(twin.weights), snapshot(expected.weights))


@pytest.mark.once
def test_state_is_checked_against_the_saved_options_while_the_optimizer_keeps_its_own():
    seen = []

    class Watched(ox.Muon):
        def variable_options(self, variable):
            seen.append((self.exclude_layers, second.exclude_layers))
            return super().variable_options(variable)

    w, first, second = variable(np.eye(2), name="kernel"), Watched(), Watched()
    first.exclude_layers = ["kernel"]
    apply(first, [np.eye(2)], [w]), second.build([w])
    state = first.state_dict()
    del state["variables"][0]["slots"]["velocity"], seen[:]
    with pytest.raises(ValueError, match="this optimizer has.*velocity"):
        second.load_state_dict(state)
    assert set(seen) == {(("kernel",), ())}


@pytest.mark.once
def test_a_shared_optimizer_is_saved_for_the_model_that_is_saved(tmp_path):
    first = compiled(ox.Adam(0.05, groups=[ox.Group(lambda v: v.ndim == 1, lr_multiplier=0.5)]))
    second = compiled(first.optimizer, keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]))
    fit(first, 2), fit(second)
    first.save(tmp_path / "first.keras")
    loaded = keras.models.load_model(tmp_path / "first.keras")
    assert updates_of(loaded.optimizer) == [6] * 6
    fit(first), fit(loaded)
    assert_same_bits(snapshot(loaded.weights), snapshot(first.weights))


@pytest.mark.only("jax")
def test_a_step_that_is_refused_after_others_leaves_their_weights():
    class Refusing(ox.SGD):
        def apply(self, grads, trainable_variables=None):
            if self.momentum:
                raise ValueError("Refused.")
            super().apply(grads, trainable_variables)

    class Changing(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.model.weights[0].assign(np.ones((4, 4)))
            self.weights = snapshot(self.model.weights)
            self.model.optimizer.add_group(ox.Group("head"), model=self.model)
            self.model.optimizer.momentum = 0.5

    model, changing = compiled(Refusing()), Changing()
    with pytest.raises(ValueError, match="Refused"):
        fit(model, callbacks=[changing])
    assert_same_bits(snapshot(model.weights), changing.weights)
    assert int(model.optimizer.iterations) == 1


@pytest.mark.once
def test_a_compiled_optimizer_builds_with_a_group_of_frozen_layers():
    model = small_model()
    model.get_layer("low").trainable = False
    compiled(ox.SGD(groups=[ox.Group("low", lr_multiplier=0.5)]), model).optimizer.build(model.trainable_variables)
    assert model.optimizer.built


@pytest.mark.parametrize("way", ["by hand", "weights"])
def test_a_run_under_mixed_float16_resumes(way, tmp_path):
    with policy("mixed_float16"):
        model, twin = compiled(ox.Adam(0.05)), compiled(ox.Adam(0.05))
    model.optimizer.dynamic_scale.assign(2.0**17)
    fit(model, 2)
    if way == "weights":
        _by_weights(model, twin, tmp_path)
    else:
        values, state = pickle.loads(pickle.dumps((snapshot(model.variables), model.optimizer.state_dict())))
        twin.optimizer.bind(twin).load_state_dict(state)
        for v, value in zip(twin.variables, values, strict=True):
            v.assign(value)
    fit(model), fit(twin, 3, initial_epoch=2)
    assert_same_bits(*(snapshot(each.weights + each.optimizer.variables) for each in (twin, model)))


@pytest.mark.once
def test_a_file_that_is_passed_over_leaves_the_loss_scale(tmp_path):
    model, twin = (compiled(keras.optimizers.LossScaleOptimizer(o, 8.0)) for o in (keras.optimizers.Adam(), ox.Adam()))
    twin.optimizer.build(twin.trainable_variables)
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        _by_weights(model, twin, tmp_path)
    assert float(twin.optimizer.dynamic_scale) == 8


@pytest.mark.once
def test_state_waits_for_variables_that_come_in_a_later_call():
    variables, first, second = [variable([0], name=name) for name in "ab"], ox.SGD(1, 0.5), ox.SGD(1, 0.5)
    apply(first, [[1], [2]], variables)
    second.load_state_dict(first.state_dict())
    for w in variables:
        apply(second, [[0]], [w])
    assert_close(variables, [[-1.5], [-3]])
