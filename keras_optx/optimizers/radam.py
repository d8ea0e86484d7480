"""Rectified Adam, and AdaBelief, which can be rectified too."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import corrections, largest_velocity, over_root, root, toward, update_moments
from keras_optx.rules import Choice, Epsilon, Flag, Hyperparameters, Number, Slot, Slots, Value, sqrt, where


def _step(state: Slots, h: Hyperparameters, rectify: bool) -> Value:
    first, second = corrections(h.beta_1, h.beta_2, h.t)
    rate, velocity = h.learning_rate / first, largest_velocity(state, h)

    def adapted(scale: Value) -> Value:
        if h.epsilon_mode == "outside":
            return state.momentum * (scale * sqrt(second)) / root(velocity, h)
        return over_root(state.momentum, velocity, h, scale)

    if not rectify:
        return adapted(rate)
    longest = 2 / (1 - h.beta_2) - 1
    length = longest - 2 * h.t * (1 - second) / second
    factor = sqrt((length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length))
    return where(length >= h.sma_threshold, adapted(rate * factor), rate * state.momentum)


@keras.saving.register_keras_serializable("keras_optx")
class RAdam(Optimizer):
    """`Adam` that trusts its second moment only as far as it has seen enough gradients, in place of a warm-up.

        N = 2 / (1 - beta_2) - 1,  n = N - 2 * t * beta_2**t / (1 - beta_2**t)
        R = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        w -= learning_rate * (R * m_hat / (sqrt(v_hat) + epsilon) if n >= sma_threshold else m_hat)

    The hats are Adam's corrections for bias.

    Args:
        beta_1, beta_2, epsilon, amsgrad: As for `Adam`.
        sma_threshold: The `n` from which steps adapt. TensorFlow Addons, PyTorch and Optax use 5.
        epsilon_mode: `"corrected"`, as above; or `"outside"`, as in PyTorch, where `epsilon` is added to `sqrt(v)`
            before that is corrected.

    The other arguments are those of `keras_optx.Optimizer`.

    Reference: Liu et al., 2020, "On the variance of the adaptive learning rate and beyond".
    """

    slots = (Slot("momentum"), Slot("velocity"), Slot("velocity_hat"))
    positional = ("beta_1", "beta_2", "epsilon", "amsgrad")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-8)
    amsgrad = Flag(default=False)
    sma_threshold = Number("[4, inf]", default=4.0)
    epsilon_mode = Choice("corrected", "outside", default="corrected")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        update_moments(g, state, h.beta_1, h.beta_2)
        return _step(state, h, rectify=True)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-08,
            amsgrad: bool = False, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, sma_threshold: Any = 4.0,
            epsilon_mode: str = "corrected", **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)


@keras.saving.register_keras_serializable("keras_optx")
class AdaBelief(RAdam):
    """`Adam` whose second moment is that of the gradient's surprise, so that steady gradients take long steps.

        m += (1 - beta_1) * (g - m)
        v += (1 - beta_2) * ((g - m)**2 - v) + epsilon
        w -= learning_rate * m_hat / (sqrt(v_hat) + epsilon)

    Args:
        rectify: Whether the last line is `RAdam`'s.

    The other arguments are `RAdam`'s.

    Reference: Zhuang et al., 2020, "AdaBelief optimizer: adapting stepsizes by the belief in observed gradients".
    """

    rectify = Flag(default=False)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.momentum = toward(state.momentum, g, h.beta_1)
        state.velocity = toward(state.velocity, (g - state.momentum) ** 2, h.beta_2) + h.epsilon
        return _step(state, h, h.rectify)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-08,
            amsgrad: bool = False, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, sma_threshold: Any = 4.0,
            epsilon_mode: str = "corrected", rectify: bool = False, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
