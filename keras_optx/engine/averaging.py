"""Averages of the weights, outside the step: the moving one, and those that an optimizer keeps in its own slots."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import uninterrupted
from keras_optx.interface import Remote, Tensor, Variable, backend, keras_internals
from keras_optx.settings import hyperparameters
from keras_optx.state import blocks
from keras_optx.state.entry import Aside, Entry
from keras_optx.state.slots import UPDATES
from keras_optx.state.store import Store
from keras_optx.step.stage import UpdateStage
from keras_optx.step.stages import AVERAGE


def averaged(store: Store) -> list[Entry]:
    return [entry for entry in store.listed() if AVERAGE in entry.needs.slots]


def averages(store: Store) -> list[Variable]:
    """The average of each averaged variable, for `SwapEMAWeights`. Before any update it equals the variable."""
    entries = averaged(store)
    if odd := next((entry for entry in entries if entry.is_complex), None):
        raise NotImplementedError(f"`SwapEMAWeights` cannot swap the complex variable '{odd.name}'.")
    if narrow := next((entry for entry in entries if entry.dtype != entry.arithmetic_dtype), None):
        raise NotImplementedError(
            f"`SwapEMAWeights` would round the average of '{narrow.name}' to {narrow.dtype} on every swap. Use "
            "`keras_optx.callbacks.UseAverage`."
        )
    if any(entry.owner is not None and backend.placement.is_mirrored(entry.variable) for entry in entries):
        raise NotImplementedError(
            "`SwapEMAWeights` takes it that every replica has the average, and under `shard_state=True` only one has. "
            "Use `keras_optx.callbacks.UseAverage`."
        )
    for entry, count in zip(entries, store.counts(UPDATES, entries).get(), strict=True):
        if count == 0:
            blocks.assign(entry.whole(AVERAGE), entry.variable)  # A copy: JAX cannot donate one array twice.
    return [entry.whole(AVERAGE) for entry in entries]


def overwrite_with_averages(engine: Engine, variables: Sequence[Variable]) -> None:
    """Gives the variables the averages that training ends with. The weights in training are not kept."""
    keeper = _keeper(engine)
    found = [entry for entry in map(engine.store.find, variables) if entry]
    _overwrite(engine, _with_average(engine, found, keeper is not None and keeper.ends_at_average))


@contextlib.contextmanager
def at_averages(engine: Engine) -> Iterator[None]:
    shown, was_within = show_averages(engine), engine.is_within_averaged
    steps, engine.is_within_averaged = backend.to_numpy(engine.iterations), True
    try:
        yield
    finally:
        engine.is_within_averaged = was_within
        put_back(engine, shown)
        if backend.to_numpy(engine.iterations) != steps:  # A traced step cannot refuse.
            raise RuntimeError("The optimizer took steps within `averaged()`. They are lost from the weights.")


def is_shown_in_fit(engine: Engine) -> bool:
    """Whether a `UseAverage` callback decides when the variables hold their averages."""
    return engine.link.fit is not None and engine in engine.link.fit.showing_averages


def check_may_step(engine: Engine) -> None:
    if engine.is_within_averaged:
        raise RuntimeError("The optimizer cannot take a step within `averaged()`.")


def check_has_average(engine: Engine) -> None:
    settings = engine.settings
    if _keeper(engine) is None and not any(settings.get(group, "use_ema") for group in range(len(settings.groups))):
        raise ValueError(
            "The optimizer keeps no average of the weights. Use `use_ema=True`, `SWA` or `ScheduleFreeAdamW`."
        )


@uninterrupted()
def show_averages(engine: Engine) -> dict[Entry, np.ndarray]:
    """Gives the variables their averages, unless they have them. Returns their own values, which wait on the host."""
    check_has_average(engine)
    engine.check_attached()
    store = engine.store
    entries = _with_average(engine, store.listed() or list(store.entries.values()), _keeper(engine) is not None)
    values = {entry: _value_of(entry) for entry in entries if not _shows_average(store, entry)}
    # They are copied by way of the host, since JAX would compile an operation for each shape.
    counts = store.counts(UPDATES, values).get()
    for entry, count, average in zip(values, counts, _averages_as_weights(engine, values), strict=True):
        if count:
            blocks.assign(entry.variable, np.array(backend.on_host(average)))
    store.at_average |= {entry: Aside(value, _checksum(entry)) for entry, value in values.items()}
    return values


@uninterrupted()
def show_constrained(engine: Engine) -> bool:
    """Shows the averages within their variables' constraints, and returns whether any variable has changed."""
    shown = show_averages(engine)
    for entry in (entry for entry in shown if entry.variable.constraint is not None):
        blocks.assign(entry.variable, backend.on_host(entry.variable.constraint(entry.variable)))
        engine.store.at_average[entry] = Aside(shown[entry], _checksum(entry))
    return bool(shown)


def restart_averages(engine: Engine, entries: Iterable[Entry]) -> None:
    """Has the averages of the entries forget all but the weights that they have now."""
    for entry in (entry for entry in entries if AVERAGE in entry.needs.slots):
        blocks.assign(entry.whole(AVERAGE), _value_of(entry))


