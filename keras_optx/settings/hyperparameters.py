"""How a stage declares its hyperparameters, and what each kind accepts."""

import inspect
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from keras_optx.interface import Tensor, backend

REQUIRED: Any = inspect.Parameter.empty
_FLOAT32 = np.finfo(np.float32)
Schedule: Any = keras.optimizers.schedules.LearningRateSchedule


class Holder(Protocol):
    """An instance of a class that declares hyperparameters."""

    def get_hyperparameter(self, name: str) -> Any: ...
    def set_hyperparameter(self, name: str, value: Any) -> None: ...


class Setting:
    """A class attribute of an optimizer, a wrapper or a guard that stands for one hyperparameter.

    Args:
        default: Its value if the constructor is given none.
        per_group: Whether a group may override it.
        needs: Names of settings. If none of them is on, it has no effect, and the optimizer warns.
    """

    name: str
    needs: Sequence[str] = ()  # Settings in the oldest pickles lack the attribute.

    def __init__(self, *, default: Any = REQUIRED, per_group: bool = True, needs: Sequence[str] = ()) -> None:
        self.default = default
        self.needs = needs
        self.per_group = per_group

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, holder: Holder | None, owner: type | None = None) -> Any:
        return self if holder is None else holder.get_hyperparameter(self.name)

    def __set__(self, holder: Holder, value: Any) -> None:
        holder.set_hyperparameter(self.name, value)

    def check(self, value: Any, name: str) -> Any:
        """`value` in its standard form; raises if it is not valid."""
        raise NotImplementedError


