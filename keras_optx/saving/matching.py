"""Which variable each saved record belongs to.

A record's position among the model's weights is the surest sign. Without one, it is the order in which the optimizer
lists its variables, and then the path, which automatic names can change.
"""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from keras_optx.backends import Variable
from keras_optx.saving import checks
from keras_optx.saving.checks import State
from keras_optx.saving.records import Record
from keras_optx.settings.selection import Candidates
from keras_optx.state.entry import Entry
from keras_optx.state.store import Store


class Parked(NamedTuple):
    """A record whose variable the optimizer has not met. If that is not known, it goes by the path."""

    record: Record
    variable: Variable | None


class Match:
    """Raises if `state` does not fit. With `is_forgiving`, what does not is only left out."""

    def __init__(self, state: State, store: Store, weights: Candidates | None, is_forgiving: bool) -> None:
        trained, frozen, listed = state["variables"], state.get("frozen", []), store.listed()
        self.records: dict[Entry, Record] = {}
        self.parked: list[Parked] = []
        self._open = {id(record): record for record in (*trained, *frozen)}
        if weights and state.get("model") == weights.fingerprint:
            self._by_position(store, weights)
        is_placed = any(id(record) not in self._open for record in trained) or (not trained and "frozen" in state)
        follows = any(slot is None for record in trained for slot in record["slots"].values())
        self._by_order(trained, [entry for entry in listed if not (is_placed and entry.had_model)])
        if not follows:  # TensorFlow restores a checkpoint's slots in the order of the list.
            self._by_name(list(store.entries.values()), lambda path: path)
        self._by_order(frozen, [entry for entry in store.entries.values() if not entry.is_listed])
        if is_forgiving:
            self._by_name(listed, lambda path: tuple(path.split("/")[-2:]))
        unplaced = [record for record in trained if id(record) in self._open]
        self.parked += [Parked(record, None) for record in self._open.values()]
        self.unmatched = [entry for entry in store.entries.values() if entry not in self.records]
        self.is_doubtful = bool(self._open) or "frozen" not in state  # Whether those may have had state.

        of_trained = set(map(id, trained))
        is_frozen_since = any(id(r) in of_trained and v is not None and not v.trainable for r, v in self.parked)
        is_uneven = unplaced or (trained and any(entry.is_listed for entry in self.unmatched))
        if not is_forgiving and (is_frozen_since or (is_uneven and not is_placed)):
            checks.refuse_listing(trained, listed)

    def _pair(self, record: Record, entry: Entry) -> None:
        self.records[entry] = self._open.pop(id(record))

    def _by_position(self, store: Store, weights: Candidates) -> None:
        for record in list(self._open.values()):
            if record.get("position") is not None:
                variable = weights.variables[record["position"]]
                if entry := store.find(variable):
                    checks.check_listing([record], [entry])
                    self._pair(record, entry)
                else:
                    self.parked.append(Parked(self._open.pop(id(record)), variable))

    def _by_order(self, records: Sequence[Record], entries: Sequence[Entry]) -> None:
        records = [record for record in records if id(record) in self._open]
        entries = [entry for entry in entries if entry not in self.records]
        if len(records) == len(entries) and all(map(checks.has_form_of, records, entries)):
            for record, entry in zip(records, entries, strict=True):
                self._pair(record, entry)

    def _by_name(self, entries: Sequence[Entry], name_of: Callable[[str], Hashable]) -> None:
        """Of two records with one name, the later is that of a layer which replaced the other."""
        records = {(name_of(r["path"]), tuple(r["shape"]), r["dtype"]): r for r in self._open.values()}
        names = {e: (name_of(e.name), e.shape, e.dtype) for e in entries if e not in self.records}
        bearers = collections.Counter(names.values())
        for entry, name in names.items():
            if name in records and bearers[name] == 1:
                self._pair(records[name], entry)
