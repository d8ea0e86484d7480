"""The schedules that Keras lacks. They compose with Keras's, and can drive any numeric hyperparameter.

Steps count from 0. Wherever one takes a schedule, it also takes a number.
"""

import inspect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from keras_optx.interface import Tensor
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Choice, Number, Schedule, check_integer

__all__ = ["Cyclical", "Join", "MilestoneDecay", "OneCycle", "StepDecay", "Warmup", "WarmupStableDecay", "WholeRun"]

_register = keras.saving.register_keras_serializable("keras_optx")
_value = Number(fixed=True).check
_positive = Number("(0, inf)", fixed=True).check


class _Schedule(keras.optimizers.schedules.LearningRateSchedule):
    """Keeps each argument as an attribute of the same name, which is all that saving needs."""

    def __call__(self, step: Any) -> Tensor:
        return self._at(ops.cast(step, _dtype()))

    def _at(self, step: Tensor) -> Tensor:
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        names = inspect.signature(type(self)).parameters
        return {name: _each(hyperparameters.serialize, getattr(self, name)) for name in names}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "_Schedule":
        return cls(**{name: _each(hyperparameters.deserialize, value) for name, value in config.items()})


@_register
class Warmup(_Schedule):
    """Rises linearly from `start` to the first value of `schedule` over `steps`, then runs it from its step 0."""

    def __init__(self, schedule: Any, steps: int, start: float = 0.0) -> None:
        self.schedule = _schedule(schedule, "schedule")
        self.steps = check_integer(steps, "steps", 0)
        self.start = _value(start, "start")

    def _at(self, step: Tensor) -> Tensor:
        value = _evaluate(self.schedule, ops.maximum(step - self.steps, 0))
        return _between(self.start, value, _progress(step, 0, self.steps))


@_register
class Join(_Schedule):
    """Runs `schedules` in turn. The next takes over at each of `boundaries`, from its own step 0."""

    def __init__(self, schedules: Sequence[Any], boundaries: Sequence[int]) -> None:
        self.boundaries = _ascending(boundaries, "boundaries")
        if not isinstance(schedules, list | tuple) or len(schedules) != len(self.boundaries) + 1:
            raise ValueError(
                "Argument `schedules` must be a list with one more entry than `boundaries`. "
                f"Received: schedules={schedules!r}, boundaries={boundaries!r}"
            )
        self.schedules = [_schedule(schedule, "schedules") for schedule in schedules]

    def _at(self, step: Tensor) -> Tensor:
        value = _evaluate(self.schedules[0], step)
        for schedule, start in zip(self.schedules[1:], self.boundaries, strict=True):
            value = ops.where(step < start, value, _evaluate(schedule, ops.maximum(step - start, 0)))
        return value


@_register
class StepDecay(_Schedule):
    """Starts at `initial`, and is multiplied by `factor` once in `every` steps, but never falls below `floor`."""

    def __init__(self, initial: Any, every: int, factor: float = 0.1, floor: float = 0.0) -> None:
        self.initial = _schedule(initial, "initial")
        self.every = check_integer(every, "every", 1)
        self.factor = _positive(factor, "factor")
        self.floor = _value(floor, "floor")

    def _at(self, step: Tensor) -> Tensor:
        decay = ops.power(_constant(self.factor), _whole_periods(step, self.every))
        return ops.maximum(_evaluate(self.initial, step) * decay, _constant(self.floor))


@_register
class MilestoneDecay(_Schedule):
    """Starts at `initial`, and is multiplied by `factor` at each of the steps in `milestones`."""

    def __init__(self, initial: Any, milestones: Sequence[int], factor: float = 0.1) -> None:
        self.initial = _schedule(initial, "initial")
        self.milestones = _ascending(milestones, "milestones")
        self.factor = _positive(factor, "factor")

    def _at(self, step: Tensor) -> Tensor:
        passed = ops.sum(ops.cast(step >= _constant(self.milestones), _dtype()))
        return _evaluate(self.initial, step) * ops.power(_constant(self.factor), passed)


