"""Runs a task through `fit`, tunes a stock AdamW for it, and keeps the results of long comparisons."""

import json
import time

import keras
import numpy as np

import keras_optx as ox

SEEDS = (0, 1, 2)


def cosine(peak, steps):
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - steps // 20, warmup_target=peak, warmup_steps=steps // 20
    )


SCHEDULES = {"linear": ox.schedules.WholeRun, "cosine": cosine}


def adamw(schedule, rate, steps):
    optimizer = keras.optimizers.AdamW(SCHEDULES[schedule](rate, steps), 0.1, beta_2=0.99)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "embeddings"])
    return optimizer


class Clock(keras.callbacks.Callback):
    """Notes the seconds from its creation to the end of each epoch, and can end the run after a few."""

    def __init__(self, most_epochs=None):
        super().__init__()
        self._start, self._most_epochs, self.seconds = time.perf_counter(), most_epochs, []

    def on_epoch_end(self, epoch, logs=None):
        self.seconds.append(time.perf_counter() - self._start)
        if epoch + 1 == self._most_epochs:
            self.model.stop_training = True


def train(task, optimizer, seed, most_epochs=None):
    """Returns the loss on the test data, and the validation loss and the seconds after each epoch."""
    keras.utils.set_random_seed(seed)
    model = task.new_model()
    arguments, test = task.fit_arguments()
    clock = Clock(most_epochs)
    model.compile(optimizer, task.loss)
    callbacks = [*arguments.pop("callbacks", ()), clock]
    history = model.fit(**arguments, callbacks=callbacks, validation_batch_size=512, verbose=0).history
    return {"test": model.evaluate(*test, 512, verbose=0), "losses": history["val_loss"], "seconds": clock.seconds}


class Journal:
    """Results by name, in a file, so that a script goes on where it was stopped."""

    def __init__(self, path):
        self._path = path
        self._results = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

    def result(self, name, measure):
        if name not in self._results:
            self._results[name] = measure()
            with self._path.open("a") as file:
                print(json.dumps([name, self._results[name]]), file=file)
            print(f"{name}: {self._results[name]}"[:120], flush=True)
        return self._results[name]


def best_rate(loss_at, rate, factor=2):
    """Tries rates that are `factor` apart, until the best has a worse one on each side."""

    def loss(power):
        return np.nan_to_num(loss_at(rate * factor**power), nan=np.inf)

    best = 0
    while (better := next((power for power in (best + 1, best - 1) if loss(power) < loss(best)), None)) is not None:
        best = better
    return rate * factor**best


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))
