"""What an optimizer can tell of its steps. All of it reads state, and so waits for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optx.backends import Variable, backend
from keras_optx.engine.engine import Engine
from keras_optx.settings import hyperparameters
from keras_optx.settings.selection import path_of
from keras_optx.state.names import CLIPS, UPDATES

_SKIPS_WORTH_A_WARNING = 50


def _period(engine: Engine) -> int:
    return engine.settings.get(0, "gradient_accumulation_steps") or 1


def _updates(engine: Engine) -> int:
    engine.check_attached()
    return int(backend.to_numpy(engine.iterations)) // _period(engine)


def stats(engine: Engine) -> dict[str, Any]:
    settings, store = engine.settings, engine.store
    is_measured = engine.guards or settings.get(0, "track_grad_norm") or settings.used_by_any_row(CLIPS - {"clipvalue"})
    grad_norm = float(backend.to_numpy(store.grad_norm)) if _updates(engine) and is_measured else None
    clipped, skipped, _ = store.read_tallies()
    warn_if_skipping(engine)
    return {"grad_norm": grad_norm, "clipped_steps": clipped, "skipped_steps": skipped}


def warn_if_skipping(engine: Engine) -> None:
    if not engine.guards or backend.current_trace([engine.iterations.value]) is not None:
        return
    _, skipped, in_a_row = engine.store.read_tallies()
    if in_a_row >= _SKIPS_WORTH_A_WARNING or in_a_row == _updates(engine) > 1:
        engine.warn_once(
            ("skipping", skipped - in_a_row),
            f"Every one of the last {in_a_row} steps was skipped by the guards {list(engine.guards)}. "
            "Check that the loss is finite, and that their limits are not too low.",
        )


def warn_if_never_trained(engine: Engine, variables: Sequence[Variable]) -> None:
    """Keras goes on with a step that was traced before a layer was unfrozen, and says nothing."""
    thawed = [variable for variable in variables if backend.identity(variable) in engine.roster.frozen_when_built]
    if not thawed or backend.current_trace([engine.iterations.value]) is not None or not _updates(engine):
        return
    for variable in thawed:
        entry = engine.store.find(variable)
        if entry is None or engine.store.counters[UPDATES].get([entry.index]) == [0]:
            return engine.warn_once(
                "never trained",
                f"Variable '{path_of(variable)}' was unfrozen, but has not been trained. A step that is already "
                "traced misses it: use `keras_optx.callbacks.Unfreeze`, `add_group(group, model=model)` or `compile`.",
            )


def watch_eager_steps(engine: Engine) -> None:
    """Looks now and then for a run of skipped steps, where there is no device to wait for."""
    if engine.calls % _SKIPS_WORTH_A_WARNING == 0 and backend.is_cpu_only():
        warn_if_skipping(engine)


def current_rate(engine: Engine) -> Any:
    """The optimizer's schedule, or the number that its next step will use."""
    given, variable = engine.settings.get(0, "learning_rate"), engine.rate_variable
    if variable is None:
        return given
    held = backend.to_numpy(variable)
    return given if held == np.asarray(given, held.dtype) else float(held)


def effective_rates(engine: Engine) -> list[float]:
    """The rate that the next step will use for variables in no group, and for each group."""

    def now(value: Any) -> float:
        return value if isinstance(value, float) else float(hyperparameters.evaluate(value, engine.iterations))

    shared = now(current_rate(engine))
    rates = [shared, *(now(row.get("learning_rate", shared)) for row in engine.settings.rows[1:])]
    return [rate * now(engine.settings.get(row, "lr_multiplier")) for row, rate in enumerate(rates)]


def last_update(engine: Engine, asked_for: str) -> Any:
    """The optimizer's own hyperparameters, as plain numbers, as its last update had them."""
    store, step = engine.store, _updates(engine) * _period(engine) - 1
    counts = store.counters[UPDATES].get([entry.index for entry in store.entries.values()]) if store.entries else []
    if not any(counts):
        raise RuntimeError(f"`{asked_for}` describes the last update, and there has been none yet.")
    return engine.settings.as_numbers(step, t=max(counts), learning_rate=float(backend.to_numpy(store.last_rate)))
