"""Warnings for a run that has stopped learning. Each comes once. The checks read state, and so wait for the device."""

from collections.abc import Sequence

import numpy as np

from keras_optx import guards
from keras_optx.engine import reports
from keras_optx.engine.engine import Engine
from keras_optx.interface import backend
from keras_optx.schedules import WholeRun
from keras_optx.settings import hyperparameters
from keras_optx.state.slots import NON_FINITE, UPDATES

MANY_SKIPS = 50  # In a row. So many are no longer a matter of bad batches.
_COLLAPSED_SCALE = 2.0**-6  # Gradients of a usual size then keep few of float16's digits.
_LONG_SHARE, _FEW_STEPS = 0.2, 5  # What counts as long before a run's end.
_NAMES_SHOWN = 4


def check(engine: Engine, steps_ahead: int = 0) -> None:
    """Warns if the run has stopped learning. `steps_ahead` is the number of batches that are known to follow."""
    if backend.tracing.current_trace([engine.iterations.value]) is None:
        _check_skips(engine)
        _check_loss_scale(engine)
        _check_schedule(engine, steps_ahead)


def watch_eager_steps(engine: Engine) -> None:
    """Counts a step, and runs `check` now and then if there is no accelerator to wait for."""
    engine.calls += 1
    if engine.calls % MANY_SKIPS == 0 and backend.is_cpu_only():
        check(engine)


def _listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"'{name}'" for name in names[:_NAMES_SHOWN]) + more


def _check_skips(engine: Engine) -> None:
    if not (engine.guards or engine.is_scaled):
        return
    store, updates = engine.store, reports.updates_taken(engine)
    _, skipped, in_a_row = store.read_tallies()
    # Loss scaling finds its scale by skipping the first few steps, which are no updates.
    were_all_skipped = in_a_row >= updates > 1 and 0 in store.counts(UPDATES, store.entries.values()).get()
    if in_a_row >= MANY_SKIPS or were_all_skipped:
        cause = _non_finite_gradients(engine, in_a_row) or _limits(engine)
        engine.warn_once(("skipping", skipped - in_a_row), f"Every one of the last {in_a_row} steps was skipped{cause}")


def _non_finite_gradients(engine: Engine, in_a_row: int) -> str | None:
    """The end of the warning about skipped steps, if the last step had gradients that were not finite."""
    entries, updates = engine.store.listed()[::-1], reports.updates_taken(engine)  # From the loss back.
    if NON_FINITE[0] not in engine.store.counters_in_use:
        return " by loss scaling, since gradients were not finite. `track_variables=True` would tell which."
    counts, firsts = (np.array(engine.store.counts(spec, entries).get()) for spec in NON_FINITE)
    if np.isfinite(backend.to_numpy(engine.store.grad_norm)) and not (engine.is_scaled and counts.max() >= in_a_row):
        return None
    first = updates if engine.is_scaled else updates - in_a_row  # Loss scaling does not count the steps that it skips.
    if (earliest := min(firsts[firsts > 0], default=0)) > first:
        first, are_concerned = earliest - 1, firsts == earliest
    else:  # Gradients were not finite on an earlier step too.
        are_concerned = counts >= min(counts.max(), in_a_row)
    names = _listing([entry.name for entry, is_concerned in zip(entries, are_concerned, strict=True) if is_concerned])
    return (
        f"{' by loss scaling' if engine.is_scaled else ''}, since gradients were not finite. That began at step "
        f"{first}, counting from 0. The variables concerned, nearest the loss first, are {names}."
    )


def _limits(engine: Engine) -> str:
    skipping = list(filter(guards.skips_spikes, engine.guards))
    return f" by the guards {skipping}, though the last gradients were finite. Check that no limit is too low."


def _check_loss_scale(engine: Engine) -> None:
    if engine.loss_scale is not None and (scale := float(backend.to_numpy(engine.loss_scale))) < _COLLAPSED_SCALE:
        engine.warn_once(
            "loss scale",
            f"The loss scale has collapsed to {scale:.3g}, so small gradients round to 0 in float16, and the model may "
            "have stopped learning. The scale halves on every step whose gradients are not finite. Look for NaN in the "
            "data, or use `mixed_bfloat16`.",
        )


def _check_schedule(engine: Engine, steps_ahead: int) -> None:
    if not isinstance(engine.settings["learning_rate"], hyperparameters.Schedule):
        return
    done = int(backend.to_numpy(engine.iterations))
    length = done + steps_ahead
    long_before = min(done, length - max(int(_LONG_SHARE * length), _FEW_STEPS))
    if reports.has_ended_by(engine, long_before) and not any(reports.effective_rates(engine)):
        schedule = engine.settings["learning_rate"]
        plan = f" It was made for `steps={schedule.steps}`." if isinstance(schedule, WholeRun) else ""
        counting = " Under `gradient_accumulation_steps`, a schedule counts batches, and not updates."
        engine.warn_once(
            "ended",
            f"The model has stopped learning: its schedule had taken the learning rate to 0 by step {long_before}, and "
            f"the run has {length} steps.{plan}{counting if engine.micro_batches > 1 else ''}",
        )


def check_end_of_fit(engine: Engine) -> None:
    check(engine)
    schedule, done = engine.settings["learning_rate"], reports.batches_seen(engine)
    if isinstance(schedule, WholeRun) and 0 < done < (1 - _LONG_SHARE) * schedule.steps:
        engine.warn_once(
            "short",
            f"`fit` has stopped after {done} steps, and the learning rate's schedule was made for "
            f"`steps={schedule.steps}`. Much of its gain comes as the rate falls to 0. Go on training, or give `steps` "
            "the number of batches in the whole run.",
        )
