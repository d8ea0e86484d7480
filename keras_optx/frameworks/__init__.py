"""All code that imports a framework, in a folder for each. The rest of the package sees a `Backend`.

The package imports this first, since its other modules take `interface.backend` as they are imported.
"""

import pkgutil
from typing import Any

import keras

from keras_optx import interface

# Each framework's `Backend`, and its way of undoing bad batches.
_CLASSES = {
    "tensorflow": ("tensorflow.backend:TensorFlowBackend", "tensorflow.undoing:TensorFlowUndoing"),
    "jax": ("jax.backend:JaxBackend", "undoing:StatelessUndoing"),
    "torch": ("torch.backend:TorchBackend", "torch.undoing:TorchUndoing"),
    "mlx": ("mlx.backend:MlxBackend", "undoing:StatelessUndoing"),
}
_BACKEND, _UNDOING = _CLASSES.get(keras.config.backend(), (None, "undoing:NoUndoing"))


def undoing_class() -> Any:
    """The framework's subclass of `engine.undoing.Undoing`. It can be imported only once the backend exists."""
    return pkgutil.resolve_name(f"{__name__}.{_UNDOING}")


def load_ops() -> None:
    """Loads our TensorFlow ops. Call it before you load a SavedModel that holds a training step."""
    from keras_optx.frameworks.tensorflow import op_library, xla
    from keras_optx.native import verdict

    verdict.require_on_cpu("tensorflow")
    op_library.load()
    if xla.has_custom_calls():
        xla.load()


interface.backend = pkgutil.resolve_name(f"{__name__}.{_BACKEND}")() if _BACKEND else interface.Backend()
