"""A resumed run gets the batches of a run that was never stopped, or `Checkpoint` says at the start why it cannot."""

import importlib
import multiprocessing
import random

import keras
import numpy as np
import pytest
import runs
from helpers import BACKEND, KERAS_VERSION, assert_same_bits, needs_processes, no_warning, small_data
from runs import assert_resumes, plain

from keras_optx.callbacks import Checkpoint

pytestmark = pytest.mark.filterwarnings("error:If this run is resumed")
X, Y = small_data()
needs_several_steps = pytest.mark.skipif(
    BACKEND == "torch" and KERAS_VERSION < (3, 16), reason="This Keras takes one step a call on PyTorch."
)


def _arrays():
    return {"x": X, "y": Y, "batch_size": 4}


def _tensors():
    """The examples as a `tf.data.Dataset`."""
    return importlib.import_module("tensorflow").data.Dataset.from_tensor_slices((X, Y))


def _of_unknown_size():
    return _tensors().filter(lambda x, y: True).shuffle(24, seed=1).batch(4)


def _noisy(x, y):
    return x + importlib.import_module("tensorflow").random.uniform((), seed=3), y


def _stream(draws):
    while True:
        for rows in np.split(draws.permutation(24), 6):
            yield X[rows] + np.float32(draws.normal()), Y[rows]


class Shuffled(keras.utils.PyDataset):
    """Each order is a shuffle of the one before."""

    num_batches = 6

    def __init__(self, draws, is_noisy=True, **arguments):
        super().__init__(**arguments)
        self.order, self.draws, self.is_noisy = np.arange(24), draws, is_noisy

    def __getitem__(self, index):
        rows = self.order[4 * index :][:4]
        return X[rows] + np.float32(self.draws.normal() if self.is_noisy else 0), Y[rows]

    def on_epoch_end(self):
        self.draws.shuffle(self.order)


def _with_noise_from_a_closure():
    draws = random.Random(0)

    class Noisy(keras.utils.PyDataset):
        num_batches = 6

        def __getitem__(self, index):
            return X[index::6] + np.float32(draws.random()), Y[index::6]

    return Noisy()


class Examples:
    def __init__(self, draws=np.random):
        self.draws = draws

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return X[index] + np.float32(self.draws.normal()), Y[index]


def _loader(examples, **arguments):
    (torch := importlib.import_module("torch")).manual_seed(0)
    return torch.utils.data.DataLoader(examples, 4, shuffle=True, **arguments)


DATA = {
    "a generator that draws from np.random": lambda: {"x": _stream(np.random), "steps_per_epoch": 5},
    "a PyDataset that draws from np.random": lambda: {"x": Shuffled(np.random), "validation_data": Shuffled(np.random)},
    "a PyDataset with a generator of its own": lambda: {"x": Shuffled(np.random.default_rng(0))},
    "a PyDataset with a generator in a closure": lambda: {"x": _with_noise_from_a_closure()},
    "a PyDataset with threads": lambda: {"x": Shuffled(np.random.default_rng(0), False, workers=2)},
    "validation data that goes on": lambda: {
        **_arrays(),
        "validation_data": Shuffled(np.random.default_rng(0)),
        "validation_steps": 2 if BACKEND != "tensorflow" else None,  # Its threads would lose batches at random.
    },
}
TF_DATA = {
    "of unknown size": _of_unknown_size,
    "of another size in each epoch": lambda: _tensors().shuffle(24, seed=2).take(18).filter(_is_positive).batch(2),
    "shuffled and cached": lambda: _tensors().shuffle(24, seed=1).cache().batch(4),
    "with noise": lambda: _tensors().batch(4).map(_noisy),
    "with a random layer": lambda: _tensors().batch(4).map(_with_layer(keras.layers.GaussianNoise(0.1, seed=0))),
}
LOADERS = {
    "shuffled": lambda: _loader(Examples()),
    "with a generator in its dataset": lambda: _loader(Examples(np.random.default_rng(0))),
    "with workers that stay": pytest.param(
        lambda: _loader(Examples(), num_workers=1, persistent_workers=True),
        marks=[needs_processes, pytest.mark.only("torch"), pytest.mark.exhaustive],
    ),
}


