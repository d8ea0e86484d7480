"""The optimizer as `tf.train.Checkpoint` and `tf.saved_model` see it."""

import base64
import functools
import io
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_optx.engine.engine import Engine
from keras_optx.frameworks.tensorflow import internals, packs
from keras_optx.interface import backend
from keras_optx.saving import checks, records
from keras_optx.saving.matching import Loading, OnMismatch
from keras_optx.saving.state import StateIO
from keras_optx.state import blocks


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
        listed = [records.map_slots(record, _unless_tracked) for record in state["variables"]]
        return json.dumps(state | {"variables": listed, "frozen": frozen, "extras": dict.fromkeys(state["extras"])})

    def deserialize(self, string_value: str) -> None:
        self._restore(records.map_arrays(checks.read_header(string_value), _from_text))


def _unless_tracked(slot: Any) -> str | None:
    """A slot as text for the header, or `None` if it is a variable, which TensorFlow saves itself."""
    return None if backend.is_variable(slot) else _as_text(slot)


def _as_text(slot: Any) -> str:
    array, file = blocks.as_array(slot), io.BytesIO()
    np.save(file, array.astype("float32") if array.dtype.name == "bfloat16" else array)
    return base64.b64encode(file.getvalue()).decode()


def _from_text(text: str) -> np.ndarray:
    return np.lib.format.read_array(io.BytesIO(base64.b64decode(str(text))))


class _InCheckpoint(blocks.Unread):
    """A saved array that TensorFlow has not read from the checkpoint yet."""

    outlives_loading = True

    def __init__(self, position: Any, optimizer: Any) -> None:
        self._position, self._optimizer = position, optimizer
        dtype, self.shape = internals.saved_layout(position)
        self.dtype = np.dtype(tf.as_dtype(dtype).as_numpy_dtype)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        with backend.tracing.eagerly():
            return np.asarray(internals.take_saved(self._position, self._optimizer).numpy(), dtype)

    def restore_into(self, variable: Any) -> bool:
        if is_alike := (variable.dtype, tuple(variable.shape)) == (self.dtype.name, self.shape):
            internals.restore_saved(self._position, variable)
        return is_alike


class Checkpointing:
    """Tells TensorFlow which objects to save for an optimizer, and loads them."""

    def __init__(self, engine: Engine, state: StateIO) -> None:
        self._engine = engine
        self._state = state
        self._header = _Header(state, self._restore)

    def children(self, save_type: str) -> dict[str, Any]:
        if save_type == "savedmodel":  # A SavedModel needs every variable that a traced step may have captured.
            variables = self._engine.all_variables()
            children = {f"variable_{i}": variable for i, variable in enumerate(variables)}
            return children | {f"pack_{i}": pack for i, pack in enumerate(packs.packs_of(variables))}
        self._engine.follow_model()
        return {"header": self._header, **self._arrays()}

    def restored_directly(self, name: str) -> Any:
        """The object that TensorFlow restores under `name`. That is only the header, which then loads the arrays."""
        return self._header if name == "header" else None

    def _restore(self, state: checks.State) -> None:
        owner = self._engine.owner
        saved = internals.take_deferred(owner)

        def filled(arrays: Mapping[str, Any], key: Callable[[str], str]) -> dict[str, Any]:
            found = {name: _InCheckpoint(saved[key(name)], owner) for name in arrays if key(name) in saved}
            return {**arrays, **found}

        listed = [
            {**record, "slots": filled(record["slots"], functools.partial(_key, position=i))}
            for i, record in enumerate(state["variables"])
        ]
        state = {**state, "variables": listed, "extras": filled(state["extras"], "extra_{}".format)}
        self._state.restore(state, Loading(OnMismatch.REFUSE_OR_WARN))

    def _arrays(self) -> dict[str, Any]:
        entries = enumerate(self._engine.store.listed())
        slots = {_key(spec.name, i): entry.slots[spec] for i, entry in entries for spec in entry.needs.slots}
        return slots | {f"extra_{key}": variable for key, variable in records.extras(self._engine).items()}


def _key(name: str, position: int) -> str:
    return f"{name}_{position}"
