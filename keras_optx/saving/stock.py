"""Reads the state of Keras's own optimizers."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_optx.backends import backend, keras_internals
from keras_optx.engine import Engine
from keras_optx.saving.state import StateIO
from keras_optx.state.slots import TOUCHED, UPDATES


def adopt_state(engine: Engine, io: StateIO, stock: keras.optimizers.Optimizer) -> None:
    """Gives an optimizer, built on the same variables, the state of `stock`."""
    state = io.take(read=lambda variable: None)
    slots = keras_internals.stock_slots(stock)
    state["iterations"] = int(backend.to_numpy(keras_internals.stock_micro_batches(stock)))
    if state["learning_rate"] is not None:
        state["learning_rate"] = float(backend.to_numpy(stock.learning_rate))
    ours = engine.pipeline.rule_slots
    numbers = {ours[name].name: float(v.numpy()) for name, v in keras_internals.stock_numbers(stock).items()}
    for position, (variable, entry) in enumerate(zip(state["variables"], engine.store.listed(), strict=True)):
        variable["counts"].update(numbers)
        variable["counts"][UPDATES.name] = state["iterations"] // (stock.gradient_accumulation_steps or 1)
        for spec in entry.needs.slots:
            theirs, sign = slots.get(spec.name, (None, 1.0))
            if theirs and theirs[position] is not None:
                variable["slots"][spec.name] = sign * backend.to_numpy(theirs[position]).reshape(entry.shape_of(spec))
        if TOUCHED.name in variable["slots"]:
            variable["slots"][TOUCHED.name] = np.ones(variable["shape"][:1])
    io.restore(state)


def load_by_position(engine: Engine, io: StateIO, count: int, array: Callable[[int], Any]) -> bool:
    """Loads the variables that the optimizer's stock twin would list. Returns whether they fitted."""
    twin = _twin(engine)
    if twin is None:
        return False
    twin.build(engine.listed_variables())
    variables = twin.variables
    if len(variables) != count or any(np.shape(array(i)) != tuple(v.shape) for i, v in enumerate(variables)):
        return False
    for i, variable in enumerate(variables):
        variable.assign(array(i))
    adopt_state(engine, io, twin)
    return True


def _twin(engine: Engine) -> keras.optimizers.Optimizer | None:
    cls = getattr(keras.optimizers, type(engine.owner).__name__, None)
    if cls is None:
        return None
    # Only what decides which variables it has.
    arguments = {"momentum", "amsgrad", "centered", "use_ema", "gradient_accumulation_steps"}
    arguments |= {"exclude_layers", "exclude_embeddings"}
    config = {name: engine.settings[name] for name in arguments & inspect.signature(cls).parameters.keys()}
    if "momentum" in config and not isinstance(config["momentum"], float):
        config["momentum"] = 0.0 if config["momentum"] is None else 0.9
    return cls(learning_rate=(lambda: 0.0) if engine.rate_variable is None else 0.0, **config)
