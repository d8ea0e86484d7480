"""All that an optimizer is written with, ours or yours: slots, hyperparameters, and the functions of a rule."""

import functools
import keyword
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from keras_optx.backends import Tensor, Variable, backend
from keras_optx.ir import expression
from keras_optx.ir.expression import (
    Operand,
    Value,
    exp,
    floor,
    isfinite,
    limit,
    log,
    maximum,
    minimum,
    one_minus_power,
    power,
    row_mean,
    sign,
    sqrt,
    tanh,
    where,
)
from keras_optx.ir.slots import Holds, SlotSpec, Start
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Choice, Constant, Epsilon, Flag, Integer, Number, Patterns
from keras_optx.settings.selection import path_of
from keras_optx.step import rule
from keras_optx.step.rule import Hyperparameters, RuleError, Slots
from keras_optx.step.watch import ORDER

__all__ = [
    "Choice",
    "Constant",
    "Epsilon",
    "Flag",
    "Hyperparameters",
    "Integer",
    "Number",
    "Patterns",
    "RuleError",
    "Slot",
    "Slots",
    "Value",
    "every",
    "exp",
    "floor",
    "isfinite",
    "limit",
    "log",
    "maximum",
    "mean",
    "minimum",
    "moving_average",
    "norm",
    "on_tensors",
    "one_minus_power",
    "path_matches",
    "power",
    "row_mean",
    "sign",
    "sqrt",
    "tanh",
    "value_at",
    "where",
]


def Slot(
    name: str,
    *,
    initial: float | str = 0.0,
    per: str = "element",
    without_axis: int | None = None,
    holds: str | None = None,
) -> SlotSpec:
    """Declares state that the rule keeps for each variable, as `state.<name>`.

    Args:
        name: A Python identifier.
        initial: A number; the name of a `Number(fixed=True)`; or `"weight"`, for a copy of the variable.
        per: Whether it has a number for each `"element"`, each `"row"` or the whole `"variable"`.
        without_axis: An axis along which it has one entry, like `mean(g, axis)`. Such a rule is not elementwise.
        holds: For `slot_dtype="8bit"`, whether its numbers are `"signed"`; a `"size"`, which is never negative; the
            `"square"` of one; a `"sum"` whose changes are too fine for a byte; or have to be `"exact"`. By default
            the rule's formula tells.
    """
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or keyword.iskeyword(name):
        raise ValueError(f"Argument `name` must be an identifier that starts with a letter. Received: name={name!r}")
    Choice("element", "row", "variable").check(per, "per")
    Choice(None, *map(str, Holds)).check(holds, "holds")
    if not isinstance(initial, str):
        initial = Number("(-inf, inf)", fixed=True).check(initial, "initial")
    if (per != "element") + (without_axis is not None) + (initial == Start.WEIGHT) > 1:
        raise ValueError(f'Slot `{name}` can have only one of `per`, `without_axis` and `initial="weight"`.')
    return SlotSpec(name, per == "row", initial, per_variable=per == "variable", without_axis=without_axis, holds=holds)


def norm(x: Operand, order: float = 2) -> Value:
    """The norm of `x` over the variable, or under `lazy` over its touched rows. It costs a read-only pass."""
    return rule.next_norm(x, Constant(ORDER).check(order, "order"), "variable")


def moving_average(average: Value, x: Operand, decay: Operand) -> Value:
    """`decay * average + (1 - decay) * x`."""
    return decay * average + (1 - decay) * x


def every(period: Operand, t: Value) -> Value:
    """The condition that `t` is a multiple of `period`."""
    return floor((t + 0.5) / period) * period == t


def on_tensors(function: Callable[..., Tensor], *inputs: Operand) -> Value:
    """The way out for a rule that is not elementwise: `function` gets `inputs` as tensors, and may use `keras.ops`.

    Its result must broadcast to the variable's shape. Variables that take this way are updated by the portable
    lowering, densely, while the others stay native.
    """
    return expression.call(function, *inputs)


def mean(x: Value, axis: int | None = None) -> Value:
    """The mean along one axis, which stays with one entry, or along all. Like `on_tensors`, it is not elementwise."""
    return on_tensors(_mean_along(axis), x)


@functools.cache
def _mean_along(axis: int | None) -> Callable[[Tensor], Tensor]:
    def take(x: Tensor) -> Tensor:
        shape = tuple(x.shape)
        if axis is None:
            return backend.sum(x) / math.prod(shape)
        return backend.reshape(backend.sum(x, axis), SlotSpec("", without_axis=axis).shape_for(shape)) / shape[axis]

    return take


def path_matches(variable: Variable, patterns: Sequence[str]) -> bool:
    """Whether any of the regular expressions is found in the variable's path."""
    return any(re.search(pattern, path_of(variable)) for pattern in patterns)


def value_at(hyperparameter: Any, step: int) -> float:
    """What a number, a schedule or a callable gives at that step."""
    if hyperparameters.is_dynamic(hyperparameter):
        return float(hyperparameters.evaluate(hyperparameter, step))
    return float(hyperparameter)
