"""Cuts a step into parts, and orders those within a traced backward pass by what each tensor is made of.

A variable can be written in place once all that reads it has run. So each part waits for gradients that come later than
those readers. If it did not, the framework would copy the variable first. The order never changes a result.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

# The gradients of a part are still in the cache when it runs, and its call costs little beside its work.
BYTES_PER_PART = 1 << 22
_MOST_WAITS_PER_VARIABLE = 16
_CONSTANT, _MIXED = object(), object()

InputsOf = Callable[[Hashable], Sequence[Hashable] | None]  # `None` for an argument of the trace.


class Turn(NamedTuple):
    positions: range
    waits_for: Sequence[int] = ()  # The positions of other parts' gradients.


def cut(sizes: Sequence[int]) -> list[range]:
    """Cuts the variables into runs of neighbours, by the bytes of their gradients."""
    starts, held = [0], 0
    for position, size in enumerate(sizes):
        if held >= BYTES_PER_PART:
            starts.append(position)
            held = 0
        held += size
    return list(map(range, starts, [*starts[1:], len(sizes)]))


def in_order(
    parts: Sequence[range], weights: Sequence[Hashable], gradients: Sequence[Hashable], inputs_of: InputsOf
) -> list[Turn]:
    """The parts, as they can first run; or nothing, if none could run before the others."""
    trace = _Dataflow([*weights, *gradients], inputs_of)
    depths, follows = [trace.depths[x] for x in gradients], [trace.follows[x] for x in gradients]
    earliest = sorted(range(len(gradients)), key=depths.__getitem__)

    def turn_of(part: range) -> Turn:
        pending = _union(trace.readers_of(weights[i]) for i in part) & ~_union(follows[i] for i in part)
        waits_for = []
        for position in earliest:
            if pending & follows[position]:
                pending &= ~follows[position]
                waits_for.append(position)
        return Turn(part, waits_for)

    def start_of(turn: Turn) -> int:
        return max(depths[i] for i in (*turn.positions, *turn.waits_for))

    turns = sorted(map(turn_of, parts), key=start_of)
    # One operation, such as a loop or a call, may give most of the gradients. Each part then waits for all of those.
    is_tangled = sum(len(turn.waits_for) for turn in turns) > _MOST_WAITS_PER_VARIABLE * len(gradients)
    return [] if is_tangled or start_of(turns[0]) == start_of(turns[-1]) else turns


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


class _Dataflow:
    """A reader is a tensor that is made from a variable and something else. Sets of readers are the bits of a number.

    What is made from the variable alone, such as its transpose or a cast, may be fused into what uses it. So it counts
    as the variable.
    """

    def __init__(self, roots: Sequence[Hashable], inputs_of: InputsOf) -> None:
        self.depths: dict[Hashable, int] = {}
        self.follows: dict[Hashable, int] = {}  # The readers that a tensor cannot be computed without.
        self._origins: dict[Hashable, Hashable] = {}  # The one argument that a tensor is made from.
        self._readers: dict[Hashable, int] = {}
        self._count = 0
        pending = [(x, False) for x in roots]
        while pending:
            x, has_inputs = pending.pop()
            if x in self.depths:
                continue
            inputs = inputs_of(x)
            if has_inputs or not inputs:
                self._add(x, inputs)
            else:
                pending += [(x, True), *((source, False) for source in inputs)]

    def readers_of(self, weight: Hashable) -> int:
        return self._readers.get(self._origins[weight], 0)

    def _add(self, x: Hashable, inputs: Sequence[Hashable] | None) -> None:
        self.depths[x] = max((self.depths[source] + 1 for source in inputs or ()), default=0)
        self.follows[x] = _union(self.follows[source] for source in inputs or ())
        origins = {x} if inputs is None else {self._origins[source] for source in inputs} - {_CONSTANT}
        self._origins[x] = _MIXED if len(origins) > 1 else next(iter(origins), _CONSTANT)
        if len(origins) > 1:
            bit, self._count = 1 << self._count, self._count + 1
            self.follows[x] |= bit
            for origin in origins - {_MIXED}:
                self._readers[origin] = self._readers.get(origin, 0) | bit
