"""How a clip or a guard measures gradients, and says what it found."""

import dataclasses
import math

from keras_optx.ir import expression as e
from keras_optx.ir import tracer
from keras_optx.ir.expression import Norm, Operand, Value, either, where
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings.hyperparameters import Choice, Constant
from keras_optx.step.rule import Hyperparameters, RuleError, Slots, next_norm, unless
from keras_optx.step.variant import Formula, Writes

ORDER, SCOPES, MODES = "[1, inf]", ("global", "group", "variable"), ("step", "gradient")


@dataclasses.dataclass
class Verdict:
    """What all the clips and guards of a step have found."""

    raw_gradient: Value
    weight: Value
    to_copy: Value | None
    idle: Operand  # The condition that the variable has no gradient, and so no update.
    is_reported: bool
    clipped: Operand = 0.0
    fired: Operand = 0.0
    skipped: Operand = 0.0


class Watch:
    """What a guard sees as `watch`.

    Attributes:
        raw_gradient: The gradient before any clip or guard.
    """

    def __init__(self, verdict: Verdict, counter: SlotSpec, slots: dict[str, SlotSpec], h: Hyperparameters) -> None:
        self._verdict = verdict
        self._counter = counter
        self._slots = slots
        self._writes: Writes = {}
        self._still = verdict.idle
        self._is_counted = False
        self.raw_gradient, self.weight, self.h = verdict.raw_gradient, verdict.weight, h
        self.state = Slots(slots, self._writes, 0.0, e.stored(counter), verdict.to_copy)

    @property
    def count(self) -> Value:
        """The number of earlier updates on which the guard's slots moved."""
        self._is_counted = True
        return e.stored(self._counter)

    @property
    def is_reported(self) -> bool:
        return self._verdict.is_reported

    def norm(self, x: Value, order: float = 2, scope: str = "global") -> Value:
        """The norm of `x` over all variables, over the variable's `"group"`, or over the `"variable"` alone."""
        return next_norm(x, Constant(ORDER).check(order, "order"), Choice(*SCOPES).check(scope, "scope"))

    def non_finite(self, x: Value, scope: str = "global") -> Value:
        """The condition that `x` is NaN or infinite anywhere in the scope."""
        spoiled, scope = x - x, Choice(*SCOPES).check(scope, "scope")  # 0 where `x` is finite, and NaN elsewhere.
        if x is self.raw_gradient:  # All guards share this one.
            return 1 - e.isfinite(e.norm(spoiled, Norm("non_finite", math.inf, scope)))
        return 1 - e.isfinite(self.norm(spoiled, math.inf, scope))

    def note_clip(self, condition: Value) -> None:
        """Counts the step among `clipped_steps` if the condition holds for any variable."""
        self._verdict.clipped = either(self._verdict.clipped, _for_whole_variables(condition, "note_clip"))
        self._verdict.is_reported = True

    def skip(self, g: Value, condition: Value, mode: str = "step") -> Value:
        """Where the condition holds, skips the variable's `"step"`, or makes its `"gradient"` 0. Returns `g`."""
        self._verdict.fired = either(self._verdict.fired, _for_whole_variables(condition, "skip"))
        if Choice(*MODES).check(mode, "mode") == "gradient":
            return where(condition, 0.0, g)
        self._verdict.skipped = either(self._verdict.skipped, condition)
        return g

    def hold(self, condition: Value) -> None:
        """Where the condition holds, the guard's own slots stay as they were. Otherwise they move, skip or no skip."""
        self._still = either(self._still, _for_whole_variables(condition, "hold"))

    def finish(self, formula: Formula) -> None:
        formula.writes |= unless(self._still, self._writes)
        if self._writes or self._is_counted:
            formula.increments[self._counter] = 1 - self._still

    # For guards that define `act`.

    def number(self, name: str) -> Value:
        return getattr(self.h, name)

    @property
    def average(self) -> Value:
        return e.stored(self._slots["average"])

    def keep(self, average: Value, unless: Value) -> None:
        self.state.average = average
        self.hold(unless)


def _for_whole_variables(condition: Value, method: str) -> Value:
    if not tracer.is_uniform(condition):
        raise RuleError(f"`watch.{method}` needs one condition for a whole variable. Reduce it with `watch.norm`.")
    return condition
