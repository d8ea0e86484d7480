"""Lookahead."""

from typing import TYPE_CHECKING, Any

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.base.wrapper import Wrapper
from keras_optx.rules import Hyperparameters, Integer, Number, Slot, Slots, Value, every, where


@keras.saving.register_keras_serializable("keras_optx")
class Lookahead(Wrapper):
    """Lets another optimizer run ahead, and then takes only part of the way that it went.

        every sync_period updates:  slow += slow_step_size * (w - slow),  w = slow

    `slow` starts at `w`. The other optimizer keeps its state when the weights are set back.

    Args:
        optimizer: A keras-optx optimizer that has not been built. Its hyperparameters, groups and guards become
            this one's: from here on, read and set them here.
        sync_period: The number of updates that it runs ahead.
        slow_step_size: The part of the way that is taken.

    Reference: Zhang et al., 2019, "Lookahead optimizer: k steps forward, 1 step back".
    """

    slots = (Slot("slow", initial="weight"),)
    positional = ("sync_period", "slow_step_size")
    sync_period = Integer(1, default=5)
    slow_step_size = Number("[0, 1]", default=0.5)

    @staticmethod
    def after_update(w: Value, state: Slots, h: Hyperparameters) -> Value:
        is_due = every(h.sync_period, h.t)
        state.slow = where(is_due, state.slow + h.slow_step_size * (w - state.slow), state.slow)
        return where(is_due, state.slow, w)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, optimizer: Optimizer, sync_period: int = 5, slow_step_size: Any = 0.5, **kwargs: Any,
        ) -> None: ...
