"""Adamax."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import EPSILON_MODES, toward
from keras_optx.rules import Choice, Epsilon, Hyperparameters, Number, Slot, Slots, Value, maximum, one_minus_power


@keras.saving.register_keras_serializable("keras_optx")
class Adamax(Optimizer):
    """`Adam` with a decaying maximum in place of the root mean square.

        m += (1 - beta_1) * (g - m)
        u = max(beta_2 * u, abs(g))
        w -= learning_rate / (1 - beta_1**t) * m / (u + epsilon)

    Args:
        epsilon_mode: `"outside"`, as above; or `"inside"`, as in PyTorch, where it is added to `abs(g)` instead.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Kingma and Ba, 2015, "Adam: a method for stochastic optimization", section 7.
    """

    slots = (Slot("momentum"), Slot("norm"))
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1]", default=0.999)
    epsilon = Epsilon(default=1e-7)
    epsilon_mode = Choice(*EPSILON_MODES, default="outside")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.momentum = toward(state.momentum, g, h.beta_1)
        is_inside = h.epsilon_mode == "inside"
        state.norm = maximum(h.beta_2 * state.norm, abs(g) + h.epsilon if is_inside else abs(g))
        size = state.norm if is_inside else state.norm + h.epsilon
        return h.learning_rate / one_minus_power(h.beta_1, h.t) * state.momentum / size

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None,
            use_ema: bool = False, ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, epsilon_mode: str = "outside", **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
