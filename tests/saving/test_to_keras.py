"""Handing a model over to someone who has only Keras."""

import contextlib

import keras
import numpy as np
import pytest
import table
from forks import run_python
from helpers import (
    apply,
    assert_close,
    assert_same_bits,
    fit,
    has_twin,
    policy,
    small_data,
    small_model,
    snapshot,
    variable,
)
from test_loading import compiled
from test_saving import Unnamed
from test_script_and_file import with_several

import keras_optx as ox
from keras_optx.functions.catalogue import BY_NAME

pytestmark = pytest.mark.filterwarnings("error:.*(Skipping|afresh)")


def names_nothing_of_ours(saveable):
    return "keras_optx" not in str(keras.saving.serialize_keras_object(saveable))


@pytest.mark.parametrize("case", table.STOCK, ids=str)
@pytest.mark.once
def test_the_twin_goes_on_as_if_keras_had_trained_all_along(case):
    weights, gradients = table.stream(table.SHAPES[:2])
    results = []
    for library in (keras.optimizers, ox):
        variables, optimizer = [variable(w) for w in weights], getattr(library, case.name)(**case.arguments)
        optimizer.exclude_from_weight_decay([variables[1]])
        for index, step in enumerate(gradients):
            optimizer = ox.to_keras(optimizer) if index == 4 else optimizer
            apply(optimizer, step, variables)
        optimizer.finalize_variable_values(variables)
        results.append(variables)
    assert isinstance(optimizer, getattr(keras.optimizers, case.name))
    assert_close(results[1], snapshot(results[0]))


def _run(library):
    rate = keras.optimizers.schedules.CosineDecay(0.05, 12)
    return compiled(library.LossScaleOptimizer(library.AdamW(rate, gradient_accumulation_steps=2), 8.0, 2))


@pytest.mark.slow
@pytest.mark.exhaustive("jax")
def test_a_file_loads_and_resumes_where_our_package_cannot_be_imported(tmp_path):
    fit(model := _run(ox)), fit(stock := _run(keras.optimizers), 2)
    outer = keras.Sequential([keras.Input((4,)), model])
    outer.compile(ox.SOAP(ox.schedules.Warmup(0.1, 5), guards=[ox.guards.SkipNonFinite()]), "mse")
    outer.optimizer.build(outer.trainable_variables)
    before = outer.get_weights()
    with pytest.warns(UserWarning, match="`SOAP`, `guards`, the schedule"):
        assert ox.to_keras(outer) is outer
    assert_same_bits(outer.get_weights(), before)
    outer.save(tmp_path / "outer.keras")
    code = """
        import sys, warnings, keras, numpy as np
        sys.modules["keras_optx"] = None
        warnings.filterwarnings("error", "Skipping")
        model = keras.models.load_model(f"{sys.argv[1]}/outer.keras").layers[0]
        model.fit(*np.load(f"{sys.argv[1]}/data.npz").values(), batch_size=8, shuffle=False, verbose=0)
        np.savez(f"{sys.argv[1]}/end.npz", *model.get_weights())
    """
    np.savez(tmp_path / "data.npz", *small_data())
    run_python(code, tmp_path)
    assert_close(stock.weights, np.load(tmp_path / "end.npz").values())
    fit(model)
    assert_close(model.weights, snapshot(stock.weights))


