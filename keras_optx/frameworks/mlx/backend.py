"""The backend for MLX. Its step runs on `keras.ops`, and `mx.compile` fuses that together with the rest of `fit`."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from keras_optx.interface.base import Backend
from keras_optx.interface.stateless import FunctionalGradients
from keras_optx.interface.tracing import Tracing
from keras_optx.interface.trainer import Trainer
from keras_optx.interface.types import Tensor


class MlxBackend(Backend):
    functions = {
        **Backend.functions,
        # `contiguous` is a barrier to fusion. Without it, MLX 0.32 fails to compile some steps, with an `IndexError`.
        "unstack": lambda x: mx.unstack(mx.contiguous(x)),
    }

    def __init__(self) -> None:
        super().__init__()
        self.gradients = MlxGradients(self)
        self.tracing = MlxTracing()
        self.trainer = MlxTrainer()


class MlxGradients(FunctionalGradients):
    value_and_grad = staticmethod(mx.value_and_grad)


class MlxTracing(Tracing):
    def current_trace(self, tensors: Sequence[Tensor]) -> object | None:
        """MLX tells that an array belongs to a trace only by refusing to evaluate it."""
        try:
            mx.eval(tensors)
        except ValueError:
            return self
        return None


class MlxTrainer(Trainer):
    reads_batches_itself = True

    def carried_over(self, state: Any) -> Any:
        """Keras evaluates only its own state, so the lazy graph of ours would grow with every step."""
        mx.eval(state)
        return state

    def joins_batches(self, epochs: Any) -> bool:
        """Keras gives the batches of a call as a list, even if there is only one."""
        return True
