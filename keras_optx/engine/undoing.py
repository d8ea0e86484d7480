"""Undoes what a bad batch wrote in the forward pass, such as batch normalization's statistics.

That happens within the training step, by `where`, so it waits for no device and is exact under `steps_per_execution`.
This file decides what is undone. Subclasses of `Undoing`, in `frameworks/`, read and write the values.
"""

import abc
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_optx import guards
from keras_optx.engine.engine import Engine
from keras_optx.engine.health import MANY_SKIPS
from keras_optx.engine.stepper import Stepper
from keras_optx.interface import Remote, Tensor, Variable, backend, keras_internals
from keras_optx.state.store import TALLIES

SMALL = 1 << 14  # Elements. Up to this size, copying a tensor costs no more than finding out whether it is written.
_SKIPPED, _IN_A_ROW = TALLIES.index("skipped_steps"), TALLIES.index("skipped_in_a_row")


class Terms(NamedTuple):
    """Which batches are undone, beside those that have made a finite value NaN or infinite."""

    guarded: tuple[Engine, ...]  # A batch is undone if a guard of one of these skips its step.
    named: tuple[Engine, ...]  # A batch is undone if one of these skips its step for any reason.
    accumulates: bool  # Whether a step takes several batches.
    is_counted: bool  # Whether a `Rollback` callback wants the number of undone batches.

    @property
    def need_memory(self) -> bool:
        return self.accumulates or self.is_counted

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(dict.fromkeys([*self.guarded, *self.named]))


class Reading(NamedTuple):
    """The state before a batch, or after it."""

    values: Sequence[Tensor]
    counters: Sequence[Tensor]  # The values of `Undoing.counters`: each optimizer's `iterations`, then its tallies.


class Window(NamedTuple):
    """What has to be remembered of one value while gradients accumulate. Zeros will do to begin with."""

    start: Tensor  # The value before the first batch of the step.
    last: Tensor  # The value after the last batch. If the next batch finds another, it has been assigned meanwhile.


class Carry(NamedTuple):
    """What one batch hands to the next."""

    windows: Sequence[Window | None]  # One for each value.
    counts: Tensor | None  # The number of undone batches so far, and of kept batches in this step.


class Undoing(abc.ABC):
    """Protects one `train_function` of a model."""

    def __init__(self, model: keras.Model, terms: Terms) -> None:
        self.model, self.terms = model, terms
        self.counters = [variable for e in terms.engines for variable in (e.iterations, e.store.tallies)]
        self._reported = 0

    @abc.abstractmethod
    def install(self, make_train_function: Callable[[], Any]) -> None:
        """Calls Keras's function, and leaves the model with a `train_function` that undoes bad batches."""

    @abc.abstractmethod
    def count(self) -> int:
        """The number of batches that have been undone, if the terms have them counted. It waits for the device."""

    def newly_undone(self) -> int:
        """The number of batches that have been undone since the last call."""
        earlier, self._reported = self._reported, self.count()
        return max(self._reported - earlier, 0)

    def settle(self, before: Reading, after: Reading, memory: Carry) -> tuple[list[Tensor], Carry, Tensor]:
        """Returns the values that the batch leaves, the next batch's memory, and whether the batch is undone."""
        where = backend.functions["where"]
        dropped, skipped, ended = self._outcome(before.counters, after.counters)
        is_undone = _any([*_spoiled(before.values, after.values), *dropped, *skipped])
        is_skipped, has_ended = _any(skipped), _any(ended)
        values, windows = [], []
        for old, new, window in zip(before.values, after.values, memory.windows, strict=True):
            value = where(is_undone, old, new)
            if window is not None:  # Guards see only the sum, so any of the step's batches may be the bad one.
                start = where(old == window.last, window.start, old)
                value = where(is_skipped, start, value)
                window = Window(where(has_ended, value, start), value)
            values.append(value)
            windows.append(window)
        counts = memory.counts
        if counts is not None:
            undone = counts[0] + where(is_skipped, counts[1] + 1, backend.cast(is_undone, "int32"))
            kept = (counts[1] + backend.cast(~is_undone, "int32")) * backend.cast(~has_ended, "int32")
            counts = backend.stack([undone, kept])
        return values, Carry(windows, counts), is_undone

    def _outcome(self, before: Sequence[Tensor], after: Sequence[Tensor]) -> tuple[list[Tensor], ...]:
        """For each optimizer: whether loss scaling dropped the batch, a guard skipped its step, and the step ended."""
        dropped, skipped, ended = [], [], []
        for i, engine in enumerate(self.terms.engines):
            (steps_before, tallies_before), (steps, tallies) = before[2 * i : 2 * i + 2], after[2 * i : 2 * i + 2]
            is_bad = tallies[_SKIPPED] > tallies_before[_SKIPPED]
            is_named = engine in self.terms.named
            if not is_named:  # After many skips in a row, stop undoing: stale statistics may be their cause.
                is_bad = is_bad & (tallies[_IN_A_ROW] <= MANY_SKIPS)
            was_seen = steps > steps_before  # Guards never see a batch that overflows under loss scaling.
            skipped.append(is_bad & was_seen)
            # An overflow is mostly the loss scale's fault, but may be a spike that a guard with a limit must keep out.
            if engine.is_scaled and (is_named or any(map(guards.skips_spikes, engine.guards))):
                dropped.append(is_bad & ~was_seen)
            if self.terms.need_memory:
                ended.append(was_seen & (steps % engine.micro_batches == 0))
        return dropped, skipped, ended


