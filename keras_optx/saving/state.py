"""Saved state: its format, and loading it only once all of it is known to fit."""

import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_optx.backends import backend
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive
from keras_optx.saving import checks, records
from keras_optx.saving.checks import State
from keras_optx.saving.matching import Match
from keras_optx.saving.parking import Parking
from keras_optx.settings import DEFAULT, FALL_BACK, Key, hyperparameters
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks
from keras_optx.state.entry import Entry
from keras_optx.state.slots import UPDATES
from keras_optx.state.store import TALLIES

FORMAT_VERSION = 1

# These belong to the code around the optimizer, which sets them again.
_NOT_RESTORED = ("loss_scale_factor", "track_grad_norm", "manual_accumulation", "shard_state")
_OF_VARIABLES = ("variables", "frozen", "model", "arrivals")


class Loading(NamedTuple):
    """How state is being loaded."""

    in_file: Candidates | None = None  # The weights of the model whose file holds it.
    is_strict: bool = True  # Whether a misfit that shows only at `build` is an error, and not a warning.
    is_forgiving: bool = False  # Whether the optimizer came with it, so that the two must load whatever differs.


class _Waiting(NamedTuple):
    state: State
    loading: Loading
    undo: State | None


class StateIO:
    """Takes and restores the state of one optimizer."""

    def __init__(self, engine: Engine) -> None:
        self._optimizer = engine.owner
        self._engine = engine
        self.initial_rate = _describe_rate(engine.settings["learning_rate"])
        self.is_from_config = False
        self.is_built_by_keras = False
        self.waiting_arrays: Sequence[Any] = ()  # From `set_weights`, for variables that it has not met.
        self._waiting: _Waiting | None = None  # For the first `build`.
        self._parking = Parking(engine)

    @exclusive
    def take(self, read: Callable[[Any], Any] = backend.to_numpy, in_file: Candidates | None = None) -> dict[str, Any]:
        """The state, with what `read` makes of each slot. A model's file leaves out what is left of earlier models."""
        engine, store = self._engine, self._engine.store
        engine.check_attached()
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
            **self._take_records(read, in_file),
            "extras": {str(i): read(variable) for i, variable in enumerate(self.extras())},
        }

    def _take_records(self, read: Callable[[Any], Any], in_file: Candidates | None) -> dict[str, Any]:
        if self._waiting:
            return {key: self._waiting.state[key] for key in _OF_VARIABLES if key in self._waiting.state}
        engine, weights = self._engine, in_file or self._engine.roster.model_weights()
        entries = [entry for entry in engine.store.entries.values() if not _is_of_another_model(entry, in_file)]
        frozen = records.take(engine, [entry for entry in entries if not entry.is_listed], read, weights)
        return {
            "variables": records.take(engine, [entry for entry in entries if entry.is_listed], read, weights),
            "frozen": [*frozen, *self._parking.take(weights, of_model_alone=in_file is not None)],
            "model": weights.fingerprint if weights else None,
            "arrivals": self._parking.arrivals,
        }

    def extras(self) -> list[Any]:
        """Variables that a subclass added in Keras's way."""
        own = (self._engine.iterations, self._engine.rate_variable)
        return [variable for variable in self._engine.keras_variables if not any(variable is v for v in own)]

    @exclusive
    def reset(self) -> None:
        engine, store = self._engine, self._engine.store
        engine.check_attached()
        self._waiting, self.waiting_arrays, self._parking = None, (), Parking(engine)
        records.write(engine, dict.fromkeys(store.entries.values(), records.AFRESH))
        for variable in (engine.iterations, store.tallies, store.grad_norm, store.last_rate):
            blocks.assign(variable, np.zeros(variable.shape))

    def load_dict(self, state: State) -> None:
        with checks.reporting_damage():
            self._check_header(state)
            checks.check_complete(state)
        self.restore(state, Loading())

    @exclusive
    def restore(self, state: State, loading: Loading) -> None:
        """Loads `state`, or raises and changes nothing. An optimizer that is not built keeps the slots until it is."""
        self._engine.check_attached()
        with checks.reporting_damage():
            self._check_header(state)
            self._catch_up(len(state["variables"]), len(state["groups"]))
            match = self._match(state, loading) if self._optimizer.built else None
            changes = self._check(state, match)
        undo = None if loading.is_strict or match else self.take()
        self._write(state, changes)
        self._waiting, self.waiting_arrays, self.is_from_config = None, (), False
        if match:
            self._write_records(state, match, loading)
        elif state["variables"] or state.get("frozen"):
            self._waiting = _Waiting(map_arrays(state, np.array), loading, undo)

    def _catch_up(self, variable_count: int, group_count: int) -> None:
        """Unfreezes what had been unfrozen when a state of this size was saved."""
        for callback in self._engine.link.unfreezers if self._optimizer.built else ():
            if len(self._engine.store.listed()) < variable_count or len(self._engine.groups) < group_count:
                callback.unfreeze()

    def after_build(self, newcomers: Sequence[Entry]) -> bool:
        """Gives them any state that has waited. Returns whether that was a whole optimizer's."""
        waiting, self._waiting = self._waiting, None
        if waiting is None:
            self._parking.hand_over(newcomers)
            return False
        try:
            with checks.reporting_damage():
                match = self._match(waiting.state, waiting.loading)
                self._check_records(waiting.state, match, {})
        except ValueError as error:
            if waiting.undo is None:
                raise
            warnings.warn(f"The optimizer starts afresh. {error}", stacklevel=2)
            self.restore(waiting.undo, Loading())
            return False
        self._write_records(waiting.state, match, waiting.loading)
        return True

    def _match(self, state: State, loading: Loading) -> Match:
        weights = loading.in_file or self._engine.roster.model_weights()
        return Match(state, self._engine.store, weights, loading.is_forgiving)

    def _check_header(self, state: State) -> None:
        checks.check_version(state["format_version"], FORMAT_VERSION)
        checks.check_form(state)
        if state["class_name"] != (name := type(self._optimizer).__name__):
            raise ValueError(f"The saved state is that of a {state['class_name']}, and this optimizer is a {name}.")

    def _check(self, state: State, match: Match | None) -> dict[Key, Any]:
        """Returns the changes of settings that the state calls for."""
        names = self._engine.groups.names()
        if len(state["groups"]) != len(names):
            raise ValueError(f"The saved state has the groups {state['groups']}, and this optimizer has {names}.")
        changes = self._changes(state)
        if match:
            self._check_records(state, match, changes)
        return changes

    def _changes(self, state: State) -> dict[Key, Any]:
        """What constructors were given is configuration and stays. What was assigned since, in either run, is state."""
        settings, changes = self._engine.settings, {}
        for group, name in {(DEFAULT, "learning_rate"), *settings.changed, *map(tuple, state["changed"])}:
            if name not in settings.specs:
                raise ValueError(f"The saved state sets `{name}`, which this optimizer does not have.")
            # A file from before an option existed leaves it as it is.
            saved = state["hyperparameters"][group].get(name, settings[name] if group == DEFAULT else FALL_BACK)
            own = settings.groups[group].get(name, FALL_BACK)
            is_dynamic = saved == _DYNAMIC or hyperparameters.is_dynamic(own)
            if not is_dynamic and name not in _NOT_RESTORED:
                changes[group, name] = saved if saved is FALL_BACK else hyperparameters.deserialize(saved)
        if state["hyperparameters"][DEFAULT]["manual_accumulation"]:
            changes[DEFAULT, "manual_accumulation"] = True
        return changes

    def _check_records(self, state: State, match: Match, changes: Mapping[Key, Any]) -> None:
        roster, trained = self._engine.roster, set(map(id, state["variables"]))
        try:
            with self._engine.settings.supposing(changes):
                roster.forget_variants()
                needs = {entry: roster.needs(entry) for entry in self._engine.store.entries.values()}
        finally:
            roster.forget_variants()
        counters = {spec for own in needs.values() for spec in own.counters}
        for entry, record in match.records.items():
            checks.check_variable(record, entry, needs[entry], counters, is_whole=id(record) in trained)
        for i, variable in enumerate(self.extras() if match.records else ()):
            checks.check_array(state["extras"][str(i)], tuple(variable.shape), f"'{variable.name}'")

    def _write(self, state: State, changes: Mapping[Key, Any]) -> None:
        engine, store = self._engine, self._engine.store
        engine.change(changes, assigned={key for key in map(tuple, state["changed"]) if key in changes})
        self.initial_rate = state["initial_learning_rate"]
        blocks.assign(engine.iterations, state["iterations"])
        if engine.rate_variable is not None and state["learning_rate"] is not None:
            blocks.assign(engine.rate_variable, state["learning_rate"])
        blocks.assign(store.tallies, [state["stats"][name] for name in TALLIES])
        blocks.assign(store.grad_norm, state["stats"]["grad_norm"])
        blocks.assign(store.last_rate, state["stats"]["last_rate"])
        self._write_extras(state)

    def _write_extras(self, state: State) -> None:
        for i, variable in enumerate(self.extras()):
            if state["extras"].get(str(i)) is not None:
                blocks.assign(variable, state["extras"][str(i)])

    def _write_records(self, state: State, match: Match, loading: Loading) -> None:
        engine = self._engine
        afresh = [entry for entry in match.unmatched if not _is_of_another_model(entry, loading.in_file)]
        counts = zip(afresh, engine.store.counts(UPDATES, afresh).get(), strict=True)
        lost = [entry.name for entry, count in counts if count or entry.is_listed]
        records.write(engine, match.records | dict.fromkeys(afresh, records.AFRESH))
        self._write_extras(state)
        self._parking = Parking(engine, match.parked, state.get("arrivals", 0))
        if lost and match.is_doubtful and state["iterations"]:
            warnings.warn(
                f"The saved state has nothing for {len(lost)} of the optimizer's variables, such as '{lost[0]}', so "
                "those start afresh. Files of keras-optx 0.1.0 lack the state of frozen variables.",
                stacklevel=2,
            )

    def starts_like(self, state: State) -> bool:
        """Whether `state` is that of a run which began with this class and this learning rate."""
        rates = (state["initial_learning_rate"], state["learning_rate"], _saved_rate(state))
        return state.get("class_name") == type(self._optimizer).__name__ and self.initial_rate in rates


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


def _is_of_another_model(entry: Entry, in_file: Candidates | None) -> bool:
    return in_file is not None and entry.had_model and records.position_of(entry.variable, in_file) is None


def map_arrays(state: State, function: Callable[[Any], Any]) -> dict[str, Any]:
    lists = {
        key: [records.map_slots(r, function) for r in state[key]] for key in ("variables", "frozen") if key in state
    }
    return {**state, **lists, "extras": records.map_present(state["extras"], function)}
