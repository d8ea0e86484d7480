"""The arithmetic of a step: what each of its phases computes, traced through the stages."""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_optx.ir import expression as e
from keras_optx.ir import tracer
from keras_optx.ir.expression import Hyperparameter, Norm, Operand, Value, either, where
from keras_optx.ir.slots import WEIGHT, Holds, SlotSpec
from keras_optx.settings.table import Rate
from keras_optx.state.entry import Needs
from keras_optx.state.slots import ACCUMULATOR, GRAD_NORM, NON_FINITE, PENDING, TOUCHED, UPDATE_NORM, UPDATES
from keras_optx.step import contents, precision
from keras_optx.step.order import Obstacle, obstacle_of
from keras_optx.step.passes import MOST_REMEMBERED
from keras_optx.step.pipeline import Pipeline, Place
from keras_optx.step.rule import Hyperparameters, LeftOut, Slots, first_copy, returned, tracing, unless
from keras_optx.step.scalars import Fact, OfEachVariable
from keras_optx.step.tallies import non_finite_increments
from keras_optx.step.variant import Formula, Variant, Writes
from keras_optx.step.watch import Verdict, Watch

_LATER_STREAMS = 128  # For the random bits of a second pass, which must not repeat those of the first.


class Source(enum.Enum):
    """Where an update finds its gradient."""

    GIVEN = enum.auto()
    AVERAGED = enum.auto()  # Over micro-batches.
    SUMMED = enum.auto()  # By `accumulate`.


class Formulas:
    """Writes the phases of a step for one optimizer. `numbers` are the names of its numeric hyperparameters."""

    def __init__(self, pipeline: Pipeline, numbers: Sequence[str]) -> None:
        self._pipeline = pipeline
        self._numbers = numbers
        self._labels: dict[Variant, str] = {}
        self._needs: dict[Variant, Needs] = {}
        self._updates: dict[tuple[Variant, Source], Formula] = {}

    def needs(self, variant: Variant) -> Needs:
        if variant not in self._needs:
            self._needs[variant] = self._find_needs(variant)
        return self._needs[variant]

    def _find_needs(self, variant: Variant) -> Needs:
        manual = variant.option("manual_accumulation")
        formulas = [self.update(variant, Source.GIVEN)]
        if manual or variant.option("gradient_accumulation_steps"):
            formulas.append(clear(variant, manual))
        values = list(tracer.walk(value for formula in formulas for value in formula.results()))
        used = {value.argument for value in values if isinstance(value.argument, SlotSpec)} - {WEIGHT}
        used.update(
            *((f.writes | f.then_on_all_rows | f.increments | f.assignments).keys() - {WEIGHT} for f in formulas)
        )
        counters = frozenset(slot for slot in used if slot.per_variable)
        order = [*self._pipeline.slot_names(), ACCUMULATOR.name, TOUCHED.name]
        slots = sorted(used - counters, key=lambda slot: ((*order, slot.name).index(slot.name), slot.name))
        operations = {value.op for value in values}
        works_by_rows = "row_mean" in operations or any(slot.per_row for slot in slots)
        parts = tuple(part for slot in slots for part in slot.parts)
        return Needs(parts, counters, "function" not in operations, works_by_rows)

    def update(self, variant: Variant, source: Source) -> Formula:
        if (variant, source) not in self._updates:
            self._updates[variant, source] = self._trace_update(variant, source)
        return self._updates[variant, source]

    def obstacle_to_parts(self, variants: Iterable[Variant]) -> Obstacle | None:
        wide = (norm for variant in dict.fromkeys(variants) for norm in self.update(variant, Source.GIVEN).wide_norms)
        return next((obstacle_of(norm, self._pipeline) for norm in wide), None)

    def copy_weights(self, variant: Variant) -> Formula:
        """Fills the slots that start as the variable, where a lazy update would fill only some rows."""
        weight, slots = precision.full_weight(variant), self.needs(variant).slots
        return Formula({slot: first_copy(slot, weight, e.stored(UPDATES)) for slot in slots if slot.copies_weight})

    def _trace_update(self, variant: Variant, source: Source) -> Formula:
        label = self._labels.setdefault(variant, f"variant_{len(self._labels)}.")
        hyperparameters = _hyperparameters(variant, self._numbers)
        holds = self._contents(variant) if variant.option("slot_dtype") in ("bfloat16", "8bit") else {}
        update = _UpdateBuilder(self._pipeline, variant, hyperparameters, label, is_lazy(variant, source), holds)
        formula, raw = update.formula, _raw_gradient(variant, source)
        g = update.inspect(raw, idle=e.stored(PENDING) == 0 if source is Source.SUMMED else _absent(variant))
        if variant.overwritten:
            formula.writes, formula.is_measured = unless(update.still, {WEIGHT: raw}), False
        else:
            update.move(g)
        if precision.is_narrow(variant):
            formula.writes = precision.rounded(formula.writes, variant, update.still, 0)
            formula.then_on_all_rows = precision.rounded(
                formula.then_on_all_rows, variant, update.still, _LATER_STREAMS
            )
            formula.touched_rows_only |= variant.sparse and source is Source.GIVEN and self._leaves_other_rows(variant)
        return formula

    def _contents(self, variant: Variant) -> Mapping[str, Holds]:
        """What each slot holds. The answer is the same for all the variants that one variable may have."""
        plain = dataclasses.replace(_at_full_precision(variant), sparse=False, half_gradient=False, may_be_absent=False)
        return contents.of_slots(self.update(plain, Source.GIVEN))

    def _leaves_other_rows(self, variant: Variant) -> bool:
        """Whether rows without a gradient stay as they are. Roundings would hide it, so this asks at full precision."""
        full = self.update(_at_full_precision(variant), Source.GIVEN)
        norms = [norm for norm, _ in tracer.norms_by_depth(full.results())]
        return tracer.trace("float32", full.writes, norms).program.idle_without_gradient


