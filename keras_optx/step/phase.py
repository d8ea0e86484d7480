"""Turns formulas into passes over memory: first those that only measure, then the one that writes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from keras_optx import tracer
from keras_optx.backends import Tensor, backend
from keras_optx.expression import Column, Norm, Operand, Value
from keras_optx.lowering import Job, Lowering, Runner, Visit, evaluate_uniform
from keras_optx.step.formulas import TOUCHED, UPDATES, Formula, Recipe
from keras_optx.step.scalars import Scalars, Sources
from keras_optx.store import Entry


@dataclasses.dataclass(frozen=True)
class Batch:
    """Variables that share a formula."""

    recipe: Recipe
    formula: Formula
    entries: Sequence[Entry]
    positions: Sequence[int]  # Of their gradients, in the caller's list.


@dataclasses.dataclass(frozen=True)
class _Call:
    batch: int
    traced: tracer.Traced
    run: Runner


class Phase:
    """Runs one formula for each of many variables: an update, say, or an accumulation."""

    def __init__(self, batches: Sequence[Batch], lowering: Lowering, sources: Sources) -> None:
        self._batches = batches
        self._sources = sources
        self._indices = [entry.index for batch in batches for entry in batch.entries]
        self._rows = [entry.row for batch in batches for entry in batch.entries]
        # Counts and reports come from pooled norms, so they are the same formulas in every batch.
        shared = batches[0].formula
        self._constant_increments = {k: int(v) for k, v in shared.increments.items() if not isinstance(v, Value)}
        outputs = {name: value for name, value in shared.increments.items() if isinstance(value, Value)}
        self._counted = list(outputs)
        self.may_hold_back = UPDATES in outputs
        self._outputs = tracer.trace("float64", outputs=outputs | shared.reports)
        self._reported = list(shared.reports)
        self._passes = self._plan(lowering)

    def run(self, gradients: Sequence[Any], scheduled: Sequence[Tensor]) -> tuple[dict[str, Tensor], Scalars]:
        """Returns the formula's reports, and the scalars that it ran with."""
        scalars = Scalars(self._sources, scheduled, self._indices, self._rows)
        for calls, norms in self._passes:
            self._run_pass(calls, norms, gradients, scalars)
        traced = self._outputs
        values = evaluate_uniform(traced.program, traced.outputs.values(), [scalars[n] for n in traced.scalars])
        outputs = {name: values[node] for name, node in traced.outputs.items()}
        for name, increment in (self._constant_increments | {name: outputs[name] for name in self._counted}).items():
            self._sources.store.counters[name].add(self._indices, increment)
        return {name: outputs[name] for name in self._reported}, scalars

    def _run_pass(
        self, calls: Sequence[_Call], norms: Sequence[Norm], gradients: Sequence[Any], scalars: Scalars
    ) -> None:
        measured: dict[tuple[int, str], Tensor] = {}
        for call in calls:
            own = [gradients[i] for i in self._batches[call.batch].positions] if gradients else []
            results = call.run(own, [scalars[name] for name in call.traced.scalars])
            measured |= {(call.batch, label): results[index] for label, index in call.traced.norms.items()}
        for norm in norms:
            parts = [
                measured[index, norm.label]
                if (index, norm.label) in measured
                else backend.constant([0] * len(batch.entries), backend.scalar_dtype)
                for index, batch in enumerate(self._batches)
            ]
            scalars.add_norm(norm, backend.concatenate(parts))

    def _plan(self, lowering: Lowering) -> list[tuple[list[_Call], list[Norm]]]:
        # A norm that nothing written depends on is measured on the way, in a pass that is made anyway.
        wanted = [_norms_of(batch.formula, reported=True) for batch in self._batches]
        needed = [found for batch in self._batches for found in _norms_of(batch.formula, reported=False)]
        last = max((depth + 1 for _, depth in needed), default=0)
        depths: dict[Norm, int] = {}
        for norm, depth in (found for own in wanted for found in own):
            depths[norm.argument] = max(depth, depths.get(norm.argument, 0))
        passes = []
        for depth in range(last + 1):
            calls, first = [], 0
            for index, (batch, own) in enumerate(zip(self._batches, wanted, strict=True)):
                formula = batch.formula
                norms = [norm for norm, _ in own if depths[norm.argument] == depth and formula.is_measured]
                if norms or depth == last:
                    writes = formula.writes if depth == last else {}
                    calls.append(_lower(lowering, batch, index, first, writes, norms, formula.touched_rows_only))
                if depth == last and formula.then_on_all_rows:
                    calls.append(_lower(lowering, batch, index, first, formula.then_on_all_rows, [], False))
                first += len(batch.entries)
            passes.append((calls, [norm for norm in depths if depths[norm] == depth]))
        return passes


def _norms_of(formula: Formula, reported: bool) -> list[tuple[Value, int]]:
    roots = [*formula.writes.values(), *formula.then_on_all_rows.values()]
    if reported:
        roots += [*formula.increments.values(), *formula.reports.values()]
    return tracer.norms_by_depth(roots)


def _lower(
    lowering: Lowering,
    batch: Batch,
    index: int,
    first: int,
    writes: Mapping[Column, Operand],
    norms: Sequence[Value],
    touched_rows_only: bool,
) -> _Call:
    traced = tracer.trace(batch.recipe.dtype, writes, norms)
    visit, mark_column = Visit.DENSE, 0
    if traced.program.reads_gradient:
        if batch.recipe.sparse:
            visit = Visit.LISTED if touched_rows_only or traced.program.idle_without_gradient else Visit.PADDED
    elif touched_rows_only:
        traced = tracer.trace(batch.recipe.dtype, writes, norms, also_takes=[TOUCHED])
        visit, mark_column = Visit.MARKED, traced.columns.index(TOUCHED)
    columns = [[entry.column(column) for column in traced.columns] for entry in batch.entries]
    return _Call(index, traced, lowering.lower(Job(traced.program, columns, visit, mark_column, first)))
