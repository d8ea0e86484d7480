"""Runs programs as the backend's own operations, which XLA fuses where there is XLA."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from keras_optx.interface import Rows, Tensor, Variable, backend
from keras_optx.interface.types import StepFunction
from keras_optx.ir.codes import CODES
from keras_optx.ir.program import NEVER, Level, Program
from keras_optx.lowering import buckets, coding, norms, rounding
from keras_optx.lowering.job import Job, Lowering, Runner, Target, Visit
from keras_optx.lowering.rows import SparseGradient
from keras_optx.lowering.turns import Turn


class PortableLowering(Lowering):
    def __init__(self) -> None:
        self.name = backend.portable_name

    def lower(self, job: Job) -> Runner:
        return functools.partial(_run, job)

    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> AbstractContextManager[list[Any]]:
        return contextlib.nullcontext(
            [
                SparseGradient(g, target.shape) if isinstance(g, Rows) else g
                for g, target in zip(gradients, targets, strict=True)
            ]
        )

    def turns(self, parts: Sequence[range], gradients: Sequence[Any], variables: Sequence[Variable]) -> list[Turn]:
        """XLA orders its own operations. The parts only keep one variable's norms from waiting for all the others'."""
        return list(map(Turn, reversed(parts))) if self.name == "xla" else []

    def compile(self, step: StepFunction, variables: Sequence[Variable]) -> StepFunction:
        return backend.tracing.compile(step, variables)


class PortableJobs(Lowering):
    """Compiles each job apart: for a step that spans devices, as no XLA program can, or is otherwise native."""

    def __init__(self) -> None:
        self.name = backend.portable_name

    def lower(self, job: Job) -> Runner:
        whole = PortableLowering()
        runner = whole.lower(job)
        if job.program.on_matrices:  # TensorFlow's own decompositions are up to 60 times as fast as XLA's.
            return runner

        def run(gradients: list[Any], scalars: list[Tensor]) -> list[Tensor]:
            with whole.checked(gradients, job.targets[: len(gradients)]) as checked:
                return list(runner(checked, scalars))

        compiled = backend.tracing.compile(run, [column for columns in job.columns for column in columns])
        takes = job.program.reads_gradient
        return lambda gradients, scalars: compiled(list(gradients) if takes else [], list(scalars)) or []

    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> AbstractContextManager[list[Any]]:
        return contextlib.nullcontext(list(gradients))


def evaluate_uniform(program: Program, roots: Iterable[int], scalars: Sequence[Tensor]) -> dict[int, Tensor]:
    """Values that depend on scalars alone, for all variables at once."""
    values: dict[int, Tensor] = {}
    for index in program.ancestors(roots, Level.UNIFORM):
        op, inputs, argument = program.nodes[index]
        if op == "scalar":
            values[index] = scalars[argument]
        elif op == "constant":
            values[index] = backend.literal(argument, backend.scalar_dtype)
        else:
            values[index] = backend.apply(op, *(values[i] for i in inputs))
    return values


class _Measure(NamedTuple):
    """A norm, rearranged so that XLA reads the tensor itself. On a CPU it would store a product first."""

    node: int
    order: float
    factors: Sequence[int]
    tests_finite: bool

    @classmethod
    def of(cls, program: Program, node: int, order: float) -> "_Measure":
        op, inputs, _ = program.nodes[node]
        tests_finite = op == "subtract" and inputs[0] == inputs[1] and program.levels[node] > Level.UNIFORM
        node = inputs[0] if tests_finite else node
        factors: list[int] = []
        while program.nodes[node].op == "multiply" and program.levels[node] > Level.UNIFORM:
            tensor, factor = program.nodes[node].inputs
            if program.levels[factor] > Level.UNIFORM:
                break
            node, factors = tensor, [*factors, factor]
        return cls(node, order, factors, tests_finite)

    def take(self, tensors: Sequence[Tensor]) -> Tensor:
        return norms.nan_unless_finite(tensors) if self.tests_finite else norms.of_each(tensors, self.order)


def _own_part(job: Job, value: Tensor) -> Tensor:
    return value if len(value.shape) == 0 else value[job.first : job.first + len(job.columns)]


def hoisted_values(job: Job, uniform: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """The hoisted values in the program's type: one number for all of the job's variables, or one for each."""
    return {index: _own_part(job, backend.cast(uniform[index], job.program.dtype)) for index in job.program.hoisted}


def _run(job: Job, gradients: Sequence[Any], scalars: Sequence[Tensor]) -> list[Tensor]:
    program, count = job.program, len(job.columns)
    uniform = evaluate_uniform(program, program.hoisted, scalars)
    hoisted = hoisted_values(job, uniform)
    each = {index: backend.unstack(x) if len(x.shape) else [x] * count for index, x in hoisted.items()}
    measures = [_Measure.of(program, node, order) for node, order in program.norms]
    own = gradients if program.reads_gradient else [None] * count
    visitors = [
        _Visitor(job, columns, gradient, {index: values[i] for index, values in each.items()}, measures)
        for i, (columns, gradient) in enumerate(zip(job.columns, own, strict=True))
    ]
    buckets.fill_in(program, visitors, hoisted)
    visits = [visitors.pop(0).visit() for _ in range(count)]  # Dropping each visitor frees its temporaries.
    if program.handed_on is not None:
        return [handed_on for ((handed_on,),) in visits]
    results = []
    for k, measure in enumerate(measures):
        parts = [measure.take([measured[k] for measured in part]) for part in zip(*visits, strict=True)]
        result = parts[0] if len(parts) == 1 else norms.pool(backend.stack(parts, axis=1), measure.order)
        for factor in measure.factors:
            result = result * abs(_own_part(job, uniform[factor]))
        results.append(result)
    return results


class _Visitor:
    """Runs a job's writes on one variable."""

    def __init__(
        self,
        job: Job,
        columns: Sequence[Variable],
        gradient: Any,
        uniforms: Mapping[int, Tensor],
        measures: Sequence[_Measure],
    ) -> None:
        self._job = job
        self._program = job.program
        self._columns = columns
        self._gradient = gradient
        self._measures = measures
        self._given_back = [job.program.handed_on] if job.program.handed_on is not None else [m.node for m in measures]
        self.shape = tuple(columns[0].shape)
        self.values = dict(uniforms)  # What is known before any visit.

    def value(self, index: int) -> Tensor:
        """A node's value for all rows, which a later visit takes as it is."""
        for i in self._program.needed([index], self.values):
            if i not in self.values:
                self.values[i] = self._value_of(i, self.values, self._gradient, self._read, None)
        return self.values[index]

    def _read(self, column: int) -> Tensor:
        return backend.read(self._columns[column])

    def visit(self) -> list[list[Tensor]]:
        """For each set of rows that it visits, the tensors that are to be measured or handed on."""
        visit, dtype, gradient = self._job.visit, self._program.dtype, self._gradient
        if math.prod(self.shape) == 0:
            nothing = self._zero() if self._measures else backend.full(self.shape, 0, dtype)
            return [[nothing for _ in self._given_back]] * (2 if visit == Visit.PADDED else 1)
        if visit == Visit.DENSE:
            return [self._visit_all(gradient)]
        if visit == Visit.MARKED:
            return [self._visit_all(None, self._read(self._job.mark_column) * 1)]
        if gradient.is_best_dense(visit):
            measured = self._visit_all(gradient.dense(), gradient.marks() if visit == Visit.LISTED else None)
            return [measured] if visit == Visit.LISTED else [measured, [self._zero() for _ in measured]]
        listed = self._visit_listed(gradient := gradient.distinct)
        if visit == Visit.LISTED:
            return [listed]
        # In this order, XLA updates the table in place. In the other, it makes copies.
        ones = backend.full(self.shape[:1], 1, dtype)
        others = self._visit_all(
            self._zero(), backend.rows.scatter(ones, gradient.indices, backend.cast(gradient.indices * 0, dtype))
        )
        is_zero = [self._program.is_zero_without_gradient(measure.node) for measure in self._measures]
        return [listed, [self._zero() if zero else x for zero, x in zip(is_zero, others, strict=True)]]

    def _visit_all(self, gradient: Tensor, marks: Tensor = None) -> list[Tensor]:
        read = functools.cache(self._read)
        written, measured = self._evaluate(gradient, read, marks, None)
        for column, new in written.items():
            backend.write(self._columns[column], new)
        return measured if marks is None else [self._where_rows(marks, x, self._zero()) for x in measured]

    def _visit_listed(self, gradient: Rows) -> list[Tensor]:
        gather = functools.cache(lambda column: backend.gather(self._read(column), gradient.indices))
        written, measured = self._evaluate(gradient.values, gather, None, gradient.indices)
        for column, new in written.items():
            backend.rows.write(self._columns[column], gradient.indices, new)
        is_valid = backend.cast(gradient.indices < self.shape[0], self._program.dtype)
        return [self._where_rows(is_valid, x, self._zero()) for x in measured]

    def _evaluate(
        self, gradient: Tensor, read: Callable[[int], Tensor], marks: Tensor, rows: Tensor
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The new content of each written column, in the marked rows, and the tensors to be measured."""
        program, values, written = self._program, dict(self.values), {}
        for index in program.needed(program.results, self.values):
            op = program.nodes[index].op
            if index not in values and op != "encode":
                values[index] = self._value_of(index, values, gradient, read, rows)
            if index in program.encoded and op != "sqrt" and backend.portable_name == "xla":
                # XLA stores a quotient. A cheaper value it would compute anew for each use, from a copy of the codes.
                values[index] = values[index] / (backend.cast(read(program.encoded[index]), program.dtype) * 0 + 1)
            if op == "column" and index in program.results and program.writes:
                values[index] = values[index] * 1  # On PyTorch it is the variable's own memory, about to change.
            for column in (column for column, node in program.writes if node == index):
                for part, new in enumerate(self._as_stored(column, index, values, read, rows), column):
                    written[part] = new if marks is None else self._where_rows(marks, new, read(part))
                if program.levels[index] == Level.ELEMENT and program.storage[column] == program.dtype:
                    # What follows reads the stored value, so that XLA need not keep the old one beside it.
                    values[index] = written[column]
        return written, [backend.broadcast_like(values[node], read(0)) for node in self._given_back]

    def _as_stored(
        self, column: int, index: int, values: Mapping[int, Tensor], read: Callable[[int], Tensor], rows: Tensor
    ) -> list[Tensor]:
        """A node's value for a column, and for any scales that follow that."""
        (op, inputs, stream), storage = self._program.nodes[index], self._program.storage[column]
        if op != "encode":
            new = values[index]
            new = backend.reshape(new, (-1,)) if self._program.per_row[column] and len(new.shape) > 1 else new
            return [backend.cast(backend.broadcast_like(new, read(column)), storage)]
        x, *key, stays = (values[i] for i in inputs)
        noise = coding.Noise(key, stream, rounding.positions_in(self.shape, rows))
        parts = coding.encoded(backend.broadcast_like(x, read(0)), storage, len(read(column + 1).shape), noise)
        if self._program.nodes[inputs[-1]] == NEVER:
            return list(parts)
        return [backend.apply("where", stays, read(part), new) for part, new in enumerate(parts, column)]

    def _value_of(
        self, index: int, values: Mapping[int, Tensor], gradient: Tensor, read: Callable[[int], Tensor], rows: Tensor
    ) -> Tensor:
        (op, inputs, argument), dtype = self._program.nodes[index], self._program.dtype
        if op == "gradient":
            return backend.cast(gradient, dtype)
        if op == "column" and (storage := self._program.storage[argument]) in CODES:
            return coding.decoded(read(argument), read(argument + 1), storage)
        if op == "column":
            held = backend.cast(read(argument), dtype)
            return self._along_rows(held) if self._program.per_row[argument] else held
        if op == "function":
            function: Any = self._program.functions[argument]
            return backend.cast(function(*(values[i] for i in inputs)), dtype)
        if op == "round":
            return rounding.nearest(values[inputs[0]], argument)
        if op == "dither":
            x, *key = (values[i] for i in inputs)
            return rounding.dithered(x, key, argument, rounding.positions_in(self.shape, rows))
        if op == "row_mean":
            total = backend.sum(backend.broadcast_like(values[inputs[0]], read(0)), tuple(range(1, len(self.shape))))
            return self._along_rows(total / math.prod(self.shape[1:]))
        return backend.apply(op, *(values[i] for i in inputs))

    def _zero(self) -> Tensor:
        return backend.constant(0, self._program.dtype)

    def _along_rows(self, x: Tensor) -> Tensor:
        return x if len(self.shape) < 2 else backend.reshape(x, (-1,) + (1,) * (len(self.shape) - 1))

    def _where_rows(self, marks: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
        rank = len(then.shape)
        marks = backend.reshape(marks, (-1,) + (1,) * (rank - 1)) if rank > 1 else marks
        return backend.apply("where", marks, then, otherwise)
