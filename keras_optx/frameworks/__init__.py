"""All code that needs TensorFlow, JAX or PyTorch, in a folder for each. The rest of the package sees a `Backend`.

The package imports this first, since its other modules take `backends.backend` as they are imported.
"""

from typing import Any

import keras

from keras_optx import backends


def _for_keras() -> backends.Backend:
    name = keras.config.backend()
    if name == "tensorflow":
        from keras_optx.frameworks.tensorflow.backend import TensorFlowBackend

        return TensorFlowBackend()
    if name == "jax":
        from keras_optx.frameworks.jax.backend import JaxBackend

        return JaxBackend()
    if name == "torch":
        from keras_optx.frameworks.torch.backend import TorchBackend

        return TorchBackend()
    raise ImportError(f"keras-optx needs Keras's tensorflow, jax or torch backend. Received: {name!r}")


def undoing_class() -> Any:
    """The framework's subclass of `engine.undoing.Undoing`. It is built on layers that need the backend first."""
    if backends.backend.name == "tensorflow":
        from keras_optx.frameworks.tensorflow.undoing import TensorFlowUndoing

        return TensorFlowUndoing
    if backends.backend.name == "jax":
        from keras_optx.frameworks.jax.undoing import JaxUndoing

        return JaxUndoing
    from keras_optx.frameworks.torch.undoing import TorchUndoing

    return TorchUndoing


def load_ops() -> None:
    """Loads our TensorFlow ops. Call it before you load a SavedModel that holds a training step."""
    from keras_optx.frameworks.tensorflow import op_library, xla
    from keras_optx.native import verdict

    verdict.require_on_cpu("tensorflow")
    op_library.load()
    if xla.has_custom_calls():
        xla.load()


backends.backend = _for_keras()