@_register
class OneCycle(_Schedule):
    """Smith's one-cycle policy, as PyTorch runs it.

    It goes from `start` to `peak` over the first `warmup_fraction` of `total_steps`, and then to `end`, where
    it stays. `start` defaults to `peak / 25`, and `end` to `start / 1e4`. For momentum, give a `peak` below both.
    `shape` is `"cosine"` or `"linear"`.
    """

    def __init__(
        self,
        peak: float,
        total_steps: int,
        warmup_fraction: float = 0.3,
        start: float | None = None,
        end: float | None = None,
        shape: str = "cosine",
    ) -> None:
        self.peak = _value(peak, "peak")
        self.total_steps = check_integer(total_steps, "total_steps", 1)
        self.warmup_fraction = Number("[0, 1]", fixed=True).check(warmup_fraction, "warmup_fraction")
        self.start = self.peak / 25 if start is None else _value(start, "start")
        self.end = self.start / 1e4 if end is None else _value(end, "end")
        self.shape = Choice("cosine", "linear").check(shape, "shape")

    def _at(self, step: Tensor) -> Tensor:
        turn, ease = self.warmup_fraction * self.total_steps - 1, _SHAPES[self.shape]
        rising = _between(self.start, self.peak, ease(_progress(step, 0, turn)))
        falling = _between(self.peak, self.end, ease(_progress(step, turn, self.total_steps - 1)))
        return ops.where(step <= turn, rising, falling)


@_register
class Cyclical(_Schedule):
    """Smith's triangular cycles: from `base` to `peak` in `half_period` steps, and back in as many.

    The height is multiplied by `cycle_decay` after each cycle (0.5 is his "triangular2"), and by `step_decay`
    after each step (his "exp_range").
    """

    def __init__(
        self, base: float, peak: float, half_period: int, cycle_decay: float = 1.0, step_decay: float = 1.0
    ) -> None:
        self.base = _value(base, "base")
        self.peak = _value(peak, "peak")
        self.half_period = check_integer(half_period, "half_period", 1)
        self.cycle_decay = Number("(0, 1]", fixed=True).check(cycle_decay, "cycle_decay")
        self.step_decay = Number("(0, 1]", fixed=True).check(step_decay, "step_decay")

    def _at(self, step: Tensor) -> Tensor:
        cycle = _whole_periods(step, 2 * self.half_period)
        height = 1 - ops.abs((step - cycle * (2 * self.half_period)) / self.half_period - 1)
        decay = ops.exp(cycle * math.log(self.cycle_decay) + step * math.log(self.step_decay))
        return _between(self.base, self.peak, height * decay)


@_register
class WarmupStableDecay(_Schedule):
    """Rises linearly from 0 to `peak`, holds, and then falls to `end`, where it stays.

    The fall's `shape` is `"linear"`, `"cosine"` or `"sqrt"`, which is `1 - sqrt(progress)`.
    """

    def __init__(
        self,
        peak: float,
        warmup_steps: int,
        stable_steps: int,
        decay_steps: int,
        end: float = 0.0,
        shape: str = "linear",
    ) -> None:
        self.peak = _value(peak, "peak")
        self.warmup_steps = check_integer(warmup_steps, "warmup_steps", 0)
        self.stable_steps = check_integer(stable_steps, "stable_steps", 0)
        self.decay_steps = check_integer(decay_steps, "decay_steps", 0)
        self.end = _value(end, "end")
        self.shape = Choice(*_SHAPES).check(shape, "shape")

    def _at(self, step: Tensor) -> Tensor:
        turn = self.warmup_steps + self.stable_steps
        fallen = _SHAPES[self.shape](_progress(step, turn, turn + self.decay_steps))
        return _progress(step, 0, self.warmup_steps) * _between(self.peak, self.end, fallen)