def _at_full_precision(variant: Variant) -> Variant:
    return dataclasses.replace(variant.with_options(slot_dtype=None), dtype="float32", blocks_by_rows=False)


@functools.lru_cache(MOST_REMEMBERED)
def accumulate(variant: Variant, manual: bool) -> Formula:
    total, absent = e.stored(ACCUMULATOR), _absent(variant)
    writes: Writes = {
        ACCUMULATOR: e.maximum(total, e.gradient()) if variant.overwritten else total + _scaled_gradient()
    }
    if _marks_rows(variant):
        writes[TOUCHED] = 1.0
    return Formula(
        unless(absent, writes), {PENDING: 1 - absent} if manual else {}, touched_rows_only=not variant.overwritten
    )


def adopt_sum(variant: Variant) -> Formula:
    """Replaces a replica's own sum with that over all replicas, which it is given as the gradient."""
    formula = Formula({ACCUMULATOR: e.gradient()}, touched_rows_only=True)
    if variant.sparse and _marks_rows(variant):
        formula.writes[TOUCHED] = 1.0
    return formula


@functools.lru_cache(MOST_REMEMBERED)
def clear(variant: Variant, manual: bool) -> Formula:
    formula = Formula({ACCUMULATOR: 0.0}, touched_rows_only=_marks_rows(variant))
    if _marks_rows(variant):
        formula.writes[TOUCHED] = 0.0
    if manual:
        formula.increments[PENDING] = -e.stored(PENDING)
    return formula


def is_lazy(variant: Variant, source: Source) -> bool:
    return _marks_rows(variant) and (variant.sparse or source is not Source.GIVEN)


