"""The optimizer as `tf.train.Checkpoint` and `tf.saved_model` see it."""

import base64
import io
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_optx.backends import backend
from keras_optx.backends.tensorflow import internals, packs
from keras_optx.engine.engine import Engine
from keras_optx.ir.codes import SCALES
from keras_optx.ir.slots import SlotSpec
from keras_optx.saving import checks, records
from keras_optx.saving.state import Loading, StateIO, map_arrays
from keras_optx.state import conversion
from keras_optx.state.entry import Entry


class _Header(tf.train.experimental.PythonState):
    """All of the state but the arrays that TensorFlow saves.

    It holds the slots of frozen variables too, because a restored optimizer may have no variables to put them in.
    """

    def __init__(self, state: StateIO, restore: Callable[[checks.State], None]) -> None:
        self._state = state
        self._restore = restore

    def serialize(self) -> str:
        state = self._state.take(read=lambda variable: variable)
        frozen = [records.map_slots(record, _as_text) for record in state.get("frozen", ())]
        # TensorFlow restores slots by their order in the list, so the counts must go by that too.
        listed = [{**records.map_slots(record, _unless_tracked), "position": None} for record in state["variables"]]
        return json.dumps(state | {"variables": listed, "frozen": frozen, "extras": dict.fromkeys(state["extras"])})

    def deserialize(self, string_value: str) -> None:
        with checks.reporting_damage():
            state = map_arrays(json.loads(string_value), _from_text)
        self._restore(state)


def _unless_tracked(slot: Any) -> str | None:
    """State that was loaded before the first `build` is in no variable yet."""
    return None if backend.is_variable(slot) else _as_text(slot)


def _as_text(slot: Any) -> str:
    array, file = backend.to_numpy(slot) if backend.is_variable(slot) else slot, io.BytesIO()
    np.save(file, array.astype("float32") if array.dtype.name == "bfloat16" else array)
    return base64.b64encode(file.getvalue()).decode()


def _from_text(text: str) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(text)))


class Checkpointing:
    def __init__(self, engine: Engine, state: StateIO) -> None:
        self._engine = engine
        self._state = state
        self._header = _Header(state, self._restore)

    def children(self, save_type: str) -> dict[str, Any]:
        if save_type == "savedmodel":  # It needs every variable that a traced step may have captured.
            variables = self._engine.all_variables()
            children = {f"variable_{i}": variable for i, variable in enumerate(variables)}
            return children | {f"pack_{i}": pack for i, pack in enumerate(packs.packs_of(variables))}
        self._engine.follow_model()
        return {"header": self._header, **self._arrays()}

    def restored_directly(self, name: str) -> Any:
        """Slots wait for the header, which checks them first, and may be of another type than those that were saved."""
        return {"header": self._header, **self._extras()}.get(name)

    def _restore(self, state: checks.State) -> None:
        try:
            self._state.restore(state, Loading(is_strict=False))
        except ValueError:
            self.drop_deferred()
            raise
        self.restore_new_slots()

    def restore_new_slots(self) -> None:
        """Fills the slots that a checkpoint holds values for."""
        if deferred := internals.deferred_restorations(owner := self._engine.owner):
            for i, entry in enumerate(self._engine.store.listed()):
                for spec in (spec for spec in entry.needs.slots if spec.dtype != SCALES):
                    _convert_if_unlike(entry, spec, i, deferred)
            internals.restore_deferred(owner, self._arrays())

    def drop_deferred(self) -> None:
        internals.deferred_restorations(self._engine.owner).clear()

    def _arrays(self) -> dict[str, Any]:
        entries = enumerate(self._engine.store.listed())
        slots = {_key(spec, i): entry.slots[spec] for i, entry in entries for spec in entry.needs.slots}
        return slots | self._extras()

    def _extras(self) -> dict[str, Any]:
        return {f"extra_{i}": variable for i, variable in enumerate(self._state.extras())}


def _key(spec: SlotSpec, position: int) -> str:
    return f"{spec.name}_{position}"


def _convert_if_unlike(entry: Entry, spec: SlotSpec, position: int, deferred: dict[str, Any]) -> None:
    form = conversion.saved_form(spec.name, lambda name: _key(SlotSpec(name), position) in deferred)
    saved: Mapping[SlotSpec, Any] = {p: deferred[key][-1] for p in form.parts if (key := _key(p, position)) in deferred}
    own = {part.name: (entry.slots[part].dtype, entry.shape_of(part)) for part in spec.parts}
    if saved and own != {part.name: internals.saved_layout(place) for part, place in saved.items()}:
        holders = [entry.slots[part] for part in spec.parts]
        arrays = {
            part.name: internals.take_saved(place, holder).numpy()
            for (part, place), holder in zip(saved.items(), itertools.cycle(holders))
        }
        records.write_slot(entry, spec, arrays)
        for part in saved:
            del deferred[_key(part, position)]
