"""AdaBound and AMSBound."""

from typing import TYPE_CHECKING, Any, Unpack, cast

import keras

from keras_optx.optimizers.adam import Adam, adaptive_rate
from keras_optx.optimizers.shared import Shared
from keras_optx.rules import Hyperparameters, Number, Slots, Value, maximum, minimum, value_at

_PROBED_STEPS = (1, 10, 100, 1_000, 10_000, 100_000, 1_000_000)


def _bounds(h: Hyperparameters) -> tuple[Value, Value]:
    final = h.final_learning_rate * h.learning_rate / h.base_learning_rate
    return final * (1 - 1 / (h.gamma * h.t + 1)), final * (1 + 1 / (h.gamma * h.t))


@keras.saving.register_keras_serializable("keras_optx")
class AdaBound(Adam):
    """`Adam` whose rate for each element is clipped to an interval that closes on the rate of SGD.

        f = final_learning_rate * learning_rate / base_learning_rate
        lower, upper = f * (1 - 1 / (gamma * t + 1)), f * (1 + 1 / (gamma * t))
        w -= clip(alpha_t / (sqrt(v) + epsilon), lower, upper) * m

    Args:
        final_learning_rate: The rate that the interval closes on.
        gamma: How fast it closes.
        base_learning_rate: The learning rate at which `f` is `final_learning_rate`. It defaults to the one
            given here, or a schedule's first value. A schedule that starts at 0 or rises needs it stated.

    The other arguments are `Adam`'s.

    Reference: Luo et al., 2019, "Adaptive gradient methods with dynamic bound of learning rate".
    """

    final_learning_rate = Number(default=0.1)
    gamma = Number("(0, inf)", default=1e-3)
    base_learning_rate = Number("(0, inf)", default=None)

    def settle_arguments(self, arguments: dict[str, Any]) -> None:
        if arguments["base_learning_rate"] is None:
            arguments["base_learning_rate"] = _first_rate(arguments["learning_rate"])

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        lower, upper = _bounds(h)
        return minimum(maximum(adaptive_rate(g, state, h), lower), upper) * state.momentum

    @property
    def bounds(self) -> tuple[float, float]:
        """The interval of the last update."""
        return cast(tuple[float, float], _bounds(self.last_hyperparameters("bounds")))

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            amsgrad: bool = False, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_mode: str = "outside",
            bias_correction: bool = True, final_learning_rate: Any = 0.1, gamma: Any = 0.001,
            base_learning_rate: Any = None, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)


@keras.saving.register_keras_serializable("keras_optx")
class AMSBound(AdaBound):
    """`AdaBound` with `amsgrad=True`."""

    defaults = {"amsgrad": True}

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            amsgrad: bool = True, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_mode: str = "outside",
            bias_correction: bool = True, final_learning_rate: Any = 0.1, gamma: Any = 0.001,
            base_learning_rate: Any = None, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)


def _first_rate(learning_rate: Any) -> float:
    rate = Number().check(learning_rate, "learning_rate")
    first, is_schedule = value_at(rate, 0), isinstance(rate, keras.optimizers.schedules.LearningRateSchedule)
    later = [value_at(rate, step) for step in _PROBED_STEPS] if is_schedule else []
    if first <= 0 or any(value > first * (1 + 1e-6) for value in later):
        raise ValueError(
            "Argument `base_learning_rate` is needed when the learning rate starts at 0 or rises, because the "
            "bounds follow the ratio of the two. Give the rate at the end of the warm-up."
        )
    return first
