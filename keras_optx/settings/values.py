"""The current value of every hyperparameter, for the optimizer and for each group."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from keras_optx.settings.hyperparameters import Number, Setting, is_dynamic

DEFAULT = 0  # The number of the group of variables that are in no other. Its values are the optimizer's.
FALL_BACK = object()  # As a new value: the group stops overriding.
Key = tuple[int, str]  # (group, name)
RATE: Key = (DEFAULT, "learning_rate")


@dataclasses.dataclass(frozen=True)
class Structure:
    """What a group's values decide about the shape of a step, as opposed to the numbers fed to it."""

    options: tuple[tuple[str, Any], ...]
    off: frozenset[str]


class Settings:
    """The hyperparameters of an optimizer and of its groups.

    `full_names` maps the name of a guard's argument, such as `limit`, to the settings that it may mean.
    """

    def __init__(
        self, specs: Mapping[str, Setting], values: Mapping[str, Any], full_names: Mapping[str, list[str]]
    ) -> None:
        self.specs = specs
        self.numbers = {name: spec for name, spec in specs.items() if isinstance(spec, Number)}
        self.groups = [{name: spec.check(values[name], name) for name, spec in specs.items()}]
        self.changed: set[Key] = set()  # Assigned since construction, which makes them part of the saved state.
        self.rate_scale = 1.0  # Of the optimizer's schedule, once a number has been assigned to `learning_rate`.
        self._full_names = full_names

    def __getitem__(self, name: str) -> Any:
        return self.groups[DEFAULT][name]

    def get(self, group: int, name: str) -> Any:
        return self.groups[group].get(name, self[name])

    def rate_scale_of(self, group: int) -> float:
        return self.rate_scale if group == DEFAULT or "learning_rate" not in self.groups[group] else 1.0

    def own_values(self) -> dict[str, Any]:
        """The optimizer's own hyperparameters, without those of its guards."""
        of_guards = {name for names in self._full_names.values() for name in names}
        return {name: value for name, value in self.groups[DEFAULT].items() if name not in of_guards}

    def full_name(self, name: str) -> str:
        found = [name] if name in self.specs else self._full_names.get(name, [name])
        if len(found) > 1:
            raise ValueError(f"Several guards take `{name}`. Set one of: {', '.join(found)}.")
        return found[0]

    def check(self, name: str, value: Any, group_name: str | None = None) -> Any:
        """`value` in its standard form, for the optimizer or for a group that is described as `group_name`."""
        spec = self.specs.get(self.full_name(name))
        if spec is None or (group_name and not spec.per_group):
            allowed = sorted(name for name, spec in self.specs.items() if spec.per_group)
            hint = ' Use the guard `ClipNorm(limit, scope="group")`.' if name == "global_clipnorm" else ""
            raise ValueError(
                f"`{name}` cannot be set for {group_name or 'the optimizer'}.{hint} These can: {', '.join(allowed)}."
            )
        return spec.check(value, name)

    def checked(self, changes: Mapping[Key, Any]) -> dict[Key, Any]:
        return {
            (group, name): value
            if value is FALL_BACK and group
            else self.check(name, value, "a group" if group else "")
            for (group, name), value in changes.items()
        }

    def put(self, changes: Mapping[Key, Any]) -> dict[Key, Any]:
        """Makes changes that have been checked, and returns those that undo them."""
        undoing = {(group, name): self.groups[group].get(name, FALL_BACK) for group, name in changes}
        for (group, name), value in changes.items():
            if value is FALL_BACK:
                self.groups[group].pop(name, None)
            else:
                self.groups[group][name] = value
        return undoing

    def with_groups(self, more: Iterable[Mapping[str, Any]]) -> "Settings":
        """A copy with more groups, each given as the values that it overrides."""
        settings = copy.copy(self)
        settings.groups, settings.changed = [dict(values) for values in (*self.groups, *more)], set(self.changed)
        return settings

    def with_changes(self, changes: Mapping[Key, Any]) -> "Settings":
        """A copy with the changes made. Raises if one is not valid."""
        settings = self.with_groups(())
        settings.put(self.checked(changes))
        return settings

    def reshapes(self, key: Key, new: Any) -> bool:
        """Whether the new value changes the structure of the step. One ordinary number for another does not."""
        spec, old, new = self.numbers.get(key[1]), self.get(*key), self[key[1]] if new is FALL_BACK else new
        if is_dynamic(old) or is_dynamic(new):
            return old is not new
        return old != new and (not spec or spec.is_off(old) or spec.is_off(new))

    def structure(self, group: int, sparse: bool = False) -> Structure:
        options, off = [], set()
        for name, spec in self.specs.items():
            value = self.get(group, name)
            if not isinstance(spec, Number):
                options.append((name, value))
            elif spec.is_off(value) and (value is None or sparse or not spec.traced_when_off):
                off.add(name)
        return Structure(tuple(options), frozenset(off))

    def used_by_any_group(self, names: Iterable[str]) -> set[str]:
        return {
            name
            for name in names
            if any(name in values and not self.numbers[name].is_off(values[name]) for values in self.groups)
        }

    def dynamic(self, group: int) -> dict[str, Any]:
        """The schedules, callables and variables in force."""
        return {name: value for name in self.numbers if is_dynamic(value := self.get(group, name))}
