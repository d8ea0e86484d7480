"""Saved state, and its three steps of loading: validate, match and write. Nothing changes before the third."""

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optx.backends import Variable, backend, keras_internals
from keras_optx.engine import reports
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.link import Unfreezer
from keras_optx.engine.roster import supposing_roles
from keras_optx.saving import assigned, checks, lora, records
from keras_optx.saving.checks import FORMAT_VERSION, State
from keras_optx.saving.matching import Loading, Match, OnMismatch
from keras_optx.saving.offer import Offer
from keras_optx.saving.waiting import Waiting
from keras_optx.settings import RATE, Key
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks
from keras_optx.state.entry import Entry
from keras_optx.state.slots import UPDATES
from keras_optx.state.store import TALLIES

_HOW_TO_RESUME = (
    "It was not built, so it starts afresh. To resume the saved run, give `fit` an `initial_epoch`, or call "
    "`optimizer.build(model.trainable_variables)` before `load_weights`."
)


def _copied(source: Any) -> np.ndarray:
    return backend.to_numpy(source) if backend.is_variable(source) else np.array(source)


class StateIO:
    """Takes and restores the state of one optimizer."""

    def __init__(self, engine: Engine) -> None:
        self._optimizer = engine.owner
        self._engine = engine
        self.is_built_by_keras = False
        self.offer: Offer | None = None  # From `load_weights`, to an optimizer that was not built.
        self._waiting = Waiting(engine)
        # Before and after state was loaded ahead of the first `build`, since that may have to be undone.
        self._around_loading: tuple[assigned.Snapshot, assigned.Snapshot] | None = None

    @exclusive
    def take(self, read: Callable[[Any], Any] = _copied, in_file: Candidates | None = None) -> dict[str, Any]:
        """The state, with what `read` makes of each slot. A model's file leaves out what is left of earlier models."""
        engine, store = self._engine, self._engine.store
        engine.check_attached()
        return {
            "format_version": FORMAT_VERSION,
            "class_name": type(self._optimizer).__name__,
            "iterations": int(backend.to_numpy(engine.iterations)),
            **assigned.take(engine),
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
        self._waiting, self._around_loading, self.offer = Waiting(engine), None, None
        records.write(engine, dict.fromkeys(store.entries.values(), records.AFRESH))
        for variable in (engine.iterations, store.tallies, store.grad_norm, store.last_rate):
            blocks.assign(variable, np.zeros(variable.shape))

    @exclusive
    def restart(self, variables: Sequence[Variable]) -> None:
        """Forgets the training of those variables alone, and any loaded state that waits for them."""
        entries = filter(None, map(self._engine.store.find, variables))
        records.write(self._engine, dict.fromkeys(entries, records.AFRESH))
        self._waiting.forget(variables)
        if self.offer:
            self.offer.void += variables

    def load_dict(self, state: State) -> None:
        self._check_header(state)
        checks.check_complete(state)
        self.restore(state, Loading(rolls_back=True))

    def load_offer(self, offer: Offer) -> None:
        """Resumes from a file of Keras's. State that does not fit is passed over with a warning, as Keras does."""
        try:
            self.restore(offer.read(), offer.loading)
        except ValueError as error:
            return self.warn_of_skipping(str(error))
        for wrapper, values in offer.wrappers:
            if len(values) >= len(own := keras_internals.own_variables(wrapper)):
                for variable, value in zip(own, values, strict=False):
                    blocks.assign(variable, value)
        self.restart(offer.void)

    def warn_of_skipping(self, reason: str) -> None:
        warnings.warn(f"Skipping variable loading for optimizer '{self._optimizer.name}'. {reason}", stacklevel=3)

    @exclusive
    def restore(self, state: State, loading: Loading) -> None:
        """Loads `state`, or raises and changes nothing. An optimizer that is not built keeps the slots until it is."""
        self._engine.check_attached()
        self._check_header(state)
        for callback in self._unfreezers_for(state, loading):
            callback.unfreeze()
        match, resumed = self._check(state, loading)
        is_built = self._optimizer.built
        before = self._around_loading[0] if self._around_loading else assigned.Snapshot.of(self._engine)
        self._write(state, resumed)
        self._around_loading = None if is_built else (before, assigned.Snapshot.of(self._engine))
        self.offer = None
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
        """Gives variables that the optimizer has just met any state that has waited for them."""
        if self._waiting.whole is None:
            self._waiting.hand_over(newcomers)
        else:
            self._write_waiting(*self._waiting.whole)
        if any(lora.is_factor(entry.name) for entry in newcomers):
            self._restart_zeroed_lora()

    def _write_waiting(self, state: State, loading: Loading) -> None:
        void = self._waiting.void
        try:
            match = self._match(state, loading)
            self._check_records(state, match, {})
        except ValueError as error:
            assert self._around_loading
            assigned.undo(self._engine, *self._around_loading)
            self.reset()
            if loading.on_mismatch is OnMismatch.REFUSE:
                raise ValueError(f"{error} The state that was loaded has been dropped.") from None
            return warnings.warn(f"The optimizer starts afresh. {error}", stacklevel=2)
        self._write_records(state, match, loading)
        self.restart(void)

    def _restart_zeroed_lora(self) -> None:
        """Revives LoRA's factors if a file has zeroed them while the model did not have this optimizer."""
        model = self._engine.link.model
        self.restart(lora.redraw_zeroed(model.weights if model else self._engine.listed_variables()))

    def meet_variables(self) -> None:
        """Gives loaded state its variables, for what reads the slots before any step."""
        if self.offer:
            self._show(self.offer)
        if self._waiting.whole is not None:
            self._build_for(*self._waiting.whole)
        if not self._engine.store.entries and (frozen := self._waiting.owners()):  # A model that is only to predict.
            self._optimizer.build(frozen)

    def _build_for(self, state: State, loading: Loading) -> None:
        placed = Match(state, self._engine.store, loading.in_file, Loading(OnMismatch.LEAVE_OUT)).parked
        known = [variable for _, variable in placed if variable is not None and variable.trainable]
        if (variables := known or self._engine.link.bound_variables()) is None:
            raise ValueError("The loaded state has not met its variables yet. Call `optimizer.bind(model)` first.")
        self._optimizer.build(variables)

    def _show(self, offer: Offer) -> None:
        """Reading the file's average is no reason to resume, so this takes the slots and nothing else."""
        if offer.is_on_show:
            return
        assert offer.loading.in_file is not None
        if not self._optimizer.built:
            self._optimizer.build([weight for weight in offer.loading.in_file.variables if weight.trainable])
        match = self._match(state := offer.read(), offer.loading)
        self._check_records(state, match, {})
        self._write_records(state, match, offer.loading)
        self.restart(list(offer.void))
        offer.is_on_show = True

    def before_fit(self, is_resumed: bool) -> None:
        """Called as `fit` begins. `is_resumed` says whether it was given an `initial_epoch`."""
        engine = self._engine
        rate = reports.current_rate(engine)
        if rate is not engine.settings["learning_rate"] and not reports.batches_seen(engine):
            engine.given.add({RATE: rate})  # The script has called `learning_rate.assign`, which tells us nothing.
        with keras_internals.strategy_scope(engine.link.model):
            if is_resumed and self.offer:
                engine.link.build_compiled()
                self.load_offer(self._withdraw(self.offer))
            self.before_training()
            self._restart_zeroed_lora()

    def before_training(self) -> None:
        """Called before each step, and before Keras makes one. It is then too late to resume from an offer."""
        if self.offer:
            self._withdraw(self.offer)
            self.warn_of_skipping(_HOW_TO_RESUME)

    def _withdraw(self, offer: Offer) -> Offer:
        self.offer = None
        if offer.is_on_show and not keras_internals.in_stateless_scope():  # There, it would be part of each step.
            self.reset()
        return offer

    def _match(self, state: State, loading: Loading) -> Match:
        is_early = not self._optimizer.built
        is_judged = not is_early or loading.on_mismatch is OnMismatch.REFUSE
        weights = (loading.in_file or self._engine.roster.model_weights()) if is_judged else None
        return Match(state, self._engine.store, weights, loading._replace(has_waited=loading.has_waited or is_early))

    def _check_header(self, state: State) -> None:
        checks.check_form(state)
        if state["class_name"] != (name := type(self._optimizer).__name__):
            raise ValueError(f"The saved state is that of a {state['class_name']}, and this optimizer is a {name}.")

    def _check(self, state: State, loading: Loading) -> tuple[Match, assigned.Resumed]:
        """Returns whose each record is, and the hyperparameters that follow the state."""
        match, resumed = self._match(state, loading), assigned.resumed_from(self._engine, state, loading)
        self._check_records(state, match, resumed.changes)
        return match, resumed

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

    def _write(self, state: State, resumed: assigned.Resumed) -> None:
        engine, store = self._engine, self._engine.store
        assigned.write(engine, state, resumed)
        blocks.assign(engine.iterations, state["iterations"])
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
        parked = match.parked
        if loading.in_file:  # Keras brings some layers back without their LoRA. Factors that they get later are new.
            parked = [own for own in parked if own.variable is not None or not lora.is_factor(own.record["path"])]
        self._waiting = Waiting(engine, parked, state.get("arrivals", 0))
        if lost and match.is_doubtful and state["iterations"]:
            warnings.warn(
                f"The saved state has nothing for {len(lost)} of the optimizer's variables, such as '{lost[0]}', so "
                "those start afresh.",
                stacklevel=2,
            )


def _is_of_another_model(entry: Entry, in_file: Candidates | None) -> bool:
    return in_file is not None and entry.had_model and records.position_of(entry.variable, in_file) is None
