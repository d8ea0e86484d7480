"""Turns formulas into passes over memory: first those that only measure, then the one that writes."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_optx.backends import Tensor, backend
from keras_optx.ir import expression, tracer
from keras_optx.ir.expression import Norm, Operand, Value
from keras_optx.ir.slots import SlotSpec
from keras_optx.lowering import Job, Lowering, Runner, Visit, evaluate_uniform
from keras_optx.state.slots import TOUCHED, UPDATES
from keras_optx.state.store import Entry
from keras_optx.step.scalars import Lineup, Scalars, Sources
from keras_optx.step.variant import Formula, Variant


@dataclasses.dataclass(frozen=True, eq=False)
class Batch:
    """Variables that share a formula."""

    variant: Variant
    formula: Formula
    entries: Sequence[Entry]
    positions: Sequence[int]  # Of their gradients, in the caller's list.
    is_given_gradients: bool


class _Call(NamedTuple):
    batch: Batch
    traced: tracer.Traced
    run: Runner


class _Pass(NamedTuple):
    calls: Sequence[_Call]
    norms: Sequence[Norm]


class Phase:
    """Runs one formula for each of many variables: an update, say, or an accumulation."""

    def __init__(self, batches: Sequence[Batch], lowering: Lowering, sources: Sources) -> None:
        self._batches = batches
        self._lowering = lowering
        self._sources = sources
        self._lineup = Lineup([entry for batch in batches for entry in batch.entries], sources.store)
        ends = itertools.accumulate(len(batch.entries) for batch in batches)
        self._spans = {batch: slice(end - len(batch.entries), end) for batch, end in zip(batches, ends, strict=True)}
        # Counts and reports come from pooled norms, so they are the same formulas in every batch.
        shared = batches[0].formula
        self._constant_increments = {k: int(v) for k, v in shared.increments.items() if not isinstance(v, Value)}
        outputs = {spec: value for spec, value in shared.increments.items() if isinstance(value, Value)}
        self._counted = list(outputs)
        self.may_hold_back = UPDATES in outputs
        self._outputs = tracer.trace("float64", outputs={**outputs, **shared.reports})
        self._reported = list(shared.reports)
        self._assignments = {
            batch: (tracer.trace("float64", outputs=batch.formula.assignments), Lineup(batch.entries, sources.store))
            for batch in batches
            if batch.formula.assignments
        }
        self._passes = [*self._plan(after_write=False), *self._plan(after_write=True)]

    def run(self, gradients: Sequence[Any], scheduled: Sequence[Tensor]) -> tuple[dict[str, Tensor], Scalars]:
        """Returns the formula's reports, and the scalars that it ran with."""
        scalars = Scalars(self._sources, scheduled, self._lineup)
        for calls, norms in self._passes:
            self._run_pass(calls, norms, gradients, scalars)
        outputs = _evaluate(self._outputs, scalars)
        self._assign(scalars)
        for spec, increment in (self._constant_increments | {spec: outputs[spec] for spec in self._counted}).items():
            self._lineup.counts(spec).add(increment)
        return {name: outputs[name] for name in self._reported}, scalars

    def _assign(self, scalars: Scalars) -> None:
        """Writes the slots that hold one number for each variable, once all their new values are known."""
        values = {batch: _evaluate(traced, scalars) for batch, (traced, _) in self._assignments.items()}
        for batch, (_, lineup) in self._assignments.items():
            for spec, value in values[batch].items():
                for_all = backend.broadcast(value, (len(self._lineup.groups),))
                lineup.counts(spec).write(for_all[self._spans[batch]])

    def _run_pass(
        self, calls: Sequence[_Call], norms: Sequence[Norm], gradients: Sequence[Any], scalars: Scalars
    ) -> None:
        measured: dict[tuple[Batch, Norm], Tensor] = {}
        for batch, traced, run in calls:
            own = [gradients[i] for i in batch.positions] if gradients else []
            results = run(own, [scalars[key] for key in traced.scalars])
            measured |= {(batch, norm): results[index] for norm, index in traced.norms.items()}
        for norm in norms:
            parts = [
                measured[batch, norm]
                if (batch, norm) in measured
                else backend.literal([0] * len(batch.entries), backend.scalar_dtype)
                for batch in self._batches
            ]
            scalars.add_norm(norm, backend.concatenate(parts))

    def _plan(self, after_write: bool) -> Iterator[_Pass]:
        """The passes up to the one that writes; or those that then go over all rows of a lazy table."""

        def norms_of(values: Sequence[Operand]) -> list[tuple[Value, int]]:
            return [found for found in tracer.norms_by_depth(values) if found[0].argument.after_write == after_write]

        writes = {b: b.formula.then_on_all_rows if after_write else b.formula.writes for b in self._batches}
        wanted = {batch: norms_of(batch.formula.results()) for batch in self._batches}
        depths: dict[Norm, int] = {}
        for norm, depth in itertools.chain(*wanted.values()):
            depths[norm.argument] = max(depth, depths.get(norm.argument, 0))
        # A norm that nothing written depends on can be measured on the way, in the pass that writes.
        needed = [norm.argument for own in writes.values() for norm, _ in norms_of(list(own.values()))]
        last = max([0, *depths.values(), *(depths[norm] + 1 for norm in needed)])
        for depth in range(last + 1):
            calls = []
            for batch in self._batches:
                norms = [n for n, _ in wanted[batch] if depths[n.argument] == depth and batch.formula.is_measured]
                own = writes[batch] if depth == last else {}
                if norms or own:
                    calls.append(self._lower(batch, own, norms, batch.formula.touched_rows_only and not after_write))
            yield _Pass(calls, [norm for norm in depths if depths[norm] == depth])

    def _lower(
        self, batch: Batch, writes: Mapping[SlotSpec, Operand], norms: Sequence[Value], touched_rows_only: bool
    ) -> _Call:
        variant, visit, mark_column = batch.variant, Visit.DENSE, 0
        # The rows that were touched are those of the gradient or, once that is accumulated, those that are marked.
        touched = expression.gradient() if batch.is_given_gradients else expression.stored(TOUCHED)
        is_partial = touched_rows_only and (variant.sparse or not batch.is_given_gradients)
        gradient_dtype = variant.dtype if variant.half_gradient and batch.is_given_gradients else ""
        traced = tracer.trace(variant.dtype, writes, norms, None, [touched] if is_partial else [], gradient_dtype)
        if variant.sparse and traced.program.reads_gradient:
            visit = Visit.LISTED if is_partial or traced.program.idle_without_gradient else Visit.PADDED
        elif is_partial:
            visit, mark_column = Visit.MARKED, traced.columns.index(TOUCHED)
        columns = [[entry[spec] for spec in traced.columns] for entry in batch.entries]
        job = Job(traced.program, columns, visit, mark_column, self._spans[batch].start)
        return _Call(batch, traced, self._lowering.lower(job))


def _evaluate(traced: tracer.Traced, scalars: Scalars) -> dict[Any, Tensor]:
    if not traced.outputs:
        return {}
    values = evaluate_uniform(traced.program, traced.outputs.values(), [scalars[key] for key in traced.scalars])
    return {name: values[node] for name, node in traced.outputs.items()}
