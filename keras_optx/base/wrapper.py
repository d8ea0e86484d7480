"""Optimizers that add to another's rule, within the same fused step."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras

from keras_optx.base.optimizer import Optimizer, parts_of
from keras_optx.engine import reports
from keras_optx.interface import Variable


@dataclasses.dataclass(frozen=True)
class _Inner:
    """Holds the wrapped optimizer out of Keras's sight, since Keras would save an attribute that is one."""

    optimizer: Optimizer
    owners: Sequence[Any]  # The optimizer that supplies the rule, and each wrapper around it up to this one.


class Wrapper(Optimizer):
    """The base class of an optimizer that adds to another's rule. The two run together, in one pass over memory.

    It takes over the other's slots, hyperparameters, groups and guards. A subclass declares more slots and
    hyperparameters, and defines any of `before_rule`, `after_rule` and `after_update`, which follow the other's.

    Args:
        optimizer: A keras-optx optimizer that has not been built. It is only a pattern: from here on, read and set
            hyperparameters on the wrapper.
        **kwargs: Any of that optimizer's arguments, to override them.
    """

    _inner: _Inner

    def __init__(self, optimizer: Optimizer, **kwargs: Any) -> None:
        if not isinstance(optimizer, Optimizer) or optimizer.built:
            raise TypeError(
                "Argument `optimizer` must be a keras-optx optimizer that has not been built; `from_keras` converts "
                f"one of Keras's. Received: optimizer={optimizer!r}"
            )
        inner = parts_of(optimizer).engine
        self.__dict__["_inner"] = _Inner(optimizer, inner.pipeline.owners)  # Keras allows no assignment this early.
        values = inner.settings.own_values() | {"learning_rate": reports.current_rate(inner)}
        super().__init__(**{"groups": list(optimizer.groups), "guards": optimizer.guards, **values, **kwargs})
        self._engine.roster.exclusions = inner.roster.exclusions
        self._engine.rescale_schedule(1.0 if "learning_rate" in kwargs else inner.settings.rate_scale)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if cls.rule is not Optimizer.rule:
            raise TypeError(
                f"{cls.__name__} defines `rule`, but a wrapper runs the rule of the optimizer that it is given. Define "
                "`before_rule` to change that rule's gradient, `after_rule` its step, or `after_update` the weights."
            )
        super().__init_subclass__(**kwargs)

    def _owners(self) -> Sequence[Optimizer]:
        return (*self._inner.owners, self)

    def variable_options(self, variable: Variable) -> Mapping[str, Hashable]:
        return type(self._owners()[0]).variable_options(self, variable)  # With today's hyperparameters, which are ours.

    def describe_rule(self, variable: Variable) -> str | None:
        return type(self._owners()[0]).describe_rule(self, variable)

    def _has_setting(self, name: str) -> bool:
        return "_engine" in vars(self) and name in self._engine.settings.specs and not hasattr(type(self), name)

    def __getattr__(self, name: str) -> Any:
        if not self._has_setting(name):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        return self.get_hyperparameter(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._has_setting(name):
            self.set_hyperparameter(name, value)
        else:
            super().__setattr__(name, value)

    def get_config(self) -> dict[str, Any]:
        pattern = keras.saving.serialize_keras_object(self._inner.optimizer)
        pattern["config"].update(groups=[], guards=[])
        return {"optimizer": pattern, **super().get_config()}
