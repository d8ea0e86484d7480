"""Picks variables by pattern, role, layer, list or predicate, in a way that survives saving."""

import functools
import re
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_optx.interface import Variable, backend
from keras_optx.settings import roles
from keras_optx.settings.roles import ByRole, Role
from keras_optx.settings.roles import path_of as path_of


class Candidates:
    """A list of variables, with what every selection among them needs, worked out once."""

    _within: tuple[Any, bool] = (None, False)
    _model: Any = None

    def __init__(self, variables: Sequence[Variable], model: keras.Layer | None = None) -> None:
        """The variables' roles are read from `model`, if there is one."""
        self.variables = list(variables)
        self._model = model and weakref.ref(model)
        self.keys = list(map(backend.identity, variables))
        self.position_of = {key: position for position, key in enumerate(self.keys)}

    def __len__(self) -> int:
        return len(self.variables)

    @functools.cached_property
    def fingerprint(self) -> int:
        return zlib.crc32(repr([tuple(variable.shape) for variable in self.variables]).encode())

    @functools.cached_property
    def roles(self) -> list[Role]:
        model = self._model and self._model()
        known = roles.of_model(model) if model else {}
        return [known.get(key) or roles.guess(v) for key, v in zip(self.keys, self.variables, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}

    @functools.cached_property
    def positions_by_path(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for position, variable in enumerate(self.variables):
            found.setdefault(path_of(variable), []).append(position)
        return found

    def paths_are_among(self, paths: Mapping[str, Any]) -> bool:
        """Whether `paths` has the path of every variable. The last answer is kept, since each group asks in turn."""
        if self._within[0] is not paths:
            self._within = (paths, self.positions_by_path.keys() <= paths.keys())
        return self._within[1]


class _Pin(NamedTuple):
    """The variables that a selection covered when it was saved. Among `among`, it covers these and no others."""

    key: str  # In the config.
    among: Candidates
    chosen: Sequence[Variable]


class Selection:
    """Which variables a group or an exclusion covers.

    Automatic layer names can change when a model is loaded, and layers and predicates cannot be saved
    with an optimizer, so a selection is saved as positions: among the model's weights, frozen ones
    included, if the model is known, and among the optimizer's variables.
    """

    kinds: tuple[str, ...] = ()  # Roles.
    _pins: tuple[_Pin, ...] = ()
    _searched: tuple[Mapping[str, Any], Sequence[str]] = ({}, ())  # Some paths, and those that the pattern matches.

    def __init__(self, target: Any, owner: str, saved: Mapping[str, Any] | None = None) -> None:
        self.pattern: re.Pattern[str] | None = None
        self.layers: list[keras.Layer] = []
        self.explicit: dict[Any, Variable] = {}
        self._predicate: Callable[[Variable], Any] | None = None
        self._saved = saved or {}
        if isinstance(target, str | re.Pattern):
            try:
                self.pattern = re.compile(target)
            except re.error as error:
                raise ValueError(f"The pattern of {owner} is not a regular expression: {error}") from error
        elif isinstance(target, keras.Layer | ByRole) or backend.is_variable(target):
            self._add_members([target], owner)
        elif isinstance(target, set | frozenset | Mapping):
            raise TypeError(f"Give {owner} a list: a {type(target).__name__} has no fixed order of variables.")
        elif callable(target):
            self._predicate = target
        elif hasattr(target, "__iter__"):
            self._add_members(list(target), owner)
        else:
            raise TypeError(
                f"Give {owner} a regular expression, a role, a layer, a list of variables or a predicate. "
                f"Received: {target!r}"
            )

    def _add_members(self, members: Sequence[Any], owner: str) -> None:
        for member in members:
            if isinstance(member, keras.Layer):
                self.layers.append(member)
            elif isinstance(member, ByRole):
                self.kinds += member.kinds
            elif backend.is_variable(member):
                self.explicit[backend.identity(member)] = member
            else:
                raise TypeError(f"The list of {owner} may hold variables, layers and roles. Received: {member!r}")

    def members(self) -> list[Variable]:
        """The variables that the selection names outright, whether or not the optimizer has seen them."""
        pinned = [variable for pin in self._pins for variable in pin.chosen]
        return [*self.explicit.values(), *(w for layer in self.layers for w in layer.weights), *pinned]

    def positions(self, candidates: Candidates) -> list[int]:
        """The positions of the candidates that the selection covers."""
        named = (candidates.position_of.get(backend.identity(variable)) for variable in self.members())
        by_role = (i for i, role in enumerate(candidates.roles if self.kinds else ()) if role.kind in self.kinds)
        described = (i for i in (*self._described(candidates), *by_role) if not self._is_pinned(candidates.keys[i]))
        return sorted({*(i for i in named if i is not None), *described})

    def _described(self, candidates: Candidates) -> Iterable[int]:
        if self._predicate:
            return (i for i, variable in enumerate(candidates.variables) if self._predicate(variable))
        by_path = candidates.positions_by_path
        if self.pattern and not candidates.paths_are_among(self._searched[0]):
            self._searched = by_path, list(filter(self.pattern.search, by_path))
        paths = self._searched[1] if self.pattern else self._saved.get("paths", ())
        return (i for path in paths for i in by_path.get(path, ()))

    def _is_pinned(self, key: Any) -> bool:
        return any(key in pin.among.position_of for pin in self._pins)

    def restore(self, variables: Candidates, model_weights: Candidates | None) -> None:
        """Turns saved positions back into variables, where the list that they index is the same."""
        for key, candidates in (("in_model", model_weights), ("in_optimizer", variables)):
            saved = self._saved.get(key)
            is_new = candidates and all(pin.key != key or pin.among.keys != candidates.keys for pin in self._pins)
            if is_new and candidates and saved and saved["shapes"] == candidates.fingerprint:
                new = [i for i in saved["positions"] if i < len(candidates) and not self._is_pinned(candidates.keys[i])]
                self._pins += (_Pin(key, candidates, [candidates.variables[i] for i in new]),)

    def get_config(self, variables: Candidates, model_weights: Candidates | None) -> dict[str, Any]:
        config = dict(self._saved)
        if self.pattern is not None:
            config["pattern"], config["flags"] = self.pattern.pattern, self.pattern.flags
        elif self._predicate is not None and not variables and model_weights is None:
            config["predicate"] = keras.saving.serialize_keras_object(self._predicate)
        if self.kinds:
            config["roles"] = list(self.kinds)
        self.restore(variables, model_weights)
        paths = {*config.get("paths", ()), *map(path_of, self.members())}
        for key, candidates in (("in_model", model_weights), ("in_optimizer", variables)):
            if candidates:
                positions = self.positions(candidates)
                config[key] = {"positions": positions, "shapes": candidates.fingerprint}
                paths.update(path_of(candidates.variables[i]) for i in positions)
        if self.pattern is None:
            config["paths"] = sorted(paths)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any], owner: str) -> "Selection":
        target: Any = [roles.role(*config["roles"])] if "roles" in config else []
        if "pattern" in config:
            target = re.compile(config["pattern"], config["flags"])
        elif "predicate" in config:
            target = keras.saving.deserialize_keras_object(config["predicate"])
        return cls(target, owner, config)

    @property
    def was_frozen_when_saved(self) -> bool:
        return "in_optimizer" in self._saved and not self._saved["in_optimizer"]["positions"]
