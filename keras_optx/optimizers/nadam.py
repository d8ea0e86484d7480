"""Nadam."""

import keras

from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import over_root, update_moments
from keras_optx.rules import Epsilon, Hyperparameters, Number, Slot, Slots, Value


@keras.saving.register_keras_serializable("keras_optx")
class Nadam(Optimizer):
    """`Adam` with Nesterov momentum, which warms up. With Adam's `m` and `v`:

        mu(t) = beta_1 * (1 - 0.96**t / 2),  P(t) = mu(1) * ... * mu(t)
        x = mu(t + 1) * m / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))
        w -= learning_rate * x / (sqrt(v / (1 - beta_2**t)) + epsilon)

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Dozat, 2016, "Incorporating Nesterov momentum into Adam".
    """

    slots = (Slot("momentum"), Slot("velocity"), Slot("momentum_product", initial=1.0, per="variable"))
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-7)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        now, following = (h.beta_1 * (1 - 0.96**t / 2) for t in (h.t, h.t + 1))
        product = state.momentum_product = state.momentum_product * now
        update_moments(g, state, h.beta_1, h.beta_2)
        ahead = following / (1 - product * following) * state.momentum + (1 - now) / (1 - product) * g
        return over_root(ahead, state.velocity, h, h.learning_rate)
