"""Guards look at the gradients before the update, and clip them or skip the step.

They act in the order of their list, after Keras's own clips, and each sees what the one before it has left. Every guard
that skips also does so for a gradient that was not finite before any clip. Where `scope` is `"group"`, the variables in
no group count as one group.
"""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import keras
import numpy as np

from keras_optx.interface import Tensor, backend
from keras_optx.ir.expression import Operand, Value, call, either, limit, maximum, minimum, one_minus_power, sqrt, where
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Choice, Constant, Count, Epsilon, Flag, Number, declared_settings
from keras_optx.step import declarations
from keras_optx.step.pipeline import Arguments
from keras_optx.step.rule import SCOPES, Hyperparameters, Slots
from keras_optx.step.stage import GradientStage
from keras_optx.step.watch import MODES, ORDER, Watch

__all__ = [
    "ClipAdaptive",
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
    "Watch",
]

MAX_GUARDS = 16

_NORM_EPSILON = 1e-6
_LARGEST_SQUARE = float(np.finfo(np.float32).max)
_ROOM_FOR_SQUARES = 2.0**-30  # Sizes from 1e-10 to 1e28 then have squares that float32 holds.
_register = keras.saving.register_keras_serializable("keras_optx")


class Guard(GradientStage):
    """The base class of guards. They cannot be changed once made; a number may be a schedule, or be set by a group.

    A subclass declares hyperparameters and slots as an optimizer does, and defines `check(g, w, state, h, watch)`,
    which returns the gradient that goes on to the next guard.
    """

    def __init__(self, **arguments: Any) -> None:
        specs = declared_settings(type(self))
        values = {name: hyperparameters.deserialize(value) for name, value in arguments.items()}
        values |= hyperparameters.completed(type(self).__name__, specs, values)
        self.settle_arguments(values)
        if unknown := values.keys() - specs.keys():
            raise TypeError(f"{type(self).__name__} declares no hyperparameter `{min(unknown)}`.")
        vars(self).update({name: specs[name].check(value, name) for name, value in values.items()})

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if ignored := {"rule", "before_rule", "after_rule", "after_update"} & vars(cls).keys():
            raise TypeError(f"{cls.__name__} defines `{min(ignored)}`, which a guard never runs. Define `check`.")
        declarations.complete(cls)

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        """Updates the slots in `state`, tells `watch` of a clip or a skip, and returns the gradient."""
        raise NotImplementedError("Define `check(g, w, state, h, watch)` as a static method.")

    def arguments(self) -> Arguments:
        numbers = {name: spec for name, spec in declared_settings(type(self)).items() if isinstance(spec, Number)}
        return Arguments(numbers, {name: vars(self)[name] for name in numbers}, dict(vars(self)))

    def get_hyperparameter(self, name: str) -> Any:
        return vars(self)[name]

    def set_hyperparameter(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"A guard cannot be changed. To vary `{name}` in training, give it as a schedule.")

    __setattr__ = set_hyperparameter

    def get_config(self) -> dict[str, Any]:
        return {name: hyperparameters.serialize(value) for name, value in self._given().items()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Guard":
        return cls(**config)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._given().items())})"

    def _given(self) -> dict[str, Any]:
        parameters = inspect.signature(type(self)).parameters.values()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return dict(vars(self))
        return {parameter.name: getattr(self, parameter.name) for parameter in parameters}


def _scale_down(g: Value, watch: Watch, size: Value, bound: Value) -> Value:
    scale = where(bound == 0, 1.0, minimum(1.0, bound / (size + _NORM_EPSILON)))
    watch.note_clip(scale < 1)
    return g * scale


def _skip(g: Value, h: Hyperparameters, watch: Watch, condition: Operand) -> Value:
    return watch.skip(g, either(condition, watch.non_finite(watch.raw_gradient, h.scope)), h.mode)


@_register
class ClipValue(Guard):
    """Clips each element of the gradient to `[-limit, limit]`."""

    limit = Number("(0, inf)")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        watch.note_clip(watch.norm(g, math.inf, "variable") > h.limit)
        return limit(g, h.limit)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, limit: Any,
        ) -> None: ...


@_register
class ClipNorm(Guard):
    """Scales the gradients down when their norm is above `limit`.

        g *= min(1, limit / (norm(g) + 1e-6))

    Args:
        limit: The largest norm that passes unchanged.
        order: The order of the norm, which is any number from 1 up, or `inf`.
        scope: Which variables are measured together: `"global"` for all of them, `"group"` or `"variable"`.
    """

    limit = Number("(0, inf)")
    order = Constant(ORDER, default=2)
    scope = Choice(*SCOPES, default="global")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        return _scale_down(g, watch, watch.norm(g, h.order, h.scope), h.limit)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, limit: Any, order: float = 2, scope: str = "global",
        ) -> None: ...


