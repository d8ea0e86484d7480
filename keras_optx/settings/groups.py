"""Parameter groups: variables that override some of the optimizer's hyperparameters."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from keras_optx.settings import hyperparameters
from keras_optx.settings.selection import Candidates, Selection, path_of
from keras_optx.settings.values import DEFAULT, FALL_BACK, Key, Settings

DEFAULT_NAME = "default"  # Stands for the variables that are in no group.


class Keeper(Protocol):
    """The engine of the optimizer that a group belongs to, which holds the group's values."""

    settings: Settings

    def change(self, changes: Mapping[Key, Any]) -> None: ...
    def learning_rate(self) -> Any: ...


@dataclasses.dataclass(eq=False)
class Definition:
    """The data of a `Group`, kept apart because the group's own attributes stand for hyperparameters."""

    name: str | None
    selection: Selection
    overrides: dict[str, Any]  # With a keeper, the very dictionary that its settings hold.
    added: bool = False  # By `add_group`.
    keeper: Keeper | None = None
    number: int = DEFAULT


def definition_of(group: "Group") -> Definition:
    return vars(group)["_definition"]


class Group:
    """Variables that override some of the optimizer's hyperparameters, and fall back to it for the rest.

    Hyperparameters are attributes. Assigning one takes effect on the next step, without retracing, and
    `del` returns to the optimizer's value.

    Args:
        variables: A regular expression, searched for in `variable.path`; a `role`; a layer; a list of variables,
            layers or roles; or a function that takes a variable and returns whether it belongs.
        name: The key in `optimizer.groups`. Defaults to the pattern, the roles or the layer's name.
        **hyperparameters: Any of the optimizer's, its guards' numbers, and `lr_multiplier`, which scales the learning
            rate and so follows schedules and callbacks. A group's own `learning_rate` does not follow them.
    """

    _definition: Definition

    def __init__(self, variables: Any, *, name: str | None = None, **hyperparameters: Any) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"Argument `name` must be a non-empty string. Received: name={name!r}")
        owner = f"group '{name}'" if name else "a group"
        selection = variables if isinstance(variables, Selection) else Selection(variables, owner)
        vars(self)["_definition"] = Definition(name, selection, hyperparameters)

    @property
    def name(self) -> str | None:
        return self._definition.name

    @property
    def overrides(self) -> dict[str, Any]:
        """The hyperparameters that this group sets itself."""
        return dict(self._definition.overrides)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            keeper, key = self._definition.keeper, self._key(name)
            if key in self._definition.overrides:
                return self._definition.overrides[key]
            if keeper and key in keeper.settings.specs:
                return keeper.learning_rate() if key == "learning_rate" else keeper.settings[key]
        raise AttributeError(f"Group has no attribute `{name}`.")

    def __setattr__(self, name: str, value: Any) -> None:
        definition = self._definition
        if definition.keeper:
            definition.keeper.settings.check(name, value, f"group '{self.name}'")
            definition.keeper.change({(definition.number, self._key(name)): value})
        elif name == "name":
            definition.name = value
        else:
            definition.overrides[name] = value

    def __delattr__(self, name: str) -> None:
        definition, key = self._definition, self._key(name)
        if key not in definition.overrides:
            raise AttributeError(f"Group '{self.name}' does not set `{name}`.")
        if definition.keeper:
            definition.keeper.change({(definition.number, key): FALL_BACK})
        else:
            del definition.overrides[key]

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle of a group belongs to no optimizer."""
        definition = self._definition
        return {
            "name": self.name,
            "_selection": definition.selection,
            "_overrides": self.overrides,
            "_added": definition.added,
        }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self)["_definition"] = Definition(state["name"], state["_selection"], state["_overrides"], state["_added"])

    def __repr__(self) -> str:
        overrides = "".join(f", {name}={value!r}" for name, value in self.overrides.items())
        return f"Group(name={self.name!r}{overrides})"

    def _key(self, name: str) -> str:
        return self._definition.keeper.settings.full_name(name) if self._definition.keeper else name


class Groups:
    """An optimizer's groups, by name or by position, in the order in which they were given."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._groups: list[Group] = []
        self._by_name: dict[str, Group] = {}
        self._listed_by: dict[Any, Group] = {}  # For each variable that is in a group's list.

    def __getitem__(self, key: str | int) -> Group:
        if not isinstance(key, str):
            return self._groups[key]
        if key not in self._by_name:
            raise KeyError(f"There is no group '{key}'. The groups are: {self.names()}")
        return self._by_name[key]

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __contains__(self, key: object) -> bool:
        return key in self._by_name if isinstance(key, str) else key in self._groups

    def __repr__(self) -> str:
        return repr(self._groups)

    def names(self) -> list[str]:
        return list(self._by_name)

    def definitions(self) -> list[Definition]:
        return list(map(definition_of, self._groups))

    def proposed(self, groups: Sequence[Group], added: bool) -> list[Definition]:
        """The definitions that `groups` would have if they were attached in turn. Raises if one cannot be."""
        settings = self._keeper.settings
        found: list[Definition] = []
        for group in groups:
            if not isinstance(group, Group):
                raise TypeError(f"Expected a `keras_optx.Group`. Received: {group!r}")
            given = definition_of(group)
            name = self._name_for(given, [definition.name for definition in found])
            owner = f"group '{name}'"
            values = {settings.full_name(k): settings.check(k, v, owner) for k, v in given.overrides.items()}
            for key, variable in given.selection.explicit.items():
                if other := self._listed_by.get(key):
                    path = path_of(variable)
                    raise ValueError(f"Variable '{path}' is in the lists of both group '{other.name}' and '{name}'.")
            is_shared = given.keeper is not None  # It serves another optimizer, so this one gets a copy.
            selection = copy.copy(given.selection) if is_shared else given.selection
            is_added, number = added or (given.added and not is_shared), len(settings.groups) + len(found)
            found.append(Definition(name, selection, values, is_added, self._keeper, number))
        return found

    def attach(self, group: Group, added: bool) -> Group:
        """Appends a group, and moves no variable into it. Users call `optimizer.add_group`, which does both."""
        (definition,) = self.proposed([group], added)
        if definition_of(group).keeper:
            group = Group(definition.selection)
        vars(group)["_definition"] = definition
        self._keeper.settings.groups.append(definition.overrides)
        self._groups.append(group)
        self._by_name[str(definition.name)] = group
        self._listed_by.update(dict.fromkeys(definition.selection.explicit, group))
        return group

    def _name_for(self, definition: Definition, proposed: Sequence[str | None]) -> str:
        def is_taken(name: str | None) -> bool:
            return name in self._by_name or name in proposed or name == DEFAULT_NAME

        if is_taken(definition.name):
            raise ValueError(f"Groups need names of their own, and '{definition.name}' is taken.")
        selection = definition.selection
        pattern = selection.pattern.pattern if selection.pattern else None
        name = definition.name or pattern or ", ".join(selection.kinds)
        name = name or (selection.layers[0].name if selection.layers else "group")
        while is_taken(name) or name == "group" != definition.name:
            name = f"{name}_{len(self._groups) + len(proposed)}"
        return name


