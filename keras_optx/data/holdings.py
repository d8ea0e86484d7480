"""Looks through all that a Python object holds, with what its code refers to. `pickle` does the walking."""

import contextlib
import hashlib
import inspect
import pickle
import sys
import types
from typing import Any

import numpy as np

_MOST_BYTES_TO_COMPARE = 4096  # A larger array is taken for data, and only its identity counts.


def is_from_a_library(definition: Any) -> bool:
    """Whether a class or a function comes with Python or an installed package, and not from the user's project."""
    name = definition.__module__ or "builtins"
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    package = name.partition(".")[0]
    return package in {*sys.stdlib_module_names, "keras", "keras_optx"} or "-packages" in path


def fingerprint(value: Any) -> bytes | None:
    """A digest that changes when the state of `value` does, or `None` if a part of that state cannot be seen."""
    walk = _Walk(value)
    return walk.digest.digest() if walk.has_seen_all else None


def bit_generators(value: Any) -> list[np.random.BitGenerator]:
    """The generators of NumPy that `value` holds, apart from the global one."""
    return [generator for generator in _Walk(value).generators if generator is not numpys_global_generator()]


def numpys_global_generator() -> np.random.BitGenerator:
    return np.random.get_bit_generator()  # type: ignore[attr-defined]


class _Walk(pickle.Pickler):
    def __init__(self, value: Any) -> None:
        self.digest, self.has_seen_all = hashlib.blake2b(), True
        self.generators: list[np.random.BitGenerator] = []
        self._definitions: set[int] = set()
        super().__init__(types.SimpleNamespace(write=self.digest.update))
        try:
            self.dump(value)
        except Exception:  # An object's own way of pickling may raise anything.
            self.has_seen_all = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType):
            if is_from_a_library(value) and "<" not in value.__qualname__:
                return NotImplemented
            is_new = id(value) not in self._definitions
            self._definitions.add(id(value))
            return _standing_for(id(value), referents(value) if is_new else [])
        if isinstance(value, types.ModuleType):
            return _standing_for(value.__name__)
        if isinstance(value, np.ndarray):
            return _standing_for(value.tobytes() if value.nbytes <= _MOST_BYTES_TO_COMPARE else id(value))
        if hasattr(type(value), "data_ptr"):  # PyTorch counts the writes to a tensor.
            return _standing_for(id(value), getattr(value, "_version", None))
        if isinstance(value, types.GeneratorType):
            self.has_seen_all = False
            return _standing_for(list(inspect.getgeneratorlocals(value).values()))
        if isinstance(value, np.random.BitGenerator):
            self.generators.append(value)
        return NotImplemented


def _standing_for(*parts: Any) -> Any:
    return tuple, (parts,)


def referents(definition: Any) -> list[Any]:
    """The attributes of a class, or the variables that a function can reach."""
    if isinstance(definition, type):
        members = [x for name, x in vars(definition).items() if name not in ("__dict__", "__weakref__", "_abc_impl")]
        unwrapped = [getattr(x, "fget", getattr(x, "__func__", getattr(x, "func", x))) for x in members]
        return [*definition.__bases__, *(x for x in unwrapped if not inspect.ismemberdescriptor(x))]
    found = [definition.__defaults__, definition.__kwdefaults__]
    for cell in definition.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            found.append(cell.cell_contents)
    names = [] if is_from_a_library(definition) else _names_in(definition.__code__)
    return [*found, *(definition.__globals__[name] for name in names if name in definition.__globals__)]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for own in inner for name in _names_in(own))]
