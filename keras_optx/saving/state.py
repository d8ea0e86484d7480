"""Saved state: its format, and loading it only once all of it is known to fit."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optx.backends import backend
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive
from keras_optx.saving import checks
from keras_optx.saving.checks import State
from keras_optx.settings import DEFAULT, FALL_BACK, Key, hyperparameters
from keras_optx.state import blocks
from keras_optx.state.store import TALLIES, Entry

FORMAT_VERSION = 1

# These belong to the code around the optimizer, which sets them again.
_NOT_RESTORED = ("loss_scale_factor", "track_grad_norm", "manual_accumulation")


class StateIO:
    """Takes and restores the state of one optimizer."""

    def __init__(self, engine: Engine) -> None:
        self._optimizer = engine.owner
        self._engine = engine
        self.initial_rate = _describe_rate(engine.settings["learning_rate"])
        self._waiting: tuple[State, State | None] | None = None  # For `build`: the state, and how to undo it.

    @exclusive
    def take(self, read: Callable[[Any], Any] = backend.to_numpy) -> dict[str, Any]:
        """The state, with what `read` makes of each slot."""
        engine, store = self._engine, self._engine.store
        engine.check_attached()
        entries = store.listed()
        counts = {spec.name: store.counts(spec, entries).get() for spec in store.counters_in_use}
        variables = [
            {
                "path": entry.name,
                "shape": list(entry.shape),
                "dtype": entry.dtype,
                "counts": {name: values[i] for name, values in counts.items()},
                "slots": {spec.name: read(entry.slots[spec]) for spec in entry.needs.slots},
            }
            for i, entry in enumerate(entries)
        ]
        rate = engine.rate_variable
        return {
            "format_version": FORMAT_VERSION,
            "class_name": type(self._optimizer).__name__,
            "iterations": int(backend.to_numpy(engine.iterations)),
            "learning_rate": None if rate is None else float(backend.to_numpy(rate)),
            "initial_learning_rate": self.initial_rate,
            "groups": engine.groups.names(),
            "hyperparameters": [{k: _plain(v) for k, v in values.items()} for values in engine.settings.groups],
            "changed": sorted([group, name] for group, name in engine.settings.changed),
            "stats": {
                **dict(zip(TALLIES, store.read_tallies(), strict=True)),
                "grad_norm": float(backend.to_numpy(store.grad_norm)),
                "last_rate": float(backend.to_numpy(store.last_rate)),
            },
            "variables": self._waiting[0]["variables"] if self._waiting else variables,
            "extras": {str(i): read(variable) for i, variable in enumerate(self.extras())},
        }

    def extras(self) -> list[Any]:
        """Variables that a subclass added in Keras's way."""
        own = (self._engine.iterations, self._engine.rate_variable)
        return [variable for variable in self._engine.keras_variables if not any(variable is v for v in own)]

    @exclusive
    def restore(self, state: State, strict: bool = True) -> None:
        """Loads `state`, or raises and changes nothing.

        An optimizer that is not built keeps the slots until it is. If they do not fit then, that is an error
        only if `strict`.
        """
        self._engine.check_attached()
        with checks.reporting_damage():
            self._check_header(state)
            self._catch_up(len(state["variables"]), len(state["groups"]))
            entries = self._engine.store.listed() if self._optimizer.built else None
            changes = self._check(state, entries)
        undo = None if strict or entries is not None else self.take()
        self._write(state, changes, entries or ())
        self._waiting = (_copied(state), undo) if entries is None and state["variables"] else None

    def _catch_up(self, variable_count: int, group_count: int) -> None:
        """Unfreezes what had been unfrozen when a state of this size was saved."""
        for callback in self._engine.link.unfreezers if self._optimizer.built else ():
            if len(self._engine.store.listed()) < variable_count or len(self._engine.groups) < group_count:
                callback.unfreeze()

    def finish_restoring(self) -> bool:
        """Called after the first `build`. Returns whether slots that were waiting have been loaded."""
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            return False
        state, undo = waiting
        entries = self._engine.store.listed()
        try:
            self._check_variables(state, entries, {})
        except ValueError as error:
            if undo is None:
                raise
            warnings.warn(f"The optimizer starts afresh. {error}", stacklevel=2)
            self.restore(undo)
            return False
        self._write_variables(state, entries)
        return True

    def _check_header(self, state: State) -> None:
        checks.check_version(state["format_version"], FORMAT_VERSION)
        checks.check_form(state)
        if state["class_name"] != (name := type(self._optimizer).__name__):
            raise ValueError(f"The saved state is that of a {state['class_name']}, and this optimizer is a {name}.")

    def _check(self, state: State, entries: Sequence[Entry] | None) -> dict[Key, Any]:
        """Returns the changes of settings that the state calls for."""
        names = self._engine.groups.names()
        if entries is not None and state["variables"] and len(state["variables"]) != len(entries):
            self._check_variables(state, entries, {})  # This says more than a difference of groups would.
        if len(state["groups"]) != len(names):
            raise ValueError(f"The saved state has the groups {state['groups']}, and this optimizer has {names}.")
        changes = self._changes(state)
        if entries is not None and state["variables"]:
            self._check_variables(state, entries, changes)
            for i, variable in enumerate(self.extras()):
                checks.check_array(state["extras"][str(i)], tuple(variable.shape), f"'{variable.name}'")
        return changes

    def _changes(self, state: State) -> dict[Key, Any]:
        """What constructors were given is configuration and stays. What was assigned since, in either run, is state."""
        settings, changes = self._engine.settings, {}
        for group, name in {(DEFAULT, "learning_rate"), *settings.changed, *map(tuple, state["changed"])}:
            saved = state["hyperparameters"][group].get(name, FALL_BACK)
            own = settings.groups[group].get(name, FALL_BACK)
            is_dynamic = saved == _DYNAMIC or hyperparameters.is_dynamic(own)
            if not is_dynamic and name not in _NOT_RESTORED:
                changes[group, name] = saved if saved is FALL_BACK else hyperparameters.deserialize(saved)
        if state["hyperparameters"][DEFAULT]["manual_accumulation"]:
            changes[DEFAULT, "manual_accumulation"] = True
        return changes

    def _check_variables(self, state: State, entries: Sequence[Entry], changes: Mapping[Key, Any]) -> None:
        saved, roster = state["variables"], self._engine.roster
        checks.check_listing(saved, entries)
        try:
            with self._engine.settings.supposing(changes):
                roster.forget_variants()
                needs = list(map(roster.needs, entries))
        finally:
            roster.forget_variants()
        counters = {spec for own in needs for spec in own.counters}
        for theirs, entry, own in zip(saved, entries, needs, strict=True):
            checks.check_variable(theirs, entry, own.slots, counters)

    def _write(self, state: State, changes: Mapping[Key, Any], entries: Sequence[Entry]) -> None:
        engine, store = self._engine, self._engine.store
        engine.change(changes)
        engine.settings.changed = {key for key in map(tuple, state["changed"]) if key in changes}
        self.initial_rate = state["initial_learning_rate"]
        blocks.assign(engine.iterations, state["iterations"])
        if engine.rate_variable is not None and state["learning_rate"] is not None:
            blocks.assign(engine.rate_variable, state["learning_rate"])
        blocks.assign(store.tallies, [state["stats"][name] for name in TALLIES])
        blocks.assign(store.grad_norm, state["stats"]["grad_norm"])
        blocks.assign(store.last_rate, state["stats"]["last_rate"])
        self._write_variables(state, entries)

    def _write_variables(self, state: State, entries: Sequence[Entry]) -> None:
        store = self._engine.store
        saved = state["variables"] or [{"counts": {}, "slots": {}}] * len(entries)  # It had not been built.
        for spec in store.counters_in_use if entries else ():
            starts = store.counters[spec].first_values([entry.index for entry in entries])
            counts = [variable["counts"].get(spec.name, start) for variable, start in zip(saved, starts, strict=True)]
            store.counts(spec, entries).set(counts)
        for theirs, entry in zip(saved, entries, strict=False):
            for spec in entry.needs.slots:
                if spec.name not in theirs["slots"]:
                    start = self._engine.roster.start_of(entry, spec)
                    whole = start if backend.is_variable(start) else np.broadcast_to(start, entry.shape_of(spec))
                    blocks.assign(entry.slots[spec], whole)
                elif theirs["slots"][spec.name] is not None:  # A TensorFlow checkpoint restores slots itself.
                    blocks.assign(entry.slots[spec], theirs["slots"][spec.name])
        for i, variable in enumerate(self.extras()):
            if state["extras"].get(str(i)) is not None:
                blocks.assign(variable, state["extras"][str(i)])

    def continues(self, state: State) -> bool:
        """Whether `state` looks like that of an earlier run of this very optimizer."""
        return (
            state.get("class_name") == type(self._optimizer).__name__
            and len(state["groups"]) == len(self._engine.groups)
            and self.initial_rate in (state["initial_learning_rate"], state["learning_rate"], _saved_rate(state))
        )


_DYNAMIC = "dynamic"


def _plain(value: Any) -> Any:
    return _DYNAMIC if hyperparameters.is_dynamic(value) else hyperparameters.serialize(value)


def _saved_rate(state: State) -> Any:
    return state["hyperparameters"][DEFAULT]["learning_rate"]


def _describe_rate(rate: Any) -> Any:
    if not isinstance(rate, hyperparameters.Schedule):
        return _plain(rate)
    try:
        return json.dumps([type(rate).__name__, rate.get_config()], sort_keys=True)
    except (NotImplementedError, TypeError):
        return type(rate).__name__


def map_arrays(state: State, function: Callable[[Any], Any]) -> dict[str, Any]:
    def mapped(arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {name: None if value is None else function(value) for name, value in arrays.items()}

    variables = [{**variable, "slots": mapped(variable["slots"])} for variable in state["variables"]]
    return {**state, "variables": variables, "extras": mapped(state["extras"])}


def _copied(state: State) -> State:
    return map_arrays(state, np.array)
