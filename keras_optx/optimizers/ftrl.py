"""Follow the regularized leader."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.rules import Constant, Hyperparameters, Number, Slot, Slots, Value, limit, where


@keras.saving.register_keras_serializable("keras_optx")
class Ftrl(Optimizer):
    """Sets each weight to the minimum of the regularized losses so far. L1 makes many exactly 0.

    With `p = -learning_rate_power`, `n` starting at `initial_accumulator_value`, and `l1`, `l2` and `shrinkage` for
    `l1_regularization_strength`, `l2_regularization_strength` and `l2_shrinkage_regularization_strength`:

        z += g + 2 * shrinkage * w - ((n + g**2)**p - n**p) / learning_rate * w
        n += g**2
        w = (clip(z, -l1, l1) - z) / ((n**p + beta) / learning_rate + 2 * l2)

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: McMahan et al., 2013, "Ad click prediction: a view from the trenches".
    """

    slots = (Slot("accumulator", initial="initial_accumulator_value", holds="exact"), Slot("linear", holds="exact"))
    largest_gradient = 2.0**50  # Its squares are added up for good.
    positional = (
        "learning_rate_power",
        "initial_accumulator_value",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "l2_shrinkage_regularization_strength",
        "beta",
    )
    learning_rate_power = Constant("(-inf, 0]", default=-0.5)
    initial_accumulator_value = Number(fixed=True, default=0.1)
    l1_regularization_strength = Number(default=0.0)
    l2_regularization_strength = Number(default=0.0)
    l2_shrinkage_regularization_strength = Number(default=0.0)
    beta = Number(default=0.0)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        before = state.accumulator**-h.learning_rate_power
        state.accumulator += g * g
        after = state.accumulator**-h.learning_rate_power
        moves = h.learning_rate > 0  # A warm-up may start at 0, where the formula gives NaN.
        per_rate = where(moves, 1 / h.learning_rate, 0.0)
        state.linear += g + (2 * h.l2_shrinkage_regularization_strength - (after - before) * per_rate) * w
        excess = limit(state.linear, h.l1_regularization_strength) - state.linear
        curvature = (after + h.beta) * per_rate + 2 * h.l2_regularization_strength
        return where(moves, w - where(excess == 0, 0.0, excess / curvature), 0.0)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, learning_rate_power: float = -0.5, initial_accumulator_value: Any = 0.1,
            l1_regularization_strength: Any = 0.0, l2_regularization_strength: Any = 0.0,
            l2_shrinkage_regularization_strength: Any = 0.0, beta: Any = 0.0, weight_decay: Any = None,
            clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None, use_ema: bool = False,
            ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
