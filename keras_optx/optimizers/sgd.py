"""Gradient descent, with or without momentum."""

from typing import Any

import keras

from keras_optx.expression import Column, Value
from keras_optx.hyperparameters import Choice, Flag, Number
from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import MOMENTUM_MODES, with_momentum
from keras_optx.step.formulas import Hyperparameters, Slots


@keras.saving.register_keras_serializable("keras_optx")
class SGD(Optimizer):
    """Gradient descent. With momentum:

        b = momentum * b + learning_rate * g
        w -= momentum * b + learning_rate * g if nesterov else b

    Args:
        momentum_mode: `"step"`, as above; or `"gradient"`, as in PyTorch, where `b` sums gradients and the
            learning rate multiplies the result. They differ only while the rate changes.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Sutskever et al., 2013, "On the importance of initialization and momentum in deep learning".
    """

    slots = (Column("momentum"),)
    momentum = Number("[0, 1]", off=0.0)
    nesterov = Flag()
    momentum_mode = Choice(*MOMENTUM_MODES)

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        *args: Any,
        momentum_mode: str = "step",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            learning_rate, *args, momentum=momentum, nesterov=nesterov, momentum_mode=momentum_mode, **kwargs
        )

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        return with_momentum(g, state, h, h.nesterov)
