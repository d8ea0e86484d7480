"""Gradient guards: clips and skips that run inside the fused step.

Guards act in list order, after Keras's own clip, and each sees what the one before it produced. `order`
is that of the norm: any p >= 1, or `inf`. `scope` says which variables are measured, and then clipped or
skipped, together: `"global"`, `"group"` (variables in no group form one) or `"variable"`.

Every `Skip...` guard also fires on a gradient that was not finite before any clip. With `mode="step"` the
variables in scope and all their state stay as they were; with `mode="gradient"` their gradients become 0
and the step runs.
"""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

import keras
import numpy as np

from keras_optx.ir.expression import Operand, Value, either, limit, minimum, one_minus_power, sqrt, where
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Choice, Flag, Number, check_integer

__all__ = [
    "ClipMoment",
    "ClipMomentNorm",
    "ClipNorm",
    "ClipValue",
    "Guard",
    "SkipNonFinite",
    "SkipOnMoment",
    "SkipOnMomentNorm",
    "SkipOnNorm",
    "SkipOnValue",
]

MAX_GUARDS = 16

_NORM_EPSILON = 1e-6
_LARGEST_SQUARE = float(np.finfo(np.float32).max)
_SETTINGS = {
    "limit": Number("(0, inf)"),
    "factor": Number("(0, inf)"),
    "decay": Number("[0, 1)"),
    "order": Number("[1, inf]", fixed=True),
    "scope": Choice("global", "group", "variable"),
    "mode": Choice("step", "gradient"),
    "bias_correction": Flag(),
}
_register = keras.saving.register_keras_serializable("keras_optx")


class Watch(Protocol):
    """What the step offers a guard while it is being traced."""

    raw_gradient: Value
    average: Value  # The guard's own slot, and its own count. They exist only if they are used.
    count: Value

    def number(self, name: str) -> Value: ...
    def norm(self, x: Value, order: float, scope: str) -> Value: ...
    def non_finite(self, x: Value, scope: str) -> Value: ...
    def keep(self, average: Value, unless: Value) -> None: ...
    def note_clip(self, condition: Value) -> None: ...
    def skip(self, g: Value, condition: Value, mode: str) -> Value: ...