@_register
class WholeRun(WarmupStableDecay):
    """The schedule of `recommended`: it rises for 5% of `steps`, holds for 25%, and falls linearly to 0 at their end.

    `fit` warns if it stops far short of `steps`.
    """

    def __init__(self, peak: float, steps: int) -> None:
        self.steps = check_integer(steps, "steps", 1)
        super().__init__(peak, self.steps // 20, self.steps // 4, self.steps - self.steps // 20 - self.steps // 4)


_SHAPES = {
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - ops.cos(math.pi * progress)) / 2,
    "sqrt": ops.sqrt,
}


def is_over(schedule: Any, step: int) -> bool:
    """Whether it has fallen to its last value by that step. One that only levels off between drops has no end."""
    stock = keras.optimizers.schedules
    if isinstance(schedule, Warmup):
        return step >= schedule.steps and is_over(schedule.schedule, step - schedule.steps)
    if isinstance(schedule, Join):
        start = max([0, *schedule.boundaries])
        return step >= start and is_over(schedule.schedules[-1], step - start)
    if isinstance(schedule, OneCycle):
        return step >= schedule.total_steps
    if isinstance(schedule, WarmupStableDecay):
        return step >= schedule.warmup_steps + schedule.stable_steps + schedule.decay_steps
    if isinstance(schedule, stock.CosineDecay):
        return step >= schedule.decay_steps + (0 if schedule.warmup_target is None else schedule.warmup_steps)
    if isinstance(schedule, stock.PolynomialDecay):
        return step >= schedule.decay_steps and not schedule.cycle
    if isinstance(schedule, stock.LearningRateSchedule):
        steps = (ops.convert_to_tensor(step + later, "int32") for later in (0, 1, step // 2))
        return all(float(hyperparameters.evaluate(schedule, own)) <= 0 for own in steps)
    return isinstance(schedule, float) and schedule == 0


def _dtype() -> str:
    return "float64" if keras.config.floatx() == "float64" else "float32"


def _constant(value: Any) -> Tensor:
    return ops.convert_to_tensor(value, _dtype())


def _evaluate(schedule: Any, step: Tensor) -> Tensor:
    return ops.cast(schedule(step), _dtype()) if callable(schedule) else _constant(schedule)


def _progress(step: Tensor, start: float, stop: float) -> Tensor:
    """0 until `start`, 1 from `stop`, and linear in between."""
    return ops.clip((step - start) / (stop - start), 0, 1) if stop > start else ops.cast(step >= stop, _dtype())


def _between(first: Any, last: Any, progress: Tensor) -> Tensor:
    return (1 - progress) * first + progress * last


def _whole_periods(step: Tensor, period: int) -> Tensor:
    # In integers: XLA divides floats by multiplying, which can fall just short of a whole number.
    return ops.cast(ops.cast(step, "int32") // period, _dtype())


def _schedule(value: Any, name: str) -> Any:
    if isinstance(value, Schedule):
        return value
    if hyperparameters.as_float(value) is None:
        raise ValueError(f"Argument `{name}` takes numbers and LearningRateSchedules. Received: {value!r}")
    return _value(value, name)


def _ascending(steps: Any, name: str) -> list[int]:
    if isinstance(steps, str) or not hasattr(steps, "__iter__"):
        raise ValueError(f"Argument `{name}` must be a list of steps. Received: {name}={steps!r}")
    steps = [check_integer(step, name, 0) for step in steps]
    if any(earlier >= later for earlier, later in itertools.pairwise(steps)):
        raise ValueError(f"Argument `{name}` must be in rising order. Received: {name}={steps}")
    return steps


def _each(function: Any, value: Any) -> Any:
    return [function(item) for item in value] if isinstance(value, list | tuple) else function(value)


def __getattr__(name: str) -> Any:
    """Keras's own schedules are here too, so that one import serves."""
    if name.startswith("_") or not hasattr(keras.optimizers.schedules, name):
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(keras.optimizers.schedules, name)
