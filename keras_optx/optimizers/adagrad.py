"""Adagrad."""

from typing import Any

import keras

from keras_optx.expression import Column, Value, row_mean
from keras_optx.hyperparameters import Choice, Epsilon, Flag, Number
from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import EPSILON_MODES, root
from keras_optx.step.formulas import Hyperparameters, Slots


@keras.saving.register_keras_serializable("keras_optx")
class Adagrad(Optimizer):
    """Scales each element's rate by the root of its summed squared gradients.

        h += g**2
        w -= learning_rate * g / sqrt(h + epsilon)

    Args:
        epsilon_mode: `"inside"` the root, as above, or `"outside"` it, as in PyTorch.
        rowwise: Whether to keep one `h` for each row, fed with the mean of the row's `g**2`. This halves the
            memory of an embedding table and its state.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Duchi et al., 2011, "Adaptive subgradient methods for online learning and stochastic optimization".
    """

    slots = (
        Column("accumulator", initial="initial_accumulator_value"),
        Column("row_accumulator", per_row=True, initial="initial_accumulator_value"),
    )
    initial_accumulator_value = Number(fixed=True)
    epsilon = Epsilon()
    epsilon_mode = Choice(*EPSILON_MODES)
    rowwise = Flag()

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: Any = 1e-7,
        *args: Any,
        epsilon_mode: str = "inside",
        rowwise: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs.update(initial_accumulator_value=initial_accumulator_value, epsilon=epsilon)
        super().__init__(learning_rate, *args, epsilon_mode=epsilon_mode, rowwise=rowwise, **kwargs)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        if h.rowwise:
            total = state.row_accumulator = state.row_accumulator + row_mean(g * g)
        else:
            total = state.accumulator = state.accumulator + g * g
        return h.learning_rate * g / root(total, h)
