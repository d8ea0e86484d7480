"""What PyTorch's own modules keep beside their parameters, such as running statistics. Keras does not list those."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_optx.interface import Tensor, backend

Copies = Mapping[tuple[Any, str], Tensor]  # By module and name.


def copied(model: keras.Model) -> Copies:
    return {key: keras.ops.copy(buffer) for key, buffer in backend.modules.named_buffers(model).items()}


def restore(model: keras.Model, copies: Copies) -> None:
    for buffer, copy in _paired(backend.modules.named_buffers(model), copies):
        backend.modules.fill_buffer(buffer, copy)


def _paired(now: Copies, before: Copies) -> list[tuple[Tensor, Tensor]]:
    """Pairs each buffer with its copy. A new or reshaped buffer is its module's cache, and is left out."""
    return [(x, before[key]) for key, x in now.items() if key in before and before[key].shape == x.shape]
