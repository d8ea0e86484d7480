"""The little that a step needs from TensorFlow, JAX or PyTorch.

`keras.ops` would not do: it narrows float64 on JAX and PyTorch, and its dispatch costs more than a
small tensor's whole update.
"""

import keras

from keras_optx.backends.base import Backend
from keras_optx.backends.types import Copies, Remote, Rows, Tensor, Variable

__all__ = ["Backend", "Copies", "Remote", "Rows", "Tensor", "Variable", "backend"]


def _for_keras() -> Backend:
    name = keras.config.backend()
    if name == "tensorflow":
        from keras_optx.backends.tensorflow.backend import TensorFlowBackend

        return TensorFlowBackend()
    if name == "jax":
        from keras_optx.backends.jax.backend import JaxBackend

        return JaxBackend()
    if name == "torch":
        from keras_optx.backends.torch import TorchBackend

        return TorchBackend()
    raise ImportError(f"keras-optx needs Keras's tensorflow, jax or torch backend. Received: {name!r}")


backend = _for_keras()
