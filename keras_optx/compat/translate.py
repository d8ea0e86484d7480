"""Builds an optimizer from another library's arguments."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, ParamSpec, TypeVar

import keras

AnyOptimizer = TypeVar("AnyOptimizer", bound=keras.optimizers.Optimizer)
Arguments = ParamSpec("Arguments")


class Their(NamedTuple):
    """A value, with the name under which the caller gave it."""

    name: str
    value: Any


def without_params(recipe: Callable[Arguments, AnyOptimizer]) -> Callable[Arguments, AnyOptimizer]:
    """Has a recipe refuse the parameters that its original takes first. Python would say `lr` was given twice."""

    @functools.wraps(recipe)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AnyOptimizer:
        if "params" in kwargs or (args and isinstance(args[0], Iterator | list | tuple)):
            raise TypeError(
                f"Leave out `params`: `{recipe.__name__}` gets its variables from `model.compile` or from `apply`. "
                "For parameter groups, pass `groups=[keras_optx.Group(...)]`."
            )
        return recipe(*args, **kwargs)

    return checked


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
