"""State that layers and callbacks keep for themselves, in a run that is stopped and resumed."""

import collections
import dataclasses
import itertools
import zipfile

import keras
import numpy as np
import pytest
import runs
from helpers import BACKEND, KERAS_VERSION, small_data, small_model
from runs import assert_resumes, plain

import keras_optx as ox
from keras_optx.callbacks import Checkpoint

pytestmark = pytest.mark.filterwarnings("error:If this run is resumed")


@pytest.mark.exhaustive("jax")
def test_a_stateful_recurrent_layer(tmp_path):
    def make(seed):
        recurrent = keras.layers.Bidirectional(keras.layers.LSTM(2, stateful=True, unroll=True))
        model = keras.Sequential([keras.Input((4,), 6), keras.layers.Reshape((2, 2)), recurrent, keras.layers.Dense(1)])
        model.compile(ox.SGD(0.1), "mse")
        return model

    assert_resumes(tmp_path, make, [6])


@pytest.mark.only("torch")
def test_a_layer_that_keeps_a_tensor_and_a_count_in_plain_attributes(tmp_path):
    class Remembering(keras.Layer):
        def __init__(self):
            super().__init__()
            self.last, self.calls = keras.ops.zeros(4), 0

        def call(self, x, training=False):
            result = x + self.last / (1 + self.calls)
            if training:
                self.last, self.calls = x.detach().mean(0), self.calls + 1
            return result

    def make(seed):
        model = keras.Sequential([keras.Input((4,)), Remembering(), small_model(seed)])
        model.compile(ox.SGD(0.1), "mse")
        return model

    assert_resumes(tmp_path, make, [6])


@dataclasses.dataclass
class Tracker:
    scale: float
    lowest: float = 9.0


class Steering(keras.callbacks.Callback):
    """Sets the learning rate from state of many kinds."""

    batches = 0
    epochs = []

    def __init__(self, losses):
        super().__init__()
        type(self).epochs = []
        self.losses, self.recent, self.by_batch = losses, collections.deque(maxlen=3), collections.defaultdict(list)
        self.seen, self.tracker, self.draws = set(), Tracker(0.01), np.random.default_rng(0)
        self.total, self.mean, self.kernel = keras.Variable(0.0), keras.metrics.Mean(), None

    def on_train_batch_end(self, batch, logs):
        self.batches += 1
        for collection in (self.losses, self.recent, self.by_batch[batch]):
            collection.append(logs["loss"])
        self.seen.add(self.batches % 7)
        self.tracker.lowest = min(self.tracker.lowest, logs["loss"])
        self.total.assign_add(logs["loss"])
        self.mean.update_state(logs["loss"])
        terms = [self.batches, *map(sum, (self.losses, self.recent, self.by_batch[batch], self.seen, self.epochs))]
        terms += [self.tracker.lowest, self.draws.random(), float(self.total.numpy()), float(self.mean.result())]
        terms += [0 if self.kernel is None else float(keras.ops.sum(self.kernel))]
        self.model.optimizer.learning_rate = self.tracker.scale * (2 + np.sin(sum(terms)))

    def on_epoch_end(self, epoch, logs):
        self.epochs.append(epoch + 1)
        self.kernel = keras.ops.convert_to_tensor(self.model.get_weights()[0])


@pytest.mark.exhaustive("jax", "tensorflow")
def test_a_callback_with_state_of_many_kinds(tmp_path):
    made = []

    def callbacks(model):
        made.append((losses := [], Steering(losses)))
        return [made[-1][1]]

    assert_resumes(tmp_path, plain, [6, 3], callbacks)
    (expected, _), (losses, resumed) = made[0], made[-1]
    assert (resumed.batches, Steering.batches, losses) == (12, 0, expected)


