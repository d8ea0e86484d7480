"""Finds a learning rate by raising it over a short run (Smith, 2017, "Cyclical learning rates")."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.data import holdings
from keras_optx.interface import backend, keras_internals
from keras_optx.interface.overriding import overriding
from keras_optx.settings.hyperparameters import Constant, check_integer
from keras_optx.state import blocks, buffers

_WINDOW = 7  # Updates, over which their noise is averaged.
_DIVERGED = 4  # How many times its earlier range the loss may rise above its start.
_MOST_IDLE = 50  # Batches in a row without a step, as when loss scaling skips them.
_VALLEY = 0.3  # The share of the loss's fall that may be left, at a rate that counts as in the valley.
_SAFETY = 3  # A long run does best below the valley's middle.


@dataclasses.dataclass(frozen=True)
class RateCurve:
    """What `find_learning_rate` saw.

    Attributes:
        rates: The rate of each update.
        losses: The loss of each, before its step.
        smoothed: Their mean over a few updates on either side.
        suggestion: For the peak of a schedule: a third of the rate in the middle of the valley, where that is low.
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
        x, y: As for `fit`. The batches of a generator are used again if it ends too soon.
        start, end: The first rate and the last. It stops sooner if the loss blows up.
        steps: The number of updates. Under `gradient_accumulation_steps`, each takes that many batches.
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
    optimizer = _fresh_copy(model, start)
    sweep = _RisingRate(rates, keras_internals.unwrap(optimizer).gradient_accumulation_steps or 1, verbose)
    x = (batch for batch in itertools.cycle(x)) if inspect.isgenerator(x) else x
    with _on_trial(model, optimizer), _refusing_others(model):
        _fit(model, x, y, epochs=sweep.most_batches, callbacks=[sweep], verbose=0, **fit_arguments)
    if not sweep.is_over:
        raise ValueError(
            f"The model took only {len(sweep.losses)} of {len(rates)} updates. Its data ran out, its gradients are not "
            "finite, or its `train_step` does not use `self.optimizer`."
        )
    return _curve(rates[: len(sweep.losses)], np.array(sweep.losses), len(rates))


def _fit(model: keras.Model, x: Any, y: Any, **arguments: Any) -> None:
    """Calls the model's own `fit`, which may prepare the data, or Keras's if that one takes no data."""
    overrides = (vars(cls)["fit"] for cls in type(model).__mro__ if "fit" in vars(cls))
    signatures = (list(inspect.signature(fit).parameters.values())[1:] for fit in overrides)
    parameters = next(own for own in signatures if own[0].kind is not inspect.Parameter.VAR_POSITIONAL)
    names = {parameter.name for parameter in parameters}
    if parameters[0].kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD:
        model.fit(x, *([] if y is None else [y]), **arguments)
    elif "x" in names or parameters[0].kind is inspect.Parameter.VAR_KEYWORD:
        model.fit(x=x, **({} if y is None else {"y": y}), **arguments)
    elif "dataset" in names and y is None:
        model.fit(dataset=x, **arguments)
    else:
        keras.Model.fit(model, x, y, **arguments)


@contextlib.contextmanager
def _refusing_others(model: keras.Model) -> Iterator[None]:
    """A scope that refuses a step of any other optimizer that the model holds, or that its `train_step` names."""
    step = inspect.unwrap(getattr(model.train_step, "__func__", model.train_step))
    named = holdings.referents(step) if inspect.isfunction(step) else []
    found = [*keras_internals.optimizers_in(model), *keras_internals.optimizers_among(named)]
    own = keras_internals.with_inner([model.optimizer])
    with contextlib.ExitStack() as stack:
        for other in keras_internals.with_inner(found):
            if other not in own:
                stack.enter_context(overriding(other, apply=functools.partial(_refuse_step, other.name)))
        yield


def _refuse_step(name: str, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        f"The model steps the optimizer '{name}', which is not the one that it was compiled with, so it has no one "
        "rate to sweep."
    )


def _fresh_copy(model: keras.Model, rate: float) -> keras.optimizers.Optimizer:
    outer: Any = model.optimizer
    inner = keras_internals.unwrap(outer)
    if hasattr(inner, "optimizers"):
        raise ValueError("A `MultiOptimizer` has several learning rates. Use one optimizer with `groups`.")
    with keras_internals.strategy_scope(model):
        copy = type(inner).from_config({**inner.get_config(), "learning_rate": rate})
        return copy if outer is inner else type(outer)(copy, outer.initial_scale, outer.dynamic_growth_steps)