@uninterrupted()
def put_back(engine: Engine, values: Mapping[Entry, np.ndarray]) -> None:
    for entry, value in values.items():
        blocks.assign(entry.variable, value[..., 0] + 1j * value[..., 1] if entry.is_complex else value)
        engine.store.at_average.pop(entry, None)


def return_to_training(engine: Engine) -> list[Entry]:
    """Puts back the weights in training. A variable that was assigned or frozen at its average stays as it is.

    Returns the entries of those that were assigned.
    """
    check_may_step(engine)
    store = engine.store
    if not (due := {entry: aside for entry, aside in store.at_average.items() if entry.is_listed}):
        return []
    if keras_internals.in_stateless_scope():
        _check_may_go_on_from_average(engine, due)
        return []
    put_back(engine, {e: a.value for e, a in due.items() if a.value is not None and _shows_average(store, e)})
    return [entry for entry in due if store.at_average.pop(entry, None)]


def _check_may_go_on_from_average(engine: Engine, due: Mapping[Entry, Aside]) -> None:
    """Refuses a stateless step of a schedule-free optimizer while the variables hold their averages.

    Such a step cannot put back the weights in training, so it goes on from the weights that it is given, as Keras does
    after a `fit` that has ended at the average. But a schedule-free rule's slots fit only the weights in training.
    """
    keeper = _keeper(engine)
    if keeper is None or keeper.ends_at_average or engine.link.fit:
        return
    # A new scope shows the values that the variables really hold.
    with keras.StatelessScope(), backend.tracing.eagerly():
        entries = (entry for entry, aside in due.items() if aside.value is not None)
        if any(keras_internals.is_emptied(e.variable) or _shows_average(engine.store, e) for e in entries):
            raise RuntimeError(
                f"The weights hold their average, and a stateless step of {type(keeper).__name__} cannot put back "
                "those in training. End `fit` with `UseAverage(keep=False)`, or call `model.make_train_function()` "
                "before you read the variables."
            )


def accept_assignments(engine: Engine) -> None:
    """Ends a `fit` under `UseAverage`. Weights that `EarlyStopping` or the like has put back count as the average."""
    store = engine.store
    for entry in list(store.at_average):
        if (checksum := _checksum(entry)) != store.at_average[entry].checksum:
            store.at_average[entry] = Aside(None, checksum)


def _shows_average(store: Store, entry: Entry) -> bool:
    return entry in store.at_average and store.at_average[entry].checksum == _checksum(entry)


def _value_of(entry: Entry) -> np.ndarray:
    value = backend.to_numpy(entry.variable)
    return np.stack([value.real, value.imag], -1) if entry.is_complex else value


def _checksum(entry: Entry) -> int:
    return zlib.crc32(np.ravel(_value_of(entry)).view(np.uint8).data)


def _keeper(engine: Engine) -> Any:
    """The outermost optimizer that has an average of its own."""
    owners = reversed(engine.pipeline.owners)
    return next((owner for owner in owners if owner.averaged_weight is not UpdateStage.averaged_weight), None)


def _with_average(engine: Engine, entries: Sequence[Entry], counts_keepers: bool) -> list[Entry]:
    chosen = [entry for entry in entries if counts_keepers or AVERAGE in entry.needs.slots]
    for table in (entry for entry in chosen if isinstance(entry.variable, Remote)):
        engine.warn_once(("average", table.index), f"Table '{table.name}' is on servers, so it is not averaged.")
    return [entry for entry in chosen if not isinstance(entry.variable, Remote)]


def _overwrite(engine: Engine, entries: Sequence[Entry]) -> None:
    counts = backend.unstack(engine.store.counts(UPDATES, entries).read()) if entries else ()
    for entry, count, average in zip(entries, counts, _averages_as_weights(engine, entries), strict=True):
        backend.write(entry.variable, backend.apply("where", count, average, backend.read(entry.variable)))


def _averages_as_weights(engine: Engine, entries: Iterable[Entry]) -> list[Tensor]:
    """The averages in their variables' types. All are worked out before any is written, since one may be refused."""
    averages = {entry: _average_of(engine, entry) for entry in entries}
    return [backend.as_complex(x) if e.is_complex else backend.cast(x, e.dtype) for e, x in averages.items()]


class _LookedUp:
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __getattr__(self, name: str) -> Any:
        return self._look_up(name)


def _average_of(engine: Engine, entry: Entry) -> Tensor:
    if AVERAGE in entry.needs.slots:
        return backend.read(entry.whole(AVERAGE))

    def slot(name: str) -> Tensor:
        spec = next(spec for spec in entry.needs.slots if spec.name == name)
        return backend.cast(backend.read(entry.whole(spec)), entry.arithmetic_dtype)

    def setting(name: str) -> Any:
        value = engine.settings.get(entry.group, name)
        last_step = max(int(backend.to_numpy(engine.iterations)) - 1, 0) if callable(value) else 0
        return float(hyperparameters.evaluate(value, last_step)) if hyperparameters.is_dynamic(value) else value

    weight = backend.read(entry.variable)
    weight = backend.as_pairs(weight) if entry.is_complex else backend.cast(weight, entry.arithmetic_dtype)
    return _keeper(engine).averaged_weight(weight, _LookedUp(slot), _LookedUp(setting))
