"""Saved state, and its three steps of loading: validate, match and write. Nothing changes before the third."""

import contextlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optx.backends import Variable, backend
from keras_optx.engine import reports
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.link import Unfreezer
from keras_optx.engine.roster import supposing_roles
from keras_optx.saving import assigned, checks, records
from keras_optx.saving.checks import FORMAT_VERSION, State
from keras_optx.saving.matching import Loading, Match, OnMismatch
from keras_optx.saving.waiting import Waiting
from keras_optx.settings import DEFAULT, Key, hyperparameters
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks
from keras_optx.state.entry import Entry
from keras_optx.state.slots import UPDATES
from keras_optx.state.store import TALLIES

HOW_TO_RESUME = "To resume from it regardless, call `optimizer.build(model.trainable_variables)` before loading."


def _copied(source: Any) -> np.ndarray:
    return backend.to_numpy(source) if backend.is_variable(source) else np.array(source)


class StateIO:
    """Takes and restores the state of one optimizer."""

    def __init__(self, engine: Engine) -> None:
        self._optimizer = engine.owner
        self._engine = engine
        self.initial_rate = _describe_rate(engine.settings["learning_rate"])
        self.is_from_config = False
        self.is_built_by_keras = False
        self.is_starting_point = False  # Whether what was loaded may have been meant for its weights alone.
        self.saved_scale: Sequence[tuple[Variable, Any]] = ()  # Keras loads loss scaling before what is within it.
        self._waiting = Waiting(engine)
        # Before and after state was loaded ahead of the first `build`, since that may have to be undone.
        self._around_loading: tuple[assigned.Snapshot, assigned.Snapshot] | None = None

    @exclusive
    def take(self, read: Callable[[Any], Any] = _copied, in_file: Candidates | None = None) -> dict[str, Any]:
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
            "learning_rate_scale": engine.settings.rate_scale,
            "groups": engine.groups.names(),
            "hyperparameters": [{k: assigned.plain(v) for k, v in values.items()} for values in engine.settings.groups],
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
        engine, weights = self._engine, in_file or self._engine.roster.model_weights()
        entries = [entry for entry in engine.store.entries.values() if not _is_of_another_model(entry, in_file)]
        own = {
            "variables": records.take(engine, [entry for entry in entries if entry.is_listed], read, weights),
            "frozen": records.take(engine, [entry for entry in entries if not entry.is_listed], read, weights),
            "model": weights.fingerprint if weights else None,
        }
        return self._waiting.take(own, weights, of_model_alone=in_file is not None)

    def extras(self) -> list[Any]:
        """Variables that a subclass added in Keras's way."""
        own = (self._engine.iterations, self._engine.rate_variable)
        return [variable for variable in self._engine.keras_variables if not any(variable is v for v in own)]

    @exclusive
    def reset(self) -> None:
        engine, store = self._engine, self._engine.store
        engine.check_attached()
        self._waiting, self._around_loading, self.is_starting_point = Waiting(engine), None, False
        records.write(engine, dict.fromkeys(store.entries.values(), records.AFRESH))
        for variable in (engine.iterations, store.tallies, store.grad_norm, store.last_rate):
            blocks.assign(variable, np.zeros(variable.shape))

    def load_dict(self, state: State) -> None:
        self._check_header(state)
        checks.check_complete(state)
        self.restore(state, Loading())

    @exclusive
    def restore(self, state: State, loading: Loading) -> None:
        """Loads `state`, or raises and changes nothing. An optimizer that is not built keeps the slots until it is."""
        self._engine.check_attached()
        self._check_header(state)
        for callback in self._unfreezers_for(state, loading):
            callback.unfreeze()
        match, changes = self._check(state, loading)
        is_built = self._optimizer.built
        before = (
            self._around_loading[0] if self._around_loading else assigned.Snapshot.of(self._engine, self.initial_rate)
        )
        self._write(state, changes)
        self._around_loading = None if is_built else (before, assigned.Snapshot.of(self._engine, self.initial_rate))
        self.is_from_config = self.is_starting_point = False
        if is_built:
            self._write_records(state, match, loading)
        elif state["variables"] or state.get("frozen"):
            self._waiting = Waiting.for_first_build(self._engine, state, loading)
        else:
            self._waiting = Waiting(self._engine)

    def check(self, state: State, loading: Loading) -> None:
        """Raises what `restore` would."""
        self._check_header(state)
        if not self._unfreezers_for(state, loading):
            self._check(state, loading)

    def _unfreezers_for(self, state: State, loading: Loading) -> list[Unfreezer]:
        """Those that had acted when the state was saved. It raises unless they make it fit."""
        engine, needed = self._engine, []
        with contextlib.ExitStack() as rehearsal:
            for callback in engine.link.unfreezers if self._optimizer.built else ():
                if len(engine.store.listed()) < len(state["variables"]) or len(engine.groups) < len(state["groups"]):
                    rehearsal.enter_context(callback.rehearsal())
                    needed.append(callback)
            if needed:
                self._check(state, loading)
        return needed

    def after_build(self, newcomers: Sequence[Entry]) -> None:
        """Gives them any state that has waited."""
        if self._waiting.whole is None:
            return self._waiting.hand_over(newcomers)
        state, loading = self._waiting.whole
        try:
            match = self._match(state, loading, has_waited=True)
            self._check_records(state, match, {})
        except ValueError as error:
            self._undo_loading()
            if loading.on_mismatch is OnMismatch.REFUSE:
                raise ValueError(f"{error} The state that was loaded has been dropped.") from None
            return warnings.warn(f"The optimizer starts afresh. {error}", stacklevel=2)
        self._write_records(state, match, loading)

    def _undo_loading(self) -> None:
        assert self._around_loading
        assigned.undo(self._engine, *self._around_loading)
        self.initial_rate = self._around_loading[0].initial_rate
        self.reset()

    def meet_variables(self) -> None:
        """Builds an optimizer whose state waits, for what needs that before any step."""
        if self._waiting.whole is not None:
            state, loading = self._waiting.whole
            placed = Match(state, self._engine.store, loading.in_file, OnMismatch.LEAVE_OUT).parked
            known = [variable for _, variable in placed if variable is not None and variable.trainable]
            if (variables := known or self._engine.link.bound_variables()) is None:
                raise ValueError("The loaded state has not met its variables yet. Call `optimizer.bind(model)` first.")
            self._build_to_read(variables)
        if not self._engine.store.entries and (frozen := self._waiting.owners()):  # A model that is only to predict.
            self._build_to_read(frozen)

    def _build_to_read(self, variables: Sequence[Variable]) -> None:
        is_starting_point, self.is_starting_point = self.is_starting_point, False
        self._optimizer.build(variables)
        self.is_starting_point = is_starting_point and self._around_loading is not None

    def before_fit(self, is_resumed: bool) -> None:
        """Called as `fit` begins. `is_resumed` says whether it was given an `initial_epoch`."""
        if is_resumed:
            self.is_starting_point = False

    def before_training(self) -> None:
        """Called before Keras makes the step for `fit` or `train_on_batch`."""
        self.drop_finished_run()

    def drop_finished_run(self) -> None:
        """As training begins. A run whose learning rate has reached its end is not one to resume."""
        is_starting_point, self.is_starting_point = self.is_starting_point, False
        if is_starting_point and reports.has_ended_by(self._engine, reports.batches_seen(self._engine)):
            self._undo_loading()
            warnings.warn(
                f"Skipping variable loading for optimizer '{self._optimizer.name}': the saved run had reached the end "
                f"of its schedule, so this one starts afresh. {HOW_TO_RESUME}",
                stacklevel=2,
            )

    def _match(self, state: State, loading: Loading, has_waited: bool = False) -> Match:
        is_early = not self._optimizer.built
        is_judged = not is_early or loading.on_mismatch is OnMismatch.REFUSE
        weights = (loading.in_file or self._engine.roster.model_weights()) if is_judged else None
        return Match(state, self._engine.store, weights, loading.on_mismatch, has_waited or is_early)

    def _check_header(self, state: State) -> None:
        checks.check_form(state)
        if state["class_name"] != (name := type(self._optimizer).__name__):
            raise ValueError(f"The saved state is that of a {state['class_name']}, and this optimizer is a {name}.")

    def _check(self, state: State, loading: Loading) -> tuple[Match, dict[Key, Any]]:
        """Returns whose each record is, and the changes of settings that the state calls for."""
        match = self._match(state, loading)
        names = self._engine.groups.names()
        if len(state["groups"]) != len(names):
            raise ValueError(f"The saved state has the groups {state['groups']}, and this optimizer has {names}.")
        changes = assigned.changes_for(self._engine.settings, state)
        self._check_records(state, match, changes)
        return match, changes

    def _check_records(self, state: State, match: Match, changes: Mapping[Key, Any]) -> None:
        roster, trained = self._engine.roster, set(map(id, state["variables"]))
        try:
            with self._engine.settings.supposing(changes):
                roster.forget_variants()
                roles = roster.reshaped_by({entry: records.role_in(r, entry) for entry, r in match.records.items()})
                with supposing_roles(roles):
                    needs = {entry: roster.needs(entry) for entry in self._engine.store.entries.values()}
        finally:
            roster.forget_variants()
        if stuck := self._engine.stuck_in_a_trace(roles):
            raise ValueError(
                f"The saved run saw variable '{stuck.name}' as another matrix than a step that is already traced does. "
                "Load before tracing, or call `optimizer.bind(model)` before the optimizer is built."
            )
        counters = {spec for own in needs.values() for spec in own.counters}
        for entry, record in match.records.items():
            checks.check_variable(record, entry, needs[entry], counters, is_whole=id(record) in trained)
        for i, variable in enumerate(self.extras()):
            if match.records and str(i) not in state["extras"]:
                raise ValueError(f"The saved state lacks the optimizer's own variable '{variable.name}'.")
            checks.check_array(state["extras"].get(str(i)), tuple(variable.shape), f"'{variable.name}'")

    def _write(self, state: State, changes: Mapping[Key, Any]) -> None:
        engine, store = self._engine, self._engine.store
        engine.change(changes, assigned={key for key in map(tuple, state["changed"]) if key in changes})
        engine.rescale_schedule(float(state.get("learning_rate_scale", 1.0)))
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
        self._waiting = Waiting(engine, match.parked, state.get("arrivals", 0))
        if lost and match.is_doubtful and state["iterations"]:
            warnings.warn(
                f"The saved state has nothing for {len(lost)} of the optimizer's variables, such as '{lost[0]}', so "
                "those start afresh. The oldest files lack the state of frozen variables.",
                stacklevel=2,
            )

    def starts_like(self, state: State) -> bool:
        """Whether `state` is that of a run which began with this class and this learning rate."""
        rates = (
            state["initial_learning_rate"],
            state["learning_rate"],
            state["hyperparameters"][DEFAULT]["learning_rate"],
        )
        return state.get("class_name") == type(self._optimizer).__name__ and self.initial_rate in rates


def _describe_rate(rate: Any) -> Any:
    if not isinstance(rate, hyperparameters.Schedule):
        return assigned.plain(rate)
    try:
        return json.dumps([type(rate).__name__, rate.get_config()], sort_keys=True)
    except (NotImplementedError, TypeError):
        return type(rate).__name__


def _is_of_another_model(entry: Entry, in_file: Candidates | None) -> bool:
    return in_file is not None and entry.had_model and records.position_of(entry.variable, in_file) is None
