"""Takes an optimizer's state, and writes loaded state once `comparison.py` has accepted it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_optx.engine import reports
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive
from keras_optx.interface import Variable, backend, keras_internals
from keras_optx.saving import assigned, checks, comparison, former_recipe, lora, records
from keras_optx.saving.checks import FORMAT_VERSION, State
from keras_optx.saving.matching import Loading, Match, OnMismatch
from keras_optx.saving.waiting import ParkedRecords, PendingState
from keras_optx.settings import RATE
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks
from keras_optx.state.entry import Entry
from keras_optx.state.slots import UPDATES
from keras_optx.state.store import TALLIES

_HOW_TO_RESUME = (
    "It was not built, so it starts afresh. To resume the saved run, give `fit` an `initial_epoch`, or call "
    "`optimizer.build(model.trainable_variables)` before `load_weights`."
)
_OF_VARIABLES = ("variables", "frozen", "model", "arrivals")


def _copied(source: Any) -> np.ndarray:
    return backend.to_numpy(source) if backend.is_variable(source) else np.array(source)


class StateIO:
    """Takes and restores the state of one optimizer."""

    def __init__(self, engine: Engine) -> None:
        self._optimizer = engine.owner
        self._engine = engine
        self._parked = ParkedRecords(engine)
        self._loaded: PendingState | None = None  # Loaded before the first `build`, which will write its slots.
        self.offer: PendingState | None = None  # From `load_weights`. Only a `fit` with `initial_epoch` loads it.

    @exclusive
    def take(self, read: Callable[[Any], Any] = _copied, in_file: Candidates | None = None) -> dict[str, Any]:
        """The state, with what `read` makes of each slot. Given `in_file`, it leaves out other models' variables."""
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
            "extras": {key: read(variable) for key, variable in records.extras(engine).items()},
        }

    def _take_records(self, read: Callable[[Any], Any], in_file: Candidates | None) -> dict[str, Any]:
        if self._loaded:
            return {key: value for key, value in self._loaded.read().items() if key in _OF_VARIABLES}
        engine, weights = self._engine, in_file or self._engine.roster.model_weights()
        entries = [entry for entry in engine.store.entries.values() if not _is_of_another_model(entry, in_file)]
        frozen = records.take(engine, [entry for entry in entries if not entry.is_listed], read, weights)
        return {
            "variables": records.take(engine, [entry for entry in entries if entry.is_listed], read, weights),
            "frozen": [*frozen, *self._parked.take(weights, of_model_alone=in_file is not None)],
            "model": weights.fingerprint if weights else None,
            "arrivals": self._parked.arrivals,
        }

    @exclusive
    def reset(self) -> None:
        engine, store = self._engine, self._engine.store
        engine.check_attached()
        self._parked, self._loaded, self.offer = ParkedRecords(engine), None, None
        records.write(engine, dict.fromkeys(store.entries.values(), records.AFRESH))
        for variable in (engine.iterations, store.tallies, store.grad_norm, store.last_rate):
            blocks.assign(variable, np.zeros(variable.shape))

    @exclusive
    def restart(self, variables: Sequence[Variable]) -> None:
        """Resets the state of `variables` alone, and drops any loaded state that waits for them."""
        entries = filter(None, map(self._engine.store.find, variables))
        records.write(self._engine, dict.fromkeys(entries, records.AFRESH))
        self._parked.forget(variables)
        for pending in filter(None, (self._loaded, self.offer)):
            pending.restarted = [*pending.restarted, *variables]

    def load_dict(self, state: State) -> None:
        checks.check_form(state)
        checks.check_complete(state)
        self.restore(state, Loading(rolls_back=True))

    def load_file(self, saved: PendingState) -> None:
        """Resumes from a file of Keras's. State that does not fit is passed over with a warning, as Keras does."""
        try:
            self.restore(saved.read(), saved.loading)
        except ValueError as error:
            return self.warn_of_skipping(str(error))
        for wrapper, values in saved.wrappers:
            if len(values) >= len(own := keras_internals.own_variables(wrapper)):
                for variable, value in zip(own, values, strict=False):
                    blocks.assign(variable, value)
        self.restart(saved.restarted)

    def warn_of_skipping(self, reason: str) -> None:
        warnings.warn(f"Skipping variable loading for optimizer '{self._optimizer.name}'. {reason}", stacklevel=3)

    @exclusive
    def restore(self, state: State, loading: Loading) -> None:
        """Loads `state`, or raises and changes nothing. An optimizer that is not built keeps the slots until it is."""
        self._engine.check_attached()
        state = self._readable(state)
        unfreezers, resumed, match = comparison.check_state(self._engine, state, loading)
        for callback in unfreezers:
            callback.unfreeze()
        self._write_header(state, resumed)
        self._loaded = self.offer = None
        if self._optimizer.built:
            self._write_records(state, match, loading)
        elif state["variables"] or state.get("frozen"):
            kept = records.map_arrays(state, blocks.kept)
            self._loaded = PendingState(lambda: kept, loading._replace(has_waited=True))

    def check(self, state: State, loading: Loading) -> None:
        """Raises what `restore` would, and changes nothing."""
        comparison.check_state(self._engine, self._readable(state), loading)

    def _readable(self, state: State) -> State:
        checks.check_form(state)
        return former_recipe.upgraded(self._engine, state)

    def after_build(self, newcomers: Sequence[Entry]) -> None:
        """Gives variables that the optimizer has just met any state that has waited for them."""
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            self._parked.hand_over(newcomers)
        else:
            try:
                self._write_slots(loaded)
            except ValueError as error:
                self.reset()
                if loaded.loading.on_mismatch is OnMismatch.REFUSE:
                    raise ValueError(
                        f"{error} The loaded state has been dropped, but for its hyperparameters."
                    ) from None
                warnings.warn(f"The optimizer starts afresh, with the loaded hyperparameters. {error}", stacklevel=2)
        if any(lora.is_factor(entry.name) for entry in newcomers):
            self._restart_zeroed_lora()

    def _restart_zeroed_lora(self) -> None:
        """Revives LoRA's factors, if a file zeroed them before the model had this optimizer."""
        model = self._engine.link.model
        self.restart(lora.redraw_zeroed(model.weights if model else self._engine.listed_variables()))

    def meet_variables(self) -> None:
        """Builds the optimizer and writes the slots that wait, for code that reads averages before any step."""
        if self.offer and not self.offer.has_written_slots:  # Reading its average does not accept the offer.
            if not self._optimizer.built and (weights := self.offer.loading.in_file):
                self._optimizer.build([weight for weight in weights.variables if weight.trainable])
            self._write_slots(self.offer)
        if self._loaded:
            self._build_for(self._loaded)
        if not self._engine.store.entries and (frozen := self._parked.owners()):  # The whole model is frozen.
            self._optimizer.build(frozen)

    def _build_for(self, loaded: PendingState) -> None:
        owned = Match(loaded.read(), [], loaded.loading.in_file, Loading(OnMismatch.LEAVE_OUT)).owned
        known = [variable for _, variable in owned.values() if variable.trainable]
        if (variables := known or self._engine.link.bound_variables()) is None:
            raise ValueError("The loaded state has not met its variables yet. Call `optimizer.bind(model)` first.")
        self._optimizer.build(variables)

    def before_fit(self, is_resumed: bool) -> None:
        """Loads or drops the offer as `fit` begins. `is_resumed` says whether `fit` has an `initial_epoch`."""
        engine = self._engine
        rate = reports.current_rate(engine)
        if rate is not engine.settings["learning_rate"] and not reports.batches_seen(engine):
            engine.given.add({RATE: rate})  # The script has called `learning_rate.assign`, which bypasses our setter.
        with keras_internals.strategy_scope(engine.link.model):
            if is_resumed and self.offer:
                engine.link.build_compiled()
                self.load_file(self._withdraw(self.offer))
            self.before_training()
            self._restart_zeroed_lora()

    def before_training(self) -> None:
        """Drops the offer with a warning. It runs before each step, and before Keras builds its training step."""
        if self.offer:
            self._withdraw(self.offer)
            self.warn_of_skipping(_HOW_TO_RESUME)

    def _withdraw(self, offer: PendingState) -> PendingState:
        self.offer = None
        # In a stateless scope, the reset would be traced into every step.
        if offer.has_written_slots and not keras_internals.in_stateless_scope():
            self.reset()
        return offer

    def _write_header(self, state: State, resumed: assigned.Resumed) -> None:
        engine, store = self._engine, self._engine.store
        assigned.write(engine, state, resumed)
        blocks.assign(engine.iterations, state["iterations"])
        blocks.assign(store.tallies, [state["stats"][name] for name in TALLIES])
        blocks.assign(store.grad_norm, state["stats"]["grad_norm"])
        blocks.assign(store.last_rate, state["stats"]["last_rate"])
        self._write_extras(state)

    def _write_extras(self, state: State) -> None:
        for key, variable in records.extras(self._engine).items():
            if (value := state["extras"].get(key)) is not None:
                blocks.assign(variable, value)

    def _write_slots(self, pending: PendingState) -> None:
        """Checks and writes the records of a state that has waited for the optimizer to be built."""
        state, loading = pending.read(), pending.loading
        self._write_records(state, comparison.check_records(self._engine, state, loading), loading)
        self.restart(pending.restarted)
        pending.has_written_slots = True

    def _write_records(self, state: State, match: Match, loading: Loading) -> None:
        engine, entries = self._engine, self._engine.store.entries
        saved = {entries[key]: record for key, (record, _) in match.owned.items() if key in entries}
        afresh = [e for e in entries.values() if e not in saved and not _is_of_another_model(e, loading.in_file)]
        counts = zip(afresh, engine.store.counts(UPDATES, afresh).get(), strict=True)
        lost = [entry.name for entry, count in counts if count or entry.is_listed]
        records.write(engine, saved | dict.fromkeys(afresh, records.AFRESH))
        self._write_extras(state)
        unmet = [owned for key, owned in match.owned.items() if key not in entries]
        # Keras brings some layers back without their LoRA. Factors that they get later are new.
        strays = [(record, None) for record in match.strays if not (loading.in_file and lora.is_factor(record["path"]))]
        self._parked = ParkedRecords(engine, [*unmet, *strays], state.get("arrivals", 0))
        may_have_had_state = match.strays or "frozen" not in state
        if lost and may_have_had_state and state["iterations"]:
            warnings.warn(
                f"The saved state has nothing for {len(lost)} of the optimizer's variables, such as '{lost[0]}', so "
                "those start afresh.",
                stacklevel=2,
            )


def _is_of_another_model(entry: Entry, in_file: Candidates | None) -> bool:
    return in_file is not None and entry.had_model and records.position_of(entry.variable, in_file) is None
