"""Adafactor."""

import warnings
from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import DECAY_MODES
from keras_optx.rules import (
    Choice,
    Epsilon,
    Flag,
    Hyperparameters,
    Number,
    Slot,
    Slots,
    Value,
    maximum,
    mean,
    mean_square,
    minimum,
    moving_average,
    sqrt,
)

_LARGEST_SQUARE = 2.0**100  # float32 still holds a sum of them over any rows.


@keras.saving.register_keras_serializable("keras_optx")
class Adafactor(Optimizer):
    """Keeps the second moment of a matrix as one number for each row and one for each column.

    With `s = g**2 + epsilon_1`, and averages whose decay is `1 - t**beta_2_decay`:

        r, c = the averages of s's means along its last axis, and along the one before
        v = r * c / mean(r), or for a vector the average of s
        u = g / sqrt(v)
        w -= min(learning_rate, 1 / sqrt(t)) * max(epsilon_2, rms(w)) * u / max(1, rms(u) / clip_threshold)

    It is not elementwise, so it runs portably and densely. Unlike Keras's, it stores no full `v` for a matrix.
    As in Keras, `relative_step` changes nothing.

    Args:
        epsilon_mode: `"added"`, as above; or `"floor"`, as in PyTorch, where `epsilon_1` is instead the least that
            `mean(r)` and `sqrt(v)` can be.
        weight_decay_mode: With `"rule"`, `rms(w)` is taken before the decay, as in PyTorch.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Shazeer and Stern, 2018, "Adafactor: adaptive learning rates with sublinear memory cost".
    """

    slots = (Slot("row_velocity", without_axis=-1), Slot("column_velocity", without_axis=-2), Slot("velocity"))
    largest_gradient = None  # Bounding its means takes no pass over memory.
    positional = ("beta_2_decay", "epsilon_1", "epsilon_2", "clip_threshold", "relative_step")
    beta_2_decay = Number("(-inf, 0]", default=-0.8)
    epsilon_1 = Epsilon(default=1e-30)
    epsilon_2 = Epsilon(default=1e-3)
    clip_threshold = Number("(0, inf]", default=1.0)
    relative_step = Flag(default=True)
    epsilon_mode = Choice("added", "floor", default="added")
    weight_decay_mode = Choice(*DECAY_MODES, default="scaled")

    def settle_arguments(self, arguments: dict[str, Any]) -> None:
        if not Adafactor.relative_step.check(arguments["relative_step"], "relative_step"):
            warnings.warn(
                "Argument `relative_step` has no effect: as in Keras, the rate is at most `1 / sqrt(t)` either way.",
                stacklevel=4,
            )

    def variable_options(self, variable: Any) -> dict[str, bool]:
        return {"factored": len(variable.shape) >= 2}

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        has_floor = h.epsilon_mode == "floor"
        decay, added = 1 - h.t**h.beta_2_decay, 0.0 if has_floor else h.epsilon_1

        def averaged(average: Value, square: Value) -> Value:
            return moving_average(average, minimum(square, _LARGEST_SQUARE) + added, decay)

        if h.factored:
            rows = state.row_velocity = averaged(state.row_velocity, mean_square(g, -1))
            columns = state.column_velocity = averaged(state.column_velocity, mean_square(g, -2))
        else:
            state.velocity = averaged(state.velocity, g * g)

        def rate(u_square: Value) -> Value:
            size = minimum(h.learning_rate, h.t**-0.5) * maximum(h.epsilon_2, sqrt(mean_square(w)))
            return size / maximum(1.0, sqrt(u_square) / h.clip_threshold)

        if h.factored and not has_floor:
            # Root by root, since the product of an idle row's and an idle column's would underflow. No product with
            # `g` is used twice, so that XLA stores none.
            by_row, by_column = sqrt(mean(rows, -2)) / sqrt(rows), columns**-0.5
            u_square = mean_square(sqrt(mean_square(g * by_column, -1)) * by_row)
            return g * by_row * (rate(u_square) * by_column)
        v = rows / maximum(mean(rows, -2), h.epsilon_1) * columns if h.factored else state.velocity
        u = g / (maximum(sqrt(v), h.epsilon_1) if has_floor else sqrt(v))
        return rate(mean_square(u)) * u

    @staticmethod
    def share_to_decay(state: Slots, h: Hyperparameters) -> Value | None:
        is_ours = h.weight_decay is not None and h.weight_decay_mode == "rule"
        return h.learning_rate * h.weight_decay if is_ours else None

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_2_decay: Any = -0.8, epsilon_1: Any = 1e-30, epsilon_2: Any = 0.001,
            clip_threshold: Any = 1.0, relative_step: bool = True, weight_decay: Any = None, clipnorm: Any = None,
            clipvalue: Any = None, global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_mode: str = "added",
            **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
