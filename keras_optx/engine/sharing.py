"""Which replica holds a variable's slots, under `shard_state=True`."""

import math
from collections.abc import Iterable, Sequence

from keras_optx.interface import backend
from keras_optx.state.entry import Entry, Needs


def share_out(newcomers: Sequence[Entry], needs: Sequence[Needs], everyone: Iterable[Entry]) -> None:
    """Gives each new variable an owner: the largest first, each to the replica that holds the least state."""
    counts = [backend.placement.shares(entry.variable) for entry in newcomers]
    loads = [0] * max(counts, default=1)
    for entry in everyone:
        if entry.owner is not None:
            loads[entry.owner] += _load(entry, entry.needs)
    sizes = {entry: _load(entry, own) for entry, own, count in zip(newcomers, needs, counts, strict=True) if count > 1}
    for entry in sorted(sizes, key=sizes.__getitem__, reverse=True):
        entry.is_shared_out = True
        if not backend.placement.slices_slots:
            entry.owner = loads.index(min(loads))
            loads[entry.owner] += sizes[entry]


def _load(entry: Entry, needs: Needs) -> int:
    """The bytes of a variable's state. A variable without state counts by its size, since it still takes work."""
    return sum(spec.bytes_for(entry.shape, entry.dtype) for spec in needs.slots) or math.prod(entry.shape)
