"""State as Keras moves it: arrays under names in a weight file, or in a list."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine import Engine
from keras_optx.interface import backend, keras_internals
from keras_optx.saving import checks, former_recipe, loaders, stock
from keras_optx.saving.matching import Loading, OnMismatch
from keras_optx.saving.records import map_arrays
from keras_optx.saving.state import State, StateIO
from keras_optx.saving.waiting import PendingState
from keras_optx.settings import roles
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks
from keras_optx.state.entry import Entry
from keras_optx.state.slots import NON_FINITE

MAX_HEADER_BYTES = 1 << 28
# The most variables that one of Keras's optimizers has: of its own, and for each weight.
_STOCK_OWN, _STOCK_PER_WEIGHT = 3, 5


def _weights_in_file(engine: Engine) -> Candidates | None:
    """The weights of the model that Keras is saving or loading. The optimizer catches up with its trainable ones."""
    keras_internals.FOR_FILES.require()
    call = loaders.current.get()
    if call is None or call.layer is None:
        return None
    engine.follow_model()
    return Candidates(call.layer.weights)


def save(engine: Engine, io: StateIO, arrays: Any) -> None:
    def put(value: Any) -> str | list[str]:
        own = []
        for piece in blocks.pieces(value):
            own.append(f"slot_{next(numbers)}")
            arrays[own[-1]] = piece
        return own[0] if len(own) == 1 else own

    numbers, weights = itertools.count(), _weights_in_file(engine)
    state = map_arrays(io.take(lambda variable: variable, weights), put)
    arrays["format_version"] = np.array(checks.FORMAT_VERSION)
    arrays["header"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    _pad(arrays, next(numbers), weights)


def save_loss_scale(engine: Engine, wrapper: keras.optimizers.LossScaleOptimizer, arrays: Any) -> None:
    """Saves the loss scale's variables under Keras's numbers. The inner optimizer saves itself."""
    own = keras_internals.own_variables(wrapper)
    for number, variable in enumerate(own):
        arrays[str(number)] = backend.to_numpy(variable)
    _pad(arrays, 0, _weights_in_file(engine))


def _pad(arrays: Any, first: int, weights: Candidates | None) -> None:
    """Adds empty arrays, since a stock optimizer skips saved state only if the number of arrays is not its own."""
    for number in range(first, _STOCK_OWN + _STOCK_PER_WEIGHT * len(weights or ())):
        arrays[f"padding_{number}"] = np.zeros(0, np.uint8)


def load(engine: Engine, io: StateIO, arrays: Any) -> None:
    """Loads a file's state. Under `load_weights`, an optimizer that is not built only keeps it, as an offer."""
    call, io.offer = loaders.current.get(), None
    trained = engine.listed_variables()  # Without those that have been unfrozen since the optimizer was built.
    if call and call.loads_model:
        loading = Loading(OnMismatch.LEAVE_OUT, _weights_in_file(engine))
    else:
        loading = Loading(OnMismatch.REFUSE_OR_WARN, _weights_in_file(engine), must_cover=trained)
    wrappers = call.reach(io, engine.owner) if call else []
    is_put_off = call is not None and not call.loads_model and not engine.owner.built
    if read := _reader(engine, io, arrays, is_put_off):
        saved = PendingState(read, loading._replace(has_waited=is_put_off), wrappers)
        if is_put_off:
            io.offer = saved
        else:
            io.load_file(saved)


def _reader(engine: Engine, io: StateIO, arrays: Any, is_put_off: bool) -> Callable[[], State] | None:
    """A function that gives the file's state, or `None` if the file has none to resume from."""
    names = set(arrays.keys())
    keep: Callable[[Any], Any] = blocks.kept if is_put_off else lambda array: array  # Keras will close the file.
    if not names:
        io.warn_of_skipping("The file holds no optimizer's state.")
        return None
    if "format_version" not in names:
        numbered = [keep(arrays[name]) for name in map(str, range(len(names))) if name in names]
        return lambda: stock.state_in(engine, io, numbered)
    state = _read(arrays, names)
    if former_recipe.class_after_upgrade(engine, state) != type(engine.owner).__name__:
        io.warn_of_skipping(f"The file holds the state of another class, {state['class_name']}.")
        return None
    if is_put_off and not state["iterations"]:
        return None
    kept = map_arrays(state, keep)
    return lambda: kept


