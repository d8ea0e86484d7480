"""Which variable each saved record belongs to, and what happens if that cannot be told.

A record's position among the model's weights is the surest sign. Without one, it is the order in which the optimizer
or the model lists its variables, and then the path, which automatic names can change.
"""

import collections
import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from keras_optx.backends import Variable, backend
from keras_optx.saving import checks
from keras_optx.saving.checks import State
from keras_optx.saving.records import Record
from keras_optx.settings.selection import Candidates
from keras_optx.state.entry import Entry
from keras_optx.state.store import Store


class OnMismatch(enum.Enum):
    """Whichever it is, the optimizer is then as if nothing had been loaded, or has all that fits."""

    REFUSE = enum.auto()  # State by hand. It is an error, even if it shows only at the first `build`.
    REFUSE_OR_WARN = enum.auto()  # A file. What shows only then is a warning, since the weights have long been loaded.
    LEAVE_OUT = enum.auto()  # A file that the optimizer itself came from, and which must load whatever differs.


class Loading(NamedTuple):
    on_mismatch: OnMismatch = OnMismatch.REFUSE
    in_file: Candidates | None = None  # The weights of the model whose file holds the state.
    has_waited: bool = False  # Whether the state was read earlier, so that layers may have been frozen since.
    must_cover: Collection[Entry] = ()  # The state does not fit if it has no record for one of these.
    rolls_back: bool = False  # Whether the state also replaces what the script has assigned since construction.


class Parked(NamedTuple):
    """A record whose variable the optimizer has not met. If that is not known, it goes by the path."""

    record: Record
    variable: Variable | None


class Match:
    """Pairs the records of `state` with variables, or raises if it does not fit."""

    def __init__(self, state: State, store: Store, weights: Candidates | None, loading: Loading) -> None:
        on_mismatch, has_waited = loading.on_mismatch, loading.has_waited
        trained, frozen, listed = state["variables"], state.get("frozen", []), store.listed()
        self.records: dict[Entry, Record] = {}
        self.parked: list[Parked] = []
        self._store = store
        self._open = {id(record): record for record in (*trained, *frozen)}
        if weights and state.get("model") == weights.fingerprint:
            self._by_position(weights)
        is_placed = any(id(record) not in self._open for record in trained) or (not trained and "frozen" in state)
        self._by_order(trained, [entry for entry in listed if not (is_placed and entry.had_model)])
        if has_waited and weights and not is_placed:
            self._by_order_in_model(trained, weights)
        self._by_name(list(store.entries.values()), lambda path: path)
        self._by_order(frozen, [entry for entry in store.entries.values() if not entry.is_listed])
        if on_mismatch is OnMismatch.LEAVE_OUT:
            self._by_name(listed, lambda path: tuple(path.split("/")[-2:]))
        is_left_over = any(id(record) in self._open for record in trained)
        self.parked += [Parked(record, None) for record in self._open.values()]
        self.unmatched = [entry for entry in store.entries.values() if entry not in self.records]
        self.is_doubtful = bool(self._open) or "frozen" not in state  # Whether those may have had state.

        of_trained = set(map(id, trained))
        is_frozen_since = any(id(r) in of_trained and v is not None and not v.trainable for r, v in self.parked)
        is_lacking = trained and not is_placed and any(entry.is_listed for entry in self.unmatched)
        is_uncovered = any(entry not in self.records for entry in loading.must_cover)
        has_too_much = not has_waited and (is_frozen_since or (is_left_over and not is_placed))
        if on_mismatch is not OnMismatch.LEAVE_OUT and (has_too_much or is_lacking or is_uncovered):
            checks.refuse_listing(trained, [entry.variable for entry in listed])

    def _place(self, record: Record, variable: Variable) -> None:
        checks.check_listing([record], [variable])
        if entry := self._store.find(variable):
            self.records[entry] = self._open.pop(id(record))
        else:
            self.parked.append(Parked(self._open.pop(id(record)), variable))

    def _by_position(self, weights: Candidates) -> None:
        for record in list(self._open.values()):
            if record.get("position") is not None:
                if record["position"] >= len(weights):
                    checks.refuse_damage(f"the model has no weight at the position of '{record['path']}'.")
                self._place(record, weights.variables[record["position"]])

    def _by_order(self, records: Sequence[Record], entries: Sequence[Entry]) -> None:
        records = [record for record in records if id(record) in self._open]
        variables = [entry.variable for entry in entries if entry not in self.records]
        if len(records) == len(variables) and all(map(checks.has_form_of, records, variables)):
            for record, variable in zip(records, variables, strict=True):
                self._place(record, variable)

    def _by_order_in_model(self, records: Sequence[Record], weights: Candidates) -> None:
        """If there is just one way to find them, in their order, among all its weights."""
        first, last = _earliest(records, weights.variables), _earliest(records[::-1], weights.variables[::-1])[::-1]
        is_certain = len(first) == len(records) and list(map(id, first)) == list(map(id, last))
        takes_all = {backend.identity(entry.variable) for entry in self._store.listed()} <= set(Candidates(first).keys)
        if is_certain and takes_all and not self.records:
            for record, variable in zip(records, first, strict=True):
                self._place(record, variable)

    def _by_name(self, entries: Sequence[Entry], name_of: Callable[[str], Hashable]) -> None:
        """Of two records with one name, the later is that of a layer which replaced the other."""
        records = {(name_of(r["path"]), tuple(r["shape"]), r["dtype"]): r for r in self._open.values()}
        names = {e: (name_of(e.name), e.shape, e.dtype) for e in entries if e not in self.records}
        bearers = collections.Counter(names.values())
        for entry, name in names.items():
            if name in records and bearers[name] == 1:
                self._place(records[name], entry.variable)


def _earliest(records: Sequence[Record], variables: Iterable[Variable]) -> list[Variable]:
    """For each record, the next of the variables that could be its own. The last part of a path is not automatic."""
    found: list[Variable] = []
    for variable in variables:
        if len(found) < len(records):
            record = records[len(found)]
            if checks.has_form_of(record, variable) and record["path"].split("/")[-1] == variable.name:
                found.append(variable)
    return found
