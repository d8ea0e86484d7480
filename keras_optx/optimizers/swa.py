"""Stochastic weight averaging."""

from typing import TYPE_CHECKING, Any

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.base.wrapper import Wrapper
from keras_optx.rules import Hyperparameters, Integer, Slot, Slots, Value, every, floor, where


@keras.saving.register_keras_serializable("keras_optx")
class SWA(Wrapper):
    """Keeps the plain mean of the weights that another optimizer passes through, from some update on.

        after start + n * period updates, for n = 1, 2, ...:  mean += (w - mean) / n
        when fit ends, and within `averaged()`:  w = mean

    Until its first sample, the mean is `w`.

    Args:
        optimizer: A keras-optx optimizer that has not been built. Its hyperparameters, groups and guards become
            this one's: from here on, read and set them here.
        start: The number of updates that are left out.
        period: The number of updates from one sample to the next.

    Reference: Izmailov et al., 2018, "Averaging weights leads to wider optima and better generalization".
    """

    slots = (Slot("mean", initial="weight"),)
    positional = ("start", "period")
    start = Integer(default=0)
    period = Integer(1, default=1)
    ends_at_average = True

    @staticmethod
    def after_update(w: Value, state: Slots, h: Hyperparameters) -> Value:
        samples = floor((h.t - h.start + 0.5) / h.period)
        moved = state.mean + (w - state.mean) * where(every(h.period, h.t - h.start), 1 / samples, 0.0)
        state.mean = where(samples < 1, w, moved)
        return w

    @staticmethod
    def averaged_weight(w: Any, state: Any, h: Any) -> Any:
        return state.mean

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, optimizer: Optimizer, start: int = 0, period: int = 1, **kwargs: Any,
        ) -> None: ...