def optimizers_of_step(model: keras.Model) -> list[keras.optimizers.Optimizer]:
    """The optimizers that a model's step may use. A custom `train_step`, as a GAN's, may use any that the model has."""
    if keras_internals.has_stock_train_step(model) or not Stepper.any_exists():
        return [] if (compiled := getattr(model, "optimizer", None)) is None else [compiled]
    return keras_internals.optimizers_in(model)


def terms_for(optimizers: Sequence[keras.optimizers.Optimizer], rollbacks: Sequence[Engine | None]) -> Terms | None:
    """The terms for a step with these optimizers and `Fit.rollbacks`, or `None` if no batch is to be undone."""
    steppers = {optimizer: Stepper.all_in(optimizer) for optimizer in optimizers}
    engines = dict.fromkeys(stepper.engine for own in steppers.values() for stepper in own)
    guarded = tuple(engine for engine in engines if any(map(guards.may_skip, engine.guards)))
    is_scaled = any(own and isinstance(outer, keras.optimizers.LossScaleOptimizer) for outer, own in steppers.items())
    if not (guarded or is_scaled or rollbacks):
        return None
    named = tuple(filter(None, rollbacks))
    accumulates = any(e.micro_batches > 1 or e.settings["manual_accumulation"] for e in (*guarded, *named))
    return Terms(guarded, named, accumulates, bool(rollbacks))


def statistics_of(model: keras.Model) -> list[Variable]:
    """The variables that a forward pass may write. Frozen weights are not among them, and nor are random seeds."""
    found = []
    for layer in keras_internals.all_layers(model):
        own = [variable for variable in keras_internals.never_trained(layer) if not isinstance(variable, Remote)]
        if isinstance(layer, keras.layers.RNN):  # Keras does not list the states of a stateful one.
            own += keras.tree.flatten(layer.states or [])
        if floats := [v for v in own if keras.backend.is_float_dtype(v.dtype)]:
            found += floats + [v for v in own if keras.backend.is_int_dtype(v.dtype) and math.prod(v.shape) <= SMALL]
    return list({id(variable): variable for variable in found}.values())


def first_values(model: keras.Model) -> dict[int, Callable[[], Tensor]]:
    """The initial values of batch normalization's statistics, by `id`, for a model that its first batch has built."""
    norms = [layer for layer in keras_internals.all_layers(model) if isinstance(layer, keras.layers.BatchNormalization)]
    return {
        id(variable): functools.partial(getattr(norm, f"{name}_initializer"), variable.shape, variable.dtype)
        for norm in norms
        for name in ("moving_mean", "moving_variance")
        if (variable := getattr(norm, name)) is not None
    }


def _spoiled(before: Sequence[Tensor], after: Sequence[Tensor]) -> Iterator[Tensor]:
    """For each type of float, whether a finite number has become NaN or infinite. A mask may hold infinities."""
    by_type: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for old, new in zip(before, after, strict=True):
        if "float" in (dtype := backend.dtype_of(new)):
            by_type.setdefault(dtype, []).append((old, new))
    for pairs in by_type.values():
        was_finite, is_finite = (backend.functions["isfinite"](_joined(side)) for side in zip(*pairs, strict=True))
        yield backend.max(backend.cast(was_finite & ~is_finite, "int32")) > 0


def _joined(values: Sequence[Tensor]) -> Tensor:
    return backend.concatenate([x if len(x.shape) == 1 else backend.reshape(x, (-1,)) for x in values])


def _any(conditions: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, conditions) if conditions else backend.literal(False, "bool")
