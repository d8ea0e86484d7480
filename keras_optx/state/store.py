"""The optimizer's state: slots and counters for each variable, and a few numbers of its own."""

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.interface import Remote, Tensor, Variable, backend, keras_internals
from keras_optx.ir.codes import tensor_dtype
from keras_optx.ir.slots import SlotSpec
from keras_optx.state import blocks, conversion
from keras_optx.state.counters import Counter, Counts
from keras_optx.state.entry import Aside, Entry, Needs
from keras_optx.state.table import TableVariable

TALLIES = ("clipped_steps", "skipped_steps", "skipped_in_a_row")


def in_listed_order(counters: Iterable[SlotSpec]) -> list[SlotSpec]:
    return sorted(counters, key=lambda spec: spec.name, reverse=True)


class Store:
    def __init__(self, scope_name: str, home: keras.Variable) -> None:
        """State that belongs to no one variable is made beside `home`."""
        self._scope_name = scope_name
        self._home = home
        self.entries: dict[Hashable, Entry] = {}  # In the order in which they are listed and saved.
        self.by_group: dict[int, list[Entry]] = {}
        self.at_average: dict[Entry, Aside] = {}
        self._needs_in_use: collections.Counter[Needs] = collections.Counter()
        self.counters: dict[SlotSpec, Counter] = {}
        self.counters_in_use: Sequence[SlotSpec] = ()
        self.tallies = self._new_variable("tallies", (len(TALLIES),), "int")
        self.grad_norm = self._new_variable("grad_norm", (), backend.scalar_dtype)
        self.last_rate = self._new_variable("last_rate", (), backend.scalar_dtype)
        self._tables: list[TableVariable] = []

    @property
    def table(self) -> TableVariable:
        """The hyperparameters, as `[key, group]`."""
        return self._tables[-1]

    def write_table(self, values: np.ndarray, adopt: Callable[[np.ndarray], None]) -> None:
        """Writes the table of hyperparameters. `adopt` gets any value that other code assigns to the table."""
        if not self._tables or tuple(self.table.shape) != values.shape:
            shape, dtype = values.shape, backend.scalar_dtype
            self._tables.append(self._new_variable("hyperparameters", shape, dtype, cls=TableVariable))
        # A step that was traced before a group was added still reads the narrower table.
        for variable in self._tables:
            variable.hold(values[:, : variable.shape[1]], adopt)

    def read_tallies(self) -> list[int]:
        # Workers that end a run of skips at the same moment each subtract its length.
        return np.maximum(backend.to_numpy(self.tallies), 0).tolist()

    def find(self, variable: Variable) -> Entry | None:
        return self.entries.get(backend.identity(variable))

    def listed(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.is_listed]

    def add(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.entries[backend.identity(entry.variable)] = entry
            self.by_group.setdefault(entry.group, []).append(entry)
            if entry.is_complex:
                entry.weight = self._new_variable(
                    "pairs", entry.shape, entry.dtype, backend.placement.beside(entry.variable)
                )

    def remove(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            del self.entries[backend.identity(entry.variable)]
        self.regroup()

    def regroup(self) -> None:
        self.by_group = {}
        for entry in self.entries.values():
            self.by_group.setdefault(entry.group, []).append(entry)

    def adopt_order(self, entries: Sequence[Entry]) -> None:
        """A list of all that is being trained sets the order, since loading will build on such a list."""
        for entry in entries:
            entry.was_trainable, entry.is_set_aside = entry.variable.trainable, False
        given = set(entries)
        if all(entry in given or not entry.is_listed for entry in self.entries.values()):
            self.entries = {backend.identity(entry.variable): entry for entry in entries} | self.entries

    def add_slot(self, entry: Entry, spec: SlotSpec, initial: float | Variable) -> None:
        """Creates a slot for an entry. `initial` is a number, or a variable to copy."""
        starts = [initial] if backend.is_variable(initial) else conversion.filled(spec, initial)
        for part, start in zip(spec.parts, starts, strict=True):
            self._add_tensor(entry, part, start)

    def convert_slot(self, entry: Entry, old: SlotSpec, new: SlotSpec) -> None:
        if not (old.is_coded or new.is_coded):
            return self._add_tensor(entry, new, entry.slots.pop(old))
        held = {part.name: entry.slots.pop(part) for part in old.parts}
        self.add_slot(entry, new, 0.0)
        if backend.placement.holds_share(entry.owner):
            for part, value in zip(new.parts, conversion.converted(new, entry.shape, held), strict=True):
                blocks.assign(entry.slots[part], value)

    def _add_tensor(self, entry: Entry, spec: SlotSpec, initial: float | Variable) -> None:
        name = f"{entry.name}_{spec.name}".replace("/", "_").replace(":", "_")
        shape, dtype = entry.shape_of(spec), tensor_dtype(spec.dtype_for(entry.dtype))
        if not backend.placement.holds_share(entry.owner):
            shape, initial = (0,), 0.0
        is_copy = backend.is_variable(initial)
        if isinstance(entry.variable, Remote):
            with backend.placement.beside(self._home):
                entry.slots[spec] = entry.variable.new_slot(name, shape, dtype, 0.0 if is_copy else initial)
                if is_copy:
                    blocks.assign(entry.slots[spec], initial)
            return

        def start(shape: Sequence[int], dtype: str) -> Tensor:
            # The product is a tensor of its own, where a cast to the same type would share the variable's memory.
            return backend.cast(backend.read(initial), dtype) * 1 if is_copy else backend.full(shape, initial, dtype)

        # Read or saved, such a slot gives the sum over the replicas.
        is_apart = spec.per_replica and entry.accumulates_apart
        entry.slots[spec] = self._new_variable(
            name,
            shape,
            dtype,
            initializer=start if is_copy or initial else "zeros",
            beside=backend.placement.beside(entry.variable, is_copy, entry.owner),
            **backend.placement.slot_layout(None if spec.has_own_shape else entry.variable, shape, entry.is_shared_out),
            **({"synchronization": "on_read", "aggregation": "sum"} if is_apart else {}),
        )
        if (is_copy or initial) and backend.placement.narrows_initial_values:
            backend.write(entry.slots[spec], start(shape, dtype))

    def set_needs(self, entries: Sequence[Entry], needs: Sequence[Needs]) -> None:
        """Records what the entries' steps use, and creates the counters among that."""
        self._needs_in_use.update(needs)
        self._needs_in_use.subtract(entry.needs for entry in entries)
        for entry, own in zip(entries, needs, strict=True):
            entry.needs = own
        self.counters_in_use = in_listed_order({spec for own in +self._needs_in_use for spec in own.counters})
        for spec in self.counters_in_use:
            if spec not in self.counters:
                self.counters[spec] = Counter(spec, self._new_page)
        for counter in self.counters.values():
            counter.grow_to(len(self.entries))

    def counts(self, spec: SlotSpec, entries: Iterable[Entry]) -> Counts:
        indices = [entry.index for entry in entries]
        return self.counters[spec].at(indices) if indices else Counts((), ())

    def _new_page(self, name: str, start: np.ndarray, dtype: str) -> keras.Variable:
        return self._new_variable(name, start.shape, dtype, initializer=lambda _, dtype: backend.constant(start, dtype))

    def variables(self) -> list[keras.Variable]:
        slots = [entry.slots[spec] for entry in self.listed() for spec in entry.needs.slots]
        counters = self.counter_variables(self.counters_in_use)
        return [*slots, *counters, self.tallies, self.grad_norm, self.last_rate, self.table]

    def counter_variables(self, specs: Iterable[SlotSpec]) -> list[keras.Variable]:
        indices = [entry.index for entry in self.listed()]
        return [self.counters[spec].as_variable(indices) for spec in specs if indices and spec in self.counters]

    def shared_variables(self) -> list[keras.Variable]:
        """All that a step may touch, apart from the variables and their slots."""
        pages = [page.variable for counter in self.counters.values() for page in counter.pages]
        return [*pages, self.tallies, self.grad_norm, self.last_rate, self.table]

    def all_variables(self) -> list[keras.Variable]:
        slots = [slot for entry in self.entries.values() for slot in entry.slots.values()]
        slots += [entry.weight for entry in self.entries.values() if entry.is_complex]
        return [*slots, *self.shared_variables(), *self._tables[:-1]]

    def _new_variable(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str,
        beside: Any = None,
        cls: Any = keras.Variable,
        **arguments: Any,
    ) -> Any:
        arguments = {"initializer": "zeros", **keras_internals.layout_like(None, len(shape)), **arguments}
        with (
            beside or backend.placement.beside(self._home),
            keras.name_scope(self._scope_name),
            backend.placement.recurring_names(),
        ):
            return cls(shape=shape, dtype=dtype, trainable=False, autocast=False, name=name, **arguments)
