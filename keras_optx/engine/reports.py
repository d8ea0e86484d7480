"""What an optimizer can tell of its steps. All of it reads state, and so waits for the device."""

import types
from typing import Any

import numpy as np

from keras_optx import schedules
from keras_optx.engine.engine import Engine
from keras_optx.interface import backend
from keras_optx.settings import DEFAULT, hyperparameters
from keras_optx.settings.table import RATE_SCALES
from keras_optx.state.slots import UPDATES


def updates_taken(engine: Engine) -> int:
    engine.check_attached()
    return int(backend.to_numpy(engine.iterations)) // engine.micro_batches


def stats(engine: Engine) -> dict[str, Any]:
    settings, store = engine.settings, engine.store
    is_measured = (
        engine.guards or settings["track_grad_norm"] or settings.used_by_any_group(["clipnorm", "global_clipnorm"])
    )
    grad_norm = float(backend.to_numpy(store.grad_norm)) if updates_taken(engine) and is_measured else None
    clipped, skipped, _ = store.read_tallies()
    return {"grad_norm": grad_norm, "clipped_steps": clipped, "skipped_steps": skipped}


def warn_of_idle_options(engine: Engine) -> None:
    settings = engine.settings

    def is_on(name: str) -> bool:
        values = [settings.get(group, name) for group in range(len(settings.groups))]
        return any(hyperparameters.is_dynamic(value) or value for value in values)

    for name, spec in settings.specs.items():
        if spec.needs and is_on(name) and not any(is_on(other) for other in spec.needs if other in settings.specs):
            engine.warn_once(name, f"Argument `{name}` has no effect without `{spec.needs[0]}`.")
    if settings["release_gradients"] and not backend.gradients.are_handed_over:
        engine.warn_once(
            "release_gradients",
            f"Argument `release_gradients` has no effect on {backend.name}, where a compiled step runs inside the "
            "backward pass by default.",
        )
    for entry in engine.store.listed() if is_on("slot_dtype") else ():
        declared = engine.pipeline.rule_slots.values()  # A slot that was made narrow differs from its declaration.
        exact = [spec.name for spec in entry.needs.slots if spec in declared and spec.is_like_a_moment]
        if exact and settings.get(entry.group, "slot_dtype") in ("bfloat16", "8bit"):
            engine.warn_once(
                "exact",
                f"Argument `slot_dtype` has no effect on the slot `{exact[0]}` of variables such as '{entry.name}'. "
                "It stays float32, since this optimizer would magnify its rounding.",
            )


def batches_seen(engine: Engine) -> int:
    """The number of batches so far, with those that loss scaling has skipped, which `iterations` leaves out."""
    return int(backend.to_numpy(engine.iterations)) + (engine.store.read_tallies()[1] if engine.is_scaled else 0)


def has_ended_by(engine: Engine, step: int) -> bool:
    """Whether every learning rate follows a schedule that is over."""
    settings, groups = engine.settings, range(len(engine.settings.groups))
    with backend.tracing.eagerly():
        return step > 0 and all(schedules.is_over(settings.get(group, "learning_rate"), step) for group in groups)


def scale_that_gives(engine: Engine, rate: Any) -> float:
    """What the optimizer's schedule has to be multiplied by, so that the next step has that rate."""
    engine.check_attached()
    rate = RATE_SCALES.check(rate, "learning_rate")
    if (now := float(hyperparameters.evaluate(engine.settings["learning_rate"], engine.iterations))) > 0:
        return RATE_SCALES.check(rate / now, "learning_rate")
    if rate:
        raise ValueError(
            f"The learning rate follows a schedule that is now at {now:g}, so no multiple of it is {rate:g}. Create "
            "the optimizer with another schedule, or set `lr_multiplier`."
        )
    return engine.settings.rate_scale


def current_rate(engine: Engine) -> Any:
    """The optimizer's schedule, or the number that its next step will use."""
    given, variable = engine.settings["learning_rate"], engine.rate_variable
    if variable is None:
        return given
    held = backend.to_numpy(variable)
    return given if held == np.asarray(given, held.dtype) else float(held)


def effective_rates(engine: Engine) -> list[float]:
    """The rate that the next step will use for variables in no group, and for each group."""

    def now(value: Any) -> float:
        return value if isinstance(value, float) else float(hyperparameters.evaluate(value, engine.iterations))

    shared = now(current_rate(engine))
    rates = [shared, *(now(values.get("learning_rate", shared)) for values in engine.settings.groups[DEFAULT + 1 :])]
    settings = engine.settings
    return [rate * settings.rate_scale_of(i) * now(settings.get(i, "lr_multiplier")) for i, rate in enumerate(rates)]


def last_update(engine: Engine, asked_for: str) -> Any:
    """The optimizer's own hyperparameters, as plain numbers, as its last update had them."""
    store, step = engine.store, updates_taken(engine) * engine.micro_batches - 1
    counts = store.counts(UPDATES, store.entries.values()).get()
    if not any(counts):
        raise RuntimeError(f"`{asked_for}` describes the last update, and there has been none yet.")
    scheduled = {name: float(hyperparameters.evaluate(v, step)) for name, v in engine.settings.dynamic(DEFAULT).items()}
    values = engine.settings.own_values() | scheduled
    rate = float(backend.to_numpy(store.last_rate)) * values["lr_multiplier"]
    return types.SimpleNamespace(**values | {"learning_rate": rate, "t": max(counts)})
