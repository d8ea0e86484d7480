"""What an optimizer's rule sees, and how it is called."""

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from keras_optx.ir import expression as e
from keras_optx.ir import tracer
from keras_optx.ir.expression import Column, Hyperparameter, Norm, Operand, Value, where
from keras_optx.settings.values import FOLLOWS_RATE_VARIABLE, ROUNDED_RATE
from keras_optx.state import names
from keras_optx.step.recipe import Recipe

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
        decays: False if it is excluded from weight decay.
    """

    def __init__(self, recipe: Recipe, numbers: Sequence[str]) -> None:
        vars(self).update({name: None if name in recipe.structure.off else Hyperparameter(name) for name in numbers})
        vars(self).update(recipe.structure.options)
        variable, given = e.scalar(names.RATE_VARIABLE), e.scalar("learning_rate")
        assigned = e.scalar(FOLLOWS_RATE_VARIABLE) * (1 - (variable == e.scalar(ROUNDED_RATE)))
        self.learning_rate = where(assigned, variable, given) * e.scalar("lr_multiplier")
        self.t = names.count(names.UPDATES) + 1
        self.size = e.scalar(names.SIZE)
        self.decays = recipe.decays

    def __getattr__(self, name: str) -> Any:
        raise RuleError(f"The optimizer declares no hyperparameter `{name}`.")


def stored_value(column: Column) -> Value:
    return names.count(names.SLOT_PREFIX + column.name) if column.per_variable else e.column(column)


def unless(held: Operand, writes: Mapping[Column, Operand]) -> dict[Column, Operand]:
    return {column: where(held, stored_value(column), value) for column, value in writes.items()}


class Slots:
    """What a rule sees as `state`: its slots as attributes. Only those that it uses are allocated."""

    _declared: dict[str, Column]
    _writes: dict[Column, Operand]
    _held: Operand

    def __init__(self, declared: Sequence[Column], held: Operand) -> None:
        vars(self).update(_declared={slot.name: slot for slot in declared}, _writes={}, _held=held)

    def _column(self, name: str) -> Column:
        if name not in self._declared:
            raise RuleError(f"The optimizer declares no slot `{name}`. It has: {list(self._declared)}")
        return self._declared[name]

    def __getattr__(self, name: str) -> Value:
        column = self._column(name)
        if column in self._writes:
            return e.as_value(self._writes[column])
        if column.per_variable:
            start = e.scalar(column.initial) if isinstance(column.initial, str) else column.initial
            return where(names.count(names.UPDATES) == 0, start, stored_value(column))
        return _in_own_shape(column, stored_value(column))

    def __setattr__(self, name: str, value: Operand) -> None:
        column = self._column(name)
        if column.per_variable and not tracer.is_uniform(value):
            raise RuleError(f"Slot `{name}` holds one number for each variable. Reduce its new value with `norm`.")
        # Held back here and not at the end: the rule then reads what is stored, and XLA updates in place.
        self._writes.update(unless(self._held, {column: _in_own_shape(column, e.as_value(value))}))


def _unchanged(x: Any) -> Any:
    return x


def _in_own_shape(column: Column, value: Value) -> Value:
    """Keeps a slot that has to be broadcast away from the native kernels, which take the variable's shape for it."""
    return value if column.without_axis is None else e.call(_unchanged, value)


_norm_labels: contextvars.ContextVar[Iterator[str]] = contextvars.ContextVar("norm_labels")


def variable_norm(x: Operand, order: float) -> Value:
    if (labels := _norm_labels.get(None)) is None:
        raise RuleError("`norm` can only be called inside a rule.")
    return e.norm(e.as_value(x), Norm(next(labels), order, "variable"))


@dataclasses.dataclass(frozen=True)
class Rule:
    """An optimizer's own part of a step."""

    owner: str
    slots: Sequence[Column]
    update: Callable[[Value, Value, Slots, Hyperparameters], Value]
    after_update: Callable[[Value, Slots, Hyperparameters], Value]

    def trace(self, part: str, label: str, *arguments: Any) -> Value:
        """Calls `update` or `after_update`. The norms that it takes are labelled after `label`."""
        token = _norm_labels.set(f"{label}.{part}.norm_{number}" for number in itertools.count())
        try:
            result = getattr(self, part)(*arguments)
            if result is None:
                raise RuleError("It must return the step, which is subtracted from the variable.")
            return e.as_value(result)
        except RuleError as error:
            raise RuleError(f"The rule of {self.owner} cannot be traced. {error}") from error
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise RuleError(f"The rule of {self.owner} cannot be traced: {error}\n{_HOW_TO_WRITE}") from error
        finally:
            _norm_labels.reset(token)
