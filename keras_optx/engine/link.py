"""Which model an optimizer trains, and in which `fit`."""

import weakref
from typing import Protocol

import keras

from keras_optx.engine import training
from keras_optx.interface import Variable, keras_internals
from keras_optx.settings.groups import Group


class Unfreezer(Protocol):
    epoch: int

    def variables(self) -> list[Variable]: ...
    def new_group(self) -> Group | None: ...
    def unfreeze(self) -> None: ...


class ModelLink:
    """Holds the model that was last compiled, bound or trained with an optimizer, without keeping it alive."""

    def __init__(self, optimizer: keras.optimizers.Optimizer) -> None:
        self._optimizer = optimizer
        self._model: weakref.ref[keras.Model] | None = None
        self.fit: training.Fit | None = None  # The running `fit` that trains with the optimizer.
        self.batch_size: int | None = None  # The examples of all replicas in a batch, once `recommended` has seen one.

    @property
    def model(self) -> keras.Model | None:
        return self._model() if self._model else None

    def bind(self, model: keras.Model) -> None:
        self._model = weakref.ref(model)

    @property
    def unfreezers(self) -> list[Unfreezer]:
        """The `Unfreeze` callbacks that the running `fit` has for this optimizer, earliest first."""
        own = self.fit.unfreezers.get(self._optimizer, []) if self.fit else []
        return sorted(own, key=lambda callback: callback.epoch)

    def stepping_model(self) -> keras.Model | None:
        """The model whose training step is being run or traced, if it was compiled with the optimizer."""
        step = training.model_step()
        return step.model if step and self._is_optimizer_of(step.model) else None

    def compiled(self) -> keras.optimizers.Optimizer | None:
        """What the model was compiled with, if that is the optimizer or loss scaling around it."""
        compiled = getattr(self.model, "optimizer", None)
        return compiled if keras_internals.unwrap(compiled) is self._optimizer else None

    def build_compiled(self) -> None:
        """Builds the model's optimizer as `fit` is about to, if that is this optimizer or a wrapper around it."""
        if self._is_optimizer_of(self.model):
            keras_internals.build_optimizer(self.model)

    def bound_variables(self) -> list[Variable] | None:
        return None if (model := self.model) is None else model.trainable_variables

    def _is_optimizer_of(self, model: keras.Model | None) -> bool:
        return self._optimizer in keras_internals.unwrap_all(getattr(model, "optimizer", None))
