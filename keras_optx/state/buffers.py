"""What PyTorch's own modules keep beside their parameters, such as running statistics. Keras does not list those."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_optx.backends import Tensor, backend

Copies = Mapping[tuple[Any, str], Tensor]  # By module and name.


def copied(model: keras.Model) -> Copies:
    return {key: keras.ops.copy(buffer) for key, buffer in backend.named_buffers(model).items()}


def restore(model: keras.Model, copies: Copies) -> None:
    for buffer, copy in _paired(backend.named_buffers(model), copies):
        backend.fill_buffer(buffer, copy)


def _paired(now: Copies, before: Copies) -> list[tuple[Tensor, Tensor]]:
    """A buffer that is new, or has another shape, is a cache that its module looks after."""
    return [(x, before[key]) for key, x in now.items() if key in before and before[key].shape == x.shape]
