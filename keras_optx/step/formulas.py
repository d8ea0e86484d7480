"""The arithmetic of a step, from scaling the gradient to the weight average, written once."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from keras_optx.guards import Guard
from keras_optx.ir import expression as e
from keras_optx.ir import tracer
from keras_optx.ir.expression import WEIGHT, Column, Hyperparameter, Norm, Operand, Value, either, where
from keras_optx.state import names
from keras_optx.state.names import ACCUMULATOR, AVERAGE, PENDING, TOUCHED, UPDATES, count
from keras_optx.step import precision
from keras_optx.step.recipe import Formula, Recipe
from keras_optx.step.rule import Hyperparameters, Rule, Slots, unless

_LATER_STREAMS = 128  # For the random bits of a second pass, which must not repeat those of the first.


class Needs(NamedTuple):
    """What a variable's steps use."""

    slots: list[Column]  # In the order in which they are listed.
    counters: set[str]
    is_elementwise: bool


class _Inspection:
    """The state of the clips and guards while they are traced. Implements `guards.Watch`."""

    def __init__(self, raw_gradient: Value, idle: Operand, recipe: Recipe) -> None:
        self.raw_gradient = raw_gradient
        self.formula = Formula()
        self.clipped: Operand = 0.0
        self.fired: Operand = 0.0
        self.skipped: Operand = 0.0
        self._idle = idle
        self._recipe = recipe
        self.begin("clip")

    def begin(self, name: str) -> None:
        self._name, self._norm_count = name, 0
        self._slot = precision.as_held(Column(f"{name}_average"), self._recipe)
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
        held = either(self._idle, unless)
        self.formula.writes[self._slot] = where(held, self.average, average)
        self.formula.increments[self._name] = 1 - held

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

    def __init__(self, rule: Rule, numbers: Sequence[str], guards: Sequence[Guard]) -> None:
        self._rule = rule
        self._numbers = numbers
        self._guards = guards
        self._labels: dict[Recipe, str] = {}

    def needs(self, recipe: Recipe) -> Needs:
        manual = recipe.option("manual_accumulation")
        formulas = [self.update(recipe, "given")]
        if manual or recipe.option("gradient_accumulation_steps"):
            formulas.append(self.clear(recipe, manual))
        values = list(tracer.walk(value for formula in formulas for value in formula.results()))
        columns = {value.argument for value in values if value.op == "column"}
        columns.update(*(formula.writes | formula.then_on_all_rows for formula in formulas))
        scalars = [value.argument for value in values if value.op == "scalar"]
        counters = {name.removeprefix(names.COUNT_PREFIX) for name in scalars if name.startswith(names.COUNT_PREFIX)}
        counters.update(*(formula.increments | formula.assignments for formula in formulas))
        order = [column.name for column in (*self._rule.slots, AVERAGE, ACCUMULATOR, TOUCHED)]
        slots = sorted(columns - {WEIGHT}, key=lambda column: ((*order, column.name).index(column.name), column.name))
        return Needs(slots, counters, all(value.op != "function" for value in values))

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
        h = Hyperparameters(recipe, self._numbers)
        idle = count(PENDING) == 0 if source == "summed" else 0.0
        if source == "given":
            raw = e.gradient() if recipe.overwritten else _scaled_gradient()
        else:
            is_mean = source == "averaged" and not recipe.overwritten
            raw = e.column(ACCUMULATOR) / e.scalar(names.MICRO_BATCHES) if is_mean else e.column(ACCUMULATOR)

        inspection = _Inspection(raw, idle, recipe)
        g = self._inspect(raw, h, inspection)
        held = either(idle, inspection.skipped)
        formula = inspection.formula
        formula.increments[UPDATES] = 1 - held
        if recipe.overwritten:
            formula.writes, formula.is_measured = unless(held, {WEIGHT: raw}), False
        else:
            formula.touched_rows_only = h.lazy and (recipe.sparse or source != "given")
            self._move(g, h, held, formula, recipe)
        if precision.is_narrow(recipe):
            formula.writes = precision.stored(formula.writes, recipe, held, 0)
            formula.then_on_all_rows = precision.stored(formula.then_on_all_rows, recipe, held, _LATER_STREAMS)
            formula.touched_rows_only |= recipe.sparse and source == "given" and self._leaves_other_rows(recipe)
        return formula

    def _leaves_other_rows(self, recipe: Recipe) -> bool:
        """Whether rows without a gradient stay as they are. Roundings would hide it, so this asks at full precision."""
        full = self.update(dataclasses.replace(recipe.with_options(slot_dtype=None), dtype="float32"), "given")
        norms = [norm for norm, _ in tracer.norms_by_depth(full.results())]
        return tracer.trace("float32", full.writes, norms).program.idle_without_gradient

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
            inspection.begin(names.guard_name(index))
            g = guard.act(g, inspection)
        if is_tracked:
            inspection.formula.reports = {
                "grad_norm": e.norm(raw, Norm("grad_norm", 2.0, "global")),
                "clipped": where(inspection.fired, 0.0, inspection.clipped),
                "skipped": inspection.fired,
            }
        return g

    def _move(self, g: Value, h: Hyperparameters, held: Operand, formula: Formula, recipe: Recipe) -> None:
        slots = [precision.as_held(slot, recipe) for slot in self._rule.slots]
        w, state = precision.full_weight(recipe), Slots(slots, held)
        label = self._labels.setdefault(recipe, f"rule_{len(self._labels)}")
        if h.l2 is not None:
            g = g + h.l2 * w
        if h.weight_decay is None or h.weight_decay_mode == "rule":
            step = self._rule.trace("update", label, g, w, state, h)
        else:
            decay = w * (h.weight_decay * h.learning_rate if h.weight_decay_mode == "scaled" else h.weight_decay)
            step = decay + self._rule.trace("update", label, g, w - decay, state, h)
        writes = state._writes | unless(held, {WEIGHT: w - h.update_scale * step})
        if formula.touched_rows_only:
            formula.then_on_all_rows = self._finish(w, Slots(slots, held), h, held, label)
        else:
            writes |= self._finish(e.as_value(writes[WEIGHT]), state, h, held, label)
        formula.writes |= writes
        for own in (formula.writes, formula.then_on_all_rows):
            formula.assignments |= {names.SLOT_PREFIX + c.name: own.pop(c) for c in list(own) if c.per_variable}

    def _finish(self, w: Value, state: Slots, h: Hyperparameters, held: Operand, label: str) -> dict[Column, Operand]:
        """What follows the update on every row, lazy or not."""
        final = self._rule.trace("after_update", label, w, state, h)
        writes: dict[Column, Operand] = {} if final is w else {WEIGHT: final}
        return state._writes | unless(held, writes | (_average(final, h) if h.use_ema else {}))


def _scaled_gradient() -> Value:
    return e.gradient() * (e.scalar("gradient_scale") * e.scalar(names.UNSCALE))


def _marks_rows(recipe: Recipe) -> bool:
    return recipe.option("lazy") and not recipe.overwritten


def _average(w: Value, h: Hyperparameters) -> dict[Column, Operand]:
    average = where(h.t == 1, w, h.ema_momentum * e.column(AVERAGE) + (1 - h.ema_momentum) * w)
    if h.ema_overwrite_frequency is None:
        return {AVERAGE: average}
    return {AVERAGE: average, WEIGHT: where(e.scalar(f"{names.PERIOD_PREFIX}{h.ema_overwrite_frequency}"), average, w)}
