"""Adadelta."""

from typing import Any

import keras

from keras_optx.expression import Column, Value, sqrt
from keras_optx.hyperparameters import Epsilon, Number
from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import moving_average
from keras_optx.step.formulas import Hyperparameters, Slots


@keras.saving.register_keras_serializable("keras_optx")
class Adadelta(Optimizer):
    """Scales the gradient by the ratio of recent steps to recent gradients.

        a = rho * a + (1 - rho) * g**2
        delta = g * sqrt(b + epsilon) / sqrt(a + epsilon)
        b = rho * b + (1 - rho) * delta**2
        w -= learning_rate * delta

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Zeiler, 2012, "ADADELTA: an adaptive learning rate method".
    """

    slots = (Column("accumulated_grad"), Column("accumulated_delta_var"))
    rho = Number("[0, 1]")
    epsilon = Epsilon()

    def __init__(
        self, learning_rate: Any = 0.001, rho: Any = 0.95, epsilon: Any = 1e-7, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, rho=rho, epsilon=epsilon, **kwargs)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.accumulated_grad = moving_average(state.accumulated_grad, g * g, h.rho)
        delta = g * sqrt(state.accumulated_delta_var + h.epsilon) / sqrt(state.accumulated_grad + h.epsilon)
        state.accumulated_delta_var = moving_average(state.accumulated_delta_var, delta * delta, h.rho)
        return h.learning_rate * delta
