"""Runs Keras's `fit` with each of our callbacks in its turn, and leaves our optimizers in order however it ends."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_optx.base.optimizer import parts_within
from keras_optx.callbacks.base import Callback, CallbackOrder, Logs, OptimizerCallback
from keras_optx.engine import Engine, averaging, health, train_function
from keras_optx.engine.exclusive import uninterrupted
from keras_optx.engine.signals import HeldSignals
from keras_optx.engine.training import Fit
from keras_optx.interface import backend, keras_internals
from keras_optx.interface.overriding import overriding
from keras_optx.saving import loaders


def run(
    keras_fit: Callable[..., Any], model: keras.Model, call: inspect.BoundArguments, automatic: Sequence[Callback]
) -> Any:
    """Calls `keras_fit` with the arguments in `call` and the `automatic` callbacks, within a new `Fit`."""
    arguments = call.arguments
    given = arguments.get("callbacks")
    listed = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given or [])
    listed = [*automatic, *listed]
    named = [callback.optimizer for callback in listed if isinstance(callback, OptimizerCallback)]
    ours = parts_within(getattr(model, "optimizer", None), *named)
    engines, initial_epoch = [parts.engine for parts in ours], arguments.get("initial_epoch") or 0
    fit = Fit(model, engines, arguments.get("epochs", 1), initial_epoch, list(listed))
    own_callbacks = [callback for callback in listed if isinstance(callback, Callback)]
    with fit.running(), contextlib.ExitStack() as stack:
        # A stateless step uses up the model's arrays. Ctrl-C would lose the new ones, until Keras has noted them.
        holding = uninterrupted(unless=lambda: keras_internals.has_whole_state(model))
        signals = stack.enter_context(holding) if ours and backend.trainer.donates_state else None
        for callback in own_callbacks:
            stack.enter_context(callback.around(fit))
        if own_callbacks or _engines_of(fit):
            fit.callbacks = _arranged([*fit.callbacks, _AfterTheOthers(fit, signals)])
            arguments["callbacks"] = stack.enter_context(_in_place_of(given, fit))
        for parts in parts_within(getattr(model, "optimizer", None)):
            parts.engine.link.bind(model)
        for parts in ours:
            parts.io.before_fit(is_resumed=bool(initial_epoch))
        loaders.before_fit(model, is_resumed=bool(initial_epoch))
        with _settling_averages(fit):
            history = keras_fit(*call.args, **call.kwargs)
    for engine in _engines_of(fit):
        health.check_end_of_fit(engine)
    return history


def _engines_of(fit: Fit) -> list[Engine]:
    """The engines of the `fit`, and any other that the model's step has used, unless JAX's trainer has their state."""
    function = train_function.installed_in(fit.model)
    found = dict.fromkeys([*fit.engines, *(function.step.engines if function else ())])
    return [engine for engine in found if not keras_internals.is_emptied(engine.iterations)]


@contextlib.contextmanager
def _settling_averages(fit: Fit) -> Iterator[None]:
    """Ends what `UseAverage` has begun. After an error, the variables get back the weights in training."""
    try:
        yield
    except BaseException:
        if fit.showing_averages and keras_internals.attach_state(fit.model):
            for engine in fit.showing_averages:
                averaging.return_to_training(engine)
        raise
    for engine in fit.showing_averages:
        averaging.accept_assignments(engine)


def _arranged(callbacks: list[Any]) -> list[Any]:
    has_last = any(_turn_of(callback) is CallbackOrder.LAST for callback in callbacks)
    if has_last and not any(isinstance(callback, keras.callbacks.History) for callback in callbacks):
        callbacks.append(keras.callbacks.History())  # Keras would add it at the very end.
    return sorted(callbacks, key=_turn_of)


def _turn_of(callback: Any) -> CallbackOrder:
    return callback.turn if isinstance(callback, Callback) else CallbackOrder.AS_LISTED


@contextlib.contextmanager
def _in_place_of(given: Any, fit: Fit) -> Iterator[Any]:
    """Gives the argument `callbacks` for Keras. A `CallbackList` of the user's holds ours until the scope ends."""
    if not isinstance(given, keras.callbacks.CallbackList):
        yield list(fit.callbacks)
        return
    for callback in (callback for callback in fit.callbacks if callback not in given.callbacks):
        callback.set_model(fit.model)
        callback.set_params(given.params)
    with overriding(given, callbacks=list(fit.callbacks)):
        yield given


class _AfterTheOthers(Callback):
    """Has our optimizers catch up with what the user's callbacks have done, and passes on any signals that wait.

    It has no hook at the end of a step, since Keras would then wait for the device.
    """

    def __init__(self, fit: Fit, signals: HeldSignals | None) -> None:
        super().__init__()
        self._fit, self._signals = fit, signals

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        for engine in _engines_of(self._fit):
            averaging.return_to_training(engine)  # A callback may have loaded a file whose weights hold the average.
            health.check(engine, self._fit.steps_from(epoch) or 0)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._pass_on_signals()
        for engine in self._fit.engines if backend.trainer.is_stateless else ():
            if not keras_internals.is_emptied(engine.iterations):  # Keras is about to collect the state anew.
                engine.line_up_with(self._fit.model)

    def _pass_on_signals(self, *args: Any, **kwargs: Any) -> None:
        if self._signals:
            self._signals.pass_on()

    on_test_batch_begin = on_epoch_end = _pass_on_signals