def _read(arrays: Any, names: set[str]) -> State:
    def get(name: str | list[str]) -> Any:
        if missing := set(name if isinstance(name, list) else [name]) - names:
            checks.refuse_damage(f"it lacks the array `{min(missing)}`.")
        return blocks.Blocks(arrays, name) if isinstance(name, list) else np.asarray(arrays[name])

    checks.check_version({"format_version": get("format_version")})
    if (header := get("header")).nbytes > MAX_HEADER_BYTES:
        raise ValueError(f"The saved optimizer state has a header of more than {MAX_HEADER_BYTES} bytes.")
    return map_arrays(checks.read_header(header.tobytes()), get)


def set_weights(engine: Engine, io: StateIO, weights: Sequence[Any]) -> None:
    if not engine.owner.built:
        raise ValueError("You are calling `set_weights()` on an optimizer that has not yet been built.")
    arrays = [backend.to_numpy(w) if backend.is_variable(w) else backend.on_host(w) for w in weights]
    if odd := [i for i, array in enumerate(arrays) if not checks.holds_numbers(array)]:
        raise ValueError(f"Argument `weights` must hold arrays of numbers. Received at {odd[0]}: {weights[odd[0]]!r}")
    if not engine.store.entries:  # Keras builds the optimizer of an `.h5` model on no variables.
        engine.follow_model()
    _follow_older_matrices(engine, arrays[len(engine.keras_variables) :])
    variables, lacking = [*engine.keras_variables, *engine.store.variables()], []
    if len(arrays) < len(variables):  # The `.h5` model of an earlier release has fewer counters.
        newer = [*(spec for spec in engine.pipeline.rule_slots.values() if spec.optional), *NON_FINITE]
        lacking = engine.store.counter_variables(newer)
    given = [variable for variable in variables if not any(variable is other for other in lacking)]
    if _fit(arrays[:-1], given[:-1]) and engine.table.has_layout_of(arrays[-1]):
        checks.check_rate(None if engine.rate_variable is None else arrays[1])
        for variable, array in reversed(list(zip(given, arrays, strict=True))):  # The table first: it may refuse.
            blocks.assign(variable, array)
        for variable in lacking:
            blocks.assign(variable, np.zeros(variable.shape))
    elif twin := stock.twin_holding(engine, arrays):
        io.restore(stock.state_of(engine, io, twin), Loading())
    else:
        raise ValueError(
            f"Argument `weights` is not compatible with the optimizer's {len(variables)} variables. "
            f"Received {len(weights)} arrays, of shapes {[array.shape for array in arrays[:8]]}."
        )


def _follow_older_matrices(engine: Engine, slots: Sequence[np.ndarray]) -> None:
    """An `.h5` model records no roles. Earlier releases guessed them, so those are taken if only they fit `slots`."""
    entries = engine.store.listed()

    def fits(chosen: Mapping[Entry, roles.Role]) -> bool:
        needs = engine.roster.needs_under(engine.settings, {entry: entry.role for entry in entries} | dict(chosen))
        shapes = [entry.shape_of(spec) for entry in entries for spec in needs[entry].slots]
        return [array.shape for array in slots[: len(shapes)]] == shapes

    guesses = engine.roster.reshaped_by({entry: roles.guess(entry.variable) for entry in entries})
    if guesses and not fits({}) and fits(guesses):
        engine.take_roles(guesses)


def _fit(arrays: Sequence[np.ndarray], variables: Sequence[Any]) -> bool:
    return [array.shape for array in arrays] == [tuple(variable.shape) for variable in variables]
