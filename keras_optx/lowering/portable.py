"""Runs programs as the backend's own operations, which XLA fuses where there is XLA."""

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from keras_optx.backends import Rows, Tensor, Variable, backend
from keras_optx.backends.base import StepFunction
from keras_optx.lowering.job import Job, Lowering, Runner, Target, Visit
from keras_optx.program import Level, Program


class PortableLowering(Lowering):
    name = backend.portable_name

    def lower(self, job: Job) -> Runner:
        return functools.partial(_run, job)

    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> AbstractContextManager[list[Any]]:
        return contextlib.nullcontext(
            [
                backend.sum_duplicates(g, target.shape[0]) if isinstance(g, Rows) else g
                for g, target in zip(gradients, targets, strict=True)
            ]
        )

    def compile(self, step: StepFunction, variables: Sequence[Variable]) -> StepFunction:
        return backend.compile(step, variables)


def evaluate_uniform(program: Program, roots: Iterable[int], scalars: Sequence[Tensor]) -> dict[int, Tensor]:
    """Values that depend on scalars alone, for all variables at once."""
    values: dict[int, Tensor] = {}
    for index in program.ancestors(roots, Level.UNIFORM):
        op, inputs, argument = program.nodes[index]
        if op == "scalar":
            values[index] = scalars[argument]
        elif op == "constant":
            values[index] = backend.constant(argument, backend.scalar_dtype)
        else:
            values[index] = backend.apply(op, *(values[i] for i in inputs))
    return values


def _run(job: Job, gradients: Sequence[Any], scalars: Sequence[Tensor]) -> list[Tensor]:
    program, count = job.program, len(job.columns)
    uniform = evaluate_uniform(program, program.hoisted, scalars)
    each: dict[int, Sequence[Tensor]] = {}
    for index in program.hoisted:
        value = backend.cast(uniform[index], program.dtype)
        is_shared = len(value.shape) == 0
        each[index] = [value] * count if is_shared else backend.unstack(value[job.first : job.first + count])
    norms = []
    for i, columns in enumerate(job.columns):
        visitor = _Visitor(job, columns, {index: values[i] for index, values in each.items()})
        norms.append(visitor.visit(gradients[i] if program.reads_gradient else None))
    return [backend.stack(per_variable) for per_variable in zip(*norms, strict=True)]


class _Visitor:
    """Runs a job on one variable."""

    def __init__(self, job: Job, columns: Sequence[Variable], uniforms: Mapping[int, Tensor]) -> None:
        self._job = job
        self._program = job.program
        self._columns = columns
        self._uniforms = uniforms
        self._shape = tuple(columns[0].shape)
        self._read = functools.cache(lambda column: backend.read(columns[column]))

    def visit(self, gradient: Any) -> list[Tensor]:
        if math.prod(self._shape) == 0:
            return [backend.constant(0, backend.scalar_dtype) for _ in self._program.norms]
        if self._job.visit in (Visit.LISTED, Visit.PADDED):
            return self._visit_sparse(gradient)
        written, measured = self._evaluate(gradient, self._read)
        marks = self._read(self._job.mark_column) if self._job.visit == Visit.MARKED else None
        if marks is not None:
            written = {c: self._where_rows(marks, new, self._read(c)) for c, new in written.items()}
        norms = self._norms(measured, marks)
        for column, new in written.items():
            backend.write(self._columns[column], new)
        return norms

    def _visit_sparse(self, gradient: Rows) -> list[Tensor]:
        indices, dtype = gradient.indices, self._program.dtype
        gather = functools.cache(lambda column: backend.gather(self._read(column), indices))
        rows, measured = self._evaluate(gradient.values, gather)
        norms = self._norms(measured, backend.cast(indices < self._shape[0], dtype))
        if self._job.visit == Visit.LISTED:
            for column, new in rows.items():
                backend.write_rows(self._columns[column], indices, new)
            return norms
        # The whole table takes a step with a zero gradient, and the listed rows are then put right.
        tables, measured = self._evaluate(backend.constant(0, dtype), self._read)
        if norms:
            ones = backend.broadcast(backend.constant(1, dtype), self._shape[:1])
            unlisted = backend.scatter(ones, indices, backend.cast(indices * 0, dtype))
            parts = zip(norms, self._norms(measured, unlisted), self._program.norms, strict=True)
            norms = [backend.norm(backend.stack([a, b]), order) for a, b, (_, order) in parts]
        for column, table in tables.items():
            backend.write(self._columns[column], backend.scatter(table, indices, rows[column]))
        return norms

    def _evaluate(self, gradient: Tensor, read: Any) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The new content of each written column, and the tensors to be measured."""
        program, values = self._program, dict(self._uniforms)
        for index, (op, inputs, argument) in enumerate(program.nodes):
            if program.levels[index] == Level.UNIFORM:
                continue
            if op == "gradient":
                values[index] = gradient
            elif op == "column":
                values[index] = self._along_rows(read(argument)) if program.per_row[argument] else read(argument)
            elif op == "row_mean":
                total = backend.sum(self._like(values[inputs[0]], read, 0), tuple(range(1, len(self._shape))))
                values[index] = self._along_rows(total / math.prod(self._shape[1:]))
            else:
                values[index] = backend.apply(op, *(values[i] for i in inputs))
        written = {}
        for column, node in program.writes:
            # On PyTorch a column that is merely read is the variable's own memory, which is about to change.
            new = values[node] * 1 if program.nodes[node].op == "column" else values[node]
            if program.per_row[column] and len(new.shape) > 1:
                new = backend.reshape(new, (-1,))
            written[column] = self._like(new, read, column)
        return written, [self._like(values[node], read, 0) for node, _ in program.norms]

    def _like(self, x: Tensor, read: Any, column: int) -> Tensor:
        return backend.broadcast_like(x, read(column))

    def _along_rows(self, x: Tensor) -> Tensor:
        return x if len(self._shape) < 2 else backend.reshape(x, (-1,) + (1,) * (len(self._shape) - 1))

    def _where_rows(self, marks: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
        return backend.apply("where", self._along_rows(marks) if len(then.shape) > 1 else marks, then, otherwise)

    def _norms(self, measured: Sequence[Tensor], marks: Tensor | None) -> list[Tensor]:
        if marks is not None and measured:
            zero = backend.constant(0, self._program.dtype)
            measured = [self._where_rows(marks, x, zero) for x in measured]
        return [backend.norm(x, order) for x, (_, order) in zip(measured, self._program.norms, strict=True)]
