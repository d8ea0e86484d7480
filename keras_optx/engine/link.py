"""Which model an optimizer trains. Keras never tells it."""

import weakref
from typing import Protocol

import keras

from keras_optx.backends import Variable, keras_internals
from keras_optx.backends.keras_internals import Callers
from keras_optx.settings.groups import Group


class Unfreezer(Protocol):
    epoch: int

    def variables(self) -> list[Variable]: ...
    def new_group(self) -> Group | None: ...
    def unfreeze(self) -> None: ...


class ModelLink:
    """It holds the model that last was compiled or bound, or called the optimizer, without keeping it alive."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        self._model: weakref.ref[keras.Model] | None = None
        self.unfreezers: list[Unfreezer] = []  # The callbacks of a running `fit`, earliest first.

    @property
    def model(self) -> keras.Model | None:
        return self._model() if self._model else None

    def bind(self, model: keras.Model) -> None:
        self._model = weakref.ref(model)

    def look(self) -> Callers:
        """Who is calling. A model that is, and was compiled with the optimizer, becomes the linked one."""
        callers = keras_internals.find_callers(self._optimizer)
        if callers.model is not None:
            self.bind(callers.model)
        return callers

    def compiled(self) -> keras.optimizers.Optimizer | None:
        """What the model was compiled with, if that is the optimizer or loss scaling around it."""
        compiled = getattr(self.model, "optimizer", None)
        return compiled if keras_internals.unwrap(compiled) is self._optimizer else None

    def build_compiled(self) -> None:
        """Builds the model's optimizer as `fit` is about to, if that is this optimizer or a wrapper around it."""
        if self._optimizer in keras_internals.unwrap_all(getattr(self.model, "optimizer", None)):
            keras_internals.build_optimizer(self.model)

    def bound_variables(self) -> list[Variable] | None:
        return None if (model := self.model) is None else model.trainable_variables
