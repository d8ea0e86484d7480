"""Gradient descent, with or without momentum."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import MOMENTUM_MODES, with_momentum
from keras_optx.rules import Choice, Constant, Flag, Hyperparameters, Number, Slot, Slots, Value, where


@keras.saving.register_keras_serializable("keras_optx")
class SGD(Optimizer):
    """Gradient descent. With momentum:

        b = momentum * b + learning_rate * g
        w -= momentum * b + learning_rate * g if nesterov else b

    Args:
        momentum_mode: `"step"`, as above; or `"gradient"`, as in PyTorch, where `b` sums gradients and the
            learning rate multiplies the result. They differ only while the rate changes.
        dampening: As in PyTorch, the share of each gradient but the first that is kept out of `b`.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Sutskever et al., 2013, "On the importance of initialization and momentum in deep learning".
    """

    slots = (Slot("momentum"),)
    defaults = {"learning_rate": 0.01}
    positional = ("momentum", "nesterov")
    momentum = Number("[0, 1]", off=0.0, default=0.0)
    nesterov = Flag(default=False)
    momentum_mode = Choice(*MOMENTUM_MODES, default="step")
    dampening = Constant("[0, 1]", default=0.0, needs=["momentum"])

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        if h.dampening and h.momentum is not None:
            g = g * where(h.t == 1, 1.0, 1 - h.dampening)
        return with_momentum(g, h.momentum, state, h, h.nesterov)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.01, momentum: Any = 0.0, nesterov: bool = False, weight_decay: Any = None,
            clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None, use_ema: bool = False,
            ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, momentum_mode: str = "step", dampening: float = 0.0, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
