"""The arithmetic of a step, from scaling the gradient to the weight average, written once."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_optx import expression as e
from keras_optx import tracer
from keras_optx.expression import WEIGHT, Column, Hyperparameter, Norm, Operand, Value, either, where
from keras_optx.guards import Guard
from keras_optx.settings import FOLLOWS_RATE_VARIABLE, ROUNDED_RATE, Structure

AVERAGE = Column("average")
ACCUMULATOR = Column("gradient_accumulator", per_replica=True)
TOUCHED = Column("touched_rows", per_row=True, per_replica=True)

# Counters, which hold one integer for each variable.
UPDATES = "updates"
PENDING = "pending"  # Gradients given to `accumulate` since the last `step`.

# Scalars that are not in the table of hyperparameters.
COUNT_PREFIX = "count:"
PERIOD_PREFIX = "every:"  # 1 on every n-th update.
RATE_VARIABLE = "learning_rate.variable"
UNSCALE = "unscale"
MICRO_BATCHES = "micro_batches"

CLIPS = frozenset({"clipnorm", "global_clipnorm", "clipvalue"})


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides a variable's formulas. Variables with equal recipes run in one call."""

    structure: Structure
    dtype: str
    sparse: bool
    overwritten: bool  # Keras's `overwrite_with_gradient`.

    def option(self, name: str) -> Any:
        return dict(self.structure.options)[name]


@dataclasses.dataclass
class Formula:
    """What one phase of a step does to a variable."""

    writes: dict[Column, Operand] = dataclasses.field(default_factory=dict)
    increments: dict[str, Operand] = dataclasses.field(default_factory=dict)  # By counter.
    reports: dict[str, Operand] = dataclasses.field(default_factory=dict)
    touched_rows_only: bool = False
    then_on_all_rows: dict[Column, Operand] = dataclasses.field(default_factory=dict)
    is_measured: bool = True  # Whether the variable counts towards norms.


class Hyperparameters:
    """What a rule sees as `h`: numbers as traced values, options as themselves, and unused terms as `None`.

    `h.learning_rate` is the effective rate, and `h.t` counts the variable's updates, this one included.
    """

    def __init__(self, structure: Structure, numbers: Sequence[str]) -> None:
        vars(self).update({name: None if name in structure.off else Hyperparameter(name) for name in numbers})
        vars(self).update(structure.options)
        variable, given = e.scalar(RATE_VARIABLE), e.scalar("learning_rate")
        assigned = e.scalar(FOLLOWS_RATE_VARIABLE) * (1 - (variable == e.scalar(ROUNDED_RATE)))
        self.learning_rate = where(assigned, variable, given) * e.scalar("lr_multiplier")
        self.t = count(UPDATES) + 1

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The optimizer declares no hyperparameter `{name}`.")


class Slots:
    """What a rule sees as `state`: its slots as attributes. Only those that it uses are allocated."""

    _declared: dict[str, Column]
    _writes: dict[Column, Operand]
    _held: Operand

    def __init__(self, declared: Sequence[Column], held: Operand) -> None:
        vars(self).update(_declared={slot.name: slot for slot in declared}, _writes={}, _held=held)

    def _column(self, name: str) -> Column:
        if name not in self._declared:
            raise AttributeError(f"The optimizer declares no slot `{name}`. It has: {list(self._declared)}")
        return self._declared[name]

    def __getattr__(self, name: str) -> Value:
        column = self._column(name)
        return e.as_value(self._writes.get(column, e.column(column)))

    def __setattr__(self, name: str, value: Operand) -> None:
        # Held back here and not at the end: the rule then reads what is stored, and XLA updates in place.
        self._writes.update(_unless(self._held, {self._column(name): value}))


Rule = Callable[[Value, Value, Slots, Hyperparameters], Value]


def count(counter: str) -> Value:
    return e.scalar(COUNT_PREFIX + counter)


def guard_name(index: int) -> str:
    return f"guard_{index}"


