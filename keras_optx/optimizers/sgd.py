"""Gradient descent, with or without momentum."""

import keras

from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import MOMENTUM_MODES, with_momentum
from keras_optx.rules import Choice, Flag, Hyperparameters, Number, Slot, Slots, Value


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

    slots = (Slot("momentum"),)
    defaults = {"learning_rate": 0.01}
    positional = ("momentum", "nesterov")
    momentum = Number("[0, 1]", off=0.0, default=0.0)
    nesterov = Flag(default=False)
    momentum_mode = Choice(*MOMENTUM_MODES, default="step")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        return with_momentum(g, h.momentum, state, h, h.nesterov)