def _unit_norms(x: Tensor) -> Tensor:
    shape = tuple(x.shape)
    is_one_unit = sum(size != 1 for size in shape) <= 1
    summed = len(shape) if is_one_unit else 1 if len(shape) <= 3 else len(shape) - 1
    scaled = x * _ROOM_FOR_SQUARES
    squares = backend.sum(scaled * scaled, tuple(range(summed)))
    return backend.apply("sqrt", backend.reshape(squares, (*[1] * summed, *shape[summed:]))) / _ROOM_FOR_SQUARES


@_register
class ClipAdaptive(Guard):
    """Keeps the gradient of each output unit within a share, `limit`, of the norm of that unit's weights.

        g *= min(1, limit * max(norm(w), epsilon) / norm(g))

    As in Optax, the norms are along the first axis of a kernel that has two or three, along all but the last if it has
    more, and over the whole of a vector. It makes sparse gradients dense. A group with `limit=float("inf")` is left
    alone, as the paper leaves the last layer.

    Reference: Brock et al., 2021, "High-performance large-scale image recognition without normalization".
    """

    limit = Number("(0, inf]", default=0.01)
    epsilon = Epsilon("(0, inf)", default=1e-3)

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        size, bound = call(_unit_norms, g), h.limit * maximum(call(_unit_norms, w), h.epsilon)
        watch.note_clip(watch.norm(size > bound, math.inf, "variable"))
        return g * where(size > bound, bound / maximum(size, _NORM_EPSILON), 1.0)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, limit: Any = 0.01, epsilon: Any = 0.001,
        ) -> None: ...


@_register
class SkipNonFinite(Guard):
    """Skips the step when a gradient holds a NaN or an infinity.

    Like every guard that skips, it has `fit` and `train_on_batch` undo what the batch wrote in the forward pass, such
    as batch normalization's statistics.

    Args:
        mode: `"step"` leaves the variables and their state as they were. `"gradient"` takes the step on zeros.
        scope: Which variables are skipped together: `"global"` for all of them, `"group"` or `"variable"`.
    """

    mode = Choice(*MODES, default="step")
    scope = Choice(*SCOPES, default="global")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        return _skip(g, h, watch, 0.0)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, mode: str = "step", scope: str = "global",
        ) -> None: ...


@_register
class SkipOnValue(Guard):
    """Skips the step when any element of a gradient is too large, or is not finite.

    Args:
        limit: The step is skipped if any `abs(g) >= limit`.
        mode, scope: As for `SkipNonFinite`.
    """

    limit = Number("(0, inf)")
    mode = Choice(*MODES, default="step")
    scope = Choice(*SCOPES, default="global")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        return _skip(g, h, watch, watch.norm(g, math.inf, h.scope) >= h.limit)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, limit: Any, mode: str = "step", scope: str = "global",
        ) -> None: ...


@_register
class SkipOnNorm(Guard):
    """Skips the step when the norm of the gradients is too large, or is not finite.

    Args:
        limit: The step is skipped if `norm(g) + 1e-6 > limit`.
        order: The order of the norm, which is any number from 1 up, or `inf`.
        scope, mode: As for `SkipNonFinite`.
    """

    limit = Number("(0, inf)")
    order = Constant(ORDER, default=2)
    scope = Choice(*SCOPES, default="global")
    mode = Choice(*MODES, default="step")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        return _skip(g, h, watch, watch.norm(g, h.order, h.scope) + _NORM_EPSILON > h.limit)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, limit: Any, order: float = 2, scope: str = "global", mode: str = "step",
        ) -> None: ...


class _MomentGuard(Guard):
    """Compares the gradient with the limit `L` that `ClipMoment` describes."""

    slots = (SlotSpec("average"),)
    positional = ("factor", "after", "decay", "bias_correction")
    factor = Number("(0, inf)", default=5.0)
    decay = Number("[0, 1)", default=0.999)
    after = Count(default=100)
    bias_correction = Flag(default=True)

    def settle_arguments(self, arguments: dict[str, Any]) -> None:
        factor, decay = (hyperparameters.as_float(arguments[name]) for name in ("factor", "decay"))
        if factor is not None and decay is not None and decay >= 0 and factor * factor * (1 - decay) >= 1 - 1e-12:
            warnings.warn(
                f"{type(self).__name__} can never act with factor={factor} and decay={decay}, because a spike "
                f"raises its own limit. Use a factor below {1 / math.sqrt(1 - decay):.3g}, or a larger decay.",
                stacklevel=4,
            )


