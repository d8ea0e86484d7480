"""Parameter groups: variables that override some of the optimizer's hyperparameters."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_optx.backends import Variable, backend
from keras_optx.settings import hyperparameters
from keras_optx.settings.selection import Selection, path_of
from keras_optx.settings.values import FALL_BACK, Settings

DEFAULT_NAME = "default"  # Stands for the variables that are in no group.


class Group:
    """Variables that override some of the optimizer's hyperparameters, and fall back to it for the rest.

    Hyperparameters are attributes. Assigning one takes effect on the next step, without retracing, and
    `del` returns to the optimizer's value.

    Args:
        variables: A regular expression, searched for in `variable.path`; a layer; a list of variables or
            layers; or a function that takes a variable and returns whether it belongs.
        name: The key in `optimizer.groups`. Defaults to the pattern or the layer's name.
        **hyperparameters: Any of the optimizer's, and `lr_multiplier`, which scales the learning rate and so
            follows schedules and callbacks. A group's own `learning_rate` does not follow them.
    """

    name: str | None
    _selection: Selection
    _overrides: dict[str, Any]
    _settings: Settings | None
    _row: int
    _added: bool
    _optimizer_rate: Any

    def __init__(self, variables: Any, *, name: str | None = None, **hyperparameters: Any) -> None:
        if name is not None and not (isinstance(name, str) and name):
            raise ValueError(f"Argument `name` must be a non-empty string. Received: name={name!r}")
        owner = f"group '{name}'" if name else "a group"
        selection = variables if isinstance(variables, Selection) else Selection(variables, owner)
        vars(self).update(
            name=name, _selection=selection, _overrides=hyperparameters, _settings=None, _row=0, _added=False
        )

    @property
    def overrides(self) -> dict[str, Any]:
        """The hyperparameters that this group sets itself."""
        return dict(self._settings.rows[self._row] if self._settings else self._overrides)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if name in self.overrides:
                return self.overrides[name]
            if self._settings and name in self._settings.specs:
                return self._optimizer_rate() if name == "learning_rate" else self._settings.get(0, name)
        raise AttributeError(f"Group has no attribute `{name}`.")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._settings:
            self._settings.check(self._row, name, value, f"group '{self.name}'")
            self._settings.change({(self._row, name): value})
        elif name == "name":
            vars(self)["name"] = value
        else:
            self._overrides[name] = value

    def __delattr__(self, name: str) -> None:
        if name not in self.overrides:
            raise AttributeError(f"Group '{self.name}' does not set `{name}`.")
        if self._settings:
            self._settings.change({(self._row, name): FALL_BACK})
        else:
            del self._overrides[name]

    def __repr__(self) -> str:
        overrides = "".join(f", {name}={value!r}" for name, value in self.overrides.items())
        return f"Group(name={self.name!r}{overrides})"


def layerwise_decay(layers: keras.Model | Sequence[Any], decay: float, **hyperparameters: Any) -> list[Group]:
    """Groups in which each layer learns at `decay` times the rate of the one above it.

    Args:
        layers: A built model, whose layers with weights are taken in order; or a list, from input to output,
            of anything that `Group` takes. The last keeps the full rate.
        decay: A number in (0, 1].
        **hyperparameters: Set on every group.
    """
    decay = _DECAY.check(decay, "decay")
    if isinstance(layers, keras.Model):
        layers = [layer for layer in layers.layers if layer.weights]
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"Argument `layers` must be a built model or a non-empty list. Received: {layers!r}")
    top = hyperparameters.pop("lr_multiplier", 1.0)
    return [
        Group(layer, lr_multiplier=top * decay ** (len(layers) - 1 - depth), **hyperparameters)
        for depth, layer in enumerate(layers)
    ]


_DECAY = hyperparameters.Number("(0, 1]", fixed=True)


class Groups:
    """An optimizer's groups, by name or by position, in the order in which they were given."""

    def __init__(self, settings: Settings, optimizer_rate: Any) -> None:
        self._settings = settings
        self._optimizer_rate = optimizer_rate
        self._groups: list[Group] = []

    def __getitem__(self, key: str | int) -> Group:
        if not isinstance(key, str):
            return self._groups[key]
        if key not in self:
            raise KeyError(f"There is no group '{key}'. The groups are: {self.names()}")
        return self._groups[self.names().index(key)]

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    def __contains__(self, key: object) -> bool:
        return key in self.names() or key in self._groups

    def __repr__(self) -> str:
        return repr(self._groups)

    def names(self) -> list[str]:
        return [str(group.name) for group in self._groups]

    def _attach(self, group: Group, added: bool) -> Group:
        if not isinstance(group, Group):
            raise TypeError(f"Expected a `keras_optx.Group`. Received: {group!r}")
        name, row = self._name_for(group), len(self._groups) + 1
        values = {
            key: self._settings.check(row, key, value, f"group '{name}'") for key, value in group.overrides.items()
        }
        for other in self._groups:
            for key in group._selection.explicit.keys() & other._selection.explicit.keys():
                path = path_of(group._selection.explicit[key])
                raise ValueError(f"Variable '{path}' is in the lists of both group '{other.name}' and '{name}'.")
        if group._settings:  # It serves another optimizer.
            group = Group(copy.copy(group._selection))
        vars(group).update(
            name=name,
            _settings=self._settings,
            _row=row,
            _added=added or group._added,
            _optimizer_rate=self._optimizer_rate,
        )
        self._settings.rows.append(values)
        self._groups.append(group)
        return group

    def _detach_last(self, name: str | None) -> None:
        self._settings.rows.pop()
        vars(self._groups.pop()).update(name=name, _settings=None, _added=False)

    def _name_for(self, group: Group) -> str:
        taken = {*self.names(), DEFAULT_NAME}
        if group.name in taken:
            raise ValueError(f"Groups need names of their own, and '{group.name}' is taken.")
        selection = group._selection
        pattern = selection.pattern.pattern if selection.pattern else None
        name = group.name or pattern or (selection.layers[0].name if selection.layers else "group")
        while name in taken or name == "group" != group.name:
            name = f"{name}_{len(self._groups)}"
        return name

    def _rows_of(self, variables: Sequence[Variable]) -> list[int]:
        """The row of settings for each variable. The first match wins, but added groups go before those."""
        rows = [0] * len(variables)
        listed = [False] * len(variables)
        for group in self._groups:
            for i, matches in enumerate(group._selection.matches(variables)):
                if matches and (rows[i] == 0 or (group._added and not listed[i])):
                    rows[i] = group._row
                    listed[i] = backend.identity(variables[i]) in group._selection.explicit
        return rows

    def _check_matches(self, groups: Sequence[Group], candidates: Sequence[Variable]) -> None:
        for group in groups:
            selection = group._selection
            has_frozen = any(not variable.trainable for variable in selection.members())
            if not (has_frozen or selection.was_frozen_when_saved or any(selection.matches(candidates))):
                paths = ", ".join(path_of(variable) for variable in candidates[:4])
                raise ValueError(
                    f"Group '{group.name}' matches no variable. The paths look like: {paths}. If its variables "
                    "come in a later call, give them all to `optimizer.build` first."
                )

    def _get_config(self, variables: Sequence[Variable], weights: Sequence[Variable] | None) -> list[dict[str, Any]]:
        return [
            {
                "name": group.name,
                "added": group._added,
                "variables": group._selection.get_config(variables, weights),
                "hyperparameters": {k: hyperparameters.serialize(v) for k, v in group.overrides.items()},
            }
            for group in self._groups
        ]


def group_from_config(config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None) -> Group:
    values = {k: hyperparameters.deserialize(v, custom_objects) for k, v in config["hyperparameters"].items()}
    selection = Selection.from_config(config["variables"], f"group '{config['name']}'")
    group = Group(selection, name=config["name"], **values)
    vars(group)["_added"] = bool(config["added"])
    return group
