"""Completes the constructors of optimizers, which name their own arguments and pass on the rest."""

import inspect
from collections.abc import Mapping
from typing import Any

_Parameter = inspect.Parameter


def complete(cls: Any) -> None:
    parent = super(cls, cls).__init__
    if "__init__" in vars(cls):
        _spell_out(cls.__init__, parent)
    elif "defaults" in vars(cls):
        cls.__init__ = _with_defaults(parent, cls.defaults)


def _spell_out(constructor: Any, parent: Any) -> None:
    """Shows `help` and editors the parent's parameters in place of `*args` and `**kwargs`."""
    own = inspect.signature(constructor).parameters
    if {_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD} <= {parameter.kind for parameter in own.values()}:
        kept = [parameter for parameter in own.values() if parameter.kind is not _Parameter.VAR_POSITIONAL]
        inherited = [parameter for name, parameter in inspect.signature(parent).parameters.items() if name not in own]
        passed_on = [parameter for parameter in inherited if parameter.kind not in _VARIADIC]
        constructor.__signature__ = inspect.Signature(sorted([*kept, *passed_on], key=lambda p: p.kind))


_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


def _with_defaults(parent: Any, defaults: Mapping[str, Any]) -> Any:
    signature = inspect.signature(parent)

    def __init__(*args: Any, **kwargs: Any) -> None:
        given = signature.bind_partial(*args).arguments
        parent(*args, **{name: value for name, value in defaults.items() if name not in given} | kwargs)

    parameters = [p.replace(default=defaults.get(name, p.default)) for name, p in signature.parameters.items()]
    __init__.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return __init__