def _is_positive(x, y):
    return x[0] > -0.5


def _with_layer(layer):
    return lambda x, y: (layer(x, training=True), y)


def _assert_resumes_data(folder, data, make=plain, **arguments):
    def seeded():
        keras.utils.set_random_seed(0)
        return {"epochs": 4, **data()}

    assert_resumes(folder, make, **{"crashes": [14]} | arguments, data=seeded)


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_data_from_python(data, tmp_path):
    _assert_resumes_data(tmp_path, data)


@pytest.mark.only("tensorflow")
@pytest.mark.parametrize("dataset", TF_DATA.values(), ids=TF_DATA)
@pytest.mark.sampled(6)
def test_a_dataset_of_tensorflow(dataset, tmp_path):
    _assert_resumes_data(tmp_path, lambda: {"x": dataset()})


@pytest.mark.only("tensorflow")
@pytest.mark.exhaustive
def test_a_repeated_shuffle_does_not_depend_on_how_far_a_thread_has_read(tmp_path):
    """Stock Keras's order does, so the batches are compared between runs with a `Checkpoint`."""
    import tensorflow as tf

    def train(folder, *callbacks, prefetches):
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = prefetches
        model = plain(0)
        data = _tensors().shuffle(24, seed=1).take(12).repeat(2).batch(4).with_options(options)
        runs.train(model, [Checkpoint(tmp_path / folder, 1), *callbacks], 4, x=data)
        return runs.bits(model)

    with pytest.raises(runs.Crash):
        train("stopped", runs.crash_after(14), prefetches=True)
    assert_same_bits(train("stopped", prefetches=True), train("straight", prefetches=False))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.only("jax", "torch")
def test_a_dataset_of_tensorflow_on_another_backend(tmp_path):
    _assert_resumes_data(tmp_path, lambda: {"x": _of_unknown_size()})


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
def test_a_data_loader(loader, tmp_path):
    pytest.importorskip("torch")
    _assert_resumes_data(tmp_path, lambda: {"x": loader()})


@pytest.mark.only("tensorflow")
@pytest.mark.exhaustive
def test_a_generator_that_a_thread_reads_ahead_beside_a_callback_that_draws(tmp_path):
    def callbacks(model):
        return [keras.callbacks.LearningRateScheduler(lambda epoch: random.uniform(0.01, 0.05))]

    _assert_resumes_data(tmp_path, DATA["a generator that draws from np.random"], callbacks=callbacks)


@needs_several_steps
@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("data", [_arrays, lambda: {"x": Shuffled(np.random)}], ids=["arrays", "a PyDataset"])
def test_steps_per_execution_that_does_not_divide_an_epoch(data, tmp_path):
    _assert_resumes_data(tmp_path, data, lambda seed: plain(seed, steps_per_execution=4), crashes=[3, 2])


@needs_several_steps
@pytest.mark.exhaustive("tensorflow")
@pytest.mark.parametrize(("batches", "steps"), [(7, 3), pytest.param(13, 4, marks=pytest.mark.exhaustive)])
def test_another_steps_per_execution_takes_every_batch_once(batches, steps, tmp_path):
    runs.train(straight := plain(0), [], **_arrays())
    with pytest.raises(runs.Crash):
        runs.train(plain(0), [Checkpoint(tmp_path, 1), runs.crash_after(batches)], **_arrays())
    runs.train(resumed := plain(0, steps_per_execution=steps), [Checkpoint(tmp_path, 1)], **_arrays())
    assert int(resumed.optimizer.iterations.numpy()) == 18
    for ours, expected in zip(resumed.get_weights(), straight.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)


