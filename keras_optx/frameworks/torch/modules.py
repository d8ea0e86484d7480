"""PyTorch's own modules within a Keras model."""

from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import torch

from keras_optx.interface import keras_internals
from keras_optx.interface.modules import Modules
from keras_optx.interface.types import BackendPart, Tensor

_BATCH_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)


class TorchModules(BackendPart, Modules):
    def named_buffers(self, model: keras.Model) -> dict[tuple[Any, str], Tensor]:
        layers = keras_internals.all_layers(model)  # PyTorch does not see those that are in a list.
        return {
            (module, name): buffer
            for module in dict.fromkeys(module for layer in layers for module in layer.modules())
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout == torch.strided
        }

    def fill_buffer(self, buffer: Tensor, value: Tensor | np.ndarray) -> None:
        dtype = self.backend.dtype_of(buffer)
        buffer.detach().copy_(value if torch.is_tensor(value) else self.backend.constant(value, dtype))

    def keeping_generators(self) -> AbstractContextManager[Any]:
        return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])

    def batch_norms(self, layer: keras.Layer) -> list[Any]:
        modules = layer.module.modules() if isinstance(layer, keras.layers.TorchModuleWrapper) else ()
        return [module for module in modules if isinstance(module, _BATCH_NORMS) and module.track_running_stats]

    def roles(self, wrapper: keras.Layer, gives_output: bool) -> dict[Any, Any]:
        from keras_optx.frameworks.torch import roles

        return roles.roles_in(wrapper, gives_output)
