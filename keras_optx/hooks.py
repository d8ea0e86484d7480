"""Where importing the package attaches to Keras, which tells an optimizer nothing of its model or of `fit`.

Each wrapper calls Keras's own function, and changes no result of a model that has no optimizer of ours. It
names the model `self`, as Keras does, since a caller may pass that by keyword.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

from keras_optx.backends import backend, keras_internals
from keras_optx.backends.overriding import overriding
from keras_optx.callbacks.base import Callback, Fit, OptimizerCallback, Place
from keras_optx.engine import Engine, averaging, health, lookups, undoing
from keras_optx.engine.exclusive import uninterrupted
from keras_optx.engine.stepper import Stepper
from keras_optx.loss_scale import new_wrapper
from keras_optx.optimizer import Optimizer, Parts, parts_of, release_of
from keras_optx.saving import loaders


def install(undoing_class: type[undoing.Undoing]) -> None:
    """`undoing_class` is the framework's way of undoing bad batches."""
    keras_internals.wrap_trainer("compile", _compile)
    keras_internals.wrap_trainer("fit", _fit)
    keras_internals.wrap_trainer("make_train_function", functools.partial(_make_train_function, undoing_class))
    keras_internals.wrap_loaders(loaders.visit, loaders.load_weights, loaders.load_model, loaders.load_wrapper)
    keras.optimizers.LossScaleOptimizer.__new__ = staticmethod(new_wrapper)
    if not backend.has_sparse_lookups:
        keras_internals.wrap_take(lookups.take)


def _ours(model: keras.Model) -> list[Optimizer]:
    optimizers = keras_internals.unwrap_all(getattr(model, "optimizer", None))
    return [optimizer for optimizer in optimizers if isinstance(optimizer, Optimizer)]


def _compiled(model: keras.Model) -> list[Parts]:
    return list(map(parts_of, _ours(model)))


def _compile(original: Callable[..., Any], /, self: keras.Model, *args: Any, **kwargs: Any) -> None:
    call = _bound(original, self, *args, **kwargs) if backend.has_uncompiled_graphs else None
    if call and call.arguments.get("jit_compile", "auto") == "auto" and _decomposes(call.arguments.get("optimizer")):
        call.arguments["jit_compile"] = False  # As Keras chooses for a layer that XLA does not suit.
        args, kwargs = call.args[1:], call.kwargs
    original(self, *args, **kwargs)
    Stepper.forget(self)  # Its step is traced anew, perhaps with other optimizers.
    for engine, _, _ in _compiled(self):
        engine.link.bind(self)


def _decomposes(optimizer: Any) -> bool:
    return any(owner.decomposes for stepper in Stepper.all_in(optimizer) for owner in stepper.engine.pipeline.owners)


def _make_train_function(
    undoing_class: type[undoing.Undoing], original: Callable[..., Any], /, self: keras.Model, *args: Any, **kwargs: Any
) -> Any:
    """Prepares our optimizers for training, before Keras builds the step for `fit` or `train_on_batch`."""
    model = self
    for engine, _, io in _compiled(model):
        engine.link.bind(model)
        io.before_training()
        if not engine.shows_averages_in_fit:  # Or a callback is having the step traced anew.
            averaging.return_to_training(engine)
    terms, installed = undoing.terms_for(model), undoing.installed_in(model)
    if hasattr(model.train_function, "undoing") and terms != (installed and installed.terms):
        model.train_function = None  # A `Rollback` has come or gone.
    is_forced = args[0] if args else kwargs.get("force")
    earlier, make = model.train_function, functools.partial(original, model, *args, **kwargs)
    installed = undoing_class(model, terms) if terms and (earlier is None or is_forced) else None
    with backend.preparing_to_train(model, lambda: lookups.tables_to_send_by_rows(model)):
        result = installed.install(make) if installed else make()
    if model.train_function is not earlier:
        model.train_function = _watched(model, _handing_back(model, _releasing(model, model.train_function)))
        model.train_function.undoing = installed
    return result


