"""Reads the state of Keras's own optimizers."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_optx.backends import backend, keras_internals
from keras_optx.state.names import SLOT_PREFIX, TOUCHED, UPDATES


def adopt_state(optimizer: Any, stock: keras.optimizers.Optimizer) -> None:
    """Gives `optimizer`, built on the same variables, the state of `stock`."""
    state = optimizer._state.take(read=lambda variable: None)
    slots = keras_internals.stock_slots(stock)
    state["iterations"] = int(backend.to_numpy(keras_internals.stock_micro_batches(stock)))
    if state["learning_rate"] is not None:
        state["learning_rate"] = float(backend.to_numpy(stock.learning_rate))
    numbers = {SLOT_PREFIX + name: float(v.numpy()) for name, v in keras_internals.stock_numbers(stock).items()}
    for position, (variable, entry) in enumerate(
        zip(state["variables"], optimizer._engine.store.listed(), strict=True)
    ):
        variable["counts"].update(numbers)
        variable["counts"][UPDATES] = state["iterations"] // (stock.gradient_accumulation_steps or 1)
        for column in entry.columns:
            theirs, sign = slots.get(column.name, (None, 1.0))
            if theirs and theirs[position] is not None:
                variable["slots"][column.name] = sign * backend.to_numpy(theirs[position]).reshape(
                    entry.shape_of(column)
                )
        if TOUCHED.name in variable["slots"]:
            variable["slots"][TOUCHED.name] = np.ones(variable["shape"][:1])
    optimizer._state.restore(state)


def load_by_position(optimizer: Any, count: int, array: Callable[[int], Any]) -> bool:
    """Loads the variables that the stock twin of `optimizer` would list. Returns whether they fitted."""
    twin = _twin(optimizer)
    if twin is None:
        return False
    twin.build([entry.variable for entry in optimizer._engine.store.listed()])
    variables = twin.variables
    if len(variables) != count or any(np.shape(array(i)) != tuple(v.shape) for i, v in enumerate(variables)):
        return False
    for i, variable in enumerate(variables):
        variable.assign(array(i))
    adopt_state(optimizer, twin)
    return True


def _twin(optimizer: Any) -> keras.optimizers.Optimizer | None:
    cls = getattr(keras.optimizers, type(optimizer).__name__, None)
    if cls is None:
        return None
    # Only what decides which variables it has.
    arguments = {"momentum", "amsgrad", "centered", "use_ema", "gradient_accumulation_steps"}
    arguments |= {"exclude_layers", "exclude_embeddings"}
    config = {name: getattr(optimizer, name) for name in arguments & inspect.signature(cls).parameters.keys()}
    if "momentum" in config and not isinstance(config["momentum"], float):
        config["momentum"] = 0.0 if config["momentum"] is None else 0.9
    return cls(learning_rate=(lambda: 0.0) if optimizer._engine.rate_variable is None else 0.0, **config)
