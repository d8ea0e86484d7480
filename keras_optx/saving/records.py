"""A record is one variable's saved state: its counts, its slots, and what tells it from other variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_optx.engine.engine import Engine
from keras_optx.interface import Variable, backend
from keras_optx.ir.codes import SCALES
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings import roles
from keras_optx.settings.roles import Role, Treatment
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks, conversion
from keras_optx.state.entry import Aside, Entry
from keras_optx.state.slots import IN_TRAINING

Record = Mapping[str, Any]
AFRESH: Record = {"counts": {}, "slots": {}}


def take(
    engine: Engine, entries: Sequence[Entry], read: Callable[[Any], Any], weights: Candidates | None
) -> list[dict[str, Any]]:
    store = engine.store
    counts = {spec.name: store.counts(spec, entries).get() for spec in store.counters_in_use}
    taken: list[dict[str, Any]] = [
        {
            "path": entry.name,
            "position": position_of(entry.variable, weights),
            "shape": list(entry.shape),
            "dtype": entry.dtype,
            "role": [entry.role.kind, list(entry.role.inputs), list(entry.role.outputs), list(entry.role.stack)],
            "counts": {name: values[i] for name, values in counts.items()},
            "slots": {spec.name: read(entry.whole(spec)) for spec in entry.needs.slots},
        }
        for i, entry in enumerate(entries)
    ]
    for entry, record in zip(entries, taken, strict=True):
        if entry.role.treatment:
            record["treatment"] = entry.role.treatment._asdict()
        if aside := store.at_average.get(entry):
            record["average_checksum"] = aside.checksum
            record["slots"] |= {} if aside.value is None else {IN_TRAINING.name: read(aside.value)}
    return taken


def extras(engine: Engine) -> dict[str, Variable]:
    """The variables that a subclass has added in Keras's way, by their keys in the saved state."""
    own = (engine.iterations, engine.rate_variable)
    added = [variable for variable in engine.keras_variables if not any(variable is other for other in own)]
    return {str(number): variable for number, variable in enumerate(added)}


def position_of(variable: Variable | None, weights: Candidates | None) -> int | None:
    return weights.position_of.get(backend.identity(variable)) if weights and variable is not None else None


def role_in(record: Record, entry: Entry) -> Role:
    """The variable's role in the saved run. Releases that saved no roles guessed them from names and shapes."""
    if record is AFRESH:
        return entry.read_role
    saved = record.get("treatment")
    treatment = Treatment(*(saved[name] for name in Treatment._fields)) if saved else entry.role.treatment
    if "role" not in record:
        return roles.guess(entry.variable)._replace(treatment=treatment)
    kind, *axes = record["role"]
    inputs, outputs, stack = (tuple(map(int, own)) for own in axes)
    return Role(kind, inputs, outputs, stack, treatment)


def write(engine: Engine, records: Mapping[Entry, Record]) -> None:
    """Writes each entry's record. What a record lacks is reset, and a slot that is `None` stays as it is."""
    store = engine.store
    engine.take_roles({entry: role_in(record, entry) for entry, record in records.items()})
    for spec, counter in store.counters.items():
        starts = zip(records.values(), counter.first_values([entry.index for entry in records]), strict=True)
        in_use = spec in store.counters_in_use
        store.counts(spec, records).set([r["counts"].get(spec.name, start) if in_use else start for r, start in starts])
    for entry, record in records.items():
        store.at_average.pop(entry, None)
        if (checksum := record.get("average_checksum")) is not None:
            value = record["slots"].get(IN_TRAINING.name)
            store.at_average[entry] = Aside(None if value is None else np.array(value), checksum)
        for spec in (spec for spec in entry.slots if spec.dtype != SCALES):
            if spec.name not in record["slots"] or spec not in entry.needs.slots:
                _assign(entry, spec, _first_values(entry, spec, engine.roster.start_of(entry, spec)))
            elif record["slots"][spec.name] is not None:
                _assign(entry, spec, conversion.converted(spec, entry.shape, record["slots"]))


def _first_values(entry: Entry, spec: SlotSpec, start: float | Variable) -> list[Any]:
    if spec.copies_weight:
        return [start]
    return list(map(np.broadcast_to, conversion.filled(spec, start), map(entry.shape_of, spec.parts)))


def _assign(entry: Entry, spec: SlotSpec, values: Sequence[Any]) -> None:
    for part, value in zip(spec.parts, values, strict=True):
        blocks.assign(entry.whole(part), value)


def map_arrays(state: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    lists = {key: [map_slots(r, function) for r in state[key]] for key in ("variables", "frozen") if key in state}
    return {**state, **lists, "extras": _map_present(state["extras"], function)}


def map_slots(record: Record, function: Callable[[Any], Any]) -> dict[str, Any]:
    return {**record, "slots": _map_present(record["slots"], function)}


def _map_present(arrays: Mapping[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    return {name: None if value is None else function(value) for name, value in arrays.items()}
