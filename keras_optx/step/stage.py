"""A stage is one part of a step: a clip, a guard, a decay, the rule, a wrapper or the weight average.

Each is a class that declares its hyperparameters as attributes and its slots in `slots`, and whose static methods
are traced. A method that it leaves out passes its input on.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from keras_optx.interface import Tensor
from keras_optx.ir.expression import Value, minimum
from keras_optx.ir.slots import SlotSpec
from keras_optx.step.rule import Hyperparameters, Slots
from keras_optx.step.watch import Watch


class Stage:
    slots: ClassVar[Sequence[SlotSpec]] = ()
    defaults: ClassVar[Mapping[str, Any]] = {}  # For arguments that it inherits, such as the learning rate.
    # The arguments that may follow the first by position. `...` stands for the parent's, which default to last.
    positional: ClassVar[Sequence[Any]] = ()

    def settle_arguments(self, arguments: dict[str, Any]) -> None:
        """May refuse or change the constructor's arguments, before each is checked by itself."""


class GradientStage(Stage):
    """A stage that sees the gradients before any variable moves, and may skip the step."""

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        """Returns the gradient that the next stage gets."""
        return g


class UpdateStage(Stage):
    """A stage that has a part in turning the gradient into new weights."""

    ends_at_average: ClassVar[bool] = False  # Whether `fit` leaves the variables at `averaged_weight`.
    # A rule that squares the gradient sees no larger finite element. For float64, the bound is the 8th power of this.
    largest_gradient: ClassVar[float | None] = 2.0**60
    decays_in_rule: ClassVar[bool] = False  # Whether the rule applies `weight_decay` itself, in every mode.
    decomposes: ClassVar[bool] = (
        False  # Whether the rule takes eigenvectors or a QR, which TensorFlow's XLA is slow at.
    )

    @staticmethod
    def before_rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        """The gradient that the rule gets."""
        return g

    @staticmethod
    def weight_for_rule(w: Value, state: Slots, h: Hyperparameters) -> Value:
        """The variable as the rule sees it."""
        return w

    @staticmethod
    def share_to_decay(state: Slots, h: Hyperparameters) -> Value | None:
        """With `weight_decay_mode="rule"`, the share of the variable that is added to the rule's step, if any."""
        return None

    @staticmethod
    def after_rule(step: Value, g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        """What is subtracted from the variable, given the rule's step, which does not hold the decay yet."""
        return step

    @staticmethod
    def after_update(w: Value, state: Slots, h: Hyperparameters) -> Value:
        """The variable's final value, given that after the decay and the step. It runs on every row, lazy or not."""
        return w

    @staticmethod
    def momentum_of_average(h: Hyperparameters) -> Value:
        """The share of itself that the average of `use_ema` keeps. Only the optimizer that has the rule is asked."""
        return minimum(h.ema_momentum, 1 - h.t ** (-2 / 3)) if h.ema_warmup else h.ema_momentum

    @staticmethod
    def averaged_weight(w: Tensor, state: Any, h: Any) -> Tensor:
        """The variable within `averaged()`. This is not traced: it gets tensors, and plain numbers on `h`."""
        return w
