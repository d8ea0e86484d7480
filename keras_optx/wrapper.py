"""Optimizers that add to another's rule, within the same fused step."""

from collections.abc import Hashable, Mapping
from typing import Any

import keras

from keras_optx.backends import Variable
from keras_optx.engine import reports
from keras_optx.ir.expression import Value
from keras_optx.optimizer import Optimizer
from keras_optx.settings.hyperparameters import Setting
from keras_optx.step import declarations
from keras_optx.step.rule import Hyperparameters, Slots


class Wrapper(Optimizer):
    """The base class of an optimizer that takes over another's rule, slots, hyperparameters, groups and guards.

    A subclass declares more slots and hyperparameters, and defines `after_update`, which follows the other's.

    Args:
        optimizer: A keras-optx optimizer that has not been built. It is only a pattern: from here on, read and set
            hyperparameters on the wrapper.
        **kwargs: Any of that optimizer's arguments, to override them.
    """

    def __init__(self, optimizer: Optimizer, **kwargs: Any) -> None:
        if not isinstance(optimizer, Optimizer) or optimizer.built:
            raise TypeError(
                "Argument `optimizer` must be a keras-optx optimizer that has not been built; `from_keras` converts "
                f"one of Keras's. Received: optimizer={optimizer!r}"
            )
        own_after_update = self.after_update

        def after_update(w: Value, state: Slots, h: Hyperparameters) -> Value:
            return own_after_update(optimizer.after_update(w, state, h), state, h)

        # In a closure, because Keras would save an attribute that holds an optimizer.
        self.__dict__.update(_pattern=lambda: optimizer, rule=optimizer.rule, after_update=after_update)
        self.__dict__.update(slots=(*optimizer.slots, *self.slots))
        declarations.check_slots(type(self).__name__, self.slots, self._declared_settings())
        values = {name: getattr(optimizer, name) for name in optimizer._declared_settings()}
        values.update(learning_rate=reports.current_rate(optimizer._engine))
        super().__init__(**{"groups": list(optimizer.groups), "guards": optimizer.guards, **values, **kwargs})
        self._engine.roster.exclusions = optimizer._engine.roster.exclusions

    def _declared_settings(self) -> dict[str, Setting]:
        return super()._declared_settings() | self._pattern()._declared_settings()

    def variable_options(self, variable: Variable) -> Mapping[str, Hashable]:
        pattern = self._pattern()
        while isinstance(pattern, Wrapper):
            pattern = pattern._pattern()
        return type(pattern).variable_options(self, variable)  # With today's hyperparameters, which are ours.

    def _has_setting(self, name: str) -> bool:
        return "_settings" in vars(self) and name in self._settings.specs and not hasattr(type(self), name)

    def __getattr__(self, name: str) -> Any:
        if not self._has_setting(name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return self._settings.get(0, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._has_setting(name):
            self._settings.change({(0, name): value})
        else:
            super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        pattern = keras.saving.serialize_keras_object(self._pattern())
        pattern["config"].update(groups=[], guards=[])
        return {"optimizer": pattern, **super().get_config()}
