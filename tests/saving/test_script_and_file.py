"""A file gives state, and the script gives settings."""

import contextlib

import keras
import numpy as np
import pytest
from helpers import apply, assert_close, assert_same_bits, fit, small_data, small_model, snapshot, updates_of, variable
from test_loading import compiled
from test_saving import Unnamed

import keras_optx as ox

pytestmark = pytest.mark.filterwarnings("error:.*(Skipping|afresh)")
with_several = pytest.mark.skipif(not hasattr(ox, "MultiOptimizer"), reason="This Keras has no MultiOptimizer.")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.weights.h5"


def skipping(reason=""):
    return pytest.warns(UserWarning, match=f"Skipping variable loading.*{reason}")


class Assigning(keras.callbacks.Callback):
    """Assigns hyperparameters after each epoch, as `ReduceLROnPlateau` does."""

    def __init__(self, holder=lambda optimizer: optimizer, **values):
        super().__init__()
        self.holder, self.values = holder, values

    def on_epoch_end(self, epoch, logs=None):
        for name, value in self.values.items():
            setattr(self.holder(self.model.optimizer), name, value)


def saved(optimizer, path, **lowered):
    fit(model := compiled(optimizer), callbacks=[Assigning(**lowered)])
    model.save_weights(path)
    return model


def loaded(optimizer, path, is_built=False):
    model = compiled(optimizer, small_model(5))
    if is_built:
        model.optimizer.build(model.trainable_variables)
    model.load_weights(path)
    return model


def rate_of(optimizer):
    return pytest.approx(float(optimizer.learning_rate))


NEW = {
    "plain": lambda library: library.Adam(0.01),
    "schedule": lambda library: library.Adam(keras.optimizers.schedules.CosineDecay(0.01, 8)),
    "scaled": lambda library: library.LossScaleOptimizer(library.Adam(0.01), 8.0, 2),
    "from a config": lambda library: library.deserialize(library.serialize(library.Adam(0.01))),
}


@pytest.mark.parametrize("kind", NEW)
@pytest.mark.sampled(5)
def test_a_new_optimizer_starts_afresh_as_in_keras(kind, path):
    saved(NEW[kind](ox), path, learning_rate=1e-7)
    with skipping():
        fit(stock := loaded(NEW[kind](keras.optimizers), path))
    ours = loaded(NEW[kind](ox), path)
    with skipping("initial_epoch"):
        fit(ours)
    assert_close(ours.weights, snapshot(stock.weights))


@pytest.mark.once
@pytest.mark.parametrize("first", ["evaluate", "build", "averaged"])
@pytest.mark.parametrize("training", ["fit", "train_on_batch", "apply"])
def test_nothing_between_loading_and_training_resumes_the_run(first, training, path):
    def train(model):
        if training == "apply":
            apply(model.optimizer, [np.ones(w.shape) for w in model.weights], model.weights)
        else:
            fit(model) if training == "fit" else model.train_on_batch(*small_data())
        return snapshot(model.weights + model.optimizer.variables)

    source = saved(ox.Adam(0.01, use_ema=True), path, learning_rate=1e-7)
    model, expected = loaded(ox.Adam(0.01, use_ema=True), path), compiled(ox.Adam(0.01, use_ema=True))
    expected.set_weights(source.get_weights())
    if first == "averaged":
        with model.optimizer.averaged():
            pass
    else:
        model.evaluate(*small_data(), verbose=0) if first == "evaluate" else model.optimizer.build(model.weights)
    with skipping():
        assert_same_bits(train(model), train(expected))


@pytest.mark.parametrize("library", [ox, keras.optimizers], ids=["ours", "stock"])
@pytest.mark.sampled(2)
def test_an_initial_epoch_resumes(library, scaling, path):
    whole, resumed = saved(scaling(library.Adam(0.05)), path, learning_rate=0.01), loaded(scaling(ox.Adam(0.05)), path)
    resumed.evaluate(*small_data(), verbose=0)
    fit(whole), fit(resumed, 2, initial_epoch=1)
    assert_close(resumed.weights, snapshot(whole.weights))


@pytest.mark.once
def test_an_initial_epoch_resumes_a_run_that_had_unfrozen_layers(path):
    def run(model, epochs, initial_epoch=0):
        fit(model, epochs, initial_epoch=initial_epoch, callbacks=[ox.callbacks.Unfreeze(model.layers[0], 1, l2=0.5)])
        return snapshot(model.weights)

    whole, resumed = small_model(), small_model(5)
    for model in (whole, resumed):
        model.layers[0].trainable = False
        compiled(ox.Adam(0.05), model)
    run(whole, 2)
    whole.save_weights(path), resumed.load_weights(path)
    assert_same_bits(run(resumed, 3, 2), run(whole, 3, 2))


