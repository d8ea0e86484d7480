"""Compares saved state with a draft of the optimizer. Nothing here writes, so a refusal leaves nothing to undo."""

from typing import NamedTuple

from keras_optx.engine.engine import Engine
from keras_optx.engine.link import Unfreezer
from keras_optx.engine.roster import Draft
from keras_optx.saving import assigned, checks, records
from keras_optx.saving.checks import State
from keras_optx.saving.matching import Loading, Match


class Accepted(NamedTuple):
    """What loading a state has to do, now that every check has passed."""

    unfreezers: list[Unfreezer]
    resumed: assigned.Resumed
    match: Match


def check_state(engine: Engine, state: State, loading: Loading) -> Accepted:
    """Raises a `ValueError` unless the optimizer can load `state`, whose form has been checked."""
    if state["class_name"] != (name := type(engine.owner).__name__):
        raise ValueError(f"The saved state is that of a {state['class_name']}, and this optimizer is a {name}.")
    roster = engine.roster
    if engine.owner.built:
        unfreezers, draft = _draft_after_unfreezing(engine, state)
        match = Match(state, draft.entries, loading.in_file or roster.model_weights(), loading)
    else:  # If the model is known, the variables that `build` will get can be checked already.
        match = Match(state, [], roster.model_weights(), loading._replace(has_waited=True))
        unfreezers, draft = [], roster.draft(match.variables_of(state["variables"]))
    resumed = assigned.resumed_from(engine, draft, state, loading)
    _check_layout(engine, state, match, draft._replace(settings=draft.settings.with_changes(resumed.changes)))
    return Accepted(unfreezers, resumed, match)


def check_records(engine: Engine, state: State, loading: Loading) -> Match:
    """Raises a `ValueError` unless the records of `state` fit the optimizer with its present settings."""
    draft = engine.roster.draft()
    match = Match(state, draft.entries, loading.in_file or engine.roster.model_weights(), loading)
    _check_layout(engine, state, match, draft)
    return match


def _draft_after_unfreezing(engine: Engine, state: State) -> tuple[list[Unfreezer], Draft]:
    """The `Unfreeze` callbacks that had acted when `state` was saved, and the optimizer as they would leave it."""
    needed: list[Unfreezer] = []
    draft = engine.roster.draft()
    for callback in engine.link.unfreezers:
        trained = sum(entry.is_listed for entry in draft.entries)
        if trained < len(state["variables"]) or len(draft.group_names) < len(state["groups"]):
            needed.append(callback)
            variables = [variable for own in needed for variable in own.variables()]
            draft = engine.roster.draft(variables, [group for own in needed if (group := own.new_group())])
    return needed, draft


def _check_layout(engine: Engine, state: State, match: Match, draft: Draft) -> None:
    """Compares each record with the slots and counters that `draft` calls for."""
    saved = {entry: record for entry in draft.entries if (record := match.record_of(entry))}
    roles = {entry: records.role_in(record, entry) for entry, record in saved.items()}
    needs = engine.roster.needs_under(draft.settings, {entry: roles.get(entry, entry.role) for entry in draft.entries})
    if stuck := engine.stuck_in_a_trace(engine.roster.reshaped_by(roles, draft.settings)):
        raise ValueError(
            f"The saved run saw variable '{stuck.name}' as another matrix than a step that is already traced does. "
            "Load before tracing, or call `optimizer.bind(model)` before the optimizer is built."
        )
    counters = {spec for own in needs.values() for spec in own.counters}
    trained = set(map(id, state["variables"]))
    for entry, record in saved.items():
        checks.check_variable(record, entry, needs[entry], counters, is_whole=id(record) in trained)
    for key, variable in records.extras(engine).items():
        if saved and key not in state["extras"]:
            raise ValueError(f"The saved state lacks the optimizer's own variable '{variable.name}'.")
        checks.check_array(state["extras"].get(key), tuple(variable.shape), f"'{variable.name}'")
