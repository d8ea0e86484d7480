"""Adadelta."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.rules import Epsilon, Hyperparameters, Number, Slot, Slots, Value, moving_average, sqrt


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

    # The second feeds on itself, so a byte's rounding would build up in it.
    slots = (Slot("accumulated_grad"), Slot("accumulated_delta_var", holds="sum"))
    positional = ("rho", "epsilon")
    rho = Number("[0, 1]", default=0.95)
    epsilon = Epsilon(default=1e-7)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.accumulated_grad = moving_average(state.accumulated_grad, g * g, h.rho)
        delta = g * sqrt(state.accumulated_delta_var + h.epsilon) / sqrt(state.accumulated_grad + h.epsilon)
        state.accumulated_delta_var = moving_average(state.accumulated_delta_var, delta * delta, h.rho)
        return h.learning_rate * delta

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, rho: Any = 0.95, epsilon: Any = 1e-07, weight_decay: Any = None,
            clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None, use_ema: bool = False,
            ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
