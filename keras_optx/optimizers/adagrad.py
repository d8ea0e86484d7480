"""Adagrad."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import EPSILON_MODES, root
from keras_optx.rules import Choice, Epsilon, Flag, Hyperparameters, Number, Slot, Slots, Value, row_mean


@keras.saving.register_keras_serializable("keras_optx")
class Adagrad(Optimizer):
    """Scales each element's rate by the root of its summed squared gradients.

        h += g**2
        w -= learning_rate * g / sqrt(h + epsilon)

    `h` starts at `initial_accumulator_value`.

    Args:
        epsilon_mode: `"inside"` the root, as above, or `"outside"` it, as in PyTorch.
        rowwise: Whether to keep one `h` for each row, fed with the mean of the row's `g**2`. This halves the
            memory of an embedding table and its state.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Duchi et al., 2011, "Adaptive subgradient methods for online learning and stochastic optimization".
    """

    slots = (
        Slot("accumulator", initial="initial_accumulator_value"),
        Slot("row_accumulator", per="row", initial="initial_accumulator_value"),
    )
    positional = ("initial_accumulator_value", "epsilon")
    initial_accumulator_value = Number(fixed=True, default=0.1)
    epsilon = Epsilon(default=1e-7)
    epsilon_mode = Choice(*EPSILON_MODES, default="inside")
    rowwise = Flag(default=False)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        if h.rowwise:
            total = state.row_accumulator = state.row_accumulator + row_mean(g * g)
        else:
            total = state.accumulator = state.accumulator + g * g
        return h.learning_rate * g / root(total, h)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, initial_accumulator_value: Any = 0.1, epsilon: Any = 1e-07,
            weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None,
            use_ema: bool = False, ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, epsilon_mode: str = "inside", rowwise: bool = False, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