@pytest.mark.once
@pytest.mark.parametrize("cls", [*BY_NAME.values(), ox.LBFGS])
def test_every_class_has_a_nearest_one_that_trains(cls):
    w = variable(np.ones((2, 2)))
    is_in_keras = has_twin(cls.__name__) or cls is ox.AMSGrad
    with contextlib.nullcontext() if is_in_keras else pytest.warns(UserWarning, match="Left behind"):
        twin = ox.to_keras(cls(ox.Adam()) if issubclass(cls, ox.Wrapper) else cls())
    apply(twin, [np.eye(2)], [w])
    assert names_nothing_of_ours(twin)
    assert w.numpy()[0, 0] < 1
    assert abs(w.numpy()).max() > 0.9 or cls is ox.Ftrl  # It computes the weights from its slots alone.


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "name", "rate", "left"),
    [
        (lambda: ox.Adam(0.05, groups=[ox.Group("low")], l2=0.1), "Adam", 0.05, "`l2`, `groups`"),
        (lambda: ox.Adam(0.05, lr_multiplier=0.5), "Adam", 0.025, "`lr_multiplier`"),
        (lambda: ox.Adam(0.05, ox.schedules.Warmup(0.9, 9)), "Adam", 0.05, "`beta_1`"),
        (lambda: ox.Lookahead(ox.SGD(0.05)), "SGD", 0.05, "the class `Lookahead`"),
        (lambda: ox.AdEMAMix(0.05, weight_decay=0.1), "AdamW", 0.05, "the class `AdEMAMix`"),
        (lambda: ox.Prodigy(), "Adam", 0.001, "the class `Prodigy`"),
        (lambda: ox.SGD(ox.schedules.Warmup(0.1, 6)), "SGD", 0.05, "the schedule"),
        (lambda: ox.SGD(ox.schedules.WholeRun(0.1, 3)), "SGD", 0.01, "the schedule"),
    ],
)
def test_what_keras_lacks_is_named_and_the_nearest_class_starts_afresh(make, name, rate, left):
    fit(model := compiled(make()))
    with pytest.warns(UserWarning, match=f"state: {left}"):
        twin = ox.to_keras(model).optimizer
    assert type(twin).__name__ == name
    assert (int(twin.iterations), float(twin.learning_rate)) == (0, pytest.approx(rate))
    assert names_nothing_of_ours(model)


@pytest.mark.once
@pytest.mark.parametrize("slot_dtype", ["bfloat16", "8bit"])
def test_narrow_slots_are_widened(slot_dtype):
    w, optimizers = variable(np.ones(5)), [ox.AMSGrad(slot_dtype=slot_dtype), keras.optimizers.Adam(amsgrad=True)]
    for optimizer in optimizers:
        apply(optimizer, [np.arange(1, 6)], [w])
    for ours, theirs in zip(ox.to_keras(optimizers[0]).variables, optimizers[1].variables, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=0.15)


@pytest.mark.once
def test_the_average_of_a_variable_that_was_never_updated_is_the_variable():
    model = small_model()
    model.layers[0].trainable = False
    fit(compiled(ox.SGD(0.0, use_ema=True), model))
    model.trainable, before = True, model.get_weights()
    fit(ox.to_keras(model))
    assert_close(model.weights, before)


@pytest.mark.once
def test_loss_scaling_that_compile_has_added_is_kept(tmp_path):
    with policy("mixed_float16"):
        fit(model := compiled(ox.Adam(0.05)), 2)
        scale, steps = float(model.optimizer.dynamic_scale), int(model.optimizer.iterations)
        assert names_nothing_of_ours(ox.to_keras(model))
        model.save(tmp_path / "model.keras")
        optimizer = keras.models.load_model(tmp_path / "model.keras").optimizer
    assert type(optimizer) is keras.optimizers.LossScaleOptimizer
    assert (float(optimizer.dynamic_scale), int(optimizer.iterations)) == (scale, steps)


@with_several
@pytest.mark.once
@pytest.mark.parametrize("by", ["map", "function"])
def test_several_optimizers_go_on(by):
    def several(library):
        default, of_head = library.Adam(0.05), library.SGD(0.1, 0.9)
        choices = ox.OptimizerMap(default, {".*head.*": of_head})
        return compiled(ox.MultiOptimizer(choices if by == "map" else lambda v: choices(v)))

    fit(model := several(ox)), fit(stock := several(keras.optimizers), 2)
    fit(ox.to_keras(model))
    assert_close(model.weights, snapshot(stock.weights))
    assert names_nothing_of_ours(model)


def test_optimizers_in_attributes_are_replaced_and_stay_shared():
    model, shared = Unnamed(), ox.Adam()
    model.first, model.others = shared, {"pair": [shared, ox.SGD()], "stock": (stock := keras.optimizers.Lion())}
    ox.to_keras(model)
    assert all(map(isinstance, model.others["pair"], [keras.optimizers.Adam, keras.optimizers.SGD]))
    assert (model.first, model.others["stock"]) == (model.others["pair"][0], stock)


@pytest.mark.once
def test_an_optimizer_that_released_gradients_lets_go_of_the_model():
    model = compiled(optimizer := ox.SGD(0.1, release_gradients=True))
    optimizer.build(model.trainable_variables)
    stock = compiled(keras.optimizers.SGD(0.1))
    fit(ox.to_keras(model)), fit(stock)
    assert_close(model.weights, snapshot(stock.weights))


@pytest.mark.once
def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="`model` must be a Keras model or an optimizer"):
        ox.to_keras("adam")
