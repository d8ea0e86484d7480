"""Adan."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import toward
from keras_optx.rules import Choice, Epsilon, Hyperparameters, Number, Slot, Slots, Value, one_minus_power, sqrt, where


@keras.saving.register_keras_serializable("keras_optx")
class Adan(Optimizer):
    """Adaptive Nesterov momentum, from the change `d` of the gradient since the last update (0 at first).

        m, v, n = the averages of g, d and (g + k * d)**2, with decays beta_1, beta_2 and beta_3
        w -= learning_rate * (m_hat + k * v_hat) / (sqrt(n_hat + epsilon_root) + epsilon)

    The hats are Adam's corrections for bias. The defaults and results are those of Optax's `adan`.

    Args:
        beta_1, beta_2, beta_3, epsilon, epsilon_root: As above.
        difference_mode: `"optax"` takes `k = 1 - beta_2`. `"paper"` takes `k = beta_2`, as the authors' code does.

    The other arguments are those of `keras_optx.Optimizer`.

    Reference: Xie et al., 2022, "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep models".
    """

    slots = (Slot("momentum"), Slot("difference"), Slot("velocity"), Slot("last_gradient"))
    positional = ("beta_1", "beta_2", "beta_3", "epsilon")
    beta_1 = Number("[0, 1)", default=0.98)
    beta_2 = Number("[0, 1)", default=0.92)
    beta_3 = Number("[0, 1)", default=0.99)
    epsilon = Epsilon(default=1e-8)
    epsilon_root = Epsilon(default=1e-8)
    difference_mode = Choice("optax", "paper", default="optax")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        weight = 1 - h.beta_2 if h.difference_mode == "optax" else h.beta_2
        change = where(h.t == 1, 0.0, g - state.last_gradient)
        state.momentum = toward(state.momentum, g, h.beta_1)
        state.difference = toward(state.difference, change, h.beta_2)
        state.velocity = toward(state.velocity, (g + weight * change) ** 2, h.beta_3)
        state.last_gradient = g
        first, second, third = (1 / one_minus_power(beta, h.t) for beta in (h.beta_1, h.beta_2, h.beta_3))
        ahead = h.learning_rate * first * state.momentum + h.learning_rate * weight * second * state.difference
        return ahead / (sqrt(state.velocity * third + h.epsilon_root) + h.epsilon)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.98, beta_2: Any = 0.92, beta_3: Any = 0.99,
            epsilon: Any = 1e-08, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_root: Any = 1e-08,
            difference_mode: str = "optax", **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