def group_numbers(definitions: Sequence[Definition], variables: Candidates) -> list[int]:
    """The group of each variable. The first match wins, but an added group takes what no earlier one has listed."""
    numbers = [DEFAULT] * len(variables)
    listed = [False] * len(variables)
    for definition in definitions:
        for i in definition.selection.positions(variables):
            if numbers[i] == DEFAULT or (definition.added and not listed[i]):
                numbers[i] = definition.number
                listed[i] = variables.keys[i] in definition.selection.explicit
    return numbers


def check_matches(definitions: Sequence[Definition], candidates: Candidates) -> None:
    for definition in definitions:
        selection = definition.selection
        has_frozen = any(not variable.trainable for variable in selection.members())
        if not (has_frozen or selection.was_frozen_when_saved or selection.positions(candidates)):
            paths = ", ".join(map(path_of, candidates.variables[:4]))
            raise ValueError(
                f"Group '{definition.name}' matches no variable. The paths look like: {paths}. If its variables "
                "come in a later call, give them all to `optimizer.build` first, or call `optimizer.bind(model)`."
            )


def group_config(definition: Definition, variables: Candidates, weights: Candidates | None) -> dict[str, Any]:
    return {
        "name": definition.name,
        "added": definition.added,
        "variables": definition.selection.get_config(variables, weights),
        "hyperparameters": {k: hyperparameters.serialize(v) for k, v in definition.overrides.items()},
    }


def group_from_config(config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None) -> Group:
    values = {k: hyperparameters.deserialize(v, custom_objects) for k, v in config["hyperparameters"].items()}
    selection = Selection.from_config(config["variables"], f"group '{config['name']}'")
    group = Group(selection, name=config["name"], **values)
    definition_of(group).added = bool(config["added"])
    return group
