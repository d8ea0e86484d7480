"""Saving, and resuming to the same bits."""

import copy
import json
import pickle

import keras
import numpy as np
import pytest
import table
from forks import run_python
from helpers import (
    BACKEND,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    inner_of,
    no_warning,
    small_model,
    snapshot,
    variable,
)

import keras_optx as ox
from keras_optx.functions.catalogue import BY_NAME

on_tensorflow = pytest.mark.only("tensorflow")


def elaborate_model():
    """Uses every kind of state. An epoch ends in the middle of an accumulation."""
    model = small_model()
    optimizer = ox.AMSBound(
        0.02,
        weight_decay=0.5,
        gradient_accumulation_steps=2,
        beta_1=ox.schedules.Warmup(0.9, 4, 0.5),
        groups=[ox.Group(lambda v: v.ndim < 2, name="biases", use_ema=True), ox.Group(model.layers[0], l2=0.1)],
        guards=[ox.guards.ClipMomentNorm(1.0, after=1, order=np.inf), ox.guards.SkipNonFinite()],
    )
    optimizer.exclude_from_weight_decay([model.weights[2]], ["bias"])
    model.compile(optimizer, "mse")
    return model


def first_epoch(model, **arguments):
    fit(model, **arguments)
    model.optimizer.groups["biases"].lr_multiplier = 0.3
    model.optimizer.learning_rate = 0.01
    return model


def everything(model):
    return snapshot(model.weights + model.optimizer.variables)


def resume_in_every_way(folder):
    def built():
        model = elaborate_model()
        model.optimizer.build(model.trainable_variables)
        return model

    models = {
        "keras": keras.models.load_model(f"{folder}/model.keras"),
        "pickle": pickle.loads((folder / "model.pickle").read_bytes()),
        "weights": built(),
        "weights, unbuilt": elaborate_model(),
    }
    for name in ("weights", "weights, unbuilt"):
        models[name].load_weights(f"{folder}/model.weights.h5")
    if BACKEND == "tensorflow":
        import tensorflow as tf

        models |= {"checkpoint": built(), "checkpoint, unbuilt": elaborate_model()}
        for name in ("checkpoint", "checkpoint, unbuilt"):
            tf.train.Checkpoint(model=models[name], optimizer=models[name].optimizer).read(f"{folder}/checkpoint")
    for name, model in models.items():
        fit(model, 3, initial_epoch=1) if name == "weights, unbuilt" else fit(model, 2)
    return {name: everything(model) for name, model in models.items()}


@pytest.mark.exhaustive("jax")
@pytest.mark.slow
def test_every_format_resumes_bit_for_bit_in_a_fresh_process(tmp_path):
    model = first_epoch(elaborate_model())
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    if BACKEND == "tensorflow":
        import tensorflow as tf

        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(tmp_path / "checkpoint"))
    fit(model, 2)
    assert model.optimizer.stats()["clipped_steps"] > 0
    code = """
        import pathlib, pickle, sys, test_saving
        folder = pathlib.Path(sys.argv[1])
        (folder / "results").write_bytes(pickle.dumps(test_saving.resume_in_every_way(folder)))
    """
    run_python(code, tmp_path)
    results = pickle.loads((tmp_path / "results").read_bytes())
    assert len(results) >= 4
    for result in results.values():
        assert_same_bits(result, everything(model))


def test_backup_and_restore(tmp_path):
    def run(backup, epochs, **arguments):
        model = elaborate_model()
        fit(model, epochs, callbacks=[keras.callbacks.BackupAndRestore(tmp_path / backup, **arguments)])
        return everything(model)

    run("interrupted", 1, delete_checkpoint=False)
    assert_same_bits(run("interrupted", 3), run("whole", 3))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_an_optimizer_pickled_alone_keeps_its_state(duplicate):
    weights, gradients = table.stream(table.SHAPES[:2])
    case = table.Case("AdamW", {"learning_rate": 0.1, "gradient_accumulation_steps": 2}, (([1], {"beta_1": 0.5}),))
    variables, optimizer, _ = table.train(case, weights, gradients[:3], ["float32"] * 2)
    optimizer.learning_rate = 0.03
    others, twin = [variable(v.numpy()) for v in variables], duplicate(duplicate(optimizer))
    for step in gradients[3:]:
        apply(optimizer, step, variables), apply(twin, step, others)
    assert_same_bits(snapshot(others), snapshot(variables))