def _releasing(model: keras.Model, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, such that each of its batches frees its gradients early, if an optimizer asks for that."""
    releases = list(map(release_of, _ours(model))) if backend.hands_over_gradients else []

    @functools.wraps(step)
    def train_function(batches: Iterable[Any]) -> Any:
        if not (active := [release for release in releases if release.is_on]):
            return step(batches)
        logs = {}
        for batch in batches:
            with contextlib.ExitStack() as stack:
                for release in active:
                    stack.enter_context(release.in_train_step(model))
                logs = step([batch])
        return logs

    return train_function if releases else step


def _handing_back(model: keras.Model, step: Callable[..., Any]) -> Callable[..., Any]:
    """A stateless `step`, such that Ctrl-C in `train_on_batch` waits until the variables have their new values."""
    engines = [parts.engine for parts in _compiled(model)] if backend.fit_is_stateless else []

    @functools.wraps(step)
    def train_function(state: Any, iterator: Any) -> Any:
        if engines[0].is_in_fit:
            return step(state, iterator)
        with uninterrupted():
            logs, state = step(state, iterator)
            keras_internals.hand_back(model, state)
        return logs, state

    return train_function if engines else step


def _watched(model: keras.Model, step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, such that a failure leaves the model usable, and `fit` follows which layers are frozen."""
    engines = [parts.engine for parts in _compiled(model)] if backend.fit_keeps_its_trace else []
    weights: list[keras.Variable] = []
    were_trainable: list[bool] = []

    @functools.wraps(step)
    def train_function(*args: Any, **kwargs: Any) -> Any:
        if weights and engines[0].is_in_fit and were_trainable != [weight.trainable for weight in weights]:
            for engine in engines:
                engine.retrace(model)
            return model.train_function(*args, **kwargs)
        try:
            result = step(*args, **kwargs)
        except BaseException as error:
            backend.mend_after_failed_step(model, error, *args)
            raise
        if engines and not weights:  # Only now, since the step itself may have frozen some while it was traced.
            weights[:] = model.weights
            were_trainable[:] = [weight.trainable for weight in weights]
        return result

    return train_function


def _fit(original: Callable[..., Any], /, self: keras.Model, *args: Any, **kwargs: Any) -> Any:
    model = self
    if (call := _bound(original, model, *args, **kwargs)) is None:
        return original(model, *args, **kwargs)  # It refuses the arguments in its own words.
    given, initial_epoch = call.arguments.get("callbacks"), call.arguments.get("initial_epoch") or 0
    listed = given.callbacks if isinstance(given, keras.callbacks.CallbackList) else keras.tree.flatten(given or [])
    named = [keras_internals.unwrap(c.optimizer) for c in listed if isinstance(c, OptimizerCallback) and c.optimizer]
    with Stepper.noting(model) as steppers, contextlib.ExitStack() as stack:
        ours = list(map(parts_of, dict.fromkeys([*_ours(model), *named])))

        def engines() -> list[Engine]:
            """Keras knows only the optimizer that it was compiled with."""
            found = dict.fromkeys([*(parts.engine for parts in ours), *(stepper.engine for stepper in steppers)])
            return [engine for engine in found if not keras_internals.is_emptied(engine.iterations)]

        if ours and backend.fit_is_stateless:
            # A step uses up the model's arrays. Ctrl-C would lose the new ones, until Keras has taken note of them.
            pass_on = stack.enter_context(uninterrupted(unless=lambda: keras_internals.has_whole_state(model)))
            listed = [_BetweenSteps(pass_on), *listed]
        if ours or steppers or any(isinstance(callback, Callback) for callback in listed):
            fit = Fit(model, _arranged(listed, _AfterTheOthers(engines)), initial_epoch)
            call.arguments["callbacks"] = stack.enter_context(_in_place_of(given, fit))
            for callback in (callback for callback in fit.callbacks if isinstance(callback, Callback)):
                stack.enter_context(callback.around(fit))
            for parts in ours:
                stack.enter_context(_fitting(model, parts, is_resumed=bool(initial_epoch)))
        loaders.before_fit(model, is_resumed=bool(initial_epoch))
        history = original(*call.args, **call.kwargs)
    for engine in engines():
        health.check_end_of_fit(engine)
    return history


def _bound(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> inspect.BoundArguments | None:
    try:
        return inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return None


@contextlib.contextmanager
def _fitting(model: keras.Model, parts: Parts, is_resumed: bool) -> Iterator[None]:
    engine = parts.engine
    engine.is_in_fit = True
    parts.io.before_fit(is_resumed)
    try:
        yield
    except BaseException:
        if engine.shows_averages_in_fit and keras_internals.attach_state(model):
            averaging.return_to_training(engine)
        raise
    else:
        averaging.accept_assignments(engine)
    finally:
        engine.is_in_fit, engine.shows_averages_in_fit, engine.link.unfreezers = False, False, []


def _arranged(listed: list[Any], after_the_others: Callback) -> list[Any]:
    helpers = [helper for callback in listed if isinstance(callback, Callback) for helper in callback.helpers()]
    callbacks = [*listed, *helpers, after_the_others]
    has_last = any(_place_of(callback) is Place.LAST for callback in callbacks)
    if has_last and not any(isinstance(callback, keras.callbacks.History) for callback in listed):
        callbacks.append(keras.callbacks.History())  # Keras would add it at the very end.
    return sorted(callbacks, key=_place_of)


def _place_of(callback: Any) -> Place:
    return callback.place if isinstance(callback, Callback) else Place.AS_LISTED


@contextlib.contextmanager
def _in_place_of(given: Any, fit: Fit) -> Iterator[Any]:
    if not isinstance(given, keras.callbacks.CallbackList):
        yield list(fit.callbacks)
        return
    for callback in (callback for callback in fit.callbacks if callback not in given.callbacks):
        callback.set_model(fit.model)
        callback.set_params(given.params)
    with overriding(given, callbacks=list(fit.callbacks)):
        yield given


class _BetweenSteps(Callback):
    """Calls `action` before each step and after each epoch. A hook at a step's end would make Keras wait for it."""

    place = Place.FIRST

    def __init__(self, action: Callable[[], None]) -> None:
        super().__init__()
        self._action = action

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._action()

    on_test_batch_begin = on_epoch_end = on_train_batch_begin


class _AfterTheOthers(Callback):
    def __init__(self, engines: Callable[[], list[Engine]]) -> None:
        super().__init__()
        self._engines = engines

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        params = self.params or {}
        steps_ahead = max(params.get("epochs", 0) - epoch, 0) * (params.get("steps") or 0)
        for engine in self._engines():
            averaging.return_to_training(engine)  # A callback may have loaded a file whose weights hold the average.
            health.check(engine, steps_ahead)
