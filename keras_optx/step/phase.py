"""Turns formulas into passes over memory: first those that only measure, then the one that writes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from keras_optx.backends import Tensor, backend
from keras_optx.ir import expression, tracer
from keras_optx.ir.expression import Column, Norm, Operand, Value
from keras_optx.lowering import Job, Lowering, Runner, Visit, evaluate_uniform
from keras_optx.state.names import TOUCHED, UPDATES
from keras_optx.state.store import Entry
from keras_optx.step.recipe import Formula, Recipe
from keras_optx.step.scalars import Scalars, Sources


@dataclasses.dataclass(frozen=True)
class Batch:
    """Variables that share a formula."""

    recipe: Recipe
    formula: Formula
    entries: Sequence[Entry]
    positions: Sequence[int]  # Of their gradients, in the caller's list.
    is_given_gradients: bool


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
        self._assignments = [tracer.trace("float64", outputs=batch.formula.assignments) for batch in batches]
        self._passes = self._plan(lowering)

    def run(self, gradients: Sequence[Any], scheduled: Sequence[Tensor]) -> tuple[dict[str, Tensor], Scalars]:
        """Returns the formula's reports, and the scalars that it ran with."""
        scalars = Scalars(self._sources, scheduled, self._indices, self._rows)
        for calls, norms in self._passes:
            self._run_pass(calls, norms, gradients, scalars)
        outputs = _evaluate(self._outputs, scalars)
        self._assign(scalars)
        for name, increment in (self._constant_increments | {name: outputs[name] for name in self._counted}).items():
            self._sources.store.counters[name].add(self._indices, increment)
        return {name: outputs[name] for name in self._reported}, scalars

    def _assign(self, scalars: Scalars) -> None:
        """Writes the slots that hold one number for each variable."""
        first = 0
        for batch, values in [
            (b, _evaluate(t, scalars)) for b, t in zip(self._batches, self._assignments, strict=True)
        ]:
            own, first = slice(first, first + len(batch.entries)), first + len(batch.entries)
            for name, value in values.items():
                for_all = backend.broadcast(value, (len(self._indices),))
                self._sources.store.counters[name].write(self._indices[own], for_all[own])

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
        wanted = [tracer.norms_by_depth(batch.formula.results()) for batch in self._batches]
        needed = [found for batch in self._batches for found in tracer.norms_by_depth(batch.formula.written())]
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


def _evaluate(traced: tracer.Traced, scalars: Scalars) -> dict[str, Tensor]:
    if not traced.outputs:
        return {}
    values = evaluate_uniform(traced.program, traced.outputs.values(), [scalars[name] for name in traced.scalars])
    return {name: values[node] for name, node in traced.outputs.items()}


def _lower(
    lowering: Lowering,
    batch: Batch,
    index: int,
    first: int,
    writes: Mapping[Column, Operand],
    norms: Sequence[Value],
    touched_rows_only: bool,
) -> _Call:
    recipe, visit, mark_column = batch.recipe, Visit.DENSE, 0
    # The rows that were touched are those of the gradient or, once that has been accumulated, those that are marked.
    touched = expression.gradient() if batch.is_given_gradients else expression.column(TOUCHED)
    is_partial = touched_rows_only and (recipe.sparse or not batch.is_given_gradients)
    gradient_dtype = recipe.dtype if recipe.half_gradient and batch.is_given_gradients else ""
    traced = tracer.trace(recipe.dtype, writes, norms, None, [touched] if is_partial else [], gradient_dtype)
    if recipe.sparse and traced.program.reads_gradient:
        visit = Visit.LISTED if is_partial or traced.program.idle_without_gradient else Visit.PADDED
    elif is_partial:
        visit, mark_column = Visit.MARKED, traced.columns.index(TOUCHED)
    columns = [[entry.column(column) for column in traced.columns] for entry in batch.entries]
    return _Call(index, traced, lowering.lower(Job(traced.program, columns, visit, mark_column, first)))
