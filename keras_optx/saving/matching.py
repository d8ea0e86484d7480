"""Which variable each saved record belongs to, and what happens if that cannot be told.

A record's position among the model's weights is the surest sign. Without one, it goes by the order of the variables,
and last by its path, which automatic layer names can change.
"""

import collections
import enum
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from keras_optx.interface import Variable, backend
from keras_optx.saving import checks
from keras_optx.saving.checks import State
from keras_optx.saving.records import Record
from keras_optx.settings.selection import Candidates
from keras_optx.state.entry import Entry


class OnMismatch(enum.Enum):
    """What loading does with state that does not fit."""

    REFUSE = enum.auto()  # Raise, even if the mismatch shows only at the first `build`.
    REFUSE_OR_WARN = enum.auto()  # Raise, but only warn at the first `build`, when the weights have long been loaded.
    LEAVE_OUT = enum.auto()  # Take what fits. The optimizer itself came from this file, which must always load.


class Loading(NamedTuple):
    """The circumstances in which state is loaded."""

    on_mismatch: OnMismatch = OnMismatch.REFUSE
    in_file: Candidates | None = None  # The weights of the model whose file holds the state.
    has_waited: bool = False  # Whether the state was read earlier, so that layers may have been frozen since.
    must_cover: Collection[Variable] = ()  # The state does not fit if it has no record for one of these.
    rolls_back: bool = False  # Whether the state also replaces what the script has assigned since construction.


class Match:
    """Pairs the records of `state` with variables, or raises if the state does not fit. It changes nothing.

    Attributes:
        owned: Each record whose variable is known, with that variable, by the variable's identity.
        strays: The other records.
    """

    def __init__(self, state: State, entries: Sequence[Entry], weights: Candidates | None, loading: Loading) -> None:
        trained, listed = state["variables"], [entry for entry in entries if entry.is_listed]
        self.owned: dict[Hashable, tuple[Record, Variable]] = {}
        self._open = {id(record): record for record in (*trained, *state.get("frozen", ()))}
        if weights and state.get("model") == weights.fingerprint:
            self._by_position(weights)
        has_positions = len(self._left(trained)) < len(trained) or (not trained and "frozen" in state)
        unplaced = [entry for entry in self._lacking(listed) if not (has_positions and entry.had_model)]
        self._by_order(self._left(trained), unplaced, weights if loading.has_waited and not has_positions else None)
        self._by_path(entries, slice(None))
        if loading.on_mismatch is OnMismatch.LEAVE_OUT:  # The first release saved no positions, and models get renamed.
            self._by_path(listed, slice(-2, None))
        elif not self._fits(trained, entries, has_positions, loading):
            checks.refuse_listing(trained, [entry.variable for entry in listed])
        self.strays = list(self._open.values())

    def record_of(self, entry: Entry) -> Record | None:
        found = self.owned.get(backend.identity(entry.variable))
        return found[0] if found else None

    def variables_of(self, records: Sequence[Record]) -> list[Variable]:
        """The variables of `records`, as far as they are known."""
        wanted = set(map(id, records))
        return [variable for record, variable in self.owned.values() if id(record) in wanted]

    def _fits(self, trained: Sequence[Record], entries: Sequence[Entry], has_positions: bool, loading: Loading) -> bool:
        if any(backend.identity(variable) not in self.owned for variable in loading.must_cover):
            return False
        if trained and not has_positions and any(entry.is_listed for entry in self._lacking(entries)):
            return False
        met = {backend.identity(entry.variable) for entry in entries}
        is_frozen_here = any(not v.trainable and backend.identity(v) not in met for v in self.variables_of(trained))
        is_left_over = not has_positions and bool(self._left(trained))
        return loading.has_waited or not (is_frozen_here or is_left_over)

    def _left(self, records: Sequence[Record]) -> list[Record]:
        return [record for record in records if id(record) in self._open]

    def _lacking(self, entries: Sequence[Entry]) -> list[Entry]:
        return [entry for entry in entries if self.record_of(entry) is None]

    def _place(self, record: Record, variable: Variable) -> None:
        checks.check_listing([record], [variable])
        self.owned[backend.identity(variable)] = self._open.pop(id(record)), variable

    def _by_position(self, weights: Candidates) -> None:
        for record in list(self._open.values()):
            if record.get("position") is not None:
                if record["position"] >= len(weights):
                    checks.refuse_damage(f"the model has no weight at the position of '{record['path']}'.")
                self._place(record, weights.variables[record["position"]])

    def _by_order(self, records: Sequence[Record], entries: Sequence[Entry], weights: Candidates | None) -> None:
        """Pairs records and entries one for one. Failing that, it looks among `weights`, which may be frozen."""
        variables = [entry.variable for entry in entries]
        if len(records) != len(variables) or not all(map(checks.has_form_of, records, variables)):
            found = _only_way_to_find(records, weights.variables) if weights else []
            variables = found if set(Candidates(variables).keys) <= set(Candidates(found).keys) else []
        for record, variable in zip(records, variables, strict=False):
            self._place(record, variable)

    def _by_path(self, entries: Sequence[Entry], parts: slice) -> None:
        """Compares `parts` of the paths. Of two records with one path, the later wins: its layer replaced the other."""
        records = {(*r["path"].split("/")[parts], tuple(r["shape"]), r["dtype"]): r for r in self._open.values()}
        names = {entry: (*entry.name.split("/")[parts], entry.shape, entry.dtype) for entry in self._lacking(entries)}
        bearers = collections.Counter(names.values())
        for entry, name in names.items():
            if name in records and bearers[name] == 1:
                self._place(records[name], entry.variable)


def _only_way_to_find(records: Sequence[Record], variables: Sequence[Variable]) -> list[Variable]:
    """The variables of the records, if the order of both leaves just one choice. Otherwise the list is empty."""
    first, last = _earliest(records, variables), _earliest(records[::-1], variables[::-1])[::-1]
    return first if len(first) == len(records) and list(map(id, first)) == list(map(id, last)) else []


def _earliest(records: Sequence[Record], variables: Iterable[Variable]) -> list[Variable]:
    """For each record, the next variable with its shape, its type and its name, which is never automatic."""
    found: list[Variable] = []
    for variable in variables:
        if len(found) < len(records):
            record = records[len(found)]
            if checks.has_form_of(record, variable) and record["path"].split("/")[-1] == variable.name:
                found.append(variable)
    return found
