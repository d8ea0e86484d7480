"""A whole step for one list of variables, planned once and run many times."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_optx.interface import Copies, Tensor, Variable, backend
from keras_optx.lowering import Lowering, Target
from keras_optx.state.entry import Entry
from keras_optx.state.slots import ACCUMULATOR, TOUCHED, UPDATES
from keras_optx.step.formulas import Formulas, Source, accumulate, adopt_sum, clear, is_lazy
from keras_optx.step.order import Obstacle, Order, of_situation
from keras_optx.step.passes import Work
from keras_optx.step.phase import Phase
from keras_optx.step.scalars import Sources, StepInputs
from keras_optx.step.tallies import Update, note_update
from keras_optx.step.variant import Formula, Variant


class Action(enum.Enum):
    APPLY = enum.auto()
    ACCUMULATE = enum.auto()
    STEP = enum.auto()
    ZERO_GRAD = enum.auto()


class Member(NamedTuple):
    entry: Entry
    variant: Variant


class Plan:
    """`members` take part in the step. `absent` have no gradient, and matter only to accumulation.

    `variables` are all that it may touch. A plan that `is_part` of a step leaves it to its caller to count the step.
    """

    def __init__(
        self,
        action: Action,
        members: Sequence[Member],
        absent: Sequence[Member],
        formulas: Formulas,
        sources: Sources,
        lowering: Lowering,
        variables: Sequence[Variable],
        is_part: bool = False,
    ) -> None:
        def phase(
            members: Sequence[Member], formula_of: Callable[[Variant], Formula], given: bool = False
        ) -> Phase | None:
            return Phase(_batches(members, formula_of, given), lowering, sources) if members else None

        self._sources = sources
        self.lowering = lowering
        self._targets = [_target(entry) for entry, _ in members]
        self._is_part = is_part
        self._ticks = action in (Action.APPLY, Action.STEP)
        self._is_periodic = action is Action.APPLY and sources.micro_batches > 1
        manual = action is not Action.APPLY
        self._accumulate = self._copy_weights = self._update = self._clear = None
        if self._is_periodic or action is Action.ACCUMULATE:
            self._accumulate = phase(members, lambda variant: accumulate(variant, manual), given=True)
        if self._ticks:
            source = Source.SUMMED if manual else Source.AVERAGED if self._is_periodic else Source.GIVEN
            self._update = phase(members, lambda variant: formulas.update(variant, source), source is Source.GIVEN)
            lazy = [m for m in members if any(s.copies_weight for s in m.entry.slots) and is_lazy(m.variant, source)]
            self._copy_weights = phase(lazy, formulas.copy_weights)
        if self._is_periodic or action in (Action.STEP, Action.ZERO_GRAD):
            self._clear = phase([*members, *absent], lambda variant: clear(variant, manual))

        # Each replica accumulates alone, and they add up their sums when the update is due.
        sums_apart = self._is_periodic or action is Action.STEP
        self._apart = [
            Member(entry, dataclasses.replace(variant, sparse=entry.has_been_sparse))
            for entry, variant in (members if sums_apart and backend.placement.replica_count() > 1 else ())
            if entry.accumulates_apart
        ]
        self._adopt_sums = phase(self._apart, adopt_sum, given=True)
        self._variables = variables
        self._first = [*members, *absent][0].entry
        self.members = members
        self.order = Order(_obstacle(members, formulas, sources, action))
        self.updates = self._update is not None
        self.moved = [entry for entry, variant in members if self._update and not variant.overwritten]
        self.complex = [entry for entry, _ in members if self._update and entry.is_complex]
        self.may_hold_back = self._is_periodic or bool(self._update and self._update.may_hold_back)
        self._compiled = lowering.compile(self._step, self._variables)

    def admit(self, gradients: list[Any], inputs: StepInputs) -> list[Any] | None:
        """What `run` may be given in place of these gradients, or `None` if its lowering cannot take the step."""
        return self.lowering.admit(gradients, self._targets[: len(gradients)], inputs.flat(), self._variables)

    def run(self, gradients: list[Any], inputs: StepInputs) -> None:
        self._compiled(gradients, inputs.flat())

    def run_part(self, gradients: list[Any], inputs: StepInputs) -> list[Update]:
        """Runs one part of a step, and returns its update if one was due."""
        updates: list[Update] = []
        self._move(gradients, inputs, updates.append)
        return updates

    def _step(self, gradients: list[Any], flat: list[Tensor]) -> None:
        self._move(gradients, self._sources.inputs_of(flat), self._note)

    def _move(self, gradients: list[Any], inputs: StepInputs, note: Callable[[Update], None]) -> None:
        iterations = self._sources.iterations
        with self.lowering.checked(gradients, self._targets[: len(gradients)]) as gradients:
            if self._accumulate:
                self._accumulate.run(gradients, inputs, self.order)
            is_due = True
            if self._is_periodic:
                is_due = (backend.read(iterations) + 1) % self._sources.micro_batches == 0
                backend.tracing.when(is_due, lambda: self._run_update([], inputs, note), self._variables)
            else:
                self._run_update(gradients, inputs, note)
            if clearing := self._clear:
                # Always true. XLA clears in place only if it can see that the update has finished reading.
                has_updated = self._sources.store.counts(UPDATES, [self._first]).read()[0] >= 0
                backend.tracing.when(has_updated & is_due, lambda: clearing.run([], inputs), self._variables)
            if self._ticks and not self._is_part:
                backend.add(iterations, 1)

    def _run_update(self, gradients: list[Any], inputs: StepInputs, note: Callable[[Update], None]) -> None:
        if not self._update:
            return
        if self._adopt_sums:
            variables = [entry.weight for entry, _ in self._apart]
            totals = backend.placement.summed([_own_sums(*member) for member in self._apart], variables)
            with self.lowering.checked(totals, [_target(entry) for entry, _ in self._apart]) as totals:
                self._adopt_sums.run(totals, inputs)
        if copying := self._copy_weights:
            backend.tracing.when(copying.has_newcomers(), lambda: copying.run([], inputs), self._variables)
        reports, scalars = self._update.run(gradients, inputs, self.order)
        note(Update(reports, scalars.optimizer_rate(), self._update.may_skip))

    def _note(self, update: Update) -> None:
        note_update(self._sources.store, update, is_scaled=self._sources.unscale is None)


def _obstacle(members: Sequence[Member], formulas: Formulas, sources: Sources, action: Action) -> Obstacle | None:
    obstacle = of_situation(is_scaled=sources.unscale is None)
    only_adds_up = action is not Action.APPLY or sources.micro_batches > 1
    return obstacle if obstacle or only_adds_up else formulas.obstacle_to_parts(variant for _, variant in members)


def _target(entry: Entry) -> Target:
    return Target(entry.name, entry.shape, entry.weight)


def _own_sums(entry: Entry, variant: Variant) -> Copies:
    """What each replica has accumulated. Of a table, only the rows that were used are to travel."""
    totals = backend.placement.copies(entry.slots[ACCUMULATOR])
    marks = backend.placement.copies(entry.slots[TOUCHED]) if TOUCHED in entry.needs.slots else [None] * len(totals)
    sums = []
    for total, marked in zip(totals, marks, strict=True):
        with backend.placement.at(backend.placement.site(total)):
            sums.append(backend.placement.used_rows(total, marked) if variant.sparse else backend.read(total))
    return Copies(sums)


def _batches(
    members: Sequence[Member], formula_of: Callable[[Variant], Formula], given: bool
) -> dict[Work, dict[int, Entry]]:
    batches: dict[Variant, dict[int, Entry]] = {}
    for position, (entry, variant) in enumerate(members):
        batches.setdefault(variant, {})[position] = entry
    return {Work(variant, formula_of(variant), given): batch for variant, batch in batches.items()}
