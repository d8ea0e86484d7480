"""The interface to Keras's backend. It is built on `keras.ops`, and `frameworks` improves on that where it can."""

from keras_optx.backends.base import Backend
from keras_optx.backends.types import Copies, Remote, Rows, Tensor, Variable

__all__ = ["Backend", "Copies", "Remote", "Rows", "Tensor", "Variable", "backend"]

backend: Backend  # Importing `frameworks` sets it.
