"""Checks what the class of an optimizer or a guard declares, and completes its constructor from that."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras_optx.ir.slots import WEIGHT, SlotSpec
from keras_optx.settings.hyperparameters import REQUIRED, Number, Setting, declared_settings
from keras_optx.state.slots import ACCUMULATOR, COMPENSATION, TOUCHED
from keras_optx.step.stage import GradientStage, Stage
from keras_optx.step.stages import AVERAGE

MAX_SLOTS = 32

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_TAKEN_BY_SLOTS = "|".join(["guard_.*", *(slot.name for slot in (WEIGHT, AVERAGE, ACCUMULATOR, TOUCHED, COMPENSATION))])
_ACTED_ON_BY_US = {"cautious", "cautious_weight_decay", "ema_warmup"}  # A rule that did too would do it twice.
_TAKEN_ON_H = {"learning_rate", "t", "decays", "size"}


def complete(cls: type[Stage]) -> None:
    own = {name: setting for name, setting in vars(cls).items() if isinstance(setting, Setting)}
    for name in own.keys() - declared_settings(cls.__mro__[1]).keys():
        if name in _TAKEN_ON_H or isinstance(getattr(cls.__mro__[1], name, None), property):
            hint = ' Write `defaults = {"learning_rate": ...}`.' if name == "learning_rate" else ""
            raise TypeError(f"{cls.__name__} cannot declare a hyperparameter `{name}`: the name is taken.{hint}")
    is_guard, parent = issubclass(cls, GradientStage), super(cls, cls).__init__
    if taken := () if is_guard else own.keys() & _ACTED_ON_BY_US:
        raise TypeError(f"{cls.__name__} cannot declare `{min(taken)}`: every optimizer has it, and acts on it.")
    check_slots(cls.__name__, cls.slots, declared_settings(cls), is_guard)
    if "__init__" in vars(cls):
        _spell_out(cls.__init__, parent)
    elif own or "defaults" in vars(cls):
        defaults = {name: setting.default for name, setting in own.items()} | dict(vars(cls).get("defaults", {}))
        positional = vars(cls).get("positional", (..., *own) if is_guard else ())
        signature = _signature(parent, defaults, positional, keeps_keywords=not is_guard)
        cls.__init__ = _constructor(parent, signature, defaults)  # type: ignore[method-assign]


def check_slots(owner: str, slots: Any, settings: Mapping[str, Setting], is_guard: bool = False) -> None:
    if not isinstance(slots, list | tuple) or not all(isinstance(slot, SlotSpec) for slot in slots):
        raise TypeError(f"`{owner}.slots` must be a list of `Slot`s. Received: {slots!r}")
    if len(slots) > MAX_SLOTS:
        raise ValueError(f"{owner} declares {len(slots)} slots, and the limit is {MAX_SLOTS}.")
    for index, slot in enumerate(slots):
        is_reserved = not is_guard and re.fullmatch(_TAKEN_BY_SLOTS, slot.name)  # A guard's are stored under its name.
        if is_reserved or slot.name in (other.name for other in slots[:index]):
            raise ValueError(f"{owner} cannot declare a slot `{slot.name}`: the name is taken.")
        if slot.initial_setting:
            setting = settings.get(slot.initial_setting)
            if not (isinstance(setting, Number) and setting.fixed):
                raise ValueError(
                    f"Slot `{slot.name}` starts at `{slot.initial}`, which must be a `Number(fixed=True)`."
                )


def _spell_out(constructor: Any, parent: Callable[..., None]) -> None:
    """Shows `help` the parent's parameters in place of `*args` and `**kwargs`."""
    own = inspect.signature(constructor).parameters
    if set(_VARIADIC) <= {parameter.kind for parameter in own.values()}:
        kept = [parameter for parameter in own.values() if parameter.kind is not _Parameter.VAR_POSITIONAL]
        inherited = [parameter for name, parameter in inspect.signature(parent).parameters.items() if name not in own]
        passed_on = [parameter for parameter in inherited if parameter.kind not in _VARIADIC]
        constructor.__signature__ = inspect.Signature(sorted([*kept, *passed_on], key=lambda p: p.kind))


def _signature(
    parent: Callable[..., None], defaults: Mapping[str, Any], positional: Sequence[Any], keeps_keywords: bool
) -> inspect.Signature:
    """The parent's parameters, with those in `defaults`."""
    inherited = inspect.signature(parent).parameters.values()
    parameters = {p.name: p for p in inherited if keeps_keywords or p.kind is not p.VAR_KEYWORD}
    for name, default in defaults.items():
        if name not in parameters or default is not REQUIRED:
            parameters[name] = parameters.get(name, _Parameter(name, _Parameter.KEYWORD_ONLY)).replace(default=default)
    by_position = [
        p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD and p.name not in positional
    ]
    cut = positional.index(...) if ... in positional else len(positional)
    order = [*by_position[:2], *positional[:cut], *by_position[2:], *positional[cut + 1 :]]
    first: list[inspect.Parameter] = []
    for name in order:
        if parameters[name].default is REQUIRED and first and first[-1].default is not REQUIRED:
            break  # Python lets it follow a default only as a keyword.
        first.append(parameters.pop(name).replace(kind=_Parameter.POSITIONAL_OR_KEYWORD))
    return inspect.Signature([*first, *sorted(parameters.values(), key=lambda p: p.kind)])


def _constructor(parent: Callable[..., None], signature: inspect.Signature, defaults: Mapping[str, Any]) -> Any:
    """A constructor that passes all its arguments on by name."""

    def __init__(self: Stage, *args: Any, **kwargs: Any) -> None:
        of_subclasses = declared_settings(type(self)).keys() - signature.parameters.keys()
        signature.bind(self, *args, **{k: v for k, v in kwargs.items() if k not in of_subclasses})  # For its errors.
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        parent(self, **{name: value for name, value in defaults.items() if value is not REQUIRED} | given)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    return __init__
