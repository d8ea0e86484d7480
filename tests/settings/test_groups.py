"""Parameter groups, and changing things in the middle of training."""

import keras
import numpy as np
import pytest
from helpers import (
    apply,
    assert_close,
    assert_same_bits,
    fit,
    inner_of,
    no_warning,
    small_model,
    snapshot,
    updates_of,
    variable,
)

import keras_optx as ox

traced_backends = pytest.mark.only("tensorflow", "jax")


def _rates(optimizer, variables):
    """How far a gradient of 1 moves each variable."""
    before = snapshot(variables)
    apply(optimizer, [np.ones(v.shape) for v in variables], variables)
    return [round(float(np.mean(old - v.numpy())), 4) for old, v in zip(before, variables, strict=True)]


def test_every_way_to_choose_and_the_first_match_wins(lowering):
    model = small_model()
    groups = [
        ox.Group([model.weights[5]], lr_multiplier=2),
        ox.Group("low/k", lr_multiplier=3),
        ox.Group(lambda v: v.ndim < 2, learning_rate=0.5),
        ox.Group(model.get_layer("middle"), lr_multiplier=5),
    ]
    optimizer = ox.SGD(1, groups=groups)
    assert _rates(optimizer, model.weights) == [3, 0.5, 5, 0.5, 1, 2]
    assert optimizer.groups.names() == ["group_0", "low/k", "group_2", "middle"]

    optimizer.learning_rate = 0.1
    optimizer.groups["middle"].lr_multiplier = 7
    del optimizer.groups[2].learning_rate
    groups[1].update_scale = 2
    assert _rates(optimizer, model.weights) == [0.6, 0.1, 0.7, 0.1, 0.1, 0.2]
    assert float(optimizer.groups["middle"].learning_rate) == pytest.approx(0.1)

    optimizer.add_group(ox.Group("bias", lr_multiplier=0))  # It does not take from an explicit list.
    assert _rates(optimizer, model.weights) == [0.6, 0, 0.7, 0, 0.1, 0.2]


@pytest.mark.once
def test_one_list_of_groups_can_serve_two_optimizers():
    w, groups = variable([0], name="w"), [ox.Group("w", lr_multiplier=2)]
    first, second = ox.SGD(1, groups=groups), ox.SGD(1, groups=groups)
    second.groups["w"].lr_multiplier = 3
    assert (_rates(first, [w]), _rates(second, [w])) == ([2], [3])


def test_exclusions_hold_across_groups(lowering):
    variables = [variable([1], name="kernel"), variable([1], name="bias")]
    optimizer = ox.SGD(1, groups=[ox.Group(variables, weight_decay=0.5, l2=0.25)])
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert _rates(optimizer, variables) == [1.75, 1]


@pytest.mark.once
def test_layerwise_decay():
    model = small_model()
    assert _rates(ox.SGD(1, groups=ox.layerwise_decay(model, 0.5)), model.weights) == [0.25, 0.25, 0.5, 0.5, 1, 1]


@pytest.mark.once
def test_groups_that_make_no_sense_are_named():
    model = small_model()
    kernel = model.weights[0]
    for target in ("decoder", [], lambda v: False, small_model().layers[0]):
        with pytest.raises(ValueError, match="'lost' matches no variable"):
            ox.SGD(groups=[ox.Group(target, name="lost")]).build(model.weights)
    with pytest.raises(ValueError, match="low/kernel.*'one' and 'two'"):
        ox.SGD(groups=[ox.Group([kernel], name="one"), ox.Group([kernel], name="two")])
    with pytest.raises(TypeError, match="'unordered'.*set"):
        ox.Group({kernel.path}, name="unordered")
    with pytest.raises(ValueError, match="'broken' is not a regular expression"):
        ox.Group("(", name="broken")
    for name in ("beta_1", "global_clipnorm"):
        with pytest.raises(ValueError, match=f"`{name}` cannot be set for group 'low'"):
            ox.SGD(groups=[ox.Group("low", **{name: 0.5})])
    optimizer = ox.SGD(groups=[ox.Group("low")])
    optimizer.build(model.weights)
    with pytest.raises(ValueError, match="`lr` cannot be set"):
        optimizer.groups["low"].lr = 1
    with pytest.raises(ValueError, match="'decoder' matches no variable"):
        optimizer.add_group(ox.Group("decoder"))
    assert optimizer.groups.names() == ["low"]


