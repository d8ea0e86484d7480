"""Saves and resumes hyperparameters. One that changed in the saved run comes back, unless the script was edited."""

from typing import Any, NamedTuple

from keras_optx.engine.engine import Engine
from keras_optx.engine.roster import Draft
from keras_optx.saving.checks import State
from keras_optx.saving.matching import Loading, OnMismatch
from keras_optx.settings import DEFAULT, FALL_BACK, RATE, Key, given, hyperparameters
from keras_optx.state import blocks

# These hyperparameters say how the script runs the optimizer, so the script sets them and no file does.
_NOT_RESTORED = (
    *("loss_scale_factor", "manual_accumulation", "shard_state", "release_gradients"),
    *("track_grad_norm", "track_variables"),
)


def take(engine: Engine) -> dict[str, Any]:
    """The part of the state that is about hyperparameters."""
    settings, rate = engine.settings, engine.rate_variable
    return {
        "learning_rate": None if rate is None else float(blocks.as_array(rate)),
        "initial_learning_rate": engine.given.values[RATE][0],
        "learning_rate_scale": settings.rate_scale,
        "groups": engine.groups.names(),
        "hyperparameters": [{name: given.plain(value) for name, value in own.items()} for own in settings.groups],
        "changed": sorted([group, name] for group, name in settings.changed),
        "given": [[*key, list(values)] for key, values in sorted(engine.given.values.items())],
    }


class Resumed(NamedTuple):
    """The hyperparameters that follow the saved run."""

    changes: dict[Key, Any]
    assigned: set[Key]  # The new value of `Settings.changed`.
    given: dict[Key, list[Any]]


def resumed_from(engine: Engine, draft: Draft, state: State, loading: Loading) -> Resumed:
    """Decides whether the learning rate, and each hyperparameter that either run has assigned, follows the file."""
    settings, numbers = draft.settings, _group_numbers(draft.group_names, state["groups"])
    changed = {(numbers[group], name) for group, name in state["changed"]}
    recorded = {(numbers[group], name): list(values) for group, name, values in state.get("given", ())}
    saved_groups = dict(zip(numbers, state["hyperparameters"], strict=True))
    changes, unedited = {}, {}
    for key in {RATE, *settings.changed, *changed}:
        group, name = key
        if name not in settings.specs:
            raise ValueError(f"The saved state sets `{name}`, which this optimizer does not have.")
        # A file from before an option existed leaves it as it is.
        saved = saved_groups[group].get(name, settings[name] if group == DEFAULT else FALL_BACK)
        ours = engine.given.of(key, settings)[: 1 if loading.rolls_back else None]
        theirs = recorded.get(key) or _unrecorded(state, key, saved, ours if key in changed else None)
        if loading.on_mismatch is not OnMismatch.LEAVE_OUT and not given.is_unedited(ours, theirs):
            continue
        unedited[key] = theirs
        is_dynamic = saved == given.DYNAMIC or hyperparameters.is_dynamic(settings.groups[group].get(name))
        if not is_dynamic and name not in _NOT_RESTORED:
            changes[key] = saved if saved is FALL_BACK else hyperparameters.deserialize(saved)
    if state["hyperparameters"][DEFAULT]["manual_accumulation"]:
        changes[DEFAULT, "manual_accumulation"] = True
    return Resumed(changes, (settings.changed - changes.keys()) | (changed & changes.keys()), unedited)


def _group_numbers(ours: list[str], theirs: list[str]) -> list[int]:
    """For each saved group, its number here. Automatic names may have changed, and then the order tells."""
    if len(theirs) != len(ours):
        raise ValueError(f"The saved state has the groups {theirs}, and this optimizer has {ours}.")
    in_saved_order = theirs if set(theirs) == set(ours) else ours
    return [DEFAULT, *(ours.index(name) + 1 for name in in_saved_order)]


def _unrecorded(state: State, key: Key, saved: Any, ours: list[Any] | None) -> list[Any]:
    """What the saved run's script gave, if the file does not say. Where nothing shows it, `ours` is assumed."""
    values = ours or [given.described(saved)]
    return [state["initial_learning_rate"], *values[1:]] if key == RATE else values


def write(engine: Engine, state: State, resumed: Resumed) -> None:
    engine.change(resumed.changes, resumed.assigned)
    engine.given.values |= resumed.given
    if RATE in resumed.given:
        engine.rescale_schedule(float(state.get("learning_rate_scale", 1.0)))
        if engine.rate_variable is not None and state["learning_rate"] is not None:
            blocks.assign(engine.rate_variable, state["learning_rate"])
