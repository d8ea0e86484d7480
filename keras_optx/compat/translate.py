"""Builds an optimizer from another library's arguments."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import keras

AnyOptimizer = TypeVar("AnyOptimizer", bound=keras.optimizers.Optimizer)


class Their(NamedTuple):
    """A value, with the name under which the caller gave it."""

    name: str
    value: Any


def build(cls: type[AnyOptimizer], extra: Mapping[str, Any], **arguments: Any) -> AnyOptimizer:
    """`extra` are the caller's keras-optx keywords. Errors name arguments as the caller knows them."""
    theirs = {ours: given.name for ours, given in arguments.items() if isinstance(given, Their)}
    for ours in theirs.keys() & extra.keys():
        raise ValueError(f"This recipe calls `{ours}` `{theirs[ours]}`. Use that name.")
    values = {ours: given.value if isinstance(given, Their) else given for ours, given in arguments.items()}
    try:
        return cls(**values | dict(extra))
    except ValueError as error:
        named = re.match(r"Argument `(\w+)`", str(error))
        if named is None or named[1] not in theirs:
            raise
        raise ValueError(re.sub(rf"\b{named[1]}\b", theirs[named[1]], str(error))) from None