def test_a_frozen_layer_counts_as_a_match():
    model = small_model()
    model.get_layer("low").trainable = False
    model.compile(ox.SGD(groups=[ox.Group("low/kernel"), ox.Group(model.get_layer("low"))]), "mse")
    fit(model)
    assert updates_of(model.optimizer) == [3] * 4


@traced_backends
def test_numbers_change_without_retracing_and_other_changes_are_refused(lowering):
    traces = []

    def loss(y, predicted):
        traces.append(None)
        return keras.losses.mean_squared_error(y, predicted)

    model, optimizer = small_model(), ox.SGD(0.1, momentum=0.5, groups=[ox.Group("low")])
    model.compile(optimizer, loss)
    fit(model)
    count, before = len(traces), snapshot(model.weights)
    optimizer.groups["low"].update_scale = 0
    optimizer.momentum = 0.25
    fit(model)
    assert len(traces) == count
    assert [np.array_equal(a, b.numpy()) for a, b in zip(before, model.weights, strict=True)] == [True] * 2 + [
        False
    ] * 4

    for target, name, value in (
        (optimizer, "weight_decay", 0.1),
        (optimizer, "nesterov", True),
        (optimizer, "learning_rate", ox.schedules.StepDecay(0.1, 5)),
        (optimizer.groups["low"], "clipnorm", 1.0),
    ):
        with pytest.raises(ValueError, match=f"`{name}` would not reach a step that is already traced"):
            setattr(target, name, value)
    with pytest.raises(ValueError, match="already traced"):
        optimizer.add_group(ox.Group("head", lr_multiplier=0))
    assert optimizer.weight_decay is None
    fit(model)

    model.compile(optimizer, loss)
    optimizer.weight_decay = 0.1
    fit(model)


def test_between_eager_steps_anything_may_change(lowering):
    w, optimizer = variable([1]), ox.SGD(1)
    assert _rates(optimizer, [w]) == [1]
    optimizer.momentum, optimizer.learning_rate = 0.5, ox.schedules.StepDecay(1, 1, 0.5)
    assert _rates(optimizer, [w]) + _rates(optimizer, [w]) == [0.5, 0.5]


@pytest.mark.only("jax")
def test_a_change_that_the_jax_trainer_would_lose_is_refused():
    model, optimizer = small_model(), ox.SGD()
    model.compile(optimizer, "mse")
    change = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(optimizer, "lr_multiplier", 0.5)
    )
    with pytest.raises(RuntimeError, match=r"self\.model\.optimizer"):
        fit(model, callbacks=[change])


def test_plateau_lowers_every_group_under_loss_scaling(scaling):
    model = small_model()
    model.compile(scaling(ox.SGD(0.5, groups=[ox.Group("low", lr_multiplier=0.1)])), "mse")
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0, min_delta=1e9)
    fit(model, 3, callbacks=[plateau])
    inner = inner_of(model.optimizer)
    assert _rates(inner, model.weights) == [0.0125] * 2 + [0.125] * 4


def _with_frozen_base(scaling, **arguments):
    model = small_model()
    model.get_layer("low").trainable = False
    model.compile(scaling(ox.Adam(0.01, **arguments)), "mse")
    return model


def test_unfreeze_and_compile_with_the_same_optimizer(scaling):
    model = _with_frozen_base(scaling)
    fit(model)
    model.get_layer("low").trainable = True
    model.compile(model.optimizer, "mse")
    fit(model)
    assert updates_of(model.optimizer) == [3] * 2 + [6] * 4


def test_unfreeze_in_the_middle_of_fit_equals_two_fits(scaling):
    staged, plain = _with_frozen_base(scaling), _with_frozen_base(scaling)
    fit(staged, 3, callbacks=[ox.callbacks.Unfreeze(staged.get_layer("low"), epoch=1, lr_multiplier=0.1)])
    fit(plain)
    plain.get_layer("low").trainable = True
    inner = inner_of(plain.optimizer)
    inner.add_group(ox.Group("low", lr_multiplier=0.1), model=plain)
    fit(plain, 2)
    assert updates_of(staged.optimizer) == [6] * 2 + [9] * 4
    assert_same_bits(snapshot(staged.weights), snapshot(plain.weights))
    assert 0 < np.abs(staged.weights[0].numpy() - small_model().weights[0].numpy()).max() < 0.007


