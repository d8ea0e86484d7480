"""The interface to Keras, to its backend and to the operating system.

`Backend` is built on `keras.ops`, and `frameworks` improves on that where it can.
"""

from keras_optx.interface.base import Backend
from keras_optx.interface.types import Copies, Remote, Rows, Tensor, Variable

__all__ = ["Backend", "Copies", "Remote", "Rows", "Tensor", "Variable", "backend"]

backend: Backend  # Importing `frameworks` sets it.
