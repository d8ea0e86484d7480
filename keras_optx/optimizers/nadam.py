"""Nadam."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import over_root, update_moments
from keras_optx.rules import Constant, Epsilon, Hyperparameters, Number, Slot, Slots, Value


@keras.saving.register_keras_serializable("keras_optx")
class Nadam(Optimizer):
    """`Adam` with Nesterov momentum, which warms up. With Adam's `m` and `v`:

        mu(t) = beta_1 * (1 - 0.96**(momentum_decay * t) / 2),  P(t) = mu(1) * ... * mu(t)
        x = mu(t + 1) * m / (1 - P(t + 1)) + (1 - mu(t)) * g / (1 - P(t))
        w -= learning_rate * x / (sqrt(v / (1 - beta_2**t)) + epsilon)

    Args:
        momentum_decay: How fast it warms up. Keras's is 1, and PyTorch's 0.004.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Dozat, 2016, "Incorporating Nesterov momentum into Adam".
    """

    slots = (Slot("momentum"), Slot("velocity"), Slot("momentum_product", initial=1.0, per="variable"))
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-7)
    momentum_decay = Constant(default=1.0)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        now, following = (h.beta_1 * (1 - 0.96 ** (h.momentum_decay * t) / 2) for t in (h.t, h.t + 1))
        product = state.momentum_product = state.momentum_product * now
        update_moments(g, state, h.beta_1, h.beta_2)
        ahead = following / (1 - product * following) * state.momentum + (1 - now) / (1 - product) * g
        return over_root(ahead, state.velocity, h, h.learning_rate)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None,
            use_ema: bool = False, ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, momentum_decay: float = 1.0, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
