"""NovoGrad."""

from typing import TYPE_CHECKING, Any

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.terms import DECAY_MODES, MOMENTUM_MODES, largest_velocity, with_decay, with_momentum
from keras_optx.rules import (
    Choice,
    Epsilon,
    Flag,
    Hyperparameters,
    Number,
    Slot,
    Slots,
    Value,
    moving_average,
    norm,
    sqrt,
    where,
)


@keras.saving.register_keras_serializable("keras_optx")
class NovoGrad(Optimizer):
    """Momentum on gradients that are normalized by one second moment for each variable.

        v = norm(g)**2 at first, and then beta_2 * v + (1 - beta_2) * norm(g)**2
        m = beta_1 * m + g / (sqrt(v) + epsilon) + weight_decay * w
        w -= learning_rate * m

    Args:
        beta_1, beta_2, epsilon, amsgrad: As for `Adam`.
        grad_averaging: Whether, after the first update, what is added to `m` is scaled by `1 - beta_1`.
        momentum_mode: `"gradient"`, as above, or `"step"`. See `SGD`.

    The other arguments are those of `keras_optx.Optimizer`.

    Reference: Ginsburg et al., 2019, "Stochastic gradient methods with layer-wise adaptive moments for training of
    deep networks".
    """

    slots = (Slot("momentum"), Slot("velocity", per="variable"), Slot("velocity_hat", per="variable"))
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1]", default=0.95)
    beta_2 = Number("[0, 1]", default=0.25)
    epsilon = Epsilon(default=1e-8)
    grad_averaging = Flag(default=False)
    amsgrad = Flag(default=False)
    momentum_mode = Choice(*MOMENTUM_MODES, default="gradient")
    weight_decay_mode = Choice(*DECAY_MODES, default="rule")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        square, is_first = norm(g) ** 2, h.t == 1
        state.velocity = where(is_first, square, moving_average(state.velocity, square, h.beta_2))
        x = with_decay(g * (1 / (sqrt(largest_velocity(state, h)) + h.epsilon)), w, h)
        return with_momentum(x * where(is_first, 1.0, 1 - h.beta_1) if h.grad_averaging else x, h.beta_1, state, h)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.95, beta_2: Any = 0.25, epsilon: Any = 1e-08,
            weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None,
            use_ema: bool = False, ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, l2: Any = 0.0, weight_decay_mode: str = "rule", update_scale: Any = 1.0,
            gradient_scale: Any = 1.0, lr_multiplier: Any = 1.0, lazy: bool = False, groups: Any = (), guards: Any = (),
            track_grad_norm: bool = False, manual_accumulation: bool = False, broadcast_every: int | None = None,
            slot_dtype: str | None = None, seed: int = 0, shard_state: bool = False, cautious: bool = False,
            cautious_weight_decay: bool = False, ema_warmup: bool = False, release_gradients: bool = False,
            track_variables: bool = False, grad_averaging: bool = False, amsgrad: bool = False,
            momentum_mode: str = "gradient",
        ) -> None: ...
