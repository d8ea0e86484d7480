"""Unfreezing in the middle of `fit`."""

from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_optx.callbacks.base import Logs, OptimizerCallback
from keras_optx.engine.training import Fit
from keras_optx.interface import keras_internals
from keras_optx.settings.groups import Group
from keras_optx.settings.hyperparameters import check_integer


class Unfreeze(OptimizerCallback):
    """Makes layers trainable in the middle of `fit`. Other variables keep their state; these start at `t = 1`.

    A run that was saved after the unfreezing resumes by `Checkpoint`, `BackupAndRestore` or `initial_epoch`.

    Args:
        layers: A layer, or a list of layers.
        epoch: How many epochs pass first.
        name: The name of the group, which defaults to that of the first layer.
        optimizer: The optimizer that is to train the layers, if it is not the model's `optimizer`.
        **hyperparameters: If there are any, the layers become a group with these, as with `add_group`.
    """

    def __init__(
        self, layers: Any, epoch: int, name: str | None = None, *, optimizer: Any = None, **hyperparameters: Any
    ) -> None:
        super().__init__(optimizer)
        self.layers = list(layers) if isinstance(layers, list | tuple) else [layers]
        if not self.layers or not all(isinstance(layer, keras.Layer) for layer in self.layers):
            raise TypeError(f"Argument `layers` must be a layer or a list of layers. Received: layers={layers!r}")
        self.epoch = check_integer(epoch, "epoch", 0)
        self._name = name
        self._hyperparameters = hyperparameters

    def around(self, fit: Fit) -> AbstractContextManager[Any]:
        self.set_model(fit.model)  # A `fit` with `initial_epoch` loads state before Keras calls this.
        fit.unfreezers.setdefault(self._optimizer, []).append(self)
        return super().around(fit)

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        engine = self._engine
        for key, value in self._hyperparameters.items():  # Now, and not hours into the run.
            engine.settings.check(key, value, "`Unfreeze`")
        known = set(map(id, keras_internals.all_layers(model)))
        if stranger := next((layer for layer in self.layers if id(layer) not in known), None):
            raise ValueError(f"`Unfreeze` was given layer '{stranger.name}', which is not part of the model.")
        engine.link.bind(model)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if epoch >= self.epoch:
            self.unfreeze()

    def variables(self) -> list[keras.Variable]:
        """The variables that `unfreeze` makes trainable."""
        return [variable for layer in self.layers for variable in keras_internals.variables_to_unfreeze(layer)]

    def unfreeze(self) -> None:
        model, group = self.model, self.new_group()
        if group is None and all(layer.trainable for layer in self._all_layers()):
            return
        for layer in self.layers:
            layer.trainable = True
        if group is None:
            self._engine.retrace(model)
        else:
            self._optimizer.add_group(group, model=model)

    def new_group(self) -> Group | None:
        """The group that `unfreeze` adds, if it adds one."""
        needs_one = bool(self._hyperparameters or self._name) and not self._has_group()
        return Group(self.layers, name=self._name, **self._hyperparameters) if needs_one else None

    def _all_layers(self) -> list[keras.Layer]:
        return [inner for layer in self.layers for inner in keras_internals.all_layers(layer)]

    def _has_group(self) -> bool:
        """Whether the layers have their group already, from an earlier `fit` or from a saved model."""
        own = {id(weight) for layer in self.layers for weight in layer.weights}
        return any(r.added and set(map(id, r.selection.members())) == own for r in self._engine.groups.definitions())
