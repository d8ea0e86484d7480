"""A bad batch leaves nothing behind. Keras's own optimizer, on the data without that batch, gives the right values."""

import functools

import keras
import numpy as np
import pytest
from helpers import BACKEND, KERAS_VERSION, assert_close, assert_same_bits, small_data, snapshot

import keras_optx as ox
from keras_optx.callbacks import Rollback
from keras_optx.interface import backend

needs_several_steps = pytest.mark.skipif(
    BACKEND == "torch" and KERAS_VERSION < (3, 16), reason="This Keras takes one step at a time on PyTorch."
)


def normalizing(optimizer, is_built=True, **arguments):
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.GlorotUniform(0))
    model = keras.Sequential([*[keras.Input((4,))] * is_built, keras.layers.BatchNormalization(momentum=0.5), dense])
    model.compile(optimizer, "mse", **arguments)
    return model


def guarded(guard=None, **arguments):
    return ox.SGD(0.05, guards=[guard or ox.guards.SkipNonFinite()], **arguments)


def data_with(factor, *batches):
    """Six batches of four examples, of which some are multiplied by the factor."""
    x, y = small_data()
    factors = np.where(np.isin(np.arange(24) // 4, batches), factor, 1).astype("float32")[:, None]
    return x * factors, y * factors


def train(model, data, *callbacks):
    return model.fit(*data, batch_size=4, shuffle=False, verbose=0, callbacks=list(callbacks))


@functools.cache
def weights_without(*batches, every=None):
    model = normalizing(keras.optimizers.SGD(0.05, gradient_accumulation_steps=every))
    train(model, [part[~np.isin(np.arange(24) // 4, batches)] for part in small_data()])
    return model.get_weights()


WAYS = [
    pytest.param({}, id="plain"),
    pytest.param({"steps_per_execution": 4}, id="several steps", marks=needs_several_steps),
    pytest.param({"jit_compile": True}, id="xla", marks=pytest.mark.only("tensorflow")),
    pytest.param({"run_eagerly": True}, id="eager", marks=pytest.mark.exhaustive("jax")),
]


@pytest.mark.parametrize("arguments", WAYS)
def test_a_guard_alone_keeps_a_nan_out_of_the_statistics(arguments):
    x, y = small_data()
    x[9, 0] = np.nan
    train(model := normalizing(guarded(), **arguments), (x, y))
    assert_close(model.weights, weights_without(2))


@pytest.mark.parametrize("run_eagerly", [False, True])
@pytest.mark.sampled(2)
def test_the_bad_batch_may_be_the_one_that_builds_the_model(run_eagerly):
    train(model := normalizing(guarded(), is_built=False, run_eagerly=run_eagerly), data_with(np.nan, 0))
    assert_close(model.weights, weights_without(0))


def test_a_guard_alone_keeps_a_spike_out_in_train_on_batch():
    model = normalizing(guarded(ox.guards.SkipOnNorm(100)))
    for batch in zip(*(np.split(part, 6) for part in data_with(1e4, 2)), strict=True):
        model.train_on_batch(*batch)
    assert_close(model.weights, weights_without(2))


@pytest.mark.parametrize("steps_per_execution", [1, pytest.param(3, marks=needs_several_steps)])
def test_a_skipped_step_takes_all_of_its_accumulated_batches_along(steps_per_execution):
    optimizer = guarded(ox.guards.SkipOnNorm(100), gradient_accumulation_steps=2)
    model = normalizing(optimizer, steps_per_execution=steps_per_execution)
    train(model, data_with(1e4, 0, 5), rollback := Rollback(optimizer=optimizer))
    assert_close(model.weights, weights_without(0, 1, 4, 5, every=2))
    assert rollback.count == 4


@pytest.mark.once
def test_what_is_assigned_between_accumulated_batches_stands():
    model, (x, y) = normalizing(guarded(gradient_accumulation_steps=2)), small_data()
    model.train_on_batch(x, y)
    model.layers[0].moving_mean.assign(np.full(4, 7.0))
    model.train_on_batch(x * np.nan, y)
    assert_close(model.layers[0].weights[2:], [np.full(4, 7.0), np.ones(4)])


@pytest.mark.parametrize(
    ("guards", "factor"), [([], np.nan), ([ox.guards.SkipOnNorm(100)], 1e5)], ids=["alone", "with a limit"]
)
@pytest.mark.sampled(2)
def test_loss_scaling_drops_the_statistics_of_a_bad_batch(guards, factor):
    scale = 2.0**115  # The spike overflows, and so never reaches the guard.
    train(model := normalizing(ox.LossScaleOptimizer(ox.SGD(0.05, guards=guards), scale)), data_with(factor, 2))
    assert int(model.optimizer.iterations.numpy()) == 5
    assert_close(model.weights, weights_without(2))


@pytest.mark.once
def test_the_search_for_a_loss_scale_keeps_its_statistics_as_in_keras():
    optimizers = guarded(), keras.optimizers.SGD(0.05)
    ours, theirs = (normalizing(keras.optimizers.LossScaleOptimizer(inner, 2.0**125)) for inner in optimizers)
    x, y = small_data()
    train(ours, (x, y + 5)), train(theirs, (x, y + 5))
    assert ours.optimizer.stats()["skipped_steps"] > 0
    assert_close(ours.weights, theirs.get_weights())


@pytest.mark.once
@pytest.mark.filterwarnings("ignore:Every one of the last")
def test_statistics_move_again_when_skips_never_end_unless_rollback_is_told_otherwise():
    alone, told = (normalizing(guarded(ox.guards.SkipOnNorm(1e-9))) for _ in range(2))
    before = alone.get_weights()
    train(alone, small_data(200))
    assert_same_bits(alone.get_weights(), before)
    train(alone, small_data(4)), train(told, small_data(204), Rollback(optimizer=told.optimizer))
    assert_close([alone.layers[0].moving_mean], [small_data(4)[0].mean(0) / 2])
    assert_same_bits(told.get_weights(), before)


@needs_several_steps
def test_rollback_serves_keras_own_optimizers_for_one_fit_and_counts_batches():
    model = normalizing(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.05), 8.0), steps_per_execution=2)
    train(model, data_with(np.nan, 2), rollback := Rollback())
    assert_close(model.weights, weights_without(2))
    step = model.train_function
    train(model, data_with(np.nan, 0, 1), rollback)
    assert (rollback.count, model.train_function) == (3, step)
    train(model, data_with(np.nan, 2))
    assert np.isnan(model.layers[0].moving_mean.numpy()).all()


@pytest.mark.only("torch")
def test_a_step_of_ones_own_may_use_a_guarded_optimizer_that_keras_does_not_know():
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.own_optimizers = normalizing(None), {"inner": guarded()}
            self.built = True

        def train_step(self, data):
            def loss():
                return keras.ops.mean((self.inner(data[0], training=True) - data[1]) ** 2)

            return {"loss": self.own_optimizers["inner"].minimize(loss, self.inner.trainable_weights)}

    (model := Own()).compile()
    train(model, data_with(np.nan, 2))
    assert_close(model.inner.weights, weights_without(2))


@pytest.mark.only("tensorflow", "torch")
def test_a_stateful_layer_goes_on_from_its_state_before_the_bad_batch():
    def trained(optimizer, x, y):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input(batch_shape=(4, 4, 1)), keras.layers.SimpleRNN(1, stateful=True)])
        model.compile(optimizer, "mse")
        train(model, (x[..., None], y))
        return [*model.weights, *model.layers[0].states]

    clean = trained(keras.optimizers.SGD(0.05), *(part[4:] for part in small_data()))
    assert_close(trained(guarded(), *data_with(np.nan, 0)), snapshot(clean))


class Tables(keras.Layer):
    """It has a large constant, and a large table that it writes."""

    def build(self, shape):
        self.constant, self.table = (self.add_weight((5000, 4), "ones", trainable=False) for _ in range(2))

    def call(self, x, training=False):
        if training:
            self.table.assign_add(self.constant * keras.ops.mean(x, 0))
        return x


def test_a_large_table_is_protected_and_a_constant_costs_nothing(monkeypatch):
    model = keras.Sequential([keras.Input((4,)), tables := Tables(), keras.layers.Dense(1)])
    model.compile(guarded(), "mse")
    sizes, isfinite = set(), backend.functions["isfinite"]
    monkeypatch.setitem(backend.functions, "isfinite", lambda x: sizes.add(np.prod(x.shape)) or isfinite(x))
    train(model, data_with(np.nan, 0, 3))
    means = small_data()[0].reshape(6, 4, 4).mean(1)
    assert_close([tables.table], [np.ones((5000, 4)) + means[[1, 2, 4, 5]].sum(0)])
    if BACKEND != "jax" or KERAS_VERSION >= (3, 16):  # An older step returns every variable as a new array.
        assert max(sizes) == 5000 * 4


@pytest.mark.only("torch")
def test_it_reads_nothing_from_an_accelerator_and_does_not_grow_with_the_model(monkeypatch):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    from keras_optx.engine.undoing import terms_for
    from keras_optx.frameworks.torch.undoing import TorchUndoing

    class Operations(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.names = []

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.names += [] if function.is_view else [function.__name__]
            return function(*args, **kwargs or {})

    def operations(depth):
        model = keras.Sequential([keras.Input((4,)), *(keras.layers.BatchNormalization() for _ in range(depth))])
        model.compile(guarded(gradient_accumulation_steps=2), "mse")
        protection = TorchUndoing(model, terms_for([model.optimizer], ()))
        protection.install(lambda: setattr(model, "train_function", lambda batches: {}))
        model.train_function([None])
        with Operations() as seen:
            model.train_function([None])
        return seen.names

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert operations(1) == (names := operations(9))
    assert not any("scalar_dense" in name for name in names)
    monkeypatch.setattr(ox.lowering, "_chosen_mode", "portable")
    train(model := normalizing(guarded()), data_with(np.nan, 2))
    assert_close(model.weights, weights_without(2))


@pytest.mark.only("tensorflow")
@pytest.mark.exhaustive
def test_each_replica_keeps_its_own_statistics_sound(strategy):
    x, y = small_data()
    x[3] = np.nan  # Only the second replica sees it.
    with strategy.scope():
        model = normalizing(guarded(gradient_accumulation_steps=2))
        clean = normalizing(ox.SGD(0.05, gradient_accumulation_steps=2))  # Keras's cannot accumulate on replicas.
    train(model, (x, y), rollback := Rollback()), train(clean, (x[8:], y[8:]))
    for ours, theirs in zip(model.weights, clean.weights, strict=True):
        np.testing.assert_allclose(*(snapshot(backend.placement.copies(w)) for w in (ours, theirs)), atol=1e-5)
    assert rollback.count == 2
