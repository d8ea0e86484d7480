"""Loaded state that is not in the optimizer's variables yet, and waits in the host's memory."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine.engine import Engine
from keras_optx.interface import Variable, backend
from keras_optx.saving import checks, records
from keras_optx.saving.checks import State
from keras_optx.saving.matching import Loading
from keras_optx.saving.records import Record
from keras_optx.settings.selection import Candidates
from keras_optx.state.entry import Entry
from keras_optx.state.slots import NOISE_STREAM

SavedWrapper = tuple[keras.optimizers.Optimizer, Sequence[Any]]  # With the saved values of its own variables.


@dataclasses.dataclass
class PendingState:
    """A whole saved state, whose records cannot be matched until the optimizer is built."""

    read: Callable[[], State]  # The state of a stock optimizer can be read only once ours is built.
    loading: Loading
    wrappers: Sequence[SavedWrapper] = ()  # Loss scaling or a `MultiOptimizer`, which resume only with the optimizer.
    restarted: list[Variable] = dataclasses.field(default_factory=list)  # Since loading, so their records are stale.
    has_written_slots: bool = False


class ParkedRecords:
    """The records of variables that a built optimizer has not met, such as frozen ones.

    Args:
        parked: Each record with its variable, or with `None` if it has to go by its path.
        arrivals: The number of variables that the saved run had met.
    """

    def __init__(
        self, engine: Engine, parked: Sequence[tuple[Record, Variable | None]] = (), arrivals: int = 0
    ) -> None:
        self._engine = engine
        self._parked = {id(record): (records.map_slots(record, np.array), owner) for record, owner in parked}
        self._absentees = max(arrivals - len(engine.store.entries), 0)

    def take(self, weights: Candidates | None, of_model_alone: bool) -> list[Record]:
        """The records to save, with their positions among `weights`."""
        placed = [(record, owner, records.position_of(owner, weights)) for record, owner in self._parked.values()]
        return [
            {**record, "position": position}
            for record, owner, position in placed
            if owner is None or position is not None or not of_model_alone
        ]

    def forget(self, variables: Sequence[Variable]) -> None:
        gone = set(map(id, variables))
        self._parked = {key: (record, owner) for key, (record, owner) in self._parked.items() if id(owner) not in gone}

    def owners(self) -> list[Variable]:
        return [owner for _, owner in self._parked.values() if owner is not None]

    @property
    def arrivals(self) -> int:
        return len(self._engine.store.entries) + self._absentees

    def hand_over(self, newcomers: Sequence[Entry]) -> None:
        """Writes the records of variables that the optimizer has just met."""
        keys = {r["path"] if v is None else backend.identity(v): key for key, (r, v) in self._parked.items()}
        found, store = {}, self._engine.store
        for entry in newcomers if keys else ():
            key = keys.get(backend.identity(entry.variable), keys.get(entry.name))
            if key in self._parked and self._fits(record := self._parked.pop(key)[0], entry):
                found[entry] = record
        records.write(self._engine, found)
        fresh = [entry for entry in newcomers if entry not in found]
        self._absentees = max(self._absentees - len(found), 0)
        if self._absentees and NOISE_STREAM in store.counters:  # Number them as the saved run would have.
            store.counts(NOISE_STREAM, fresh).set(range(self.arrivals - len(fresh), self.arrivals))
        self._warn_of_strays(fresh)

    def _fits(self, record: Record, entry: Entry) -> bool:
        engine = self._engine
        try:
            checks.check_listing([record], [entry.variable])
            needs = engine.roster.needs_under(engine.settings, {entry: records.role_in(record, entry)})
            checks.check_variable(record, entry, needs[entry], engine.store.counters_in_use, is_whole=False)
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
