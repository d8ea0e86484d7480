"""Turns recorded values into programs."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from keras_optx.ir.expression import Norm, Operand, Value, as_value
from keras_optx.ir.program import Node, Program
from keras_optx.ir.slots import WEIGHT, SlotSpec, arithmetic_dtype


@dataclasses.dataclass(frozen=True)
class Traced:
    """A program, with names for what it takes and gives."""

    program: Program
    columns: tuple[SlotSpec, ...]
    scalars: tuple[Hashable, ...]
    norms: Mapping[Norm, int]  # The index in `program.norms`. Equal norms share an index.
    outputs: Mapping[Any, int]  # The nodes of uniform values that are wanted outside the pass.


def trace(
    dtype: str,
    writes: Mapping[SlotSpec, Operand] | None = None,
    norms: Sequence[Value] = (),
    outputs: Mapping[Any, Operand] | None = None,
    also_takes: Sequence[Value] = (),
    gradient_dtype: str = "",
) -> Traced:
    """Numbers the nodes that the results need, each once.

    `dtype` is the variable's. `norms` are measured by this program. Any other norm is read as a scalar.
    `also_takes` are columns, or the gradient, that it is to be given whether it needs them or not.
    """
    columns = {WEIGHT: 0}
    functions: dict[Any, int] = {}
    scalars: dict[Hashable, int] = {}
    nodes: dict[Node, int] = {}
    seen: dict[int, Value] = {}
    numbers: dict[int, int] = {}

    def column_of(slot: SlotSpec) -> int:
        for part in slot.parts:
            columns.setdefault(part, len(columns))
        return columns[slot]

    def node_of(value: Value) -> Node:
        if value.op in ("scalar", "norm"):
            return Node("scalar", (), scalars.setdefault(value.argument, len(scalars)))
        if value.op == "column":
            return Node("column", (), column_of(value.argument))
        argument = functions.setdefault(value.argument, len(functions)) if value.op == "function" else value.argument
        return Node(value.op, tuple(numbers[id(source)] for source in value.inputs), argument)

    def visit(root: Value) -> int:
        for value in _inputs_first(root, seen, into_norms=False):
            numbers[id(value)] = nodes.setdefault(node_of(value), len(nodes))
        return numbers[id(root)]

    for value in also_takes:
        visit(value)
    written = [(column_of(target), visit(as_value(value))) for target, value in (writes or {}).items()]
    measured: dict[tuple[int, float], int] = {}
    indices = {
        norm.argument: measured.setdefault((visit(norm.inputs[0]), norm.argument.order), len(measured))
        for norm in norms
    }
    named = {name: visit(as_value(value)) for name, value in (outputs or {}).items()}
    program = Program(
        dtype=arithmetic_dtype(dtype),
        per_row=tuple(column.per_row for column in columns),
        scalar_count=len(scalars),
        nodes=tuple(nodes),
        writes=tuple(written),
        norms=tuple(measured),
        storage=tuple(column.dtype_for(dtype) for column in columns),
        gradient_dtype=gradient_dtype,
        functions=tuple(functions),
        blocks_by_rows=any(column.blocks_by_rows for column in columns),
    )
    return Traced(program, tuple(columns), tuple(scalars), indices, named)


def walk(roots: Iterable[Operand]) -> Iterator[Value]:
    """Each value that `roots` depend on, once, inputs first."""
    seen: dict[int, Value] = {}
    for root in roots:
        yield from _inputs_first(as_value(root), seen, into_norms=True)


def _inputs_first(root: Value, seen: dict[int, Value], into_norms: bool) -> Iterator[Value]:
    """Walks the graph without recursion, whose limit a long rule would reach. `seen` keeps ids from being reused."""
    pending = [(root, False)]
    while pending:
        value, has_inputs = pending.pop()
        if has_inputs:
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value
            inputs = value.inputs if into_norms or value.op != "norm" else ()
            pending += [(value, True), *((source, False) for source in reversed(inputs))]


def is_uniform(value: Operand) -> bool:
    """Whether all of a variable's elements share it."""
    varies: dict[int, bool] = {}
    for part in walk([value := as_value(value)]):
        is_own = part.op in ("gradient", "column", "function")
        varies[id(part)] = part.op != "norm" and (is_own or any(varies[id(source)] for source in part.inputs))
    return not varies[id(value)]


def norms_read(root: Operand) -> list[Norm]:
    """The norms that `root` is computed from, without the norms that those depend on."""
    return [value.argument for value in _inputs_first(as_value(root), {}, into_norms=False) if value.op == "norm"]


def norms_by_depth(roots: Iterable[Operand]) -> list[tuple[Value, int]]:
    """Each norm that `roots` depend on, with the number of passes that must come before its own."""
    passes_needed: dict[int, int] = {}
    found = []
    for value in walk(roots):
        depth = max((passes_needed[id(source)] for source in value.inputs), default=0)
        if value.op == "norm":
            found.append((value, depth))
            depth += 1
        passes_needed[id(value)] = depth
    return found