class Number(Setting):
    """A number that reaches the step as data, so that it can change, or follow a schedule.

    Args:
        interval: The valid range, as it is written in maths: `"[0, 1)"`.
        off: The value at which its term drops out of the step. If given, `None` also means that.
        fixed: Whether it must be a plain number, not a schedule.
        traced_when_off: Whether the term stays in a dense step at `off`, though not at `None`.
    """

    def __init__(
        self,
        interval: str = "[0, inf)",
        off: float | None = None,
        fixed: bool = False,
        traced_when_off: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        if not re.fullmatch(r"[\[(][^,]+,[^,]+[\])]", interval):
            raise ValueError(f'Argument `interval` must look like "[0, 1)". Received: interval={interval!r}')
        self.interval = interval
        self.off = off
        self.fixed = fixed
        self.traced_when_off = traced_when_off
        self._low, self._high = map(float, interval[1:-1].split(","))

    def check(self, value: Any, name: str) -> Any:
        if (value is None and self.off is not None) or (is_dynamic(value) and not self.fixed):
            return value
        number = as_float(value)
        if number is None:
            kinds = "a number" if self.fixed else "a number, a LearningRateSchedule or a callable"
            raise ValueError(f"Argument `{name}` must be {kinds}. Received: {name}={value!r}")
        above = number >= self._low if self.interval[0] == "[" else number > self._low
        below = number <= self._high if self.interval[-1] == "]" else number < self._high
        if not (above and below) or _FLOAT32.max.item() < abs(number) < math.inf:
            raise ValueError(f"Argument `{name}` must be in the range {self.interval}. Received: {name}={value}")
        return number

    def in_effect(self, value: Any) -> Any:
        """The number that the step computes with, which for `None` is `off`."""
        return self.off if value is None else value

    def is_off(self, value: Any) -> bool:
        return not is_dynamic(value) and self.in_effect(value) == self.off


class Count(Number):
    """A whole number from 0 that reaches the step as data."""

    def check(self, value: Any, name: str) -> int:
        return check_integer(value, name, 0)


class Epsilon(Number):
    """A small number that guards a division, and so must not round to 0 in float32."""

    def check(self, value: Any, name: str) -> Any:
        number = super().check(value, name)
        if isinstance(number, float) and 0 < number < _FLOAT32.tiny.item():
            raise ValueError(
                f"Argument `{name}` must be 0 or in the range [{_FLOAT32.tiny:.3g}, inf), or it rounds to 0 in "
                f"float32. Received: {name}={value}"
            )
        return number


class ClipLimit(Number):
    """The limit of one of Keras's gradient clips. As in Keras, 0 turns the clip off."""

    def __init__(self, **common: Any) -> None:
        super().__init__("[0, inf]", off=math.inf, **common)

    def in_effect(self, value: Any) -> Any:
        return super().in_effect(None if isinstance(value, float) and value == 0 else value)


class Choice(Setting):
    """One of a few names. It shapes the traced step."""

    def __init__(self, *choices: str | None, **common: Any) -> None:
        super().__init__(**common)
        self.choices = choices

    def check(self, value: Any, name: str) -> Any:
        if not isinstance(value, str | None) or value not in self.choices:
            raise ValueError(f"Argument `{name}` must be one of {self.choices}. Received: {name}={value!r}")
        return value


class Flag(Setting):
    """True or false. It shapes the traced step."""

    def check(self, value: Any, name: str) -> bool:
        if not isinstance(value, bool | np.bool_ | int) or value not in (0, 1):
            raise ValueError(f"Argument `{name}` must be True or False. Received: {name}={value!r}")
        return bool(value)


class Period(Setting):
    """A number of steps, or `None`. It shapes the traced step."""

    def __init__(self, minimum: int, **common: Any) -> None:
        super().__init__(**common)
        self.minimum = minimum

    def check(self, value: Any, name: str) -> int | None:
        # Keras reads 0 as None.
        return None if value is None or value == 0 else check_integer(value, name, self.minimum)


class Integer(Setting):
    """A whole number from `minimum` to `2**bits - 1`. It shapes the traced step."""

    def __init__(self, minimum: int = 0, bits: int = 31, **common: Any) -> None:
        super().__init__(**common)
        self.minimum, self.bits = minimum, bits

    def check(self, value: Any, name: str) -> int:
        return check_integer(value, name, self.minimum, self.bits)


class Constant(Setting):
    """A number that the rule sees as a plain float. It shapes the traced step, so each value has its own kernel."""

    def __init__(self, interval: str = "[0, inf)", **common: Any) -> None:
        super().__init__(**common)
        self._number = Number(interval, fixed=True)

    def check(self, value: Any, name: str) -> float:
        return self._number.check(value, name)


class Patterns(Setting):
    """A list of regular expressions, or `None` for none, for `variable_options` to match paths with."""

    def __init__(self, default: Any = None) -> None:
        super().__init__(default=default, per_group=False)

    def check(self, value: Any, name: str) -> tuple[str, ...]:
        try:
            patterns = tuple(re.compile(pattern).pattern for pattern in value or ())
        except (re.error, TypeError) as error:
            raise ValueError(f"Argument `{name}` must be a list of regular expressions: {error}") from error
        if isinstance(value, str) or not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(f"Argument `{name}` must be a list of regular expressions. Received: {name}={value!r}")
        return patterns


class LossScale(Setting):
    """A positive number, or `None`. `scale_loss` bakes it into the traced step."""

    def check(self, value: Any, name: str) -> float | None:
        return None if value is None else LOSS_SCALES.check(value, name)


LOSS_SCALES = Number("[1.2e-38, 8.5e37]", fixed=True)  # Where float32 holds both a scale and its reciprocal.


def declared_settings(cls: type) -> dict[str, Setting]:
    return {
        name: setting
        for base in reversed(cls.__mro__)
        for name, setting in vars(base).items()
        if isinstance(setting, Setting)
    }


def completed(owner: str, specs: Mapping[str, Setting], given: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each of `specs`: the one that is given, or else its default."""
    values = {name: given.get(name, spec.default) for name, spec in specs.items()}
    if missing := [name for name, value in values.items() if value is REQUIRED]:
        raise TypeError(f"{owner} declares `{missing[0]}` without a default, and was given none.")
    return values


def check_integer(value: Any, name: str, minimum: int, bits: int = 31) -> int:
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    number = int(value) if is_whole else as_float(value)  # A float would round a large one.
    if number is None or number % 1 != 0 or not minimum <= number < 2**bits:
        raise ValueError(
            f"Argument `{name}` must be an integer from {minimum} to 2**{bits} - 1. Received: {name}={value!r}"
        )
    return int(number)


def as_float(value: Any) -> float | None:
    """The value of a Python or NumPy number or of a concrete scalar tensor; otherwise `None`."""
    if isinstance(value, bool | np.bool_):
        return None
    if isinstance(value, numbers.Real):
        return float(value) if not isinstance(value, int) or value.bit_length() < 1024 else None
    if (isinstance(value, np.ndarray) or keras.ops.is_tensor(value)) and tuple(value.shape) == ():
        try:
            return float(value)
        except (TypeError, ValueError):
            return None
    return None


def is_dynamic(value: Any) -> bool:
    """Whether `value` is asked anew on each step: a schedule, a callable or a variable."""
    return callable(value) or backend.is_variable(value)


def evaluate(value: Any, step: Any) -> Tensor:
    """A hyperparameter's value at `step`, in the scalars' type."""
    if isinstance(value, Schedule):
        value = value(step)
    elif callable(value):
        value = value()
    if backend.is_variable(value):
        value = backend.read(value)
    if not keras.ops.is_tensor(value):
        value = backend.constant(value, backend.scalar_dtype)
    value = backend.cast(value, backend.scalar_dtype)
    return value if tuple(value.shape) == () else backend.reshape(value, ())


def serialize(value: Any) -> Any:
    if backend.is_variable(value):
        return float(backend.to_numpy(value))
    if isinstance(value, float) and math.isinf(value):
        return str(value)  # JSON has no infinity.
    if isinstance(value, tuple):
        return list(value)
    return keras.saving.serialize_keras_object(value) if callable(value) else value


def deserialize(value: Any, custom_objects: Mapping[str, Any] | None = None) -> Any:
    if isinstance(value, dict):
        return keras.saving.deserialize_keras_object(value, custom_objects=custom_objects)
    return float(value) if isinstance(value, str) and value in ("inf", "-inf") else value