class _Inspection:
    """The state of the clips and guards while they are traced. Implements `guards.Watch`."""

    def __init__(self, raw_gradient: Value, idle: Operand) -> None:
        self.raw_gradient = raw_gradient
        self.formula = Formula()
        self.clipped: Operand = 0.0
        self.fired: Operand = 0.0
        self.skipped: Operand = 0.0
        self._idle = idle
        self.begin("clip")

    def begin(self, name: str) -> None:
        self._name, self._norm_count = name, 0
        self._slot = Column(f"{name}_average")
        self.average, self.count = e.column(self._slot), count(name)

    def number(self, name: str) -> Value:
        return Hyperparameter(f"{self._name}.{name}")

    def norm(self, x: Value, order: float, scope: str) -> Value:
        self._norm_count += 1
        return e.norm(x, Norm(f"{self._name}.norm_{self._norm_count}", order, scope))

    def non_finite(self, x: Value, scope: str) -> Value:
        stage = "raw" if x is self.raw_gradient else self._name
        # `x - x` is 0 where `x` is finite, and NaN elsewhere.
        return 1 - e.isfinite(e.norm(x - x, Norm(f"{stage}.non_finite.{scope}", math.inf, scope)))

    def keep(self, average: Value, unless: Value) -> None:
        unless = either(self._idle, unless)
        self.formula.writes[self._slot] = where(unless, self.average, average)
        self.formula.increments[self._name] = 1 - unless

    def note_clip(self, condition: Value) -> None:
        self.clipped = either(self.clipped, condition)

    def skip(self, g: Value, condition: Value, mode: str) -> Value:
        self.fired = either(self.fired, condition)
        if mode == "gradient":
            return where(condition, 0.0, g)
        self.skipped = either(self.skipped, condition)
        return g