@pytest.mark.exhaustive("tensorflow")
def test_a_checkpoint_after_the_last_batch_of_data_of_unknown_length(tmp_path):
    def data():
        return {"x": ((X[i::4], Y[i::4]) for i in range(4)), "validation_data": (X, Y), "epochs": 1}

    def fail(epoch, logs):
        raise runs.Crash

    expected = runs.train(straight := plain(0), [], **data()).history
    with pytest.raises(runs.Crash):
        runs.train(plain(0), [Checkpoint(tmp_path, 4), keras.callbacks.LambdaCallback(on_epoch_end=fail)], **data())
    resumed = plain(1)
    assert runs.train(resumed, [Checkpoint(tmp_path, 4)], **data()).history == expected
    assert_same_bits(runs.bits(resumed), runs.bits(straight))


@pytest.mark.once
def test_a_script_without_a_seed_resumes_a_generator_that_draws_from_numpy(tmp_path):
    def train(model):
        np.random.seed(None)
        runs.train(model, [Checkpoint(tmp_path, 8)], x=_stream(np.random), steps_per_epoch=5)
        return runs.bits(model)

    expected = train(plain(0))
    (tmp_path / runs.files(tmp_path)[-1]).unlink()
    assert_same_bits(train(plain(1)), expected)


@pytest.mark.once
def test_earlier_epochs_are_not_read_again_where_that_leaves_no_trace(tmp_path, capsys):
    class Printing(Shuffled):
        def __getitem__(self, index):
            print("read")
            return super().__getitem__(index)

    runs.train(plain(0), [Checkpoint(tmp_path)], 5, x=Printing(np.random))
    capsys.readouterr()
    runs.train(plain(0), [Checkpoint(tmp_path)], 6, x=Printing(np.random))
    assert capsys.readouterr().out.count("read") == 1 + 5 + 6  # Keras's first look, a batch an epoch, and the last.


@pytest.mark.only("torch")
@needs_processes
def test_the_workers_of_a_loader_end_with_fit(tmp_path):
    earlier, loader = set(multiprocessing.active_children()), _loader(Examples(), num_workers=1)
    runs.train(plain(0), [Checkpoint(tmp_path)], 1, x=loader)
    assert set(multiprocessing.active_children()) <= earlier
    assert loader.multiprocessing_context is None


def _assert_warns_at_the_start(folder, match, model, **data):
    with pytest.warns(UserWarning, match=f"not be exactly the same run.*{match}"), pytest.raises(runs.Crash):
        runs.train(model, [Checkpoint(folder), runs.crash_after(1)], **data)


@pytest.mark.once
def test_data_that_will_not_come_again_is_named_at_the_start(tmp_path):
    for data in (Shuffled(np.random.default_rng()), _stream(np.random.default_rng())):
        _assert_warns_at_the_start(tmp_path, "NumPy generator without a seed", plain(0), x=data)
    _assert_warns_at_the_start(tmp_path, "in no fixed order", plain(0), x=Shuffled(np.random, workers=2))
    threaded = Shuffled(np.random, is_noisy=False, workers=2)
    _assert_warns_at_the_start(tmp_path, "`steps_per_epoch`", plain(0), x=threaded, steps_per_epoch=2)
    model = plain(0)
    np.random.set_bit_generator(np.random.MT19937())
    _assert_warns_at_the_start(tmp_path, "shuffled before `fit`", model, x=Shuffled(np.random))


@pytest.mark.only("tensorflow")
@pytest.mark.exhaustive
def test_what_tensorflow_cannot_repeat_is_named_at_the_start(tmp_path):
    import tensorflow as tf

    model = plain(0)
    tf.random.set_seed(None)
    _assert_warns_at_the_start(tmp_path, "without a seed", model, x=_tensors().shuffle(24).batch(4))
    _assert_warns_at_the_start(tmp_path, "timing", model, x=_tensors().batch(4).map(_noisy, num_parallel_calls=2))
    with no_warning("exactly"):
        runs.train(runs.dropping(), [Checkpoint(tmp_path / "dropout")], 1)
    noisy = keras.Sequential([keras.Input((4,)), keras.layers.Lambda(lambda x: _noisy(x, x)[0], (4,)), model])
    noisy.compile("sgd", "mse")
    _assert_warns_at_the_start(tmp_path, "`tf.random`", noisy, **_arrays())
