"""Saved records that have not met their variable: it is frozen, or the optimizer is not built yet."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optx.backends import Variable, backend
from keras_optx.engine.engine import Engine
from keras_optx.engine.roster import supposing_roles
from keras_optx.saving import checks, records
from keras_optx.saving.checks import State
from keras_optx.saving.matching import Loading, Parked
from keras_optx.saving.records import Record
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks
from keras_optx.state.entry import Entry
from keras_optx.state.slots import NOISE_STREAM

_OF_VARIABLES = ("variables", "frozen", "model", "arrivals")


class Waiting:
    """It holds them in the host's memory. `arrivals` is the number of variables that the saved run had met."""

    def __init__(self, engine: Engine, parked: Sequence[Parked] = (), arrivals: int = 0) -> None:
        self._engine = engine
        self._parked = {id(record): Parked(records.map_slots(record, np.array), owner) for record, owner in parked}
        self._absentees = max(arrivals - len(engine.store.entries), 0)
        # Before the first `build`, a whole state waits, since some ways of matching go by all of it.
        self.whole: tuple[State, Loading] | None = None
        self.void: list[Variable] = []  # Variables whose records in `whole` are not to be used.

    @classmethod
    def for_first_build(cls, engine: Engine, state: State, loading: Loading) -> "Waiting":
        waiting = cls(engine)
        waiting.whole = records.map_arrays(state, blocks.kept), loading._replace(has_waited=True)
        return waiting

    def take(self, own: dict[str, Any], weights: Candidates | None, of_model_alone: bool) -> dict[str, Any]:
        """`own`, the records of the variables that the optimizer has met, with these."""
        if self.whole:
            return {key: self.whole[0][key] for key in _OF_VARIABLES if key in self.whole[0]}
        placed = [(record, owner, records.position_of(owner, weights)) for record, owner in self._parked.values()]
        parked = [
            {**record, "position": position}
            for record, owner, position in placed
            if owner is None or position is not None or not of_model_alone
        ]
        return {**own, "frozen": [*own["frozen"], *parked], "arrivals": self._arrivals}

    def forget(self, variables: Sequence[Variable]) -> None:
        gone = set(map(id, variables))
        self._parked = {key: parked for key, parked in self._parked.items() if id(parked.variable) not in gone}
        self.void += variables if self.whole else ()

    def owners(self) -> list[Variable]:
        return [owner for _, owner in self._parked.values() if owner is not None]

    @property
    def _arrivals(self) -> int:
        return len(self._engine.store.entries) + self._absentees

    def hand_over(self, newcomers: Sequence[Entry]) -> None:
        """Gives those that have just got their entries any state that waited for them."""
        keys = {r["path"] if v is None else backend.identity(v): key for key, (r, v) in self._parked.items()}
        found, store = {}, self._engine.store
        for entry in newcomers if keys else ():
            key = keys.get(backend.identity(entry.variable), keys.get(entry.name))
            if key in self._parked and self._fits(record := self._parked.pop(key).record, entry):
                found[entry] = record
        records.write(self._engine, found)
        fresh = [entry for entry in newcomers if entry not in found]
        self._absentees = max(self._absentees - len(found), 0)
        if self._absentees and NOISE_STREAM in store.counters:  # As if the run had never stopped.
            store.counts(NOISE_STREAM, fresh).set(range(self._arrivals - len(fresh), self._arrivals))
        self._warn_of_strays(fresh)

    def _fits(self, record: Record, entry: Entry) -> bool:
        try:
            checks.check_listing([record], [entry.variable])
            with supposing_roles({entry: records.role_in(record, entry)}):
                needs = self._engine.roster.needs(entry)
            checks.check_variable(record, entry, needs, self._engine.store.counters_in_use, is_whole=False)
        except ValueError as error:
            warnings.warn(f"Variable '{entry.name}' starts afresh. {error}", stacklevel=2)
            return False
        return True

    def _warn_of_strays(self, fresh: Sequence[Entry]) -> None:
        strays = {tuple(record["shape"]): record["path"] for record, owner in self._parked.values() if owner is None}
        if entry := next((entry for entry in fresh if entry.shape in strays), None):
            self._engine.warn_once(
                "strays",
                f"Variable '{entry.name}' starts afresh. The loaded state has that of '{strays[entry.shape]}', which "
                "may be the same under another name. To tell, call `optimizer.bind(model)` before saving and loading.",
            )
