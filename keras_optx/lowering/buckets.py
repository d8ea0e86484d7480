"""Runs `rules.on_matrices`. Variables that are seen as the same matrix share one call, on a stack of them."""

import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from keras_optx.interface import Tensor, backend
from keras_optx.ir.matrices import Axes, OnMatrices, Split, matrix_shape, stack_shape
from keras_optx.ir.program import OPERATIONS, ROUNDINGS, Level, Program

# A stack is a copy, and matrices that fill it alone gain nothing from company.
MOST_ELEMENTS = 1 << 24
# Without a compiler each operation has a temporary, and on a CPU only small ones stay in the cache and are reused.
_MOST_UNFUSED_ON_A_CPU = 1 << 18
_ANY_SHAPE = OPERATIONS.keys() - {"row_mean", *ROUNDINGS}


class BucketMember(Protocol):
    """One variable's way through a program."""

    shape: tuple[int, ...]
    values: dict[int, Any]

    def value(self, index: int) -> Tensor: ...


def fill_in(program: Program, members: Sequence[BucketMember], uniforms: Mapping[int, Tensor]) -> None:
    """Gives the members the value of each `on_matrices`. `uniforms` have one number for all, or one for each."""
    for index, call in program.on_matrices.items():
        for positions in _buckets(members, call.split):
            bucket = _Bucket([members[i] for i in positions], call.split)
            owners = [position for position in positions for _ in range(math.prod(bucket.each))]
            own = {i: backend.take(x, owners) if len(x.shape) else x for i, x in uniforms.items()}
            _run(program, index, call, bucket, own)


def _buckets(members: Sequence[BucketMember], split: Split) -> Iterator[list[int]]:
    by_shape: dict[tuple[int, ...], list[int]] = {}
    for position, member in enumerate(members):
        if 0 not in member.shape:
            shape = (*stack_shape(member.shape, split), *matrix_shape(member.shape, split))
            by_shape.setdefault(shape, []).append(position)
    is_unfused = backend.portable_name == "plain" and backend.is_cpu_only()
    room = min(MOST_ELEMENTS, _MOST_UNFUSED_ON_A_CPU) if is_unfused else MOST_ELEMENTS
    for shape, positions in by_shape.items():
        most = max(room // math.prod(shape), 1)
        yield from (positions[first : first + most] for first in range(0, len(positions), most))


class _Bucket:
    """Goes between its members' tensors and one stack."""

    def __init__(self, members: Sequence[BucketMember], split: Split) -> None:
        self.members = members
        self.each = stack_shape(members[0].shape, split)
        self._sides = matrix_shape(members[0].shape, split)
        self.shape = (len(members) * math.prod(self.each), *self._sides)
        self._order = [axis for axes in split for axis in axes] if isinstance(split, Axes) else None

    def stacked(self, tensors: Sequence[Tensor]) -> Tensor:
        """Stacks one tensor for each member. It has a leading axis only if the member is several matrices."""
        whole = list(map(backend.placement.unsplit, tensors))
        return backend.concatenate(whole) if self.each else backend.stack(whole)

    def unstacked(self, stack: Tensor) -> Sequence[Tensor]:
        return backend.unstack(backend.reshape(stack, (-1, *self.each, *stack.shape[1:])) if self.each else stack)

    def as_matrices(self, x: Tensor, member: BucketMember) -> Tensor:
        x = backend.broadcast(x, member.shape)
        x = backend.transpose(backend.placement.unsplit(x), self._order) if self._order else x
        return backend.reshape(x, (*self.each, *self._sides))

    def as_variable(self, x: Tensor, member: BucketMember) -> Tensor:
        if not self._order:
            return backend.reshape(x, member.shape)
        x = backend.reshape(x, [member.shape[axis] for axis in self._order])
        return backend.transpose(x, list(map(self._order.index, range(len(self._order)))))


def _run(program: Program, index: int, call: OnMatrices, bucket: _Bucket, uniforms: Mapping[int, Tensor]) -> None:
    members, inputs = bucket.members, program.nodes[index].inputs
    given, kept = inputs[: len(inputs) - len(call.slots)], inputs[len(inputs) - len(call.slots) :]
    stacks = _stacks(program, given, bucket, uniforms)
    before = {name: bucket.stacked([m.value(i) for m in members]) for name, i in zip(call.slots, kept, strict=True)}
    state = types.SimpleNamespace(**before)
    result = call.function(*stacks, state) if before else call.function(*stacks)
    result = backend.broadcast(backend.cast(result, program.dtype), bucket.shape)
    if strangers := vars(state).keys() - before.keys():
        raise AttributeError(f"The function of `on_matrices` assigns `{min(strangers)}`, which is not in its `slots`.")
    columns: list[Any] = [list(map(bucket.as_variable, bucket.unstacked(result), members))]
    for (name, old), node in zip(before.items(), kept, strict=True):
        new = getattr(state, name)
        columns.append([m.value(node) for m in members] if new is old else bucket.unstacked(new))
    for member, own in zip(members, zip(*columns, strict=True), strict=True):
        member.values[index] = own


def _stacks(program: Program, roots: Sequence[int], bucket: _Bucket, uniforms: Mapping[int, Tensor]) -> list[Tensor]:
    """What is elementwise is computed on the stack, so that its number of operations does not grow with the bucket."""
    leaves = {
        i for i, node in enumerate(program.nodes) if node.op not in _ANY_SHAPE or program.levels[i] < Level.ELEMENT
    }
    stacks: dict[int, Tensor] = {}
    for i in program.needed(roots, leaves):
        if i in uniforms:
            stacks[i] = backend.reshape(backend.broadcast(uniforms[i], bucket.shape[:1]), (-1, 1, 1))
        elif i in leaves:
            stacks[i] = bucket.stacked([bucket.as_matrices(m.value(i), m) for m in bucket.members])
        else:
            stacks[i] = backend.apply(program.nodes[i].op, *(stacks[source] for source in program.nodes[i].inputs))
    return [stacks[i] for i in roots]
