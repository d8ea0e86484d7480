"""Picks variables by pattern, layer, list or predicate, in a way that survives saving."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from keras_optx.backends import Variable, backend


def path_of(variable: Variable) -> str:
    return getattr(variable, "path", None) or variable.name


def _fingerprint(variables: Sequence[Variable]) -> int:
    return zlib.crc32(repr([tuple(variable.shape) for variable in variables]).encode())


class Selection:
    """Which variables a group or an exclusion covers.

    Automatic layer names can change when a model is loaded, and layers and predicates cannot be saved
    with an optimizer, so a selection is saved as positions: among the model's weights, frozen ones
    included, if the model is known, and among the optimizer's variables.
    """

    def __init__(self, target: Any, owner: str) -> None:
        self.pattern: re.Pattern[str] | None = None
        self.layers: list[keras.Layer] = []
        self.explicit: dict[Any, Variable] = {}
        self._predicate: Callable[[Variable], Any] | None = None
        self._saved: Mapping[str, Any] = {}
        self._pinned: dict[Any, tuple[Variable, bool]] = {}
        if isinstance(target, str | re.Pattern):
            try:
                self.pattern = re.compile(target)
            except re.error as error:
                raise ValueError(f"The pattern of {owner} is not a regular expression: {error}") from error
        elif isinstance(target, keras.Layer) or backend.is_variable(target):
            self._add_members([target], owner)
        elif isinstance(target, set | frozenset | Mapping):
            raise TypeError(f"Give {owner} a list: a {type(target).__name__} has no fixed order of variables.")
        elif callable(target):
            self._predicate = target
        elif hasattr(target, "__iter__"):
            self._add_members(list(target), owner)
        else:
            raise TypeError(
                f"Give {owner} a regular expression, a layer, a list of variables or a predicate. Received: {target!r}"
            )

    def _add_members(self, members: Sequence[Any], owner: str) -> None:
        for member in members:
            if isinstance(member, keras.Layer):
                self.layers.append(member)
            elif backend.is_variable(member):
                self.explicit[backend.identity(member)] = member
            else:
                raise TypeError(f"The list of {owner} may hold variables and layers. Received: {member!r}")

    def members(self) -> list[Variable]:
        """The variables that it names outright, whether or not the optimizer has seen them."""
        pinned = [variable for variable, chosen in self._pinned.values() if chosen]
        return [*self.explicit.values(), *(w for layer in self.layers for w in layer.weights), *pinned]

    def matches(self, variables: Sequence[Variable]) -> list[bool]:
        members = {backend.identity(variable) for variable in self.members()}
        paths = set(self._saved.get("paths", ()))

        def matches(variable: Variable) -> bool:
            key = backend.identity(variable)
            if key in members or key in self._pinned:
                return key in members
            if self.pattern is not None:
                return self.pattern.search(path_of(variable)) is not None
            return bool(self._predicate(variable)) if self._predicate else path_of(variable) in paths

        return [matches(variable) for variable in variables]

    def restore(self, variables: Sequence[Variable], model_weights: Sequence[Variable] | None) -> None:
        """Turns saved positions back into variables, where the list that they index is the same."""
        for key, candidates in (("in_model", model_weights), ("in_optimizer", variables)):
            saved = self._saved.get(key)
            if candidates is not None and saved and saved["shapes"] == _fingerprint(candidates):
                chosen = set(saved["positions"])
                for position, variable in enumerate(candidates):
                    self._pinned.setdefault(backend.identity(variable), (variable, position in chosen))

    def get_config(self, variables: Sequence[Variable], model_weights: Sequence[Variable] | None) -> dict[str, Any]:
        config = dict(self._saved)
        if self.pattern is not None:
            config["pattern"], config["flags"] = self.pattern.pattern, self.pattern.flags
        elif self._predicate is not None and not variables and model_weights is None:
            config["predicate"] = keras.saving.serialize_keras_object(self._predicate)
        self.restore(variables, model_weights)
        paths = {*config.get("paths", ()), *map(path_of, self.members())}
        for key, candidates in (("in_model", model_weights), ("in_optimizer", variables)):
            if candidates:
                positions = [i for i, chosen in enumerate(self.matches(candidates)) if chosen]
                config[key] = {"positions": positions, "shapes": _fingerprint(candidates)}
                paths.update(path_of(candidates[i]) for i in positions)
        if self.pattern is None:
            config["paths"] = sorted(paths)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], owner: str) -> "Selection":
        target: Any = []
        if "pattern" in config:
            target = re.compile(config["pattern"], config["flags"])
        elif "predicate" in config:
            target = keras.saving.deserialize_keras_object(config["predicate"])
        selection = cls(target, owner)
        selection._saved = config
        return selection

    @property
    def was_frozen_when_saved(self) -> bool:
        return "in_optimizer" in self._saved and not self._saved["in_optimizer"]["positions"]
