"""A program as PyTorch operations that allocate nothing: each writes into a column, or into scratch memory."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from keras_optx.interface import Tensor, backend
from keras_optx.ir.program import Level, Program


class _Operation(NamedTuple):
    function: Callable[..., Tensor]
    inputs: Sequence[int]


class Operations:
    """PyTorch's in-place operations for a program that is elementwise, and whose columns all have its type."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.scratch_count = 0
        columns = {i: node.argument for i, node in enumerate(program.nodes) if node.op == "column"}
        given = [*(i for i, node in enumerate(program.nodes) if node.op == "gradient"), *program.hoisted]
        places = columns | {node: place for place, node in enumerate(given, len(program.storage))}
        self._first_scratch = len(program.storage) + len(given)
        self._list: list[tuple[_Operation, int]] = []
        writes = [(column, node) for column, node in program.writes if columns.get(node) != column]
        # A column that another is set to may itself be overwritten by then.
        kept = {node: self._emit(_copy, [places[node]], self._new_scratch()) for _, node in writes if node in columns}
        operations, free = _fused(program), []
        last_use = {source: index for index, operation in operations.items() for source in operation.inputs}
        read_until = {column: last_use.get(node, -1) for node, column in columns.items()}
        for index, (function, inputs) in operations.items():
            dead = {places[i] for i in inputs if last_use[i] == index and i not in program.results}
            free += [place for place in dead if place >= self._first_scratch]
            homes = [column for column, node in writes if node == index and read_until.get(column, -1) <= index]
            place = homes[0] if homes else free.pop() if free else self._new_scratch()
            places[index] = self._emit(function, [places[i] for i in inputs], place)
        for column, node in writes:
            if places[node] != column:
                self._emit(_copy, [kept.get(node, places[node])], column)

    def __call__(self, tensors: Sequence[Tensor]) -> None:
        """`tensors` are the columns, any gradient, the hoisted values, and the scratch."""
        for (function, inputs), place in self._list:
            function(*[tensors[i] for i in inputs], out=tensors[place])

    def _new_scratch(self) -> int:
        self.scratch_count += 1
        return self._first_scratch + self.scratch_count - 1

    def _emit(self, function: Callable[..., Tensor], inputs: Sequence[int], place: int) -> int:
        self._list.append((_Operation(function, inputs), place))
        return place


def _fused(program: Program) -> dict[int, _Operation]:
    """The operation for each node. Each is a pass over memory, so a sum takes in a term that nothing else needs."""
    nodes = program.nodes
    computed = [i for i in program.needed(program.results) if program.levels[i] > Level.UNIFORM and nodes[i].inputs]
    uses = collections.Counter([*program.results, *(source for i in computed for source in nodes[i].inputs)])
    operations: dict[int, _Operation] = {}
    for index in computed:
        op, inputs, _ = nodes[index]
        operations[index] = _plain(program, index)
        for other, term in {"add": [inputs, inputs[::-1]], "subtract": [inputs]}.get(op, []):
            own, parts, _ = nodes[term]
            if term not in operations or uses[term] > 1:
                continue
            if own == "multiply":
                function = functools.partial(torch.addcmul, value=1 if op == "add" else -1)
                operations[index] = _Operation(function, (other, *parts))
            elif own == "subtract" and parts[0] == parts[1]:  # 0, or NaN for what is not finite.
                operations[index] = _Operation(functools.partial(torch.add, alpha=0), (other, parts[0]))
            else:
                continue
            del operations[term]
            break
    return operations


def _plain(program: Program, index: int) -> _Operation:
    op, inputs, _ = program.nodes[index]
    kind, _, bound = program.nodes[inputs[-1]]
    if op == "limit" and kind == "constant" and abs(bound) <= torch.finfo(getattr(torch, program.dtype)).max:
        return _Operation(functools.partial(torch.clamp, min=-bound, max=bound), inputs[:1])
    if op in ("limit", "isfinite"):
        return _Operation(lambda *given, out: out.copy_(backend.apply(op, *given)), inputs)
    return _Operation(_where if op == "where" else backend.functions[op], inputs)


def _copy(x: Tensor, out: Tensor) -> Tensor:
    return out.copy_(x)


def _where(condition: Tensor, then: Tensor, otherwise: Tensor, out: Tensor) -> Tensor:
    return torch.where(condition != 0, then, otherwise, out=out)
