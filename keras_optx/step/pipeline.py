"""An optimizer's stages, in order, each with the names that its slots and hyperparameters have in the whole."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

from keras_optx.ir.expression import Value
from keras_optx.ir.slots import SlotSpec, counter
from keras_optx.settings.hyperparameters import Number, Setting
from keras_optx.step.rule import Hyperparameters, Slots
from keras_optx.step.stage import GradientStage, UpdateStage
from keras_optx.step.stages import (
    CLIPS,
    Caution,
    Clips,
    CoupledDecay,
    DecayOfTheRule,
    UpdateScale,
    WeightAverage,
    WeightDecay,
)

AnyStage = TypeVar("AnyStage", GradientStage, UpdateStage)


class Rule(Protocol):
    def __call__(self, g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value: ...


@dataclasses.dataclass(frozen=True)
class Arguments:
    """A guard's arguments. Its numbers join the optimizer's settings, and its options stay its own."""

    specs: Mapping[str, Number]
    numbers: Mapping[str, Any]
    options: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Place(Generic[AnyStage]):
    """A stage in the list."""

    stage: AnyStage
    name: str
    slots: Mapping[str, SlotSpec]  # As they are stored, by the names that the stage knows them by.
    arguments: Arguments | None = None  # Without any, it sees the optimizer's hyperparameters.

    @property
    def counter(self) -> SlotSpec:
        return counter(self.name)

    def setting_names(self) -> dict[str, str]:
        """What the stage's own numbers are called among the optimizer's settings."""
        return {name: _setting_name(self.name, name) for name in (self.arguments.specs if self.arguments else ())}


class Pipeline:
    """`owners` are the optimizer whose rule it is, and then each wrapper around it. They share their slots."""

    def __init__(
        self, guards: Sequence[tuple[GradientStage, Arguments]], owners: Sequence[UpdateStage], rule: Rule
    ) -> None:
        self.owners: Sequence[Any] = owners
        self.rule = rule
        self.rule_slots = _stored([slot for owner in owners for slot in owner.slots])
        self.guards: list[Place[GradientStage]] = [
            Place(guard, f"guard_{i}", _stored(guard.slots, f"guard_{i}"), arguments)
            for i, (guard, arguments) in enumerate(guards)
        ]
        self.gradient_stages: list[Place[GradientStage]] = [Place(Clips(), "clips", {}), *self.guards]
        first = CoupledDecay(), Caution(), DecayOfTheRule(owners[0])
        decay = () if owners[0].decays_in_rule else (WeightDecay(),)
        self.update_stages: list[Place[UpdateStage]] = [
            Place(stage, f"update_{i}", self.rule_slots if stage in owners else _stored(stage.slots))
            for i, stage in enumerate([*first, *owners, *decay, UpdateScale(), WeightAverage(owners[0])])
        ]
        self.guard_specs: dict[str, Setting] = {}
        self.guard_values: dict[str, Any] = {}
        self.full_names: dict[str, list[str]] = {}
        for place, (_, arguments) in zip(self.guards, guards, strict=True):
            for name, full_name in place.setting_names().items():
                self.guard_specs[full_name] = arguments.specs[name]
                self.guard_values[full_name] = arguments.numbers[name]
                self.full_names.setdefault(name, []).append(full_name)
        # Gradient stages pool norms across groups, so what one group turns on in them is traced for all.
        self.pooled_settings = frozenset({*CLIPS, *self.guard_specs})

    def slot_names(self) -> list[str]:
        """The names of the update stages' slots, in the order in which they are listed."""
        return list(dict.fromkeys(slot.name for place in self.update_stages for slot in place.slots.values()))


def _setting_name(place: str, name: str) -> str:
    return f"{place}.{name}"


def _stored(slots: Iterable[SlotSpec], guard: str | None = None) -> dict[str, SlotSpec]:
    """A stage's slots under the names that saved state gives them."""
    stored = {}
    for slot in slots:
        name = f"{guard}_{slot.name}" if guard else slot.name
        initial = _setting_name(guard, slot.initial_setting) if guard and slot.initial_setting else slot.initial
        stored[slot.name] = slot._replace(name=f"slot_{name}" if slot.per_variable else name, initial=initial)
    return stored