@contextlib.contextmanager
def _on_trial(model: keras.Model, optimizer: keras.optimizers.Optimizer) -> Iterator[None]:
    for_the_trial = {"optimizer": optimizer, "train_function": None, "steps_per_execution": 1, "_initial_epoch": None}
    attributes = {name: getattr(model, name, None) for name in (*for_the_trial, "history", "stop_training")}
    values = [(variable, backend.to_numpy(variable)) for variable in (*model.variables, *model.metrics_variables)]
    of_modules = buffers.copied(model)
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
        buffers.restore(model, of_modules)


class _RisingRate(keras.callbacks.Callback):
    def __init__(self, rates: np.ndarray, micro_batches: int, verbose: int) -> None:
        super().__init__()
        self.losses: list[float] = []
        self.is_over = False
        self.most_batches = len(rates) * micro_batches + _MOST_IDLE
        self._rates = rates
        self._micro_batches = micro_batches
        self._of_batches: list[float] = []
        self._taken = self._idle = 0
        self._bar = keras.utils.Progbar(len(rates), verbose=verbose, stateful_metrics=["rate", "loss"])

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.model.reset_metrics()  # So that the loss in the logs is this batch's alone.
        optimizer = keras_internals.unwrap(self.model.optimizer)
        optimizer.learning_rate = float(self._rates[len(self.losses)])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Notes the batch's loss, if a step was taken. TensorFlow also calls this when the data has ended."""
        taken = int(backend.to_numpy(keras_internals.stock_micro_batches(keras_internals.unwrap(self.model.optimizer))))
        before, self._taken = self._taken, taken
        if taken == before:
            self._idle += 1
            self.is_over = not np.isfinite(float((logs or {}).get("loss", 0)))
            self.is_over |= self._idle == _MOST_IDLE and _has_risen(self.losses)
        elif "loss" not in logs:
            raise ValueError(f"The model's `train_step` has to report a `loss`. It reports: {list(logs)}")
        else:
            self._idle = 0
            self._of_batches.append(float(logs["loss"]))
            if taken % self._micro_batches == 0:
                self._add(float(np.mean(self._of_batches[-self._micro_batches :])))
        self.model.stop_training = self.is_over or self._idle == _MOST_IDLE

    def _add(self, loss: float) -> None:
        rate = self._rates[len(self.losses)]
        if np.isfinite(loss):
            self.losses.append(loss)
        self.is_over = not np.isfinite(loss) or _has_diverged(self.losses) or len(self.losses) == len(self._rates)
        self._bar.update(len(self.losses), [("rate", rate), ("loss", loss)], finalize=self.is_over)


def _has_risen(losses: Sequence[float]) -> bool:
    return len(losses) > _WINDOW and losses[-1] > max(losses[:_WINDOW])


def _has_diverged(losses: Sequence[float]) -> bool:
    """Whether the loss has blown up. Only differences count, so neither its scale nor its offset matters."""
    if len(losses) <= _WINDOW:
        return False
    spread = np.ptp(losses[: max(int(np.argmin(losses)) + 1, _WINDOW, len(losses) // 2)])
    return bool(np.median(losses[-3:]) - np.mean(losses[:_WINDOW]) > _DIVERGED * spread > 0)


def _curve(rates: np.ndarray, losses: np.ndarray, wanted: int) -> RateCurve:
    if len(losses) < _WINDOW:
        raise ValueError(f"Only {len(losses)} of {wanted} updates gave a finite loss. Check the data and `start`.")
    window = np.ones(_WINDOW)
    smoothed = np.convolve(losses, window, "same") / np.convolve(np.ones_like(losses), window, "same")
    best = int(np.argmin(smoothed))
    if best < _WINDOW or best == wanted - 1:
        advice = "never fell. Lower `start`" if best < _WINDOW else "was still falling at the last rate. Raise `end`"
        warnings.warn(f"The suggestion is doubtful: the loss {advice}.", stacklevel=3)
    fall = max(losses[:_WINDOW].mean() - smoothed[best], 0)
    valley = rates[smoothed <= smoothed[best] + _VALLEY * fall]  # Its lowest point is at the mercy of noise.
    return RateCurve(rates, losses, smoothed, float(np.exp(np.log(valley).mean())) / _SAFETY)