@pytest.mark.parametrize("cls", BY_NAME.values())
@pytest.mark.once
def test_config_goes_through_json(cls):
    first = ox.schedules.StepDecay(0.1, 2)
    first = ox.Adam(first) if issubclass(cls, ox.Wrapper) else first
    optimizer = cls(first, l2=0.1, clipvalue=np.inf, guards=[ox.guards.ClipNorm(1, np.inf)])
    text = json.dumps(keras.optimizers.serialize(optimizer), allow_nan=False)
    loaded, steps = keras.optimizers.deserialize(json.loads(text)), []
    assert type(loaded) is cls
    (guard,) = loaded.guards
    assert (loaded.l2, loaded.clipvalue, type(guard), guard.limit, guard.order) == (
        0.1,
        np.inf,
        ox.guards.ClipNorm,
        1,
        np.inf,
    )
    for twin in (optimizer, loaded):
        apply(twin, [np.eye(2) * 3], [w := variable(np.ones((2, 2)))])
        steps.append(w.numpy())
    assert_same_bits(steps[:1], steps[1:])
    assert float(loaded.learning_rate) == pytest.approx(0.1)


def _reloaded(model, tmp_path):
    model.save(tmp_path / "model.keras")
    with no_warning("Skipping"):
        return keras.models.load_model(tmp_path / "model.keras")


def _continue_alike(model, loaded):
    fit(model), fit(loaded)
    assert_same_bits(everything(loaded), everything(model))


