"""Folders that 0.2.0 wrote resume to the weights and the losses of that release's runs that never stopped."""

import shutil

import keras
import numpy as np
import pytest
import runs
from helpers import BACKEND, KERAS_VERSION, TESTS, assert_close, no_warning, small_data, small_model

import keras_optx as ox
from keras_optx.callbacks import Checkpoint

FOLDERS = TESTS / "saved/format_1_folders"
READS_AHEAD = BACKEND == "tensorflow" or (BACKEND == "jax" and KERAS_VERSION < (3, 16))


class Annealing(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.weights = 0, np.ones(2)

    def on_train_batch_end(self, batch, logs):
        self.batches, self.weights = self.batches + 1, self.weights * 0.9
        self.model.optimizer.learning_rate = 0.05 * self.weights[0] + 0.01 / self.batches


def within_a_pass(callbacks):
    """It was killed after seven batches, in the second epoch of its second pass over the data."""
    keras.utils.set_random_seed(0)
    model = small_model()
    model.compile(ox.Adam(0.05), "mse")
    np.random.seed(0)
    data = {"x": runs.Shuffling(np.random), "steps_per_epoch": 2, "shuffle": False}
    return model, runs.train(model, [Annealing(), *callbacks], 6, **data)


def with_a_dataset_of_tensorflow(callbacks):
    """It was killed after nine batches."""
    model = runs.plain(0)
    return model, runs.train(model, [Annealing(), *callbacks], x=runs.shuffled_source())


def stopped_early(callbacks):
    model = runs.plain(0)
    stopper = keras.callbacks.EarlyStopping("loss", min_delta=9, patience=2, restore_best_weights=True)
    return model, runs.train(model, [stopper, *callbacks], 9, x=small_data()[0], y=small_data()[1], shuffle=False)


def with_lora_and_a_loader(callbacks):
    """It was killed after nine batches, and its newest file is from the end of the second epoch."""
    model = runs.dropping()
    return model, runs.train(model, callbacks, x=runs.shuffled_source())


def _recommended(callbacks, **arguments):
    """It was killed after nine batches."""
    keras.utils.set_random_seed(0)
    model = small_model()
    model.add(keras.layers.Dense(2, kernel_initializer=keras.initializers.GlorotUniform(4)))
    model.compile(ox.recommended(model, 12, groups=[ox.Group("low", lr_multiplier=0.5)], **arguments), "mse")
    return model, runs.train(model, callbacks, x=small_data()[0], y=small_data()[1], batch_size=6, shuffle=False)


def recommended(callbacks):
    return _recommended(callbacks)


def recommended_for_a_pretrained_model(callbacks):
    return _recommended(callbacks, pretrained=True)


@pytest.mark.filterwarnings("ignore:The run in the checkpoint had ended")
@pytest.mark.parametrize(
    "run",
    [
        pytest.param(within_a_pass, marks=pytest.mark.skipif(READS_AHEAD, reason="Keras then takes other batches.")),
        pytest.param(with_a_dataset_of_tensorflow, marks=pytest.mark.only("tensorflow")),
        pytest.param(stopped_early, marks=pytest.mark.exhaustive("jax", "tensorflow")),
        recommended,
        pytest.param(recommended_for_a_pretrained_model, marks=pytest.mark.exhaustive("jax", "tensorflow")),
        pytest.param(
            with_lora_and_a_loader,
            marks=[pytest.mark.only("torch"), pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="Other dropout.")],
        ),
    ],
)
def test_it_resumes_to_the_same_numbers(run, tmp_path):
    folder = shutil.copytree(FOLDERS / run.__name__, tmp_path / "run")
    losses, *weights = np.load(FOLDERS / f"{run.__name__}.npz").values()
    with no_warning("(damaged|start of an epoch|afresh)"):
        model, history = run([Checkpoint(folder), runs.crash_after(5)])  # No run has more batches left.
    assert_close(model.weights, weights)
    np.testing.assert_allclose(history.history["loss"], losses, rtol=1e-5)
