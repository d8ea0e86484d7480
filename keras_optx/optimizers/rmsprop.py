"""RMSprop."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import EPSILON_MODES, MOMENTUM_MODES, root, with_momentum
from keras_optx.rules import Choice, Epsilon, Flag, Hyperparameters, Number, Slot, Slots, Value, maximum, moving_average


@keras.saving.register_keras_serializable("keras_optx")
class RMSprop(Optimizer):
    """Divides the gradient by its recent root mean square, and then applies momentum as `SGD` does.

        v = rho * v + (1 - rho) * g**2
        w -= learning_rate * g / sqrt(v + epsilon)

    With `centered`, `max(v - a**2, 0)` stands in for `v`, where `a` is the same average of `g`.

    Args:
        epsilon_mode: `"inside"` the root, as above, or `"outside"` it, as in PyTorch.
        momentum_mode: As for `SGD`.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Tieleman and Hinton, 2012, lecture 6.5 of "Neural networks for machine learning".
    """

    slots = (Slot("velocity"), Slot("momentum"), Slot("average_gradient"))
    positional = ("rho", "momentum", "epsilon", "centered")
    rho = Number("[0, 1]", default=0.9)
    momentum = Number("[0, 1]", off=0.0, default=0.0)
    epsilon = Epsilon(default=1e-7)
    centered = Flag(default=False)
    epsilon_mode = Choice(*EPSILON_MODES, default="inside")
    momentum_mode = Choice(*MOMENTUM_MODES, default="step")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        variance = state.velocity = moving_average(state.velocity, g * g, h.rho)
        if h.centered:
            mean = state.average_gradient = moving_average(state.average_gradient, g, h.rho)
            variance = maximum(variance - mean * mean, 0.0)  # Rounding can take it below zero.
        return with_momentum(g / root(variance, h), h.momentum, state, h)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, rho: Any = 0.9, momentum: Any = 0.0, epsilon: Any = 1e-07,
            centered: bool = False, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_mode: str = "inside",
            momentum_mode: str = "step", **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