class _UpdateBuilder:
    """One variant's way through the stages."""

    def __init__(
        self,
        pipeline: Pipeline,
        variant: Variant,
        hyperparameters: Mapping[str, Any],
        label: str,
        is_lazy: bool,
        holds: Mapping[str, Holds],
    ) -> None:
        self._holds = holds
        self._pipeline = pipeline
        self._variant = variant
        self._hyperparameters = hyperparameters
        self._h = Hyperparameters(hyperparameters)
        self._label = label
        self._weight = precision.full_weight(variant)
        self._to_copy = None if is_lazy else self._weight
        self.formula = Formula(touched_rows_only=is_lazy)
        self._left_out = LeftOut()
        self._idle: Operand = 0.0
        self.still: Operand = 0.0  # The condition that the variable and its slots stay as they are.

    def inspect(self, raw: Value, idle: Operand) -> Value:
        """Runs the gradient stages. They are traced twice, since each has to know what the later ones will skip."""
        rehearsal = self._judge(raw, idle, Formula(), {})[1]
        g, verdict = self._judge(raw, idle, self.formula, rehearsal.non_finite_scopes)
        if verdict.is_reported:
            self.formula.reports = {
                "grad_norm": e.norm(raw, Norm("grad_norm", 2.0, "global")),
                "clipped": where(either(_absent(self._variant), verdict.fired), 0.0, verdict.clipped),
                "skipped": where(_absent(self._variant), 0.0, verdict.fired),
            }
        self.still = either(idle, verdict.skipped)
        self._left_out = verdict.skips
        self.formula.increments[UPDATES] = 1 - self.still
        self._idle, size = idle, e.norm(raw, Norm(GRAD_NORM.name, 2.0, "variable"))
        if self._h.track_variables or isinstance(verdict.fired, Value):
            is_first = e.stored(NON_FINITE[1]) == 0
            increments = non_finite_increments(1 - e.isfinite(size), e.scalar(Fact.STEP), is_first)
            self.formula.increments |= dict(zip(NON_FINITE, increments, strict=True))
        self._track(GRAD_NORM, size)
        return g

    def _track(self, slot: SlotSpec, norm: Value) -> None:
        if self._h.track_variables:
            self.formula.assignments |= unless(self._idle, {slot: norm})

    def _judge(
        self, raw: Value, idle: Operand, formula: Formula, foreseen: Mapping[SlotSpec, set[str]]
    ) -> tuple[Value, Verdict]:
        is_reported = bool(self._pipeline.guards) or self._h.track_grad_norm
        g, verdict = raw, Verdict(raw, self._to_copy, idle, is_reported)
        for place in self._pipeline.gradient_stages:
            watch = Watch(verdict, place.counter, self._as_stored(place.slots), foreseen)
            # Their norms are labelled alike for all variants, and so are pooled.
            with tracing(f"The guard {type(place.stage).__name__}", place.name, left_out=watch.left_out):
                result = place.stage.check(g, self._weight, watch.state, self._seen_by(place), watch)
                g = returned(result, "the gradient")
            watch.finish(formula)
        return g, verdict

    def move(self, g: Value) -> None:
        """Runs the update stages, with the rule in their midst."""
        formula, writes, w = self.formula, self.formula.writes, self._weight
        g = self._through("before_rule", writes, g, w)
        seen = self._through("weight_for_rule", writes, w)
        bound, rehearsed = self._pipeline.owners[0].largest_gradient, dict(writes)
        if bound is not None and contents.is_squared(g, [self._rule(g, seen, rehearsed), *rehearsed.values()]):
            # What is not finite stays so, and shows in the weights as it does with Keras's optimizers.
            g = e.limit(g, bound**8 if self._variant.dtype == "float64" else bound) + (g - g)
        step = self._rule(g, seen, writes)
        step = self._through("after_rule", writes, step, g, w)
        writes |= unless(self.still, {WEIGHT: w - step})
        stepped = writes[WEIGHT]
        if formula.touched_rows_only:
            # The other slots are in memory by then.
            formula.then_on_all_rows = {slot: value for slot, value in writes.items() if slot.per_variable}
            self._through("after_update", formula.then_on_all_rows, w)
        else:
            self._through("after_update", writes, e.as_value(writes[WEIGHT]))
        # From the step, it shows that a row without a gradient adds nothing. A difference of weights would hide that.
        change = step if writes[WEIGHT] is stepped else w - writes[WEIGHT]
        self._track(UPDATE_NORM, e.norm(where(self.still, 0.0, change), Norm(UPDATE_NORM.name, 2.0, "variable")))
        for own in (writes, formula.then_on_all_rows):
            formula.assignments |= {slot: own.pop(slot) for slot in list(own) if slot.per_variable}

    def _rule(self, g: Value, w: Value, writes: Writes) -> Value:
        what = f"The rule of {type(self._pipeline.owners[0]).__name__}"
        with tracing(what, "rule", self._label, left_out=self._left_out):
            step = self._pipeline.rule(g, w, self._state(self._pipeline.rule_slots, writes), self._h)
            return returned(step, "the step, which is subtracted from the variable")

    def _through(self, method: str, writes: Writes, value: Value, *others: Value) -> Value:
        """Hands `value` from stage to stage."""
        after_write = writes is self.formula.then_on_all_rows
        for place in self._pipeline.update_stages:
            what, h = f"`{method}` of {type(place.stage).__name__}", self._seen_by(place)
            with tracing(what, f"{place.name}.{method}", self._label, after_write, left_out=self._left_out):
                result = getattr(place.stage, method)(value, *others, self._state(place.slots, writes), h)
                given, value = value, returned(result, "its first argument, changed or not")
            if method == "after_update" and value is not given:
                writes |= unless(self.still, {WEIGHT: value})
        return value

    def _state(self, slots: Mapping[str, SlotSpec], writes: Writes) -> Slots:
        return Slots(self._as_stored(slots), writes, self.still, e.stored(UPDATES), self._to_copy)

    def _as_stored(self, slots: Mapping[str, SlotSpec]) -> dict[str, SlotSpec]:
        dtype, by_rows = self._variant.option("slot_dtype"), self._variant.blocks_by_rows
        return {name: s.stored_as(dtype, self._holds.get(s.name, Holds.SUM), by_rows) for name, s in slots.items()}

    def _seen_by(self, place: Place[Any]) -> Hyperparameters:
        if place.arguments is None:
            return self._h
        names = {name: name for name in ("learning_rate", "t", "size")} | place.setting_names()
        return Hyperparameters({**place.arguments.options, **{k: self._hyperparameters[v] for k, v in names.items()}})


