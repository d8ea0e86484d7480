"""AdEMAMix."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import over_root, toward, update_moments
from keras_optx.rules import Epsilon, Hyperparameters, Number, Slot, Slots, Value, one_minus_power


@keras.saving.register_keras_serializable("keras_optx")
class AdEMAMix(Optimizer):
    """`Adam` with a second, much slower momentum, through which old gradients keep counting.

        s += (1 - beta_3) * (g - s)
        w -= learning_rate * (m_hat + alpha * s) / (sqrt(v_hat) + epsilon)

    The hats are Adam's corrections for bias. The results are those of Optax's `ademamix`.

    Args:
        beta_1, beta_2, epsilon: As for `Adam`.
        beta_3, alpha: As above. For long runs the paper warms both up: give them as schedules.

    The other arguments are those of `keras_optx.Optimizer`.

    Reference: Pagliardini et al., 2024, "The AdEMAMix optimizer: better, faster, older".
    """

    slots = (Slot("momentum"), Slot("velocity"), Slot("slow_momentum", holds="sum"))
    positional = ("beta_1", "beta_2", "beta_3", "alpha", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    beta_3 = Number("[0, 1)", default=0.9999)
    alpha = Number(default=5.0)
    epsilon = Epsilon(default=1e-8)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        update_moments(g, state, h.beta_1, h.beta_2)
        state.slow_momentum = toward(state.slow_momentum, g, h.beta_3)
        mix = state.momentum * (1 / one_minus_power(h.beta_1, h.t)) + h.alpha * state.slow_momentum
        return over_root(mix, state.velocity, h, h.learning_rate)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, beta_3: Any = 0.9999,
            alpha: Any = 5.0, epsilon: Any = 1e-08, weight_decay: Any = None, clipnorm: Any = None,
            clipvalue: Any = None, global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
