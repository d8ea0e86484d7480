"""What a rule, or any other part of a stage, sees while it is traced."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from keras_optx.ir import expression as e
from keras_optx.ir import tracer
from keras_optx.ir.expression import Norm, Operand, Value, where
from keras_optx.ir.slots import SlotSpec
from keras_optx.step.variant import Writes

_HOW_TO_WRITE = (
    "A rule is run once, on placeholders. It computes with Python's operators and the functions of "
    "`keras_optx.rules` (sqrt, sign, exp, log, tanh, minimum, maximum, where, norm, ...), in place of those of "
    "`math`, NumPy or `keras.ops`. For anything else, write `rules.on_tensors(function, x)`."
)


class RuleError(TypeError):
    """A rule cannot be traced. The message says what to write instead."""


class Hyperparameters:
    """What a rule sees as `h`: numbers as traced values, options as themselves, and unused terms as `None`.

    Attributes:
        learning_rate: The variable's rate, with any schedule and multiplier applied.
        t: The number of updates that the variable has had, this one included.
        size: Its number of elements.
        decays: False if it is excluded from weight decay. Guards do not see it.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise RuleError(f"It declares no hyperparameter `{name}`.")


def unless(still: Operand, writes: Mapping[SlotSpec, Operand]) -> Writes:
    """`writes`, but where `still` holds, what is stored already."""
    return {slot: where(still, e.stored(slot), value) for slot, value in writes.items()}


def first_copy(slot: SlotSpec, weight: Value, count: Value) -> Value:
    """The weights may be loaded after the slot is made, so it takes its copy at the first update."""
    return where(count == 0, weight, e.stored(slot))


class Slots:
    """What a rule sees as `state`: its slots as attributes. Only those that it uses are allocated."""

    _declared: Mapping[str, SlotSpec]
    _writes: Writes
    _still: Operand
    _count: Value
    _weight: Value | None

    def __init__(
        self, declared: Mapping[str, SlotSpec], writes: Writes, still: Operand, count: Value, weight: Value | None
    ) -> None:
        """Assignments go to `writes`. `count` tells how often the slots have been written before.

        `weight` is what copies of the variable start as, unless an earlier phase has filled them.
        """
        vars(self).update(_declared=declared, _writes=writes, _still=still, _count=count, _weight=weight)

    def _spec(self, name: str) -> SlotSpec:
        if name not in self._declared:
            raise RuleError(f"It declares no slot `{name}`. It has: {list(self._declared)}")
        return self._declared[name]

    def __getattr__(self, name: str) -> Value:
        slot = self._spec(name)
        if slot.copies_weight and slot not in self._writes and self._weight is not None:
            setattr(self, name, first_copy(slot, self._weight, self._count))
        if slot in self._writes:
            return e.as_value(self._writes[slot])
        if slot.per_variable:
            start = slot.initial if isinstance(slot.initial, float) else e.scalar(slot.initial)
            return where(self._count == 0, start, e.stored(slot))
        return _in_own_shape(slot, e.stored(slot))

    def __setattr__(self, name: str, value: Operand) -> None:
        slot = self._spec(name)
        if slot.per_variable and not tracer.is_uniform(value):
            raise RuleError(f"Slot `{name}` holds one number for each variable. Reduce its new value with `norm`.")
        # Held back here and not at the end: the rule then reads what is stored, and XLA updates in place.
        self._writes.update(unless(self._still, {slot: _in_own_shape(slot, e.as_value(value))}))


def _unchanged(x: Any) -> Any:
    return x


def _in_own_shape(slot: SlotSpec, value: Value) -> Value:
    """Keeps a slot that has to be broadcast away from the native kernels, which take the variable's shape for it."""
    return value if slot.without_axis is None else e.call(_unchanged, value)


_norms: contextvars.ContextVar[tuple[Iterator[str], bool]] = contextvars.ContextVar("norms")


def next_norm(x: Operand, order: float, scope: str) -> Value:
    if (context := _norms.get(None)) is None:
        raise RuleError("`norm` can only be called inside a rule.")
    labels, after_write = context
    return e.norm(e.as_value(x), Norm(next(labels), order, scope, after_write))


@contextlib.contextmanager
def tracing(what: str, label: str, after_write: bool = False) -> Iterator[None]:
    """The scope of one call of users' code, which errors name as `what`. Its norms are numbered after `label`."""
    token = _norms.set(((f"{label}.norm_{number}" for number in itertools.count()), after_write))
    try:
        yield
    except RuleError as error:
        raise RuleError(f"{what} cannot be traced. {error}") from error
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise RuleError(f"{what} cannot be traced: {error}\n{_HOW_TO_WRITE}") from error
    finally:
        _norms.reset(token)


def returned(result: Any, wanted: str) -> Value:
    if result is None:
        raise RuleError(f"It must return {wanted}.")
    return e.as_value(result)
