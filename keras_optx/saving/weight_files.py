"""State as Keras moves it: arrays under names in a weight file, or in a list."""

import itertools
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optx.engine import Engine
from keras_optx.saving import checks, stock
from keras_optx.saving.state import FORMAT_VERSION, State, StateIO, map_arrays
from keras_optx.state import blocks

MAX_HEADER_BYTES = 1 << 28


def save(io: StateIO, arrays: Any) -> None:
    def put(value: Any) -> str | list[str]:
        own = []
        for piece in blocks.pieces(value):
            own.append(next(names))
            arrays[own[-1]] = piece
        return own[0] if len(own) == 1 else own

    names = (f"slot_{number}" for number in itertools.count())
    state = map_arrays(io.take(read=lambda variable: variable), put)
    arrays["format_version"] = np.array(FORMAT_VERSION)
    arrays["header"] = np.frombuffer(json.dumps(state).encode(), np.uint8)


def load(engine: Engine, io: StateIO, arrays: Any) -> None:
    optimizer, names = engine.owner, list(arrays.keys())
    if "format_version" in names:
        with checks.reporting_damage():
            state = _read(arrays)
            # Weights loaded before the first step may be a starting point, not a run to resume.
            resumes = optimizer.built or io.continues(state)
        if resumes:
            return io.restore(state, strict=False)
    elif optimizer.built and stock.load_by_position(engine, io, len(names), lambda i: np.asarray(arrays[str(i)])):
        return None
    warnings.warn(
        f"Skipping variable loading for optimizer '{optimizer.name}': the file holds no state that is known to be "
        "this optimizer's. To resume from it regardless, call `optimizer.build(variables)` before loading.",
        stacklevel=3,
    )


def _read(arrays: Any) -> State:
    def get(name: str | list[str]) -> Any:
        return blocks.Blocks(arrays, name) if isinstance(name, list) else np.asarray(arrays[name])

    checks.check_version(int(np.asarray(arrays["format_version"])), FORMAT_VERSION)
    header = np.asarray(arrays["header"])
    if header.nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"The saved optimizer state has a header of more than {MAX_HEADER_BYTES} bytes.")
    return map_arrays(json.loads(header.tobytes()), get)


def set_weights(engine: Engine, io: StateIO, weights: Sequence[Any]) -> None:
    if not engine.owner.built:
        raise ValueError("You are calling `set_weights()` on an optimizer that has not yet been built.")
    variables, shapes = (
        [*engine.keras_variables, *engine.store.variables()],
        [tuple(weight.shape) for weight in weights],
    )
    if shapes == [tuple(variable.shape) for variable in variables]:
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight)
        engine.refresh(reshaped=False)
    elif not stock.load_by_position(engine, io, len(weights), weights.__getitem__):
        raise ValueError(
            f"Argument `weights` is not compatible with the optimizer's {len(variables)} variables. "
            f"Received {len(weights)} arrays, of shapes {shapes[:8]}."
        )