class Formulas:
    """Writes the phases of a step for one optimizer."""

    def __init__(self, rule: Rule, slots: Sequence[Column], numbers: Sequence[str], guards: Sequence[Guard]) -> None:
        self._rule = rule
        self._slots = slots
        self._numbers = numbers
        self._guards = guards

    def state_of(self, recipe: Recipe) -> tuple[list[Column], set[str]]:
        """The slots, in the order in which they are listed, and the counters that a variable's steps use."""
        manual = recipe.option("manual_accumulation")
        formulas = [self.update(recipe, "given")]
        if manual or recipe.option("gradient_accumulation_steps"):
            formulas.append(self.clear(recipe, manual))
        writes = {k: v for formula in formulas for k, v in (formula.writes | formula.then_on_all_rows).items()}
        read = {value.argument for value in tracer.walk(writes.values()) if value.op == "column"}
        order = [*self._slots, AVERAGE, ACCUMULATOR, TOUCHED]
        slots = sorted((writes.keys() | read) - {WEIGHT}, key=lambda c: ((*order, c).index(c), c.name))
        return slots, {counter for formula in formulas for counter in formula.increments}

    def accumulate(self, recipe: Recipe, manual: bool) -> Formula:
        total = e.column(ACCUMULATOR)
        if recipe.overwritten:
            formula = Formula({ACCUMULATOR: e.maximum(total, e.gradient())})
        else:
            formula = Formula({ACCUMULATOR: total + _scaled_gradient()}, touched_rows_only=True)
        if _marks_rows(recipe):
            formula.writes[TOUCHED] = 1.0
        if manual:
            formula.increments[PENDING] = 1.0
        return formula

    def adopt_sum(self, recipe: Recipe) -> Formula:
        """Replaces a replica's own sum with that over all replicas, which it is given as the gradient."""
        formula = Formula({ACCUMULATOR: e.gradient()}, touched_rows_only=True)
        if recipe.sparse and _marks_rows(recipe):
            formula.writes[TOUCHED] = 1.0
        return formula

    def clear(self, recipe: Recipe, manual: bool) -> Formula:
        formula = Formula({ACCUMULATOR: 0.0}, touched_rows_only=_marks_rows(recipe))
        if _marks_rows(recipe):
            formula.writes[TOUCHED] = 0.0
        if manual:
            formula.increments[PENDING] = -count(PENDING)
        return formula

    def update(self, recipe: Recipe, source: str) -> Formula:
        """`source` is where the gradient is: `"given"`, `"averaged"` over micro-batches, or `"summed"` by hand."""
        h = Hyperparameters(recipe.structure, self._numbers)
        idle = count(PENDING) == 0 if source == "summed" else 0.0
        if source == "given":
            raw = e.gradient() if recipe.overwritten else _scaled_gradient()
        else:
            is_mean = source == "averaged" and not recipe.overwritten
            raw = e.column(ACCUMULATOR) / e.scalar(MICRO_BATCHES) if is_mean else e.column(ACCUMULATOR)

        inspection = _Inspection(raw, idle)
        g = self._inspect(raw, h, inspection)
        held = either(idle, inspection.skipped)
        formula = inspection.formula
        formula.increments[UPDATES] = 1 - held
        if recipe.overwritten:
            formula.writes, formula.is_measured = _unless(held, {WEIGHT: raw}), False
        else:
            formula.touched_rows_only = h.lazy and (recipe.sparse or source != "given")
            self._move(g, h, held, formula)
        return formula

    def _inspect(self, raw: Value, h: Hyperparameters, inspection: _Inspection) -> Value:
        g = raw
        for name, scope in (("clipnorm", "variable"), ("global_clipnorm", "global")):
            if (bound := getattr(h, name)) is not None:
                size = inspection.norm(g, 2.0, scope)
                inspection.note_clip(size > bound)
                g = g * where(size <= bound, 1.0, bound / size)
        is_tracked = bool(self._guards) or h.track_grad_norm or g is not raw
        if h.clipvalue is not None:
            if is_tracked:
                inspection.note_clip(inspection.norm(g, math.inf, "variable") > h.clipvalue)
            g = e.limit(g, h.clipvalue)
        for index, guard in enumerate(self._guards):
            inspection.begin(guard_name(index))
            g = guard.act(g, inspection)
        if is_tracked:
            inspection.formula.reports = {
                "grad_norm": e.norm(raw, Norm("grad_norm", 2.0, "global")),
                "clipped": where(inspection.fired, 0.0, inspection.clipped),
                "skipped": inspection.fired,
            }
        return g

    def _move(self, g: Value, h: Hyperparameters, held: Operand, formula: Formula) -> None:
        w, state = e.column(WEIGHT), Slots(self._slots, held)
        if h.l2 is not None:
            g = g + h.l2 * w
        if h.weight_decay is None:
            step = self._rule(g, w, state, h)
        else:
            decay = w * (h.weight_decay * h.learning_rate if h.weight_decay_mode == "scaled" else h.weight_decay)
            step = decay + self._rule(g, w - decay, state, h)
        writes = state._writes | _unless(held, {WEIGHT: w - h.update_scale * step})
        if h.use_ema and formula.touched_rows_only:
            formula.then_on_all_rows = _unless(held, _average(w, h))
        elif h.use_ema:
            writes |= _unless(held, _average(e.as_value(writes[WEIGHT]), h))
        formula.writes |= writes


def _scaled_gradient() -> Value:
    return e.gradient() * (e.scalar("gradient_scale") * e.scalar(UNSCALE))


def _marks_rows(recipe: Recipe) -> bool:
    return recipe.option("lazy") and not recipe.overwritten


def _average(w: Value, h: Hyperparameters) -> dict[Column, Operand]:
    average = where(h.t == 1, w, h.ema_momentum * e.column(AVERAGE) + (1 - h.ema_momentum) * w)
    if h.ema_overwrite_frequency is None:
        return {AVERAGE: average}
    return {AVERAGE: average, WEIGHT: where(e.scalar(f"{PERIOD_PREFIX}{h.ema_overwrite_frequency}"), average, w)}


def _unless(held: Operand, writes: Mapping[Column, Operand]) -> dict[Column, Operand]:
    return {column: where(held, e.column(column), value) for column, value in writes.items()}
