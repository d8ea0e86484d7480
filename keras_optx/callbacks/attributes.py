"""State that callbacks and layers keep in attributes, where Keras does not see it."""

import collections
import dataclasses
import io
import random
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optx.callbacks import values
from keras_optx.data import holdings
from keras_optx.interface import backend, keras_internals
from keras_optx.saving import archive
from keras_optx.state import blocks

_Path = tuple[Any, ...]  # The names and indices that lead from a callback or a layer to a value.
_OF_ONE_PROCESS = (keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard, keras.callbacks.CSVLogger)
_SET_BY_FIT = ("params", "_model", "built", "compiled", "training", "stop_training", "ddp_model")
_WITH_VARIABLES = (keras.Layer, keras.Metric, keras.optimizers.Optimizer)


class _Access(NamedTuple):
    """How to read and to set the state of an object that has to stay the same object."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _access_to(value: Any) -> _Access | None:
    if backend.is_variable(value):
        return _Access(lambda: backend.to_numpy(value), lambda state: blocks.assign(value, state))
    if isinstance(value, np.random.Generator):
        return _Access(lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state))
    if isinstance(value, np.random.RandomState):
        return _Access(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Access(value.getstate, value.setstate)
    if hasattr(type(value), "initial_seed"):  # PyTorch's generator.
        return _Access(value.get_state, lambda state: value.set_state(value.get_state().new_tensor(state.tolist())))
    if hasattr(type(value), "load_state_dict") and not isinstance(value, _WITH_VARIABLES):
        return _Access(value.state_dict, value.load_state_dict)
    return None


@dataclasses.dataclass
class _FirstValues:
    """The values within a callback or a layer when training began, and their fingerprints."""

    found: dict[_Path, Any]
    marks: dict[_Path, str | None]

    def cannot_restore(self, path: _Path, value: Any) -> bool:
        """Whether `value` is an object that a second start of the script would not have in that place."""
        if values.is_data(value) or value is self.found.get(path):
            return False
        return not (_access_to(value) and _access_to(self.found.get(path)))


class Attributes:
    """Saves the attributes that have changed since training began. The rest are settings, which the script decides.

    Args:
        owners: Gives the callbacks or the layers, each under a key that a second start of the script gives it too.
        known: Gives the objects whose state is saved in another way.
        source: The data of `fit`. Of that, only the numbers and text that a callback may have set are saved.
    """

    def __init__(
        self, owners: Callable[[], Mapping[str, Any]], known: Callable[[], Sequence[Any]], source: Any = None
    ) -> None:
        self._owners, self._known, self._source = owners, known, source
        self._starts = {key: _FirstValues(found, _fingerprints(found)) for key, found in self._found().items()}

    def take(self) -> dict[str, dict[Any, Any]]:
        states: dict[str, dict[Any, Any]] = {}
        for key, found in self._found().items():
            if key not in self._starts:  # The first step has built this layer, and may have changed its variables.
                self._starts[key] = _FirstValues(found, {})
            start = self._starts[key]
            lost = {path for path, value in found.items() if start.cannot_restore(path, value)}
            for path, mark in _fingerprints(found).items():
                is_within_lost = any(path[:length] in lost for length in range(1, len(path)))
                if mark and mark != start.marks.get(path) and not is_within_lost:
                    start.marks[path] = None  # From now on it is state, even if it gets its first value again.
                    state = _state_of(found[path])
                    state = values.in_place(state) if found[path] is start.found.get(path) else state
                    states.setdefault(key, {})[path[0] if len(path) == 1 else path] = state
        return states

    def restore(self, saved: Mapping[str, Mapping[Any, Any]], with_source: bool = True) -> None:
        for key, owner in self._owners().items():
            if key in saved and isinstance(owner, keras.callbacks.Callback):
                keras_internals.settle_monitor(owner)
            for name, state in saved.get(key, {}).items():
                path = name if isinstance(name, tuple) else (name,)
                self._put(owner, path, archive.loaded(state), with_source)
                self._starts.setdefault(key, _FirstValues({}, {})).marks[path] = None

    def obstacles(self) -> Iterator[str]:
        """Names each attribute whose state cannot come back."""
        for key, found in self._found().items():
            for path, value in found.items():
                name = ".".join(map(str, (key.partition(" ")[0], *path)))
                if isinstance(value, Iterator | collections.defaultdict) and not _is_state(value):
                    yield f"`{name}` is a {type(value).__name__}, which cannot be saved. Keep plain values instead."
                elif self._starts[key].cannot_restore(path, value):
                    yield f"`{name}` has become another object. Create it before training, and change it in place."

    def _found(self) -> dict[str, dict[_Path, Any]]:
        known = set(map(_identity, self._known()))
        return {key: dict(self._walk((), _own_members(owner), known, set())) for key, owner in self._owners().items()}

    def _walk(
        self, path: _Path, members: Mapping[Any, Any], known: set[Any], seen: set[int]
    ) -> Iterator[tuple[_Path, Any]]:
        """Gives the data, and the objects that hold state, however deep they lie."""
        for name, value in members.items():
            if _identity(value) in known or not archive.is_plain(name):
                continue
            is_leaf = values.is_data(value) or _access_to(value) is not None
            if is_leaf or (_is_an_object_with_state(value) and value is not self._source):
                yield (*path, name), value
            if not is_leaf and id(value) not in seen:
                seen.add(id(value))
                yield from self._walk((*path, name), self._members(value), known, seen)

    def _is_source(self, value: Any) -> bool:
        return value is self._source or isinstance(value, keras.utils.PyDataset)

    def _members(self, value: Any) -> Mapping[Any, Any]:
        if self._is_source(value):
            return {name: x for name, x in getattr(value, "__dict__", {}).items() if _is_scalar(x)}
        if isinstance(value, _WITH_VARIABLES):
            return dict(enumerate(value.variables))
        if isinstance(value, dict):
            return value
        if isinstance(value, list | tuple):
            return {index: item for index, item in enumerate(value) if not values.is_data(item)}
        if isinstance(value, type):
            own = [base for base in reversed(value.__mro__) if not holdings.is_from_a_library(base)]
            members = {name: x for base in own for name, x in vars(base).items()}
            return {name: x for name, x in members.items() if not name.startswith("__") and not callable(x)}
        return getattr(value, "__dict__", {}) if _is_a_record(value) else {}

    def _put(self, owner: Any, path: _Path, state: Any, with_source: bool) -> None:
        members = _own_members(owner)
        for name in path[:-1]:
            if (owner := members.get(name)) is None or (self._is_source(owner) and not with_source):
                return
            members = self._members(owner)
        name, current = path[-1], members.get(path[-1])
        if access := _access_to(current):
            access.write(values.decoded(state))
        elif isinstance(owner, dict):
            owner[name] = values.decoded(state, current)
        elif isinstance(owner, type):
            setattr(owner, name, values.decoded(state, current))
        elif isinstance(name, str) and not hasattr(getattr(type(owner), name, None), "__get__"):  # Not a method.
            vars(owner)[name] = values.decoded(state, current)


def _fingerprints(found: Mapping[_Path, Any]) -> dict[_Path, str | None]:
    return {path: values.fingerprint(_state_of(x)) if _is_state(x) else None for path, x in found.items()}


def _identity(value: Any) -> Any:
    return backend.identity(value) if backend.is_variable(value) else id(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | np.number)


def _is_state(value: Any) -> bool:
    if backend.is_variable(value):
        return values.has_numbers(value)
    return values.is_data(access.read() if (access := _access_to(value)) else value)


def _state_of(value: Any) -> Any:
    return values.encoded(access.read() if (access := _access_to(value)) else value)


def _is_a_record(value: Any) -> bool:
    """Whether an object's attributes are all there is to it. A library's objects are more often files and the like."""
    is_simple = isinstance(value, types.SimpleNamespace | keras.random.SeedGenerator)
    return is_simple or not (holdings.is_from_a_library(type(value)) or isinstance(value, keras.callbacks.Callback))


def _is_an_object_with_state(value: Any) -> bool:
    is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
    return is_iterator or isinstance(value, collections.defaultdict) or _is_a_record(value)


def _own_members(owner: Any) -> Mapping[Any, Any]:
    """The attributes of a callback or a layer that may be state."""
    members = {name: value for name, value in vars(owner).items() if name not in _SET_BY_FIT}
    is_stock = type(owner).__module__.partition(".")[0] in ("keras", "keras_optx")
    if isinstance(owner, keras.callbacks.Callback):
        if is_stock:
            return {name: value for name, value in members.items() if archive.is_plain(value)}
        return members | {"__class__": type(owner)}
    public = {name: value for name, value in members.items() if not name.startswith("_")}
    if backend.trainer.is_stateless or backend.trainer.keeps_its_trace:  # A traced step changes no Python value.
        return {name: value for name, value in public.items() if _holds_variables(value)}
    return {name: value for name, value in public.items() if not is_stock or _is_scalar(value) or name == "states"}


def _holds_variables(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_variables, value.values() if isinstance(value, Mapping) else value))
    return backend.is_variable(value)


def callbacks_by_key(callbacks: Sequence[keras.callbacks.Callback]) -> dict[str, keras.callbacks.Callback]:
    """Keys each callback by its class and its position among that class's, so that others may come and go."""
    keyed: dict[str, keras.callbacks.Callback] = {}
    for callback in (callback for callback in callbacks if not isinstance(callback, _OF_ONE_PROCESS)):
        name = type(callback).__name__
        keyed[f"{name} {sum(type(other).__name__ == name for other in keyed.values())}"] = callback
    return keyed


def layers_by_key(model: keras.Model) -> dict[str, keras.Layer]:
    return {f"{type(layer).__name__} {i}": layer for i, layer in enumerate(keras_internals.all_layers(model))}
