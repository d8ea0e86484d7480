"""Finds a learning rate by raising it over a short run (Smith, 2017, "Cyclical learning rates")."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_optx.backends import backend, keras_internals
from keras_optx.settings.hyperparameters import Constant, check_integer
from keras_optx.state import blocks

_WINDOW = 7  # Batches, over which their noise is averaged.
_DIVERGED = 3  # How many times the size of the first loss it may rise by.
_SAFETY = 10  # The loss is least at a rate that is already too high for a long run.


@dataclasses.dataclass(frozen=True)
class RateCurve:
    """What `find_learning_rate` saw.

    Attributes:
        rates: The rate of each batch.
        losses: The loss of each, before its step.
        smoothed: Their mean over a few batches on either side.
        suggestion: A tenth of the rate at which that is least.
    """

    rates: np.ndarray = dataclasses.field(repr=False)
    losses: np.ndarray = dataclasses.field(repr=False)
    smoothed: np.ndarray = dataclasses.field(repr=False)
    suggestion: float

    def plot(self, axes: Any = None) -> Any:
        """Draws the curve on Matplotlib `axes`, by default those of a new figure, and returns them."""
        from matplotlib import pyplot

        axes = axes or pyplot.subplots()[1]
        axes.semilogx(self.rates, self.losses, color="C0", alpha=0.3)
        axes.semilogx(self.rates, self.smoothed, color="C0")
        axes.axvline(self.suggestion, color="C1", linestyle="--", label=f"Suggestion: {self.suggestion:.2g}")
        axes.set(xlabel="Learning rate", ylabel="Loss")
        axes.legend()
        return axes


def find_learning_rate(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    start: float = 1e-6,
    end: float = 10.0,
    steps: int = 100,
    verbose: int = 1,
    **fit_arguments: Any,
) -> RateCurve:
    """Trains for a few batches while the rate rises, and then puts the model back exactly as it was.

    A fresh copy of the model's optimizer, ours or Keras's, takes the steps. The sweep replaces its rate or schedule;
    a group that has a `learning_rate` of its own keeps that.

    Args:
        model: A model that is built and compiled.
        x, y: As for `fit`.
        start, end: The first rate and the last. It stops sooner if the loss blows up.
        steps: The number of batches.
        verbose: Whether to show a progress bar.
        **fit_arguments: `batch_size`, `shuffle`, `sample_weight`, `class_weight` or `steps_per_epoch`.
    """
    if not isinstance(model, keras.Model) or not model.built or getattr(model, "optimizer", None) is None:
        raise ValueError("Argument `model` must be a Keras model that is built, and compiled with an optimizer.")
    if unknown := fit_arguments.keys() - {"batch_size", "shuffle", "sample_weight", "class_weight", "steps_per_epoch"}:
        raise TypeError(f"`find_learning_rate` has no argument `{min(unknown)}`.")
    start = Constant("(0, inf)").check(start, "start")
    end = Constant(f"({start}, inf)").check(end, "end")
    rates = np.geomspace(start, end, check_integer(steps, "steps", _WINDOW, bits=20))
    sweep = _Sweep(rates, verbose)
    with _on_trial(model, _fresh_copy(model, start)):
        model.fit(x, y, epochs=len(rates), callbacks=[sweep], verbose=0, **fit_arguments)
    return _curve(rates[: len(sweep.losses)], np.array(sweep.losses), len(rates))


def _fresh_copy(model: keras.Model, rate: float) -> keras.optimizers.Optimizer:
    outer: Any = model.optimizer
    inner: Any = keras_internals.unwrap(outer)
    if hasattr(inner, "optimizers"):
        raise ValueError("A `MultiOptimizer` has no one rate to sweep. Use one optimizer with `groups`.")
    with keras_internals.strategy_scope(model):
        copy = type(inner).from_config({**inner.get_config(), "learning_rate": rate})
        return copy if outer is inner else type(outer)(copy, outer.initial_scale, outer.dynamic_growth_steps)


@contextlib.contextmanager
def _on_trial(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
    for_the_trial = {"optimizer": optimizer, "train_function": None, "steps_per_execution": 1}
    attributes = {name: getattr(model, name, None) for name in (*for_the_trial, "history", "stop_training")}
    values = [(variable, backend.to_numpy(variable)) for variable in (*model.variables, *model.metrics_variables)]
    try:
        for name, value in for_the_trial.items():
            setattr(model, name, value)
        yield
    finally:
        keras_internals.attach_state(model)
        model.reset_metrics()  # For those that the trial built.
        for name, value in attributes.items():
            setattr(model, name, value)
        for variable, array in values:
            blocks.assign(variable, array)


class _Sweep(keras.callbacks.Callback):
    def __init__(self, rates: np.ndarray, verbose: int) -> None:
        super().__init__()
        self.losses: list[float] = []
        self._rates = rates
        self._bar = keras.utils.Progbar(len(rates), verbose=verbose, stateful_metrics=["rate", "loss"])

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # So that the loss in the logs is this batch's alone.
        optimizer: Any = keras_internals.unwrap(self.model.optimizer)
        optimizer.learning_rate = float(self._rates[len(self.losses)])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        rate, loss = self._rates[len(self.losses)], float(logs["loss"])
        if np.isfinite(loss):
            self.losses.append(loss)
        first = float(np.mean(self.losses[:_WINDOW])) if self.losses else 0.0
        has_diverged = len(self.losses) > _WINDOW and np.median(self.losses[-3:]) > first + _DIVERGED * abs(first)
        is_over = bool(has_diverged or not np.isfinite(loss) or len(self.losses) == len(self._rates))
        self.model.stop_training = is_over
        self._bar.update(len(self.losses), [("rate", rate), ("loss", loss)], finalize=is_over)


def _curve(rates: np.ndarray, losses: np.ndarray, wanted: int) -> RateCurve:
    if len(losses) < _WINDOW:
        raise ValueError(
            f"Only {len(losses)} of {wanted} batches gave a finite loss. Check the data, and that it does not run out; "
            "or lower `start`."
        )
    window = np.ones(_WINDOW)
    smoothed = np.convolve(losses, window, "same") / np.convolve(np.ones_like(losses), window, "same")
    best = int(np.argmin(smoothed))
    if best < _WINDOW or best == wanted - 1:
        advice = "never fell. Lower `start`" if best < _WINDOW else "was still falling at the last rate. Raise `end`"
        warnings.warn(f"The suggestion is doubtful: the loss {advice}.", stacklevel=3)
    return RateCurve(rates, losses, smoothed, float(rates[best]) / _SAFETY)