@pytest.mark.once
@pytest.mark.parametrize("epoch", [2, 3])
def test_resuming_unfreezes_as_many_stages_as_the_saved_run_had(epoch, path):
    def run(model, epochs, initial_epoch=0):
        stages = [ox.callbacks.Unfreeze(model.layers[i], 2 - i, amsgrad=bool(i), l2=0.1) for i in (0, 1)]
        lowering = Assigning(lambda optimizer: optimizer.groups[-1] if optimizer.groups else optimizer, beta_1=0.5)
        fit(model, epochs, initial_epoch=initial_epoch, callbacks=[*stages, lowering])
        return snapshot(model.weights)

    whole, resumed = small_model(), small_model(5)
    for model in (whole, resumed):
        model.layers[0].trainable = model.layers[1].trainable = False
        compiled(ox.Adam(0.05), model)
    run(whole, epoch)
    whole.save_weights(path), resumed.load_weights(path)
    assert_same_bits(run(resumed, 4, epoch), run(whole, 4, epoch))


@keras.saving.register_keras_serializable("tests")
class WithItsOwnOptimizer(Unnamed):
    """It is compiled without the optimizer that it steps, as a GAN is."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.own = ox.Adam(0.05)

    def train_step(self, data):
        apply(self.own, [w.numpy() for w in self.weights], self.weights)
        return {"loss": 0.0}


@pytest.mark.once
@pytest.mark.parametrize(("way", "updates"), [("load_model", 6), ("initial_epoch", 6), ("load_weights", 3)])
def test_an_optimizer_in_an_attribute_follows_the_same_rule(way, updates, tmp_path):
    model, twin = WithItsOwnOptimizer(), WithItsOwnOptimizer()
    for each in (model, twin):
        each(np.ones((1, 4))), each.compile(None)
    fit(model), model.save(tmp_path / "model.keras")
    if way == "load_model":
        (twin := keras.models.load_model(tmp_path / "model.keras", compile=False)).compile(None)
    else:
        twin.load_weights(tmp_path / "model.keras")
    with skipping() if way == "load_weights" else contextlib.nullcontext():
        fit(twin, 2, initial_epoch=1) if way == "initial_epoch" else fit(twin)
    assert updates_of(twin.own) == [updates] * 4


def test_a_second_stage_keeps_its_optimizer_when_it_loads_the_first_ones_weights(path):
    ends = []
    for library in (ox, keras.optimizers):
        model = small_model()
        model.layers[0].trainable = False
        fit(compiled(library.Adam(0.1), model)), model.save_weights(path)
        model.layers[0].trainable = True
        fit(compiled(library.Adam(0.001), model))
        with skipping():
            model.load_weights(path)
        assert rate_of(model.optimizer) == 0.001
        fit(model), ends.append(model.weights)
    assert_close(ends[0], snapshot(ends[1]))


@pytest.mark.once
def test_an_optimizer_that_is_built_for_more_variables_than_the_file_has_starts_afresh(path):
    model = small_model()
    model.layers[0].trainable = False
    fit(compiled(ox.Adam(), model)), model.save_weights(path)
    with skipping("only the optimizer has"):
        assert updates_of(loaded(ox.Adam(), path, is_built=True).optimizer) == [0] * 6


@pytest.mark.parametrize(
    "make", [lambda: ox.SGD(0.1, 0.9), lambda: ox.Adam(amsgrad=True), lambda: ox.Adam(groups=[ox.Group("low")])]
)
@pytest.mark.sampled(4)
def test_weights_load_past_state_that_does_not_fit(make, path):
    source = saved(ox.Adam(), path)
    fit(model := compiled(make(), small_model(5)))
    before = model.optimizer.state_dict()
    with skipping():
        model.load_weights(path)
    assert_same_bits(model.get_weights(), source.get_weights())
    np.testing.assert_equal(model.optimizer.state_dict(), before)


def _restarted(way, folder, optimizer, epochs, *callbacks):
    """One start of a script that resumes in that way. Returns its optimizer."""
    model, path, is_restart = compiled(optimizer), folder / "run.weights.h5", any(folder.iterdir())
    if way == "tf.train.Checkpoint":
        import tensorflow as tf

        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.read(str(folder / "run")) if is_restart else None
        fit(model, callbacks=list(callbacks)), checkpoint.write(str(folder / "run"))
    elif way == "ModelCheckpoint":
        model.load_weights(path) if is_restart else None
        saving = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
        fit(model, epochs, initial_epoch=epochs - 1, callbacks=[*callbacks, saving])
    elif way == "Checkpoint":
        fit(model, epochs, callbacks=[*callbacks, ox.callbacks.Checkpoint(folder)])
    else:
        fit(model, epochs, callbacks=[*callbacks, keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)])
    assert int(model.optimizer.iterations) == 3 * epochs
    return model.optimizer


@pytest.mark.parametrize(
    "way",
    [
        "Checkpoint",
        pytest.param("BackupAndRestore", marks=pytest.mark.only("jax", "torch")),
        pytest.param("ModelCheckpoint", marks=pytest.mark.once),
        pytest.param("tf.train.Checkpoint", marks=pytest.mark.only("tensorflow")),
    ],
)
def test_a_lowered_rate_comes_back_until_the_script_is_edited(way, tmp_path):
    _restarted(way, tmp_path, ox.SGD(0.1), 1, Assigning(learning_rate=0.02))
    assert rate_of(_restarted(way, tmp_path, ox.SGD(0.1), 2)) == 0.02
    assert rate_of(_restarted(way, tmp_path, ox.SGD(0.005), 3)) == 0.005


def _with(optimizer, **values):
    for name, value in values.items():
        setattr(optimizer, name, value)
    return optimizer


def _by_variable(value):
    (optimizer := ox.SGD(1.0)).learning_rate.assign(value)
    return optimizer


def _by_group(value):
    _with((optimizer := ox.SGD(groups=[ox.Group("low")])).groups["low"], lr_multiplier=value)
    return optimizer


def _itself(optimizer):
    return optimizer


def _group(optimizer):
    return optimizer.groups["low"]


SETTINGS = {
    "assigned rate": (lambda x: _with(ox.SGD(1.0), learning_rate=x), _itself, "learning_rate"),
    "rate's variable": (_by_variable, _itself, "learning_rate"),
    "schedule": (lambda x: ox.SGD(ox.schedules.StepDecay(x, 99)), _itself, "learning_rate"),
    "rescaled": (lambda x: _with(ox.SGD(ox.schedules.StepDecay(1.0, 99)), learning_rate=x), _itself, "learning_rate"),
    "loss scaling": (lambda x: ox.LossScaleOptimizer(ox.SGD(x), 8.0), _itself, "learning_rate"),
    "wrapper": (lambda x: ox.Lookahead(ox.SGD(x)), _itself, "learning_rate"),
    "momentum": (lambda x: ox.SGD(momentum=x), _itself, "momentum"),
    "group": (lambda x: ox.SGD(groups=[ox.Group("low", learning_rate=x)]), _group, "learning_rate"),
    "assigned in a group": (_by_group, _group, "lr_multiplier"),
}


@pytest.mark.once
@pytest.mark.parametrize("kind", SETTINGS)
def test_every_way_to_give_a_setting_wins_once_it_is_edited(kind, tmp_path):
    make, holder, name = SETTINGS[kind]
    _restarted("Checkpoint", tmp_path, make(0.1), 1, Assigning(holder, **{name: 0.02}))
    for epochs, given, expected in ((2, 0.1, 0.02), (3, 0.005, 0.005), (4, 0.005, 0.005)):
        optimizer = _restarted("Checkpoint", tmp_path, make(given), epochs)
        assert float(getattr(holder(optimizer), name)) == pytest.approx(expected)


@pytest.mark.once
def test_what_a_loop_of_ones_own_assigns_is_state():
    w, first = variable([1.0]), _with(ox.SGD(1.0), learning_rate=0.5)
    for rate in (0.4, 0.3, 0.2):
        apply(first, [[1.0]], [w])
        first.learning_rate = rate
    same, edited = _with(ox.SGD(1.0), learning_rate=0.5), ox.SGD(0.7)
    same.load_state_dict(first.state_dict()), edited.load_state_dict(first.state_dict())
    assert [rate_of(same), rate_of(edited)] == [0.2, 0.7]


@pytest.mark.once
def test_a_run_that_went_through_load_model_is_still_that_of_its_script(path, tmp_path):
    saved(ox.SGD(0.1), path, learning_rate=0.02).save(tmp_path / "model.keras")
    keras.models.load_model(tmp_path / "model.keras").save_weights(path)
    assert rate_of(loaded(ox.SGD(0.1), path, is_built=True).optimizer) == 0.02


@pytest.mark.once
def test_a_lowered_value_follows_its_group_when_the_script_lists_them_in_another_order(path):
    groups = [ox.Group("low"), ox.Group("head")]
    saved(ox.SGD(groups=groups), path, holder=_group, lr_multiplier=0.5)
    resumed = loaded(ox.SGD(groups=[ox.Group("head"), ox.Group("low")]), path, is_built=True).optimizer
    assert [resumed.groups[name].lr_multiplier for name in ("low", "head")] == [0.5, 1]


@with_several
@pytest.mark.once
@pytest.mark.parametrize("is_built", [False, True])
def test_each_of_several_optimizers_keeps_the_scripts_rate(is_built, scaling, path):
    def several(rate):
        return scaling(ox.MultiOptimizer(ox.OptimizerMap(ox.Adam(rate), {".*head.*": ox.SGD(0.1, 0.9)})))

    def inner(optimizer):
        return getattr(optimizer, "inner_optimizer", optimizer).optimizers

    whole = saved(several(0.05), path, holder=lambda optimizer: inner(optimizer)[0], learning_rate=0.02)
    resumed = loaded(several(0.001), path, is_built)
    inner(whole.optimizer)[1].learning_rate = 0.001
    fit(whole), fit(resumed) if is_built else fit(resumed, 2, initial_epoch=1)
    assert [rate_of(own) for own in inner(resumed.optimizer)] == [0.02, 0.001]
    assert_same_bits(*(snapshot(model.weights + model.optimizer.variables[:4]) for model in (resumed, whole)))
