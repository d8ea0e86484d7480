"""Lion."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.rules import Hyperparameters, Number, Slot, Slots, Value, moving_average, sign


@keras.saving.register_keras_serializable("keras_optx")
class Lion(Optimizer):
    """Moves every element by the same amount, in the direction of a blend of momentum and gradient.

        w -= learning_rate * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Chen et al., 2023, "Symbolic discovery of optimization algorithms".
    """

    slots = (Slot("momentum"),)
    positional = ("beta_1", "beta_2")
    beta_1 = Number("(0, 1]", default=0.9)
    beta_2 = Number("[0, 1]", default=0.99)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        direction = sign(moving_average(state.momentum, g, h.beta_1))
        state.momentum = moving_average(state.momentum, g, h.beta_2)
        return h.learning_rate * direction

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.99, weight_decay: Any = None,
            clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None, use_ema: bool = False,
            ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