class _MovingAverage:
    """A moment guard's average, `before` this gradient and `after` it, if that is finite."""

    def __init__(self, g: Value, state: Slots, h: Hyperparameters, watch: Watch, scope: str) -> None:
        self._g, self._h, self._watch = g, h, watch
        self.before = state.average
        self.after = state.average = h.decay * self.before + (1 - h.decay) * minimum(g * g, _LARGEST_SQUARE)
        self.spoiled = watch.non_finite(watch.raw_gradient, scope)
        if g is not watch.raw_gradient:  # An earlier guard may have spread a NaN from another scope.
            self.spoiled = either(self.spoiled, watch.non_finite(g, scope))
        watch.hold(self.spoiled)

    def limit(self, average: Value, count: Value) -> tuple[Value, Value]:
        """`L`, and whether each element takes part."""
        h = self._h
        divisor = one_minus_power(h.decay, count) if h.bias_correction else 1.0
        return h.factor / sqrt(divisor) * sqrt(average), where(count > h.after, self.before > 0, 0.0)

    def norms(self) -> tuple[Value, Value]:
        """The norms of the gradient and of its limit."""
        h, (bound, takes_part) = self._h, self.limit(self.after, self._watch.count + 1)
        size, bound = (self._watch.norm(where(takes_part, x, 0.0), h.order, h.scope) for x in (self._g, bound))
        return size, bound


@_register
class ClipMoment(_MomentGuard):
    """Clips each element of the gradient to a limit `L` that it learns from that element's earlier gradients.

        q = decay * q + (1 - decay) * g**2
        L = factor * sqrt(q / (1 - decay**n))

    `n` counts the gradients in `q`, this one included. Neither changes when a gradient is not finite. An element whose
    `q` was still 0 is left alone.

    Args:
        factor: How many times its usual size a gradient may be.
        after: The number of steps for which the guard only watches.
        decay: How slowly `q` forgets.
        bias_correction: Whether to divide by `1 - decay**n`.
    """

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        q = _MovingAverage(g, state, h, watch, "global")
        bound, takes_part = q.limit(where(q.spoiled, q.before, q.after), watch.count + 1 - q.spoiled)
        bound = where(takes_part, bound, abs(g))
        watch.note_clip(watch.norm(abs(g) > bound, math.inf, "variable"))
        return limit(g, bound)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, factor: Any = 5.0, after: int = 100, decay: Any = 0.999, bias_correction: bool = True,
        ) -> None: ...


@_register
class ClipMomentNorm(_MomentGuard):
    """Scales the gradients down when their norm is above that of the limit `L` that `ClipMoment` learns.

        g *= min(1, norm(L) / (norm(g) + 1e-6))

    Args:
        factor, after, decay, bias_correction: As for `ClipMoment`.
        order, scope: As for `ClipNorm`.
    """

    order = Constant(ORDER, default=2)
    scope = Choice(*SCOPES, default="group")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        return _scale_down(g, watch, *_MovingAverage(g, state, h, watch, h.scope).norms())

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, factor: Any = 5.0, after: int = 100, decay: Any = 0.999, bias_correction: bool = True,
            order: float = 2, scope: str = "group",
        ) -> None: ...


@_register
class SkipOnMoment(_MomentGuard):
    """Skips the step when any element of a gradient is beyond the limit `L` that `ClipMoment` learns.

    Args:
        factor, after, decay, bias_correction: As for `ClipMoment`.
        mode, scope: As for `SkipNonFinite`.
    """

    mode = Choice(*MODES, default="step")
    scope = Choice(*SCOPES, default="global")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        q = _MovingAverage(g, state, h, watch, h.scope)
        bound, takes_part = q.limit(q.after, watch.count + 1)
        return _skip(g, h, watch, watch.norm(where(takes_part, abs(g) > bound, 0.0), math.inf, h.scope))

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, factor: Any = 5.0, after: int = 100, decay: Any = 0.999, bias_correction: bool = True,
            mode: str = "step", scope: str = "global",
        ) -> None: ...


@_register
class SkipOnMomentNorm(_MomentGuard):
    """Skips the step when the gradients spike: when `norm(g) + 1e-6 > norm(L)`, with the `L` that `ClipMoment` learns.

    Args:
        factor, after, decay, bias_correction: As for `ClipMoment`.
        order: The order of the norm, which is any number from 1 up, or `inf`.
        scope, mode: As for `SkipNonFinite`.
    """

    order = Constant(ORDER, default=2)
    scope = Choice(*SCOPES, default="group")
    mode = Choice(*MODES, default="step")

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        size, bound = _MovingAverage(g, state, h, watch, h.scope).norms()
        return _skip(g, h, watch, where(bound == 0, 0.0, size + _NORM_EPSILON > bound))

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, factor: Any = 5.0, after: int = 100, decay: Any = 0.999, bias_correction: bool = True,
            order: float = 2, scope: str = "group", mode: str = "step",
        ) -> None: ...


def may_skip(guard: Guard) -> bool:
    """Whether the guard can skip a step. A user's own guard is taken to."""
    return type(guard) not in (ClipValue, ClipNorm, ClipAdaptive, ClipMoment, ClipMomentNorm)


def skips_spikes(guard: Guard) -> bool:
    """Whether the guard can skip a step whose gradients are finite."""
    return may_skip(guard) and type(guard) is not SkipNonFinite
