"""Wrappers for Keras's loading functions, which do not tell an optimizer which of them is running, or when it ends."""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_optx.backends import keras_internals
from keras_optx.engine.stepper import Stepper
from keras_optx.saving import lora
from keras_optx.saving.offer import SavedWrapper
from keras_optx.saving.state import StateIO
from keras_optx.settings.selection import Candidates


@dataclasses.dataclass
class Load:
    """One call of `load_weights` or `load_model`, or the unpickling of a model or an optimizer."""

    is_weights_only: bool
    reached: list[StateIO] = dataclasses.field(default_factory=list)  # Of our optimizers in what is being loaded.
    wrappers: list[SavedWrapper] = dataclasses.field(default_factory=list)

    def reach(self, io: StateIO, optimizer: Any) -> list[SavedWrapper]:
        """Notes that Keras has come to one of our optimizers, and returns what it has read for its wrappers."""
        self.reached.append(io)
        return [saved for saved in self.wrappers if optimizer in keras_internals.unwrap_all(saved[0])]


current: contextvars.ContextVar[Load | None] = contextvars.ContextVar("load", default=None)
_offered: weakref.WeakSet[StateIO] = weakref.WeakSet()


def load_weights(original: Callable[..., Any], /, model: keras.Layer, *args: Any, **kwargs: Any) -> None:
    with _running(Load(is_weights_only=True)) as load:
        original(model, *args, **kwargs)
    _offered.update(io for io in load.reached if io.offer)
    _restart_lora(load, model)


def load_model(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _running(Load(is_weights_only=False)) as load:
        loaded = original(*args, **kwargs)
    _restart_lora(load, loaded)
    return loaded


def load_wrapper(original: Callable[..., None], wrapper: keras.optimizers.Optimizer, store: Any) -> None:
    """Keeps loss scaling and `MultiOptimizer` from overwriting the variables of our optimizers by position.

    Keras goes on to have each optimizer within them load itself.
    """
    if (load := current.get()) and Stepper.all_in(wrapper):
        load.wrappers.append((wrapper, keras_internals.saved_own_values(store)))
    else:
        original(wrapper, store)


def before_fit(model: keras.Model, is_resumed: bool) -> None:
    """Settles what `load_weights` has offered to optimizers that the model was not compiled with, as a GAN's."""
    for io in list(_offered):
        in_file = io.offer and io.offer.loading.in_file
        if in_file and set(in_file.keys) <= set(Candidates(model.weights).keys):
            io.before_fit(is_resumed)


@contextlib.contextmanager
def _running(load: Load) -> Iterator[Load]:
    token = current.set(load)
    try:
        yield load
    finally:
        current.reset(token)


def _restart_lora(load: Load, loaded: Any) -> None:
    """This waits for the end of loading, since Keras may load an optimizer before the layers that it trains."""
    factors = lora.redraw_zeroed(loaded.weights) if load.reached and isinstance(loaded, keras.Layer) else []
    for io in load.reached:
        io.restart(factors)