class Guard:
    """The base class of guards. They cannot be changed once made; a limit or a factor may be a schedule."""

    order: float
    mode: str
    scope = "global"

    def __init__(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            value = hyperparameters.deserialize(value)
            checked = check_integer(value, name, 0) if name == "after" else _SETTINGS[name].check(value, name)
            vars(self)[name] = checked

    def act(self, g: Value, watch: Watch) -> Value:
        """The gradient that goes on to the next guard."""
        raise NotImplementedError

    def numbers(self) -> dict[str, Any]:
        """The arguments that reach the step as data."""
        return {name: vars(self)[name] for name in ("limit", "factor", "decay", "after") if name in vars(self)}

    def get_config(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters
        return {name: hyperparameters.serialize(getattr(self, name)) for name in names}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Guard":
        return cls(**config)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A guard cannot be changed. To vary `{name}` in training, give it as a schedule.")

    def __repr__(self) -> str:
        arguments = (f"{name}={getattr(self, name)!r}" for name in inspect.signature(type(self)).parameters)
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _scale_down(self, g: Value, watch: Watch, size: Value, bound: Value) -> Value:
        scale = where(bound == 0, 1.0, minimum(1.0, bound / (size + _NORM_EPSILON)))
        watch.note_clip(scale < 1)
        return g * scale

    def _skip(self, g: Value, watch: Watch, condition: Operand) -> Value:
        return watch.skip(g, either(condition, watch.non_finite(watch.raw_gradient, self.scope)), self.mode)


@_register
class ClipValue(Guard):
    """Clips each element to `[-limit, limit]`."""

    def __init__(self, limit: Any) -> None:
        super().__init__(limit=limit)

    def act(self, g: Value, watch: Watch) -> Value:
        watch.note_clip(watch.norm(g, math.inf, "variable") > watch.number("limit"))
        return limit(g, watch.number("limit"))


@_register
class ClipNorm(Guard):
    """`g *= min(1, limit / (norm(g) + 1e-6))`."""

    def __init__(self, limit: Any, order: float = 2, scope: str = "global") -> None:
        super().__init__(limit=limit, order=order, scope=scope)

    def act(self, g: Value, watch: Watch) -> Value:
        return self._scale_down(g, watch, watch.norm(g, self.order, self.scope), watch.number("limit"))


@_register
class SkipNonFinite(Guard):
    """Fires on any NaN or infinity."""

    def __init__(self, mode: str = "step", scope: str = "global") -> None:
        super().__init__(mode=mode, scope=scope)

    def act(self, g: Value, watch: Watch) -> Value:
        return self._skip(g, watch, 0.0)


@_register
class SkipOnValue(Guard):
    """Fires when any element has `abs(g) >= limit`."""

    def __init__(self, limit: Any, mode: str = "step", scope: str = "global") -> None:
        super().__init__(limit=limit, mode=mode, scope=scope)

    def act(self, g: Value, watch: Watch) -> Value:
        return self._skip(g, watch, watch.norm(g, math.inf, self.scope) >= watch.number("limit"))


@_register
class SkipOnNorm(Guard):
    """Fires when `norm(g) + 1e-6 > limit`."""

    def __init__(self, limit: Any, order: float = 2, scope: str = "global", mode: str = "step") -> None:
        super().__init__(limit=limit, order=order, scope=scope, mode=mode)

    def act(self, g: Value, watch: Watch) -> Value:
        size = watch.norm(g, self.order, self.scope)
        return self._skip(g, watch, size + _NORM_EPSILON > watch.number("limit"))


class _MomentGuard(Guard):
    """Compares the gradient with a limit `L` that follows its own history.

    `q = decay * q + (1 - decay) * g**2` and `L = factor * sqrt(q / (1 - decay**n))`, where `n` counts the
    gradients averaged, this one included. Neither moves when a gradient in scope is not finite. The guard
    acts once `n > after`, and leaves out elements whose `q` was still 0.
    """

    bias_correction: bool

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        factor, decay = vars(self)["factor"], vars(self)["decay"]
        if isinstance(factor, float) and isinstance(decay, float) and factor**2 * (1 - decay) >= 1 - 1e-12:
            warnings.warn(
                f"{type(self).__name__} can never act with factor={factor} and decay={decay}, because a spike "
                f"raises its own limit. Use a factor below {1 / math.sqrt(1 - decay):.3g}, or a larger decay.",
                stacklevel=3,
            )

    def _observe(self, g: Value, watch: Watch) -> tuple[Value, Value]:
        """Updates the average. Returns it as it is if the gradient is finite, and whether that is not so."""
        decay = watch.number("decay")
        average = decay * watch.average + (1 - decay) * minimum(g * g, _LARGEST_SQUARE)
        spoiled = watch.non_finite(watch.raw_gradient, self.scope)
        if g is not watch.raw_gradient:  # An earlier guard may have spread a NaN from another scope.
            spoiled = either(spoiled, watch.non_finite(g, self.scope))
        watch.keep(average, unless=spoiled)
        return average, spoiled

    def _limit(self, watch: Watch, average: Value, count: Value) -> tuple[Value, Value]:
        """`L`, and whether each element takes part."""
        divisor = one_minus_power(watch.number("decay"), count) if self.bias_correction else 1.0
        takes_part = where(count > watch.number("after"), watch.average > 0, 0.0)
        return watch.number("factor") / sqrt(divisor) * sqrt(average), takes_part

    def _norms(self, g: Value, watch: Watch) -> tuple[Value, Value]:
        """The norms of the gradient and of its limit."""
        bound, takes_part = self._limit(watch, self._observe(g, watch)[0], watch.count + 1)
        size, bound = (watch.norm(where(takes_part, x, 0.0), self.order, self.scope) for x in (g, bound))
        return size, bound


@_register
class ClipMoment(_MomentGuard):
    """Clips each element to `[-L, L]`, where `L` is `factor` times its root mean square so far."""

    def __init__(self, factor: Any = 5.0, after: int = 100, decay: Any = 0.999, bias_correction: bool = True) -> None:
        super().__init__(factor=factor, after=after, decay=decay, bias_correction=bias_correction)

    def act(self, g: Value, watch: Watch) -> Value:
        average, spoiled = self._observe(g, watch)
        bound, takes_part = self._limit(watch, where(spoiled, watch.average, average), watch.count + 1 - spoiled)
        bound = where(takes_part, bound, abs(g))
        watch.note_clip(watch.norm(abs(g) > bound, math.inf, "variable"))
        return limit(g, bound)


@_register
class ClipMomentNorm(_MomentGuard):
    """`g *= min(1, norm(L) / (norm(g) + 1e-6))`, with `L` as in `ClipMoment`."""

    def __init__(
        self,
        factor: Any = 5.0,
        after: int = 100,
        decay: Any = 0.999,
        bias_correction: bool = True,
        order: float = 2,
        scope: str = "group",
    ) -> None:
        super().__init__(
            factor=factor, after=after, decay=decay, bias_correction=bias_correction, order=order, scope=scope
        )

    def act(self, g: Value, watch: Watch) -> Value:
        return self._scale_down(g, watch, *self._norms(g, watch))


@_register
class SkipOnMoment(_MomentGuard):
    """Fires when any element has `abs(g) > L`, with `L` as in `ClipMoment`."""

    def __init__(
        self,
        factor: Any = 5.0,
        after: int = 100,
        decay: Any = 0.999,
        bias_correction: bool = True,
        mode: str = "step",
        scope: str = "global",
    ) -> None:
        super().__init__(
            factor=factor, after=after, decay=decay, bias_correction=bias_correction, mode=mode, scope=scope
        )

    def act(self, g: Value, watch: Watch) -> Value:
        bound, takes_part = self._limit(watch, self._observe(g, watch)[0], watch.count + 1)
        return self._skip(g, watch, watch.norm(where(takes_part, abs(g) > bound, 0.0), math.inf, self.scope))


@_register
class SkipOnMomentNorm(_MomentGuard):
    """Fires when `norm(g) + 1e-6 > norm(L)`, with `L` as in `ClipMoment`."""

    def __init__(
        self,
        factor: Any = 5.0,
        after: int = 100,
        decay: Any = 0.999,
        bias_correction: bool = True,
        order: float = 2,
        scope: str = "group",
        mode: str = "step",
    ) -> None:
        moment = {"factor": factor, "after": after, "decay": decay, "bias_correction": bias_correction}
        super().__init__(**moment, order=order, scope=scope, mode=mode)

    def act(self, g: Value, watch: Watch) -> Value:
        size, bound = self._norms(g, watch)
        return self._skip(g, watch, where(bound == 0, 0.0, size + _NORM_EPSILON > bound))