def _hyperparameters(variant: Variant, numbers: Sequence[str]) -> dict[str, Any]:
    variable, given = e.scalar(Fact.RATE_VARIABLE), e.scalar("learning_rate")
    assigned = e.scalar(Rate.FOLLOWS_VARIABLE) * (1 - (variable == e.scalar(Rate.ROUNDED)))
    return {
        **{name: None if name in variant.structure.off else Hyperparameter(name) for name in numbers},
        **{name: e.scalar(x) if isinstance(x, OfEachVariable) else x for name, x in variant.structure.options},
        "learning_rate": where(assigned, variable, given) * e.scalar("lr_multiplier"),
        "t": e.stored(UPDATES) + 1,
        "size": e.scalar(Fact.SIZE),
        "decays": variant.decays,
    }


def _raw_gradient(variant: Variant, source: Source) -> Value:
    if source is Source.GIVEN:
        return e.gradient() if variant.overwritten else _scaled_gradient()
    is_mean = source is Source.AVERAGED and not variant.overwritten
    return e.stored(ACCUMULATOR) / e.scalar(Fact.MICRO_BATCHES) if is_mean else e.stored(ACCUMULATOR)


def _scaled_gradient() -> Value:
    return e.gradient() * (e.scalar("gradient_scale") * e.scalar(Fact.UNSCALE))


def _absent(variant: Variant) -> Operand:
    return e.scalar(Fact.ABSENT) if variant.may_be_absent else 0.0


def _marks_rows(variant: Variant) -> bool:
    return variant.option("lazy") and not variant.overwritten
