"""Yogi."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import corrections, debiased, toward
from keras_optx.rules import Choice, Epsilon, Hyperparameters, Number, Slot, Slots, Value, limit, sign, sqrt, tanh


@keras.saving.register_keras_serializable("keras_optx")
class Yogi(Optimizer):
    """`Adam` whose second moment moves by a share of `g**2`, up or down, and so cannot collapse quickly.

        m += (1 - beta_1) * (g - m)
        v += (1 - beta_2) * sign(g**2 - v) * g**2
        r = learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) / (sqrt(v) + epsilon)
        z = w - r * m
        w = (z - clip(z, -r * l1, r * l1)) / (1 + r * l2)

    Args:
        beta_1, beta_2, epsilon: As for `Adam`.
        initial_accumulator_value: Where `v` starts.
        l1_regularization_strength, l2_regularization_strength: `l1` and `l2` above.
        activation: `"sign"`, or `"tanh"` for `tanh(10 * x)` in its place.

    The other arguments are those of `keras_optx.Optimizer`.

    Reference: Zaheer et al., 2018, "Adaptive methods for nonconvex optimization".
    """

    slots = (Slot("momentum"), Slot("velocity", initial="initial_accumulator_value"))
    defaults = {"learning_rate": 0.01}
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-3)
    initial_accumulator_value = Number(fixed=True, default=1e-6)
    l1_regularization_strength = Number(off=0.0, default=0.0)
    l2_regularization_strength = Number(off=0.0, default=0.0)
    activation = Choice("sign", "tanh", default="sign")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.momentum = toward(state.momentum, g, h.beta_1)
        excess = g * g - state.velocity
        state.velocity += (1 - h.beta_2) * (sign(excess) if h.activation == "sign" else tanh(10 * excess)) * (g * g)
        rate = debiased(h.learning_rate, *corrections(h.beta_1, h.beta_2, h.t)) / (sqrt(state.velocity) + h.epsilon)
        l1, l2 = h.l1_regularization_strength, h.l2_regularization_strength
        if l1 is None and l2 is None:
            return rate * state.momentum
        z = w - rate * state.momentum
        z = z if l1 is None else z - limit(z, rate * l1)
        return w - (z if l2 is None else z / (1 + rate * l2))

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.01, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 0.001,
            weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None,
            use_ema: bool = False, ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, initial_accumulator_value: Any = 1e-06, l1_regularization_strength: Any = 0.0,
            l2_regularization_strength: Any = 0.0, activation: str = "sign", **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