def test_add_group_in_the_middle_of_an_epoch(scaling):
    class Thaw(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 0:
                self.model.get_layer("low").trainable = True
                inner = inner_of(self.model.optimizer)
                inner.add_group(ox.Group(self.model.get_layer("low")), model=self.model)

    model = _with_frozen_base(scaling)
    fit(model, callbacks=[Thaw()])
    assert updates_of(model.optimizer) == [2] * 2 + [3] * 4


def test_a_bare_unfreezing_trains():
    model = _with_frozen_base(lambda optimizer: optimizer)
    thaw = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model.get_layer("low"), "trainable", True))
    fit(model, 2, callbacks=[thaw])
    assert updates_of(model.optimizer) == [3] * 2 + [6] * 4


class Crash(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("group", [{}, {"lr_multiplier": 0.5}], ids=str)
@pytest.mark.sampled(3)
@pytest.mark.filterwarnings("error:Skipping")  # Or the run that does not fit would go on, and replace the backup.
def test_a_backup_made_after_unfreezing(group, scaling, tmp_path):
    def run(*callbacks, unfreeze=True, backup=True):
        model = _with_frozen_base(scaling)
        callbacks += (keras.callbacks.BackupAndRestore(tmp_path),) if backup else ()
        callbacks += (ox.callbacks.Unfreeze(model.get_layer("low"), 1, **group),) if unfreeze else ()
        fit(model, 4, callbacks=list(callbacks))
        return snapshot(model.weights + model.optimizer.variables)

    with pytest.raises(InterruptedError):
        run(Crash())
    with pytest.raises(ValueError, match="6 variables and the optimizer has 4.*low/kernel"):
        run(unfreeze=False)
    assert_same_bits(run(), run(backup=False))


@pytest.mark.once
def test_unfreeze_checks_its_arguments_before_training():
    model = _with_frozen_base(lambda optimizer: optimizer)
    with pytest.raises(ValueError, match="`lr_mult` cannot be set"):
        fit(model, callbacks=[ox.callbacks.Unfreeze(model.get_layer("low"), 5, lr_mult=0.1)])
    with pytest.raises(ValueError, match="not part of the model"):
        fit(model, callbacks=[ox.callbacks.Unfreeze(small_model(), 5)])
    assert int(model.optimizer.iterations) == 0


def test_summary(lowering):
    model, printed = small_model(), []
    optimizer = ox.Adam(
        0.5, groups=[ox.Group("low", lr_multiplier=0.25, name="[base]")], guards=[ox.guards.ClipNorm(2)]
    )
    _rates(optimizer, model.weights)
    optimizer.summary(print_fn=printed.append)
    row = printed[0].partition("[base]")[2]
    assert all(part in row for part in ("low/kernel", " 20 ", "lr_multiplier=0.25", "160.00 B", lowering))
    assert all(part in printed[0] for part in ("learning_rate=0.5", "Total state: 360.00 B", "ClipNorm(limit=2.0"))


@pytest.mark.once
def test_layerwise_decay_opens_a_backbone_or_names_it():
    backbone = small_model()
    model = keras.Sequential([keras.Input((4,)), backbone, keras.layers.Dense(1, name="task")])
    with pytest.warns(UserWarning, match=f"'{backbone.name}'.*nested=True"):
        assert len(ox.layerwise_decay(model, 0.5)) == 2
    with no_warning("nested"):
        assert len(ox.layerwise_decay(model, 0.5, nested=False)) == 2
        optimizer, before = ox.SGD(1, groups=ox.layerwise_decay(model, 0.5, nested=True)), snapshot(model.weights)
    apply(optimizer, [np.ones(w.shape) for w in model.weights], model.weights)
    assert_close(model.weights, [w - 0.5 ** (3 - i // 2) for i, w in enumerate(before)])
