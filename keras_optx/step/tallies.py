"""What an update leaves for `stats` to read."""

from collections.abc import Mapping

from keras_optx.backends import Tensor, backend
from keras_optx.state.store import Store


def note_update(store: Store, reports: Mapping[str, Tensor], rate: Tensor, may_skip: bool) -> None:
    if reports:
        clipped, dtype = _any(reports["clipped"]), backend.dtype_of(store.tallies)
        if may_skip:
            skipped, in_a_row = _any(reports["skipped"]), backend.read(store.tallies)[2]
            increments = backend.stack(
                [clipped, skipped, skipped + (skipped - 1) * backend.cast(in_a_row, backend.scalar_dtype)]
            )
            rate = backend.apply("where", skipped, backend.read(store.last_rate), rate)
        else:
            increments = clipped * backend.literal([1, 0, 0], backend.scalar_dtype)
        backend.add(store.tallies, backend.cast(increments, dtype))
        backend.write(store.grad_norm, reports["grad_norm"])
    backend.write(store.last_rate, rate)


def _any(conditions: Tensor) -> Tensor:
    return backend.max(conditions) if len(conditions.shape) else conditions
