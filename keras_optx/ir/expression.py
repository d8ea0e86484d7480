"""The values that rules and guards compute with. Arithmetic on them is recorded, not done.

Given plain numbers, every function here returns a plain number, so one formula serves the step and
the host.
"""

import dataclasses
import numbers
from collections.abc import Callable, Hashable
from typing import Any, NoReturn, TypeAlias

import numpy as np

from keras_optx.ir.matrices import OnMatrices
from keras_optx.ir.slots import Holds, SlotSpec

Operand: TypeAlias = "Value | float"


class Value:
    """One element of a tensor, or a number that its elements share."""

    __array_ufunc__ = None  # So that `numpy_scalar * value` comes here.

    def __init__(self, op: str, inputs: tuple["Value", ...] = (), argument: Hashable = None) -> None:
        self.op = op
        self.inputs = inputs
        self.argument: Any = argument

    def __add__(self, other: Operand) -> "Value":
        return _apply("add", self, other)

    def __radd__(self, other: float) -> "Value":
        return _apply("add", other, self)

    def __sub__(self, other: Operand) -> "Value":
        return _apply("subtract", self, other)

    def __rsub__(self, other: float) -> "Value":
        return _apply("subtract", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return _apply("multiply", self, other)

    def __rmul__(self, other: float) -> "Value":
        return _apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> "Value":
        return _apply("divide", self, other)

    def __rtruediv__(self, other: float) -> "Value":
        return _apply("divide", other, self)

    def __pow__(self, exponent: Operand) -> "Value":
        return power(self, exponent)

    def __rpow__(self, base: float) -> "Value":
        return power(base, self)

    def __and__(self, other: Operand) -> "Value":
        return where(self, other, 0.0)

    def __or__(self, other: Operand) -> "Value":
        return either(self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Value":
        return self == 0

    def __neg__(self) -> "Value":
        return _apply("negative", self)

    def __abs__(self) -> "Value":
        return _apply("abs", self)

    def __lt__(self, other: Operand) -> "Value":
        return _apply("less", self, other)

    def __le__(self, other: Operand) -> "Value":
        return _apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> "Value":
        return _apply("less", other, self)

    def __ge__(self, other: Operand) -> "Value":
        return _apply("less_equal", other, self)

    def __eq__(self, other: Operand) -> "Value":  # type: ignore[override]
        return _apply("equal", self, other)

    def __ne__(self, other: Operand) -> "Value":  # type: ignore[override]
        return ~(self == other)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A traced value has no truth value while the step is being traced. "
            "Write `where(condition, a, b)` in place of `if`, and `minimum` or `maximum` in place of "
            "`min` or `max`."
        )


@dataclasses.dataclass(frozen=True)
class Complement:
    """The scalar `1 - x` of a hyperparameter, computed on the host, before any rounding to float32."""

    name: str


class Hyperparameter(Value):
    def __init__(self, name: str) -> None:
        super().__init__("scalar", argument=name)

    def __rsub__(self, other: Operand) -> Value:
        """Python also comes here for `value - hyperparameter`, since this is a subclass."""
        is_one = not isinstance(other, Value) and other == 1
        return scalar(Complement(self.argument)) if is_one else _apply("subtract", other, self)


@dataclasses.dataclass(frozen=True)
class Norm:
    """Which norm to measure. Variables that share one are measured together, as far as its scope goes."""

    label: str
    order: float
    scope: str
    after_write: bool = False  # Whether it is of all rows, once a lazy update has written its own.


Column = SlotSpec  # Pickles know it by this name.


def gradient() -> Value:
    return Value("gradient")


def stored(slot: SlotSpec) -> Value:
    """The slot's value before the step."""
    held = Value("scalar" if slot.per_variable else "column", argument=slot)
    return held * held if slot.is_coded and slot.holds == Holds.SQUARE else held


def is_stored(value: Value, slot: SlotSpec) -> bool:
    """Whether `value` came from `stored`."""
    is_root = slot.is_coded and slot.holds == Holds.SQUARE
    columns = value.inputs if is_root and value.op == "multiply" else (value,)
    return all(column.op == "column" and column.argument == slot for column in columns)


def scalar(key: Hashable) -> Value:
    """A number that the step looks up: a hyperparameter by its name, or what `step/scalars.py` knows by its type."""
    return Value("scalar", argument=key)


def norm(x: Value, which: Norm) -> Value:
    """The norm of `x`. A step that needs one measures it first, in a read-only pass."""
    return Value("norm", (x,), which)


def as_value(x: Operand) -> Value:
    if isinstance(x, Value):
        return x
    if not isinstance(x, numbers.Real):
        raise TypeError(f"A traced step computes with its own values and with numbers. Received: {x!r}")
    return Value("constant", argument=float(x))


def _apply(op: str, *inputs: Operand) -> Any:
    if any(isinstance(x, Value) for x in inputs):
        return Value(op, tuple(map(as_value, inputs)))
    with np.errstate(all="ignore"):
        return float(getattr(np, op)(*inputs))


def sqrt(x: Operand) -> Value:
    """The square root."""
    return _apply("sqrt", x)


def exp(x: Operand) -> Value:
    """`e**x`."""
    return _apply("exp", x)


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return _apply("log", x)


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


def floor(x: Operand) -> Value:
    """The largest whole number that is not above `x`."""
    return _apply("floor", x)


def sign(x: Operand) -> Value:
    """1, -1 or 0. NaN stays NaN."""
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


def power(base: Operand, exponent: Operand) -> Value:
    """`base**exponent`. A plain exponent that is 0.5 or a small whole number, of either sign, costs least."""
    if isinstance(base, Value) and not isinstance(exponent, Value) and abs(exponent) in (0.5, 1, 2, 3, 4):
        if exponent < 0:
            return 1 / power(base, -exponent)
        return sqrt(base) if exponent == 0.5 else base if exponent == 1 else power(base, exponent - 1) * base
    return _apply("power", base, exponent)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or NaN if either is."""
    return _apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger, or NaN if either is."""
    return _apply("maximum", a, b)


def isfinite(x: Operand) -> Value:
    """The condition that `x` is neither NaN nor infinite."""
    return _apply("isfinite", x)


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    """`then` where the condition holds, and `otherwise` elsewhere. Both are computed."""
    if not isinstance(condition, Value):
        return then if condition else otherwise  # type: ignore[return-value]
    return _apply("where", condition, then, otherwise)


def either(a: Operand, b: Operand) -> Value:
    """Logical or, of conditions that are 0 or 1."""
    return where(a, 1.0, b)


def limit(x: Value, bound: Operand) -> Value:
    """`x` clipped to `[-bound, bound]`. NaN stays NaN."""
    return _apply("limit", x, bound)


def row_mean(x: Value) -> Value:
    """The mean of `x` over all axes but the first."""
    return _apply("row_mean", x)


def call(function: Callable[..., Any] | OnMatrices, *inputs: Operand) -> Value:
    """`function` of whole tensors."""
    return Value("function", tuple(map(as_value, inputs)), function)


def one_minus_power(base: Operand, exponent: Operand) -> Value:
    """`1 - base**exponent`, without cancellation when `base` is close to 1."""
    return -_apply("expm1", exponent * _apply("log1p", -(1 - base)))
