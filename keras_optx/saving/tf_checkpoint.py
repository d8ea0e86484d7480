"""The optimizer as `tf.train.Checkpoint` and `tf.saved_model` see it."""

import json
from typing import Any

import tensorflow as tf

from keras_optx.backends.tensorflow import internals
from keras_optx.engine.engine import Engine
from keras_optx.saving.state import StateIO


class _Header(tf.train.experimental.PythonState):
    """All of the state but its arrays."""

    def __init__(self, state: StateIO) -> None:
        self._state = state

    def serialize(self) -> str:
        return json.dumps(self._state.take(read=lambda variable: None))

    def deserialize(self, string_value: str) -> None:
        self._state.restore(json.loads(string_value), strict=False)


class Checkpointing:
    def __init__(self, engine: Engine, state: StateIO) -> None:
        self._engine = engine
        self._state = state
        self._header = _Header(state)

    def children(self, save_type: str) -> dict[str, Any]:
        if save_type == "savedmodel":  # It needs every variable that a traced step may have captured.
            return {f"variable_{i}": variable for i, variable in enumerate(self._engine.all_variables())}
        return {"header": self._header, **self._arrays()}

    def restore_new_slots(self) -> None:
        """Fills slots that did not exist yet when a checkpoint was restored."""
        if internals.deferred_restorations(self._engine.owner):
            internals.restore_deferred(self._engine.owner, self._arrays())

    def drop_deferred(self) -> None:
        internals.deferred_restorations(self._engine.owner).clear()

    def _arrays(self) -> dict[str, Any]:
        entries = enumerate(self._engine.store.listed())
        slots = {f"{spec.name}_{i}": entry.slots[spec] for i, entry in entries for spec in entry.needs.slots}
        return slots | {f"extra_{i}": variable for i, variable in enumerate(self._state.extras())}
