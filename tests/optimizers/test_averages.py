"""`averaged()` and `UseAverage`."""

import keras
import numpy as np
import pytest
import table
from helpers import apply, assert_close, assert_same_bits, fit, small_data, small_model, snapshot, variable

import keras_optx as ox

KINDS = {
    "ema": lambda: ox.SGD(0.1, use_ema=True, ema_momentum=0.7),
    "swa": lambda: ox.SWA(ox.SGD(0.1), start=1),
    "schedule-free": lambda: ox.ScheduleFreeAdamW(0.05),
}


@pytest.mark.only("torch")
@pytest.mark.parametrize("kind", KINDS)
def test_the_average_is_that_of_its_peer(kind):
    import schedulefree
    import torch
    from torch.optim import swa_utils

    (start,), gradients = table.stream([(3, 2)])
    w, optimizer, module = variable(start), KINDS[kind](), torch.nn.ParameterList([torch.tensor(start)])
    mean = swa_utils.AveragedModel(module, avg_fn=swa_utils.get_ema_avg_fn(0.7) if kind == "ema" else None)
    peer = torch.optim.SGD(module.parameters(), 0.1)
    if kind == "schedule-free":
        peer = schedulefree.AdamWScheduleFree(module.parameters(), 0.05)
        peer.train()
    for index, (g,) in enumerate(gradients):
        apply(optimizer, [g], [w])
        module[0].grad = torch.tensor(g)
        peer.step()
        if index or kind == "ema":
            mean.update_parameters(module)
    if kind == "schedule-free":
        peer.eval()
    before = snapshot([w])
    with optimizer.averaged(), optimizer.averaged():
        assert_close([w], [(module if kind == "schedule-free" else mean.module)[0].detach().numpy()])
    assert_same_bits(snapshot([w]), before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_fit_validates_and_saves_at_the_average_and_trains_as_without(kind, tmp_path):
    class Watching(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.raw = snapshot(self.model.weights)
            with self.model.optimizer.averaged():
                self.average, self.loss = snapshot(self.model.weights), self.model.evaluate(*small_data(), verbose=0)

    plain, model, watching, path = small_model(), small_model(), Watching(), tmp_path / "last.weights.h5"
    for each in (plain, model):
        each.compile(KINDS[kind](), "mse")
    fit(plain, 2, callbacks=[watching])
    callbacks = [ox.callbacks.UseAverage(keep=False), keras.callbacks.ModelCheckpoint(path, save_weights_only=True)]
    history = fit(model, 2, callbacks=callbacks, validation_data=small_data()).history
    assert history["val_loss"][-1] == pytest.approx(watching.loss)
    assert_same_bits(snapshot(model.weights), watching.raw)
    assert not np.allclose(watching.raw[0], watching.average[0])
    plain.load_weights(path)
    assert_same_bits(snapshot(plain.weights), watching.average)

    fit(model, callbacks=[watching, ox.callbacks.UseAverage()])
    assert_same_bits(snapshot(model.weights), watching.average)
    assert_same_bits(watching.raw, watching.average)


def test_a_model_that_is_saved_before_its_first_step_trains(tmp_path):
    model, twin = compiled("ema"), compiled("ema")
    model.optimizer.build(model.trainable_variables)
    model.save_weights(tmp_path / "m.weights.h5")
    fit(model), fit(twin)
    assert_same_bits(snapshot(model.weights), snapshot(twin.weights))


def compiled(kind):
    model = small_model()
    model.compile(KINDS[kind](), "mse")
    return model


def validated(model, epochs, *callbacks):
    return fit(model, epochs, callbacks=list(callbacks), validation_data=small_data()).history


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(2)
def test_the_average_is_applied_once_however_the_run_is_cut(kind, tmp_path):
    whole, cut = compiled(kind), compiled(kind)
    loss = validated(whole, 3, ox.callbacks.UseAverage())["val_loss"][-1]
    fit(cut, callbacks=[ox.callbacks.UseAverage()])
    cut.save(tmp_path / "model.keras")
    cut = keras.models.load_model(tmp_path / "model.keras")
    for _ in range(2):
        fit(cut, callbacks=[ox.callbacks.UseAverage()])
    with cut.optimizer.averaged():
        assert_same_bits(snapshot(cut.weights), snapshot(whole.weights))
    assert cut.evaluate(*small_data(), batch_size=8, callbacks=[ox.callbacks.UseAverage()], verbose=0) == loss
    assert_same_bits(snapshot(cut.weights), snapshot(whole.weights))


@pytest.mark.once
def test_a_step_of_ones_own_goes_on_from_the_weights_in_training_unless_they_were_assigned():
    kept, plain = compiled("schedule-free"), compiled("schedule-free")
    fit(kept, callbacks=[ox.callbacks.UseAverage()]), fit(plain)
    for model in (kept, plain):
        model.weights[1].assign(np.ones(4))
        apply(model.optimizer, [np.ones(w.shape) for w in model.weights], model.weights)
    assert_same_bits(snapshot(kept.weights), snapshot(plain.weights))


def stateless_step(model):
    values, state = ([v.value for v in own] for own in (model.trainable_variables, model.optimizer.variables))
    values, _ = model.optimizer.stateless_apply(state, [keras.ops.ones(v.shape) for v in values], values)
    return list(map(keras.ops.convert_to_numpy, values))


@pytest.mark.only("jax", "torch")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("callbacks", [[], [ox.callbacks.UseAverage()]], ids=["alone", "UseAverage"])
@pytest.mark.sampled(2)
def test_a_stateless_loop_goes_on_from_a_moving_average_as_in_keras(callbacks):
    ours, theirs = small_model(), small_model()
    for model, library in ((ours, ox), (theirs, keras.optimizers)):
        model.compile(library.Adam(0.05, use_ema=True, ema_momentum=0.7), "mse")
        fit(model, callbacks=callbacks if model is ours else [])
    for found, expected in zip(stateless_step(ours), stateless_step(theirs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.only("jax", "torch")
def test_a_stateless_loop_refuses_a_schedule_free_average_until_the_weights_in_training_are_back():
    kept, plain = compiled("schedule-free"), compiled("schedule-free")
    fit(kept, callbacks=[ox.callbacks.UseAverage()]), fit(plain)
    with pytest.raises(RuntimeError, match=r"hold their average.*keep=False.*make_train_function"):
        stateless_step(kept)
    kept.make_train_function()
    assert_same_bits(stateless_step(kept), stateless_step(plain))


@pytest.mark.parametrize("moment", ["on_test_batch_end", "on_epoch_end", "on_train_batch_end"])
@pytest.mark.sampled(2)
def test_after_an_interruption_it_goes_on_from_the_weights_in_training(moment):
    def interrupt(index, logs):
        if index == (0 if moment == "on_epoch_end" else 2):
            raise KeyboardInterrupt

    whole, cut, interrupting = compiled("ema"), compiled("ema"), keras.callbacks.Callback()
    interrupting.async_safe = False
    setattr(interrupting, moment, interrupt)
    validated(whole, 2, ox.callbacks.UseAverage())
    with pytest.raises(KeyboardInterrupt):
        validated(cut, 1, ox.callbacks.UseAverage(), interrupting)
    validated(cut, 1, ox.callbacks.UseAverage())
    assert_same_bits(snapshot(cut.weights), snapshot(whole.weights))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(3)
def test_loaded_weights_have_their_average_before_any_step(kind, tmp_path):
    model, twin, frozen = compiled(kind), compiled(kind), compiled(kind)
    fit(model, 2, callbacks=[ox.callbacks.UseAverage(keep=False)])
    model.save_weights(tmp_path / "m.weights.h5")
    twin.load_weights(tmp_path / "m.weights.h5"), frozen.load_weights(tmp_path / "m.weights.h5")
    frozen.trainable = False
    with model.optimizer.averaged(), twin.optimizer.averaged(), frozen.optimizer.averaged():
        for loaded in (twin, frozen):
            assert_same_bits(snapshot(loaded.weights), snapshot(model.weights))


@pytest.mark.exhaustive("tensorflow")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("kind", ["ema", "schedule-free"])
@pytest.mark.sampled(2)
def test_the_order_of_callbacks_changes_nothing(kind, order, tmp_path):
    def run(folder, epochs):
        backup = keras.callbacks.BackupAndRestore(tmp_path / folder, delete_checkpoint=False)
        validated(model := compiled(kind), epochs, *[ox.callbacks.UseAverage(), backup][::order])
        return snapshot(model.weights)

    run("cut", 1)
    assert_same_bits(run("cut", 3), run("whole", 3))

    model, stopping = compiled(kind), keras.callbacks.EarlyStopping(mode="max", patience=9, restore_best_weights=True)
    losses = validated(model, 3, *[ox.callbacks.UseAverage(), stopping][::order])["val_loss"]
    with model.optimizer.averaged():
        assert model.evaluate(*small_data(), batch_size=8, verbose=0) == max(losses) > losses[-1]


@pytest.mark.only("tensorflow")
def test_a_checkpoint_knows_that_the_weights_hold_the_average(tmp_path):
    import tensorflow as tf

    model, twin = compiled("schedule-free"), compiled("schedule-free")
    fit(model, callbacks=[ox.callbacks.UseAverage()])
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(model=twin, optimizer=twin.optimizer).read(path)
    fit(model), fit(twin)
    assert_same_bits(snapshot(twin.weights), snapshot(model.weights))


def test_it_restores_after_an_error_and_leaves_the_untrained_alone():
    variables, optimizer = [variable([1]), variable([1 + 2j], "complex64"), variable([5])], ox.SWA(ox.SGD(1))
    optimizer.build(variables)
    for _ in range(3):
        apply(optimizer, [[1], [1]], variables[:2])
    with pytest.raises(RuntimeError, match="cannot take a step within"), optimizer.averaged():
        inside = snapshot(variables)
        apply(optimizer, [[1]], variables[:1])
    np.testing.assert_allclose(inside, [[-1], [-1 + 2j], [5]])
    np.testing.assert_allclose(snapshot(variables), [[-2], [-2 + 2j], [5]])


@pytest.mark.only("tensorflow")
def test_steps_that_were_traced_before_are_reported():
    import tensorflow as tf

    model = small_model()
    model.compile(KINDS["ema"](), "mse")
    fit(model)
    with pytest.raises(RuntimeError, match="cannot take a step within"), model.optimizer.averaged():
        fit(model)
    step = tf.function(lambda: apply(model.optimizer, [np.ones(4)], model.weights[1:2]))
    step()
    with pytest.raises(RuntimeError, match="took steps within"), model.optimizer.averaged():
        step()


@pytest.mark.once
def test_an_optimizer_without_an_average_is_refused_before_training():
    model = small_model()
    model.compile(ox.Adam(), "mse")
    with pytest.raises(ValueError, match="keeps no average"):
        fit(model, callbacks=[ox.callbacks.UseAverage()])
    assert int(model.optimizer.iterations) == 0
    apply(optimizer := ox.ScheduleFreeAdamW(beta_1=0), [[1]], [variable([0])])
    with pytest.raises(ValueError, match="beta_1=0"), optimizer.averaged():
        pass
