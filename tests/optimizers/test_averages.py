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
    fit(model)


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
    model = small_model()
    model.compile(KINDS["ema"](), "mse")
    fit(model)
    with pytest.raises(RuntimeError, match="took steps within"), model.optimizer.averaged():
        fit(model)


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
