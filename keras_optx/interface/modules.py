"""The framework's own modules within a Keras model. Only PyTorch has any."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_optx.interface.types import Tensor


class Modules:
    def named_buffers(self, model: keras.Model) -> dict[tuple[Any, str], Tensor]:
        """The dense tensors that the modules keep beside their parameters, by module and name."""
        return {}

    def buffers(self, model: keras.Model) -> list[Tensor]:
        return list({id(buffer): buffer for buffer in self.named_buffers(model).values()}.values())

    def fill_buffer(self, buffer: Tensor, value: Tensor | np.ndarray) -> None:
        raise NotImplementedError

    def keeping_generators(self) -> AbstractContextManager[Any]:
        """A scope that puts back the state of the global random generators, which modules draw from."""
        return contextlib.nullcontext()

    def batch_norms(self, layer: keras.Layer) -> list[Any]:
        """The batch normalization modules that `layer` wraps, if they keep running statistics."""
        return []

    def roles(self, wrapper: keras.Layer, gives_output: bool) -> dict[Any, Any]:
        """The `Role` of each variable of a `TorchModuleWrapper`, by the variable's identity."""
        raise NotImplementedError
