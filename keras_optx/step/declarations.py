"""Checks what an optimizer's class declares, and completes its constructor from that."""

import inspect
from collections.abc import Sequence
from typing import Any

from keras_optx.ir.expression import WEIGHT, Column
from keras_optx.settings.hyperparameters import REQUIRED, Number, Setting, declared_settings
from keras_optx.state import names

MAX_SLOTS = 32

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_TAKEN_BY_SLOTS = {c.name for c in (WEIGHT, names.AVERAGE, names.ACCUMULATOR, names.TOUCHED, names.COMPENSATION)}
_TAKEN_BY_SCALARS = {"learning_rate", "t", "decays", names.SIZE, names.UNSCALE, names.MICRO_BATCHES}


def complete(cls: Any) -> None:
    if "update_step" in vars(cls):
        raise TypeError(f"{cls.__name__} defines `update_step`, which a fused step never calls. Define `rule`.")
    own = {name: setting for name, setting in vars(cls).items() if isinstance(setting, Setting)}
    parent = super(cls, cls).__init__
    for name in own.keys() - declared_settings(cls.__mro__[1]).keys():
        if name in _TAKEN_BY_SCALARS or isinstance(getattr(cls.__mro__[1], name, None), property):
            hint = ' Write `defaults = {"learning_rate": ...}`.' if name == "learning_rate" else ""
            raise TypeError(f"{cls.__name__} cannot declare a hyperparameter `{name}`: the name is taken.{hint}")
    check_slots(cls.__name__, cls.slots, declared_settings(cls))
    if "__init__" in vars(cls):
        _spell_out(cls.__init__, parent)
    elif own or "defaults" in vars(cls):
        defaults = {name: setting.default for name, setting in own.items()} | dict(vars(cls).get("defaults", {}))
        cls.__init__ = _constructor(parent, defaults, vars(cls).get("positional", ()))


def check_slots(owner: str, slots: Any, settings: dict[str, Setting]) -> None:
    if not isinstance(slots, list | tuple) or not all(isinstance(slot, Column) for slot in slots):
        raise TypeError(f"`{owner}.slots` must be a list of `Slot`s. Received: {slots!r}")
    if len(slots) > MAX_SLOTS:
        raise ValueError(f"{owner} declares {len(slots)} slots, and the limit is {MAX_SLOTS}.")
    for index, slot in enumerate(slots):
        if slot.name in {*_TAKEN_BY_SLOTS, *(other.name for other in slots[:index])} or slot.name.startswith("guard_"):
            raise ValueError(f"{owner} cannot declare a slot `{slot.name}`: the name is taken.")
        if isinstance(slot.initial, str) and slot.initial != WEIGHT.name:
            setting = settings.get(slot.initial)
            if not (isinstance(setting, Number) and setting.fixed):
                raise ValueError(
                    f"Slot `{slot.name}` starts at `{slot.initial}`, which must be a `Number(fixed=True)`."
                )


def _spell_out(constructor: Any, parent: Any) -> None:
    """Shows `help` and editors the parent's parameters in place of `*args` and `**kwargs`."""
    own = inspect.signature(constructor).parameters
    if set(_VARIADIC) <= {parameter.kind for parameter in own.values()}:
        kept = [parameter for parameter in own.values() if parameter.kind is not _Parameter.VAR_POSITIONAL]
        inherited = [parameter for name, parameter in inspect.signature(parent).parameters.items() if name not in own]
        passed_on = [parameter for parameter in inherited if parameter.kind not in _VARIADIC]
        constructor.__signature__ = inspect.Signature(sorted([*kept, *passed_on], key=lambda p: p.kind))


def _constructor(parent: Any, defaults: dict[str, Any], positional: Sequence[Any]) -> Any:
    """One that takes the parent's arguments and those in `defaults`, and passes them all on by name."""
    parameters = dict(inspect.signature(parent).parameters)
    for name, default in defaults.items():
        if name not in parameters or default is not REQUIRED:
            parameters[name] = parameters.get(name, _Parameter(name, _Parameter.KEYWORD_ONLY)).replace(default=default)
    by_position = [
        p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in positional
    ]
    cut = positional.index(...) if ... in positional else len(positional)
    order = [*by_position[:2], *positional[:cut], *by_position[2:], *positional[cut + 1 :]]
    first = [parameters.pop(name).replace(kind=_Parameter.POSITIONAL_OR_KEYWORD) for name in order]
    signature = inspect.Signature([*first, *sorted(parameters.values(), key=lambda p: p.kind)])

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        signature.bind(self, *args, **kwargs)  # For its errors.
        given = dict(zip(order[1:], args, strict=False)) | kwargs
        parent(self, **{name: value for name, value in defaults.items() if value is not REQUIRED} | given)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__
