"""Adamax."""

import keras

from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import toward
from keras_optx.rules import Epsilon, Hyperparameters, Number, Slot, Slots, Value, maximum, one_minus_power


@keras.saving.register_keras_serializable("keras_optx")
class Adamax(Optimizer):
    """`Adam` with a decaying maximum in place of the root mean square.

        m += (1 - beta_1) * (g - m)
        u = max(beta_2 * u, abs(g))
        w -= learning_rate / (1 - beta_1**t) * m / (u + epsilon)

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Kingma and Ba, 2015, "Adam: a method for stochastic optimization", section 7.
    """

    slots = (Slot("momentum"), Slot("norm"))
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1]", default=0.999)
    epsilon = Epsilon(default=1e-7)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.momentum = toward(state.momentum, g, h.beta_1)
        state.norm = maximum(h.beta_2 * state.norm, abs(g))
        return h.learning_rate / one_minus_power(h.beta_1, h.t) * state.momentum / (state.norm + h.epsilon)
