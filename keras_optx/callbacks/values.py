"""Turns the values of attributes into what an archive takes, and back."""

import collections
import hashlib
from typing import Any

import keras
import numpy as np

from keras_optx.interface import backend
from keras_optx.saving import archive

_TAG = "keras_optx:value"  # The first item of a tuple that stands for a value of another type.
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float)}
_MAPPINGS = {kind.__name__: kind for kind in (collections.OrderedDict, collections.Counter)}


def is_data(value: Any) -> bool:
    """Whether a value consists of numbers, text, arrays and tensors, in Python's own collections."""
    if isinstance(value, collections.defaultdict) and value.default_factory not in _FACTORIES.values():
        return False
    if isinstance(value, dict):
        return all(archive.is_plain(key) and is_data(item) for key, item in value.items())
    if isinstance(value, list | set | frozenset | collections.deque) or type(value) is tuple:
        return all(map(is_data, value))
    return archive.is_plain(value) or _is_tensor(value)


def has_numbers(tensor: Any) -> bool:
    return any(kind in str(tensor.dtype) for kind in ("float", "int", "bool", "complex"))


def _is_tensor(value: Any) -> bool:
    return keras.ops.is_tensor(value) and has_numbers(value) and backend.tracing.is_concrete(value)


def encoded(value: Any) -> Any:
    kind = type(value).__name__
    if isinstance(value, dict):
        items = {key: encoded(item) for key, item in value.items()}
        if isinstance(value, collections.defaultdict):
            return _TAG, "defaultdict", items, getattr(value.default_factory, "__name__", None)
        return (_TAG, kind, items, None) if kind in _MAPPINGS else items
    if isinstance(value, set | frozenset):
        return _TAG, "set" if isinstance(value, set) else "frozenset", sorted(map(encoded, value), key=repr), None
    if isinstance(value, collections.deque):
        return _TAG, "deque", list(map(encoded, value)), value.maxlen
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(encoded, value))
    return (_TAG, "tensor", backend.on_host(value), getattr(value, "is_cpu", False)) if _is_tensor(value) else value


def in_place(state: Any) -> Any:
    """Marks an encoded value as new content for the existing object, to which the script may hold a reference."""
    return _TAG, "in place", state, None


def decoded(value: Any, current: Any = None) -> Any:
    """The inverse of `encoded`. A value that is marked as `in_place` is put into `current`, if that is possible."""
    if isinstance(value, dict):
        return {key: decoded(item) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if not (value and isinstance(value[0], str) and value[0] == _TAG):
        return type(value)(map(decoded, value))
    kind, content, detail = value[1], decoded(value[2]), value[3]
    match kind:
        case "in place":
            return _refilled(current, content)
        case "tensor":
            tensor = backend.constant(content, content.dtype.name)
            return tensor.cpu() if detail and hasattr(tensor, "is_cpu") else tensor
        case "deque":
            return collections.deque(content, detail)
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[detail], content)
        case "OrderedDict" | "Counter":
            return _MAPPINGS[kind](content)
    return set(content) if kind == "set" else frozenset(content)


def _refilled(current: Any, content: Any) -> Any:
    def are_both(kind: type) -> bool:
        return isinstance(current, kind) and isinstance(content, kind)

    if are_both(np.ndarray) and current.shape == content.shape and current.flags.writeable:
        current[...] = content
    elif are_both(dict) or are_both(set):
        current.clear()
        current.update(content)
    elif are_both(list) or are_both(collections.deque):
        current.clear()
        current.extend(content)
    else:
        return content
    return current


def fingerprint(value: Any) -> str:
    """Text that differs between any two values that `encoded` has given."""
    if isinstance(value, dict):
        return f"{{{fingerprint(list(value.items()))}}}"
    if isinstance(value, list | tuple):
        return hashlib.blake2b(",".join([type(value).__name__, *map(fingerprint, value)]).encode()).hexdigest()
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {hashlib.blake2b(np.ravel(value).view(np.uint8).data).hexdigest()}"
    return repr(value)