@pytest.mark.once
def test_what_training_does_not_change_is_neither_saved_nor_replaced(tmp_path):
    class Plotting(keras.callbacks.Callback):
        def __init__(self, value):
            super().__init__()
            self.images, self.tracker, self.sums = np.full(100_000, value), Tracker(value), np.zeros(2)
            self.styles = [{"colour": "red"}, {"colour": "blue"}]
            self.style = self.styles[0]

        def on_epoch_end(self, epoch, logs):
            self.sums += 1
            self.style = self.styles[1]

    runs.train(plain(0), [Checkpoint(tmp_path), Plotting(1.0)], 1)
    runs.train(plain(0), [Checkpoint(tmp_path), edited := Plotting(2.0)], 2)
    assert (edited.images[0], edited.tracker.scale, edited.sums[0]) == (2, 2, 2)
    assert edited.styles == [{"colour": "red"}, {"colour": "blue"}]
    with zipfile.ZipFile(tmp_path / runs.files(tmp_path)[-1]) as file:
        assert max(member.file_size for member in file.infolist()) < 100_000


@pytest.mark.once
def test_a_callback_that_sets_an_attribute_of_the_data(tmp_path):
    class Scaled(keras.utils.PyDataset):
        num_batches = 4

        def __init__(self):
            super().__init__()
            self.scale, self.epoch = 1.0, 0

        def __getitem__(self, index):
            x, y = small_data()
            return self.scale * x[self.order[index::4]], y[self.order[index::4]]

        def on_epoch_begin(self):
            self.epoch += 1
            self.order = np.random.default_rng(self.epoch).permutation(24)

    class Curriculum(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            self.data.scale *= 0.5

    curriculum = Curriculum()

    def data():
        curriculum.data = Scaled()
        return {"x": curriculum.data}

    assert_resumes(tmp_path, plain, [6, 2], lambda model: [curriculum], data)


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.skipif(BACKEND == "jax" and KERAS_VERSION < (3, 16), reason="Its `fit` needs a new `compile` to freeze.")
@pytest.mark.parametrize("trainable", [True, False])
def test_a_callback_that_freezes_or_unfreezes_a_layer_once(trainable, tmp_path):
    def make(seed):
        model = small_model(seed)
        model.layers[0].trainable = not trainable
        model.compile(ox.Adam(0.05), "mse")
        return model

    def callbacks(model):
        def switch(epoch, logs):
            if epoch == 1:
                model.layers[0].trainable = trainable

        return [keras.callbacks.LambdaCallback(on_epoch_begin=switch)]

    assert_resumes(tmp_path, make, [9], callbacks)


@pytest.mark.once
def test_state_that_cannot_come_back_is_named_in_the_first_run(tmp_path):
    class Cycling(keras.callbacks.Callback):
        rates = None

        def on_train_begin(self, logs):
            self.rates = itertools.cycle([0.1, 0.2])

        def on_epoch_begin(self, epoch, logs):
            self.tracker = Tracker(next(self.rates))

    with pytest.warns(UserWarning, match="not be exactly the same run") as caught, pytest.raises(runs.Crash):
        runs.train(plain(0), [Checkpoint(tmp_path), Cycling(), runs.crash_after(1)])
    text = " ".join(str(warning.message) for warning in caught)
    assert "`Cycling.rates` is a cycle" in text and "`Cycling.tracker` has become another object" in text


@pytest.mark.once
@pytest.mark.parametrize("batches", [5, 13])
def test_a_csv_file_has_each_epoch_once(batches, tmp_path):
    def callbacks(name):
        return [keras.callbacks.CSVLogger(tmp_path / name)]

    runs.train(plain(0), callbacks("straight.csv"), 5)
    with pytest.raises(runs.Crash):
        every = 3 if batches < 10 else 7
        runs.train(plain(0), [Checkpoint(tmp_path, every), *callbacks("log.csv"), runs.crash_after(batches)], 5)
    runs.train(plain(0), [Checkpoint(tmp_path), *callbacks("log.csv")], 5)
    assert (tmp_path / "log.csv").read_text() == (tmp_path / "straight.csv").read_text()
