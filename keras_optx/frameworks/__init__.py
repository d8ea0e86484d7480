"""All code that imports a framework, in a folder for each. The rest of the package sees a `Backend`.

The package imports this first, since its other modules take `interface.backend` as they are imported.
"""

import pkgutil
from typing import Any

import keras

from keras_optx import interface

_PREFIXES = {"tensorflow": "TensorFlow", "jax": "Jax", "torch": "Torch", "mlx": "Mlx"}  # Of their classes' names.


def _own_class(module: str, base: str) -> Any:
    """The subclass of `base` that the framework in use has, or `None` if the framework has no folder here."""
    name = keras.config.backend()
    return pkgutil.resolve_name(f"{__name__}.{name}.{module}:{_PREFIXES[name]}{base}") if name in _PREFIXES else None


def undoing_class() -> Any:
    """The framework's subclass of `engine.undoing.Undoing`. It is built on layers that need the backend first."""
    from keras_optx.frameworks.undoing import NoUndoing

    return _own_class("undoing", "Undoing") or NoUndoing


def load_ops() -> None:
    """Loads our TensorFlow ops. Call it before you load a SavedModel that holds a training step."""
    from keras_optx.frameworks.tensorflow import op_library, xla
    from keras_optx.native import verdict

    verdict.require_on_cpu("tensorflow")
    op_library.load()
    if xla.has_custom_calls():
        xla.load()


interface.backend = (_own_class("backend", "Backend") or interface.Backend)()
