"""State as Keras moves it: arrays under names in a weight file, or in a list."""

import itertools
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_optx.backends import backend, keras_internals
from keras_optx.engine import Engine
from keras_optx.saving import checks, stock
from keras_optx.saving.state import FORMAT_VERSION, Loading, State, StateIO, map_arrays
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks

MAX_HEADER_BYTES = 1 << 28
# The most variables that one of Keras's optimizers has: of its own, and for each weight.
_STOCK_OWN, _STOCK_PER_WEIGHT = 3, 5


def _weights_in_file(engine: Engine) -> Candidates | None:
    """Of what Keras is saving or loading, which may hold several models and optimizers."""
    engine.follow_caller()
    layer = keras_internals.layer_in_file()
    return None if layer is None else Candidates(layer.weights)


def save(engine: Engine, io: StateIO, arrays: Any) -> None:
    def put(value: Any) -> str | list[str]:
        own = []
        for piece in blocks.pieces(value):
            own.append(f"slot_{next(numbers)}")
            arrays[own[-1]] = piece
        return own[0] if len(own) == 1 else own

    numbers, weights = itertools.count(), _weights_in_file(engine)
    state = map_arrays(io.take(lambda variable: variable, weights), put)
    arrays["format_version"] = np.array(FORMAT_VERSION)
    arrays["header"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    # Keras's optimizers pass over state only if it has another number of arrays than theirs. Otherwise they fail on it.
    for number in range(next(numbers), _STOCK_OWN + _STOCK_PER_WEIGHT * len(weights or ())):
        arrays[f"padding_{number}"] = np.zeros(0, np.uint8)


def load(engine: Engine, io: StateIO, arrays: Any) -> None:
    optimizer, names, weights = engine.owner, list(arrays.keys()), _weights_in_file(engine)
    cure = "To resume from it regardless, call `optimizer.build(variables)` before loading."
    if "format_version" in names:
        with checks.reporting_damage():
            state = _read(arrays)
            # Weights loaded before the first step may be a starting point, not a run to resume.
            starts_alike = io.starts_like(state)
            continues = starts_alike and len(state["groups"]) == len(engine.groups)
        try:
            if optimizer.built or continues:
                return io.restore(state, Loading(weights, is_strict=False, is_forgiving=io.is_from_config))
        except ValueError as error:
            if starts_alike or not io.is_built_by_keras or backend.to_numpy(engine.iterations):
                raise
            cure = str(error)
    elif optimizer.built:
        if stock.load_by_position(engine, io, len(names), lambda i: np.asarray(arrays[str(i)])):
            return None
        cure = f"Its {len(names)} arrays are not those that Keras's {type(optimizer).__name__} has with these options."
    warnings.warn(
        f"Skipping variable loading for optimizer '{optimizer.name}': the file holds no state that is known to be "
        f"this optimizer's. {cure}",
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
    arrays = [backend.to_numpy(w) if backend.is_variable(w) else backend.on_host(w) for w in weights]
    if odd := [i for i, array in enumerate(arrays) if not checks.holds_numbers(array)]:
        raise ValueError(f"Argument `weights` must hold arrays of numbers. Received at {odd[0]}: {weights[odd[0]]!r}")
    variables, own, waiting = [*engine.keras_variables, *engine.store.variables()], len(engine.keras_variables), []
    if not engine.store.entries and len(arrays) > len(variables):  # As from an .h5 model, which Keras builds on none.
        end = len(arrays) - len(variables) + own
        arrays, waiting = arrays[:own] + arrays[end:], arrays[own:end]
    if _fit(arrays[:-1], variables[:-1]) and engine.table.has_layout_of(arrays[-1]):
        checks.check_rate(None if engine.rate_variable is None else arrays[1])
        for variable, array in reversed(list(zip(variables, arrays, strict=True))):  # The table may refuse.
            blocks.assign(variable, array)
        io.waiting_arrays = waiting
    elif waiting or not stock.load_by_position(engine, io, len(arrays), arrays.__getitem__):
        raise ValueError(
            f"Argument `weights` is not compatible with the optimizer's {len(variables)} variables. "
            f"Received {len(weights)} arrays, of shapes {[array.shape for array in arrays[:8]]}."
        )


def finish_setting(engine: Engine, io: StateIO) -> None:
    """Assigns the slots and counts that `set_weights` was given before there were any."""
    arrays, io.waiting_arrays = io.waiting_arrays, ()
    if _fit(arrays, variables := engine.store.variables_of_entries()):
        for variable, array in zip(variables, arrays, strict=True):
            blocks.assign(variable, array)
    else:
        warnings.warn(
            "The slots that were loaded do not fit the variables that are being trained, and are lost. A `.keras` file "
            "keeps them whatever is frozen.",
            stacklevel=3,
        )


def _fit(arrays: Sequence[np.ndarray], variables: Sequence[Any]) -> bool:
    return [array.shape for array in arrays] == [tuple(variable.shape) for variable in variables]
