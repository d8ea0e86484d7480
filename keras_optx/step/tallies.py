"""What an update leaves for `stats` to read."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from keras_optx.interface import Tensor, backend
from keras_optx.lowering import norms
from keras_optx.state.entry import Entry
from keras_optx.state.slots import NON_FINITE
from keras_optx.state.store import Store


class Update(NamedTuple):
    reports: Mapping[str, Tensor]
    rate: Tensor
    may_skip: bool


def joined(parts: Sequence[Update]) -> Update:
    """Joins the updates of a step's parts into one."""
    reports = {}
    if parts[0].reports:
        reports["grad_norm"] = norms.pool(backend.stack([part.reports["grad_norm"] for part in parts]), 2)
        for name in ("clipped", "skipped"):
            reports[name] = backend.stack([_any(part.reports[name]) for part in parts])
    return parts[0]._replace(reports=reports)


def note_update(store: Store, update: Update, is_scaled: bool) -> None:
    reports, rate, may_skip = update
    if may_skip or is_scaled:
        zero = backend.literal(0, backend.scalar_dtype)
        clipped, skipped = (_any(reports[name]) if reports else zero for name in ("clipped", "skipped"))
        if reports and len(reports["skipped"].shape):  # One variable may be skipped, and another clipped.
            clipped = clipped * (1 - skipped)
        in_a_row = backend.cast(backend.read(store.tallies)[2], backend.scalar_dtype)
        _add(store, backend.stack([clipped, skipped, skipped + (skipped - 1) * in_a_row]))
        rate = backend.apply("where", skipped, backend.read(store.last_rate), rate)
    elif reports:
        _add(store, _any(reports["clipped"]) * backend.literal([1, 0, 0], backend.scalar_dtype))
    if reports:
        backend.write(store.grad_norm, reports["grad_norm"])
    backend.write(store.last_rate, rate)


def note_overflow(store: Store, is_finite: Tensor) -> None:
    """Counts a step that loss scaling has skipped before any guard could see it."""
    _add(store, (1 - backend.cast(is_finite, backend.scalar_dtype)) * backend.literal([0, 1, 1], backend.scalar_dtype))


def non_finite_increments(is_bad: Any, step: Any, is_first: Any) -> list[Any]:
    """What to add to the counters in `NON_FINITE`, computed from traced values or from tensors."""
    return [is_bad, is_bad * is_first * step]


def note_overflows_of(store: Store, entries: Sequence[Entry], are_finite: Tensor, step: Tensor) -> None:
    dtype, counts = backend.scalar_dtype, [store.counts(spec, entries) for spec in NON_FINITE]
    given = ~are_finite, step, counts[1].read() == 0
    for own, increments in zip(counts, non_finite_increments(*(backend.cast(x, dtype) for x in given)), strict=True):
        own.add(increments)


def _add(store: Store, increments: Tensor) -> None:
    backend.add(store.tallies, backend.cast(increments, backend.dtype_of(store.tallies)))


def _any(conditions: Tensor) -> Tensor:
    return backend.max(conditions) if len(conditions.shape) else conditions
