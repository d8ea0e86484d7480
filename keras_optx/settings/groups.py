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
    """Who keeps a group's values, once an optimizer has it."""

    settings: Settings

    def change(self, changes: Mapping[Key, Any]) -> None: ...
    def learning_rate(self) -> Any: ...


@dataclasses.dataclass(eq=False)
class Record:
    """All that a `Group` is. Its own attributes stand for hyperparameters."""

    name: str | None
    selection: Selection
    overrides: dict[str, Any]  # With a keeper, the very dictionary that its settings hold.
    added: bool = False  # By `add_group`.
    keeper: Keeper | None = None
    number: int = DEFAULT


def record_of(group: "Group") -> Record:
    return vars(group)["_record"]


class Group:
    """Variables that override some of the optimizer's hyperparameters, and fall back to it for the rest.

    Hyperparameters are attributes. Assigning one takes effect on the next step, without retracing, and
    `del` returns to the optimizer's value.

    Args:
        variables: A regular expression, searched for in `variable.path`; a layer; a list of variables or
            layers; or a function that takes a variable and returns whether it belongs.
        name: The key in `optimizer.groups`. Defaults to the pattern or the layer's name.
        **hyperparameters: Any of the optimizer's, its guards' numbers, and `lr_multiplier`, which scales the learning
            rate and so follows schedules and callbacks. A group's own `learning_rate` does not follow them.
    """

    _record: Record

    def __init__(self, variables: Any, *, name: str | None = None, **hyperparameters: Any) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"Argument `name` must be a non-empty string. Received: name={name!r}")
        owner = f"group '{name}'" if name else "a group"
        selection = variables if isinstance(variables, Selection) else Selection(variables, owner)
        vars(self)["_record"] = Record(name, selection, hyperparameters)

    @property
    def name(self) -> str | None:
        return self._record.name

    @property
    def overrides(self) -> dict[str, Any]:
        """The hyperparameters that this group sets itself."""
        return dict(self._record.overrides)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            keeper, key = self._record.keeper, self._key(name)
            if key in self._record.overrides:
                return self._record.overrides[key]
            if keeper and key in keeper.settings.specs:
                return keeper.learning_rate() if key == "learning_rate" else keeper.settings[key]
        raise AttributeError(f"Group has no attribute `{name}`.")

    def __setattr__(self, name: str, value: Any) -> None:
        record = self._record
        if record.keeper:
            record.keeper.settings.check(name, value, f"group '{self.name}'")
            record.keeper.change({(record.number, self._key(name)): value})
        elif name == "name":
            record.name = value
        else:
            record.overrides[name] = value

    def __delattr__(self, name: str) -> None:
        record, key = self._record, self._key(name)
        if key not in record.overrides:
            raise AttributeError(f"Group '{self.name}' does not set `{name}`.")
        if record.keeper:
            record.keeper.change({(record.number, key): FALL_BACK})
        else:
            del record.overrides[key]

    def __getstate__(self) -> dict[str, Any]:
        """A copy serves no optimizer."""
        record = self._record
        return {"name": self.name, "_selection": record.selection, "_overrides": self.overrides, "_added": record.added}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self)["_record"] = Record(state["name"], state["_selection"], state["_overrides"], state["_added"])

    def __repr__(self) -> str:
        overrides = "".join(f", {name}={value!r}" for name, value in self.overrides.items())
        return f"Group(name={self.name!r}{overrides})"

    def _key(self, name: str) -> str:
        return self._record.keeper.settings.full_name(name) if self._record.keeper else name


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

    def records(self) -> list[Record]:
        return list(map(record_of, self._groups))

    def attach(self, group: Group, added: bool) -> Group:
        """For the optimizer's own use: `add_group` also moves the variables."""
        if not isinstance(group, Group):
            raise TypeError(f"Expected a `keras_optx.Group`. Received: {group!r}")
        given, settings = record_of(group), self._keeper.settings
        name = self._name_for(given)
        values = {settings.full_name(k): settings.check(k, v, f"group '{name}'") for k, v in given.overrides.items()}
        for key, variable in given.selection.explicit.items():
            if other := self._listed_by.get(key):
                path = path_of(variable)
                raise ValueError(f"Variable '{path}' is in the lists of both group '{other.name}' and '{name}'.")
        if given.keeper:  # It serves another optimizer.
            group = Group(copy.copy(given.selection))
        record = record_of(group)
        record.name, record.overrides, record.added = name, values, added or record.added
        record.keeper, record.number = self._keeper, len(settings.groups)
        settings.groups.append(values)
        self._groups.append(group)
        self._by_name[name] = group
        self._listed_by.update(dict.fromkeys(record.selection.explicit, group))
        return group

    def detach_last(self, given_name: str | None) -> None:
        record = record_of(self._groups.pop())
        self._keeper.settings.groups.pop()
        self._by_name.popitem()
        for key in record.selection.explicit:
            del self._listed_by[key]
        record.name, record.keeper, record.added = given_name, None, False

    def numbers_of(self, variables: Candidates) -> list[int]:
        """The group of each variable. The first match wins, but added groups go before those."""
        numbers = [DEFAULT] * len(variables)
        listed = [False] * len(variables)
        for record in self.records():
            for i in record.selection.positions(variables):
                if numbers[i] == DEFAULT or (record.added and not listed[i]):
                    numbers[i] = record.number
                    listed[i] = variables.keys[i] in record.selection.explicit
        return numbers

    def _name_for(self, record: Record) -> str:
        def is_taken(name: str | None) -> bool:
            return name in self._by_name or name == DEFAULT_NAME

        if is_taken(record.name):
            raise ValueError(f"Groups need names of their own, and '{record.name}' is taken.")
        selection = record.selection
        pattern = selection.pattern.pattern if selection.pattern else None
        name = record.name or pattern or (selection.layers[0].name if selection.layers else "group")
        while is_taken(name) or name == "group" != record.name:
            name = f"{name}_{len(self._groups)}"
        return name


def check_matches(records: Sequence[Record], candidates: Candidates) -> None:
    for record in records:
        selection = record.selection
        has_frozen = any(not variable.trainable for variable in selection.members())
        if not (has_frozen or selection.was_frozen_when_saved or selection.positions(candidates)):
            paths = ", ".join(map(path_of, candidates.variables[:4]))
            raise ValueError(
                f"Group '{record.name}' matches no variable. The paths look like: {paths}. If its variables "
                "come in a later call, give them all to `optimizer.build` first, or call `optimizer.bind(model)`."
            )


def group_config(record: Record, variables: Candidates, weights: Candidates | None) -> dict[str, Any]:
    return {
        "name": record.name,
        "added": record.added,
        "variables": record.selection.get_config(variables, weights),
        "hyperparameters": {k: hyperparameters.serialize(v) for k, v in record.overrides.items()},
    }


def group_from_config(config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None) -> Group:
    values = {k: hyperparameters.deserialize(v, custom_objects) for k, v in config["hyperparameters"].items()}
    selection = Selection.from_config(config["variables"], f"group '{config['name']}'")
    group = Group(selection, name=config["name"], **values)
    record_of(group).added = bool(config["added"])
    return group