@pytest.mark.sampled(3)
def test_exclusions_and_accumulators_are_kept(scaling, tmp_path):
    model, optimizer = small_model(), ox.AdamW(0.01, 5.0, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay([model.weights[0]], ["bias"])
    model.compile(scaling(optimizer), "mse")
    fit(model)
    _continue_alike(model, _reloaded(model, tmp_path))


@pytest.mark.sampled(3)
def test_freezing_after_training_keeps_the_rest_exact(scaling, tmp_path):
    model = small_model()
    model.compile(scaling(ox.Adam(0.01, groups=[ox.Group("low|middle", lr_multiplier=0.5)])), "mse")
    fit(model)
    model.get_layer("low").trainable = False
    loaded = _reloaded(model, tmp_path)
    model.compile(model.optimizer, "mse")
    _continue_alike(model, loaded)


@pytest.mark.sampled(3)
def test_state_that_arrived_out_of_order_is_saved_in_the_order_of_the_model(scaling, tmp_path):
    model = small_model()
    model.get_layer("low").trainable = False
    model.compile(scaling(ox.Adam(0.01)), "mse")
    fit(model, 2, callbacks=[ox.callbacks.Unfreeze(model.get_layer("low"), 1, lr_multiplier=0.1)])
    _continue_alike(model, _reloaded(model, tmp_path))


@keras.saving.register_keras_serializable("tests")
class Unnamed(keras.Model):
    """Its layers get new automatic names whenever it is loaded."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.low, self.head = keras.layers.Dense(4), keras.layers.Dense(1)

    def build(self, shape):
        self.low.build(shape), self.head.build(shape)

    def call(self, x):
        return self.head(self.low(x))


@pytest.mark.parametrize("epochs", [0, 1])
def test_groups_survive_renamed_layers(epochs, tmp_path):
    model = Unnamed()
    model(np.ones((1, 4)))
    groups = [ox.Group(f"{model.low.name}/kernel", lr_multiplier=0.1), ox.Group(lambda v: v.ndim < 2, beta_1=0.5)]
    model.compile(ox.Adam(0.05, groups=groups), "mse")
    fit(model, epochs) if epochs else None
    loaded = _reloaded(model, tmp_path)
    assert loaded.low.name != model.low.name
    _continue_alike(model, loaded)


def test_a_group_of_frozen_layers_survives(tmp_path):
    model = small_model()
    model.layers[0].trainable = False
    model.compile(ox.SGD(0.1, groups=[ox.Group(model.layers[0], lr_multiplier=0.1)]), "mse")
    fit(model)
    loaded = _reloaded(model, tmp_path)
    for each in (model, loaded):
        each.layers[0].trainable = True
        each.compile(each.optimizer, "mse")
    _continue_alike(model, loaded)


def test_weights_loaded_as_a_starting_point_leave_a_new_optimizer_alone(tmp_path):
    first_epoch(elaborate_model()).save_weights(tmp_path / "pretrained.weights.h5")
    model = small_model()
    model.compile(ox.Adam(1e-5), "mse")
    with pytest.warns(UserWarning, match="Skipping variable loading"):
        model.load_weights(tmp_path / "pretrained.weights.h5")
    assert (int(model.optimizer.iterations), float(model.optimizer.learning_rate)) == (0, pytest.approx(1e-5))


def _trained(optimizer, shapes=((2,), (3,))):
    variables = [variable(np.ones(shape), name=f"w{i}") for i, shape in enumerate(shapes)]
    for _ in range(2):
        optimizer.built or optimizer.build(variables)
        apply(inner_of(optimizer), [np.full(shape, len(shapes[0]) + 1) for shape in shapes], variables)
    return optimizer


def test_state_dict_rolls_back_everything():
    optimizer = _trained(ox.Adam(0.1, groups=[ox.Group("w1")], guards=[ox.guards.ClipNorm(1)]))
    state, before = optimizer.state_dict(), snapshot(optimizer.variables)
    optimizer.learning_rate, optimizer.groups[0].beta_1 = 0.5, 0.1
    optimizer.apply([keras.ops.ones(2), keras.ops.ones(3)])
    optimizer.load_state_dict(state)
    assert_same_bits(snapshot(optimizer.variables), before)
    assert optimizer.groups[0].overrides == {}


@pytest.mark.once
def test_state_dict_holds_sums_that_were_accumulated_by_hand():
    w, first, second = variable([0]), ox.SGD(1), ox.SGD(1)
    first.accumulate([keras.ops.ones(1)], [w])
    second.load_state_dict(first.state_dict())
    second.accumulate([keras.ops.ones(1) * 2], [w])
    second.step()
    assert_close([w], [[-3]])


def _damaged(state):
    state["variables"][1]["slots"]["velocity"] = np.zeros(7)
    return state


@pytest.mark.parametrize(
    ("make_state", "message"),
    [
        (lambda: _trained(ox.SGD(0.5)).state_dict(), "SGD.*Adam"),
        (lambda: _trained(ox.Adam(0.5), [(2,), (4,)]).state_dict(), r"'w1'.*\(4,\).*\(3,\)"),
        (lambda: _trained(ox.Adam(0.5), [(2,)]).state_dict(), "only the optimizer has 'w1'"),
        (lambda: _trained(ox.Adam(0.5, amsgrad=True)).state_dict(), "velocity_hat"),
        (lambda: _trained(ox.Adam(0.5, groups=[ox.Group("w0")])).state_dict(), "groups"),
        (lambda: _damaged(_trained(ox.Adam(0.5)).state_dict()), "`velocity` of 'w1'"),
        (lambda: {"state": {}, "param_groups": []}, "not a keras-optx"),
    ],
)
@pytest.mark.once
def test_foreign_state_is_refused_and_nothing_changes(make_state, message, scaling):
    optimizer = _trained(scaling(ox.Adam(0.1)))
    before = snapshot(optimizer.variables)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make_state())
    assert_same_bits(snapshot(optimizer.variables), before)


def test_set_weights():
    source, target = _trained(ox.Adam(0.1)), _trained(ox.Adam(0.1))
    source.apply([keras.ops.ones(2), keras.ops.ones(3)])
    target.set_weights(snapshot(source.variables))
    assert_same_bits(snapshot(target.variables), snapshot(source.variables))
    with pytest.raises(ValueError, match="`weights`"):
        target.set_weights(snapshot(source.variables)[:-1])


@pytest.mark.parametrize("case", table.STOCK, ids=str)
@pytest.mark.sampled(3)
def test_from_keras_goes_on_where_keras_stopped(case):
    weights, gradients = table.stream(table.SHAPES[:2])
    results = []
    for switches in (False, True):
        variables, optimizer = [variable(w) for w in weights], getattr(keras.optimizers, case.name)(**case.arguments)
        optimizer.exclude_from_weight_decay([variables[1]])
        for index, step in enumerate(gradients):
            optimizer = ox.from_keras(optimizer) if switches and index == 4 else optimizer
            apply(optimizer, step, variables)
        optimizer.finalize_variable_values(variables)
        results.append(variables)
    assert type(optimizer) is getattr(ox, case.name)
    assert_close(results[1], snapshot(results[0]))


def test_a_run_saved_with_stock_keras_goes_on_with_ours(tmp_path):
    stock = small_model()
    stock.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.05), 8.0, 2), "mse")
    fit(stock)
    stock.save_weights(tmp_path / "stock.weights.h5")
    converted, from_weights = _reloaded(stock, tmp_path), small_model()
    converted.compile(ox.from_keras(converted.optimizer), "mse")
    from_weights.compile(ox.LossScaleOptimizer(ox.Adam(), 8.0, 2), "mse")
    from_weights.optimizer.build(from_weights.trainable_variables)
    from_weights.load_weights(tmp_path / "stock.weights.h5")
    fit(stock)
    for model in (converted, from_weights):
        fit(model)
        assert_close(
            [*model.weights, model.optimizer.dynamic_scale], snapshot([*stock.weights, stock.optimizer.dynamic_scale])
        )


@pytest.mark.once
def test_from_keras_refuses_what_it_has_no_twin_for():
    for optimizer in (type("Adam", (keras.optimizers.Adam,), {})(), "adam"):
        with pytest.raises(ValueError, match="must be Keras's own"):
            ox.from_keras(optimizer)


@pytest.mark.once
def test_from_keras_refuses_a_slot_that_keras_has_renamed():
    stock = keras.optimizers.Adam()
    stock.build([variable([1])])
    vars(stock)["_second_moments"] = vars(stock).pop("_velocities")
    with pytest.raises(NotImplementedError, match=f"Keras {keras.__version__}.*velocity"):
        ox.from_keras(stock)
