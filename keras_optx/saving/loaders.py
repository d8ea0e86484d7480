"""Wrappers for Keras's saving and loading functions, which tell an optimizer nothing of the file that it is in."""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_optx.engine.stepper import Stepper
from keras_optx.interface import keras_internals
from keras_optx.saving import lora
from keras_optx.saving.state import StateIO
from keras_optx.saving.waiting import SavedWrapper
from keras_optx.settings.selection import Candidates


@dataclasses.dataclass
class FileCall:
    """One call of Keras's that saves or loads a model, its weights, or a pickle."""

    loads_model: bool = False  # Whether the optimizers themselves come from the file, as in `load_model`.
    layer: keras.Layer | None = None  # The outermost one in the file.
    reached: list[StateIO] = dataclasses.field(default_factory=list)  # One for each of our optimizers that has loaded.
    wrappers: list[SavedWrapper] = dataclasses.field(default_factory=list)

    def reach(self, io: StateIO, optimizer: Any) -> list[SavedWrapper]:
        """Notes that Keras has come to one of our optimizers, and returns what it has read for its wrappers."""
        self.reached.append(io)
        return [saved for saved in self.wrappers if optimizer in keras_internals.unwrap_all(saved[0])]


current: contextvars.ContextVar[FileCall | None] = contextvars.ContextVar("file_call", default=None)
_offered: weakref.WeakSet[StateIO] = weakref.WeakSet()


def visit(original: Callable[..., Any], /, saveable: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the functions that walk through a model for a file, to note that model and link our optimizers to it."""
    call = current.get() or FileCall()
    if call.layer is not None or not isinstance(saveable, keras.Layer):
        return original(saveable, *args, **kwargs)
    models = [layer for layer in keras_internals.all_layers(saveable) if isinstance(layer, keras.Model)]
    for model in reversed(models):  # An optimizer that they share follows the outermost.
        for stepper in Stepper.all_in(getattr(model, "optimizer", None)):
            stepper.engine.link.bind(model)
    with _running(dataclasses.replace(call, layer=saveable)):
        return original(saveable, *args, **kwargs)


def load_weights(original: Callable[..., Any], /, model: keras.Layer, *args: Any, **kwargs: Any) -> None:
    with _running(FileCall()) as call:
        original(model, *args, **kwargs)
    _offered.update(io for io in call.reached if io.offer)
    _restart_lora(call, model)


def load_model(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _running(FileCall(loads_model=True)) as call:
        loaded = original(*args, **kwargs)
    _restart_lora(call, loaded)
    return loaded


def load_wrapper(original: Callable[..., None], wrapper: keras.optimizers.Optimizer, store: Any) -> None:
    """Keeps loss scaling and `MultiOptimizer` from overwriting the variables of our optimizers by position.

    Keras goes on to have each optimizer within them load itself.
    """
    if (call := current.get()) and Stepper.all_in(wrapper):
        call.wrappers.append((wrapper, keras_internals.saved_own_values(store)))
    else:
        original(wrapper, store)


def before_fit(model: keras.Model, is_resumed: bool) -> None:
    """Settles what `load_weights` has offered to optimizers that the model was not compiled with, as a GAN's."""
    for io in list(_offered):
        in_file = io.offer and io.offer.loading.in_file
        if in_file and set(in_file.keys) <= set(Candidates(model.weights).keys):
            io.before_fit(is_resumed)


@contextlib.contextmanager
def _running(call: FileCall) -> Iterator[FileCall]:
    token = current.set(call)
    try:
        yield call
    finally:
        current.reset(token)


def _restart_lora(call: FileCall, loaded: Any) -> None:
    """Revives LoRA's factors once loading has ended, since Keras may load an optimizer before its layers."""
    factors = lora.redraw_zeroed(loaded.weights) if call.reached and isinstance(loaded, keras.Layer) else []
    for io in call.reached:
        io.restart(factors)
