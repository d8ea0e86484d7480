"""Reads and writes the state of Keras's own optimizers."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine import Engine
from keras_optx.interface import backend, keras_internals
from keras_optx.ir.slots import SlotSpec
from keras_optx.saving import checks
from keras_optx.saving.state import State, StateIO
from keras_optx.settings.selection import Candidates
from keras_optx.state import blocks, conversion
from keras_optx.state.entry import Entry
from keras_optx.state.slots import TOUCHED, UPDATES
from keras_optx.step.stages import AVERAGE


def state_of(engine: Engine, io: StateIO, stock: keras.optimizers.Optimizer) -> State:
    """The state of `stock`, for an optimizer of ours that is built on the same variables or on more."""
    state, store = io.take(read=lambda variable: None), engine.store
    slots = _slots_of(stock)
    state["iterations"] = int(backend.to_numpy(keras_internals.stock_micro_batches(stock)))
    rate = keras_internals.stock_rate(stock)
    if state["learning_rate"] is not None and not callable(rate):
        state["learning_rate"] = float(backend.to_numpy(rate))
    ours = engine.pipeline.rule_slots
    numbers = {ours[name].name: float(v.numpy()) for name, v in keras_internals.stock_numbers(stock).items()}
    positions = Candidates(keras_internals.stock_variables(stock)).position_of
    lacking = {spec.name for spec in ours.values() if spec.optional}
    frozen = [entry for entry in store.entries.values() if not entry.is_listed]
    for record, entry in zip([*state["variables"], *state["frozen"]], [*store.listed(), *frozen], strict=False):
        position = positions.get(backend.identity(entry.variable))
        record.pop("average_checksum", None)
        record["counts"] = {name: n for name, n in record["counts"].items() if name not in lacking} | numbers
        record["counts"][UPDATES.name] = state["iterations"] // (stock.gradient_accumulation_steps or 1)
        for spec in entry.needs.slots:
            theirs, sign = slots.get(spec.name, (None, 1.0))
            if theirs and position is not None and theirs[position] is not None:
                value = backend.to_numpy(theirs[position])
                value = np.stack([value.real, value.imag], -1) if entry.is_complex else value
                record["slots"][spec.name] = sign * value.reshape(entry.shape_of(spec))
                record["slots"].pop(spec.scales.name, None)
        if TOUCHED.name in record["slots"]:
            record["slots"][TOUCHED.name] = np.ones(record["shape"][:1])
    if len(positions) < len(store.entries):
        del state["frozen"]
    return state


def hand_over(engine: Engine, stock: keras.optimizers.Optimizer) -> None:
    """Gives our state to `stock`, the optimizer's twin, which is built on variables that the optimizer has met."""
    store, slots = engine.store, _slots_of(stock)
    entries = [store.entries[backend.identity(variable)] for variable in keras_internals.stock_variables(stock)]
    updates = store.counts(UPDATES, entries).get()
    blocks.assign(keras_internals.stock_micro_batches(stock), engine.iterations)
    for name, variable in keras_internals.stock_numbers(stock).items() if entries else ():
        blocks.assign(variable, store.counts(engine.pipeline.rule_slots[name], entries).get()[np.argmax(updates)])
    for position, (entry, count) in enumerate(zip(entries, updates, strict=True)):
        for spec in entry.needs.slots:
            theirs, sign = slots.get(spec.name, (None, 1.0))
            if theirs and theirs[position] is not None:
                # Our copies and averages of the weights begin at a variable's first update, and Keras's at its own.
                is_weight = count == 0 and (spec.copies_weight or spec == AVERAGE)
                value = backend.to_numpy(entry.variable) if is_weight else _widened(entry, spec)
                blocks.assign(theirs[position], sign * value.reshape(theirs[position].shape))


def _widened(entry: Entry, spec: SlotSpec) -> np.ndarray:
    parts = {part.name: blocks.as_array(entry.whole(part)) for part in spec.parts}
    return conversion.converted(SlotSpec(spec.name), entry.shape, parts)[0] if spec.is_coded else parts[spec.name]


def _slots_of(stock: keras.optimizers.Optimizer) -> dict[str, tuple[list[Any], float]]:
    """A stock optimizer's slots, by our names. Raises if it has variables that we do not know."""
    slots = keras_internals.stock_slots(stock)
    numbers = keras_internals.stock_micro_batches(stock), keras_internals.stock_rate(stock)
    arrays = [slot for own, _ in slots.values() for slot in own]
    known = set(map(id, [*arrays, *numbers, *keras_internals.stock_numbers(stock).values()]))
    if unknown := [variable.path for variable in stock.variables if id(variable) not in known]:
        raise NotImplementedError(
            f"The {type(stock).__name__} of Keras {keras.__version__} has state that this keras-optx does not know, "
            f"such as '{unknown[0]}'. Upgrade keras-optx."
        )
    return slots


def state_in(engine: Engine, io: StateIO, arrays: Sequence[Any]) -> State:
    """The state in a file that the optimizer's stock twin has written."""
    if (twin := twin_holding(engine, arrays) if engine.owner.built else None) is None:
        raise ValueError(
            f"The file's {len(arrays)} arrays are not those that Keras's {type(engine.owner).__name__} has with these "
            "options and variables."
        )
    return state_of(engine, io, twin)


def twin_holding(engine: Engine, arrays: Sequence[Any]) -> keras.optimizers.Optimizer | None:
    """Keras's optimizer of the same name with `arrays` in its variables, or `None` if they do not fit."""
    shapes = [array.shape if checks.holds_numbers(array) else None for array in map(np.asarray, arrays)]
    for twin in _twins(engine):
        if shapes == [tuple(variable.shape) for variable in twin.variables]:
            for variable, array in zip(twin.variables, arrays, strict=True):
                blocks.assign(variable, array)
            if not callable(rate := keras_internals.stock_rate(twin)):
                checks.check_rate(backend.to_numpy(rate))
            return twin
    return None


def _twins(engine: Engine) -> Iterator[keras.optimizers.Optimizer]:
    """Keras's optimizer of the same name, built in each layout that Keras 3 or Keras 2 may have saved."""
    cls = getattr(keras.optimizers, type(engine.owner).__name__, None)
    if cls is None:
        return
    # These arguments decide which variables a stock optimizer has.
    arguments = {"momentum", "amsgrad", "centered", "use_ema", "gradient_accumulation_steps"}
    arguments |= {"exclude_layers", "exclude_embeddings"}
    config = {name: engine.settings[name] for name in arguments & inspect.signature(cls).parameters.keys()}
    if "momentum" in config and not isinstance(config["momentum"], float):
        config["momentum"] = 0.0 if config["momentum"] is None else 0.9
    # Keras 2 saves no rate, and nor does a schedule. Its SGD has slots whatever the momentum.
    forms = [{"learning_rate": 0.0}, {"learning_rate": lambda: 0.0}][:: -1 if engine.rate_variable is None else 1]
    forms += [{"learning_rate": lambda: 0.0, "momentum": 0.9}] if cls is keras.optimizers.SGD else []
    # Keras's optimizers also keep the slots of variables that have been frozen since.
    met = sorted(engine.store.entries.values(), key=lambda entry: entry.index)
    for entries, form in itertools.product(dict.fromkeys([tuple(engine.store.listed()), tuple(met)]), forms):
        twin = cls(**config | form)
        twin.build([entry.variable for entry in entries])
        yield twin
