"""The weight average, outside the step."""

from collections.abc import Sequence

from keras_optx.backends import Variable, backend
from keras_optx.state.entry import Entry
from keras_optx.state.slots import UPDATES
from keras_optx.state.store import Store
from keras_optx.step.stages import AVERAGE


def averaged(store: Store) -> list[Entry]:
    return [entry for entry in store.listed() if AVERAGE in entry.needs.slots]


def averages(store: Store) -> list[Variable]:
    """Each averaged variable's average. One that was never updated is its own."""
    entries = averaged(store)
    if odd := next((entry for entry in entries if entry.is_complex), None):
        raise NotImplementedError(f"`SwapEMAWeights` cannot swap the complex variable '{odd.name}'.")
    if any(entry.owner is not None and backend.is_mirrored(entry.variable) for entry in entries):
        raise NotImplementedError(
            "`SwapEMAWeights` takes it that every replica has the average, and under `shard_state=True` only one has. "
            "Use `keras_optx.callbacks.UseAverage`."
        )
    for entry, count in zip(entries, store.counts(UPDATES, entries).get(), strict=True):
        if count == 0:
            with backend.eagerly():
                entry.whole(AVERAGE).assign(backend.cast(backend.read(entry.variable), entry.arithmetic_dtype))
    return [entry.whole(AVERAGE) for entry in entries]


def overwrite_with_averages(store: Store, variables: Sequence[Variable]) -> None:
    entries = [entry for entry in map(store.find, variables) if entry and AVERAGE in entry.needs.slots]
    if entries:
        counts = backend.unstack(store.counts(UPDATES, entries).read())
        for entry, count in zip(entries, counts, strict=True):
            current, average = backend.read(entry.variable), backend.read(entry.whole(AVERAGE))
            average = backend.as_complex(average) if entry.is_complex else backend.cast(average, entry.dtype)
            backend.write(entry.variable, backend.apply("where", count, average, current))
