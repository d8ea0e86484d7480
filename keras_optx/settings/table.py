"""The hyperparameters as a step reads them: a table of numbers, and the schedules that stand in for some."""

import enum
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from keras_optx.ir.expression import Complement
from keras_optx.settings.hyperparameters import Constant, is_dynamic
from keras_optx.settings.values import DEFAULT, FALL_BACK, Key, Settings


class Rate(enum.Enum):
    """Rows of the table that tell a step whether to read the learning rate from Keras's variable.

    That variable is of type `floatx`, and anyone may assign it. While it still holds the rounding of the number that we
    were given, the step uses the number itself, which matters in float64.
    """

    FOLLOWS_VARIABLE = enum.auto()
    ROUNDED = enum.auto()


class _Origin(enum.IntFlag):
    """Where a group's value comes from, so that a table which is copied to another optimizer says what is state."""

    ASSIGNED = enum.auto()
    INHERITED = enum.auto()
    DYNAMIC = enum.auto()


# A rate that follows a schedule holds 0, so its complement holds 1. That is where the schedule's scale is kept.
RATE_SCALE = Complement("learning_rate")
RATE_SCALES = Constant("[0, inf)")


def rate_scale_in(table: Any) -> Any:
    return table[1, DEFAULT]


_ORIGIN_BITS, _ORIGINS_PER_ROW = len(_Origin), 8  # That many fit in a float32.


class Table:
    """Every number that a step may read, as `values[key, group]`. Dynamic values hold 0."""

    def __init__(self, settings: Settings, rate_dtype: str) -> None:
        self._settings = settings
        self._rate_dtype = rate_dtype
        self.keys: list[Hashable] = [*(key for name in settings.numbers for key in (name, Complement(name))), *Rate]
        self._first_origins = len(self.keys)
        self.keys += [(_Origin, first) for first in range(0, len(settings.numbers), _ORIGINS_PER_ROW)]
        self.values = np.zeros((len(self.keys), 0))

    def update(self, groups: Iterable[int]) -> None:
        """Reads the settings of those groups, which include any that are new."""
        if missing := len(self._settings.groups) - self.values.shape[1]:
            self.values = np.pad(self.values, [(0, 0), (0, missing)])
        for group in groups:
            self.values[:, group] = self._column(group)

    def _column(self, group: int) -> list[float]:
        settings = self._settings
        in_effect = {name: spec.in_effect(settings.get(group, name)) for name, spec in settings.numbers.items()}
        numbers = {name: 0.0 if is_dynamic(value) else value for name, value in in_effect.items()}
        has_own_rate = group != DEFAULT and "learning_rate" in settings.groups[group]
        cells = [number for value in numbers.values() for number in (value, 1 - value)]
        if is_dynamic(in_effect["learning_rate"]):
            cells[self.keys.index(RATE_SCALE)] = settings.rate_scale_of(group)
        return [
            *cells,
            not has_own_rate and not is_dynamic(settings["learning_rate"]),
            float(np.asarray(numbers["learning_rate"], self._rate_dtype)),
            *self._origins(group),
        ]

    def _origins(self, group: int) -> list[int]:
        settings, rows = self._settings, [0] * (len(self.keys) - self._first_origins)
        for i, name in enumerate(settings.numbers):
            origin = _Origin.ASSIGNED.value * ((group, name) in settings.changed)
            origin += _Origin.INHERITED.value * (name not in settings.groups[group])
            origin = _Origin.DYNAMIC.value if is_dynamic(settings.groups[group].get(name)) else origin
            rows[i // _ORIGINS_PER_ROW] |= origin << i % _ORIGINS_PER_ROW * _ORIGIN_BITS
        return rows

    def has_layout_of(self, values: np.ndarray) -> bool:
        """Whether `values` can be this table. The first release saved it, in `.h5` models, without the origins."""
        return values.shape in (self.values.shape, self.values[: self._first_origins].shape)

    def rate_scale_of(self, values: np.ndarray) -> float:
        """The scale of the learning rate's schedule in `values`, which is another optimizer's table."""
        if not (self.has_layout_of(values) and is_dynamic(self._settings["learning_rate"]) and values[0, DEFAULT] == 0):
            return self._settings.rate_scale
        is_own = rate_scale_in(values) == values.dtype.type(self._settings.rate_scale)
        return self._settings.rate_scale if is_own else RATE_SCALES.check(rate_scale_in(values), "learning_rate_scale")

    def changes_to(self, values: np.ndarray) -> tuple[dict[Key, Any], set[Key]]:
        """The changes that adopt the assigned numbers of another table, and the new `Settings.changed`."""
        if not self.has_layout_of(values):
            raise ValueError(f"Its shape is {values.shape}, and the table's is {self.values.shape}.")
        settings, changes, assigned = self._settings, {}, set(self._settings.changed)
        origins, is_same = values[self._first_origins :], values == self.values[: len(values)].astype(values.dtype)
        if not (np.isin(values[self.keys.index(Rate.FOLLOWS_VARIABLE)], (0, 1)).all() and (origins % 1 == 0).all()):
            raise ValueError("It is no such table.")
        groups = range(values.shape[1] if len(origins) else 0)
        for (i, name), group in itertools.product(enumerate(settings.numbers), groups):
            key, row = (group, name), int(origins[i // _ORIGINS_PER_ROW, group])
            origin = _Origin((row >> i % _ORIGINS_PER_ROW * _ORIGIN_BITS) % (1 << _ORIGIN_BITS))
            is_state = _Origin.ASSIGNED in origin or key in settings.changed
            if is_state and _Origin.DYNAMIC not in origin and not is_dynamic(settings.groups[group].get(name)):
                (assigned.add if _Origin.ASSIGNED in origin else assigned.discard)(key)
                if _Origin.INHERITED in origin:
                    changes[key] = FALL_BACK
                else:
                    own = settings.get(*key)
                    is_own = is_same[2 * i : 2 * i + 2, group].all() and not is_dynamic(own)
                    changes[key] = own if is_own else _as_written(*values[2 * i : 2 * i + 2, group])
        return changes, assigned


def _as_written(value: np.floating, complement: np.floating) -> float:
    """The decimal that a float32 was rounded from. Near 1, the complement has more of its digits."""
    if value.dtype == np.float64 or not abs(complement) < abs(value) < 2:
        return float(str(value))
    return round(1 - float(str(complement)), 15)


class Schedules:
    """The schedules, callables and variables among the hyperparameters, each listed once."""

    def __init__(self, settings: Settings) -> None:
        self.values: list[Any] = []
        self.groups: dict[str, dict[int, list[int]]] = {}  # By name and position in `values`: where it holds.
        positions: dict[int, int] = {}
        for group in range(len(settings.groups)):
            for name, value in settings.dynamic(group).items():
                if positions.setdefault(id(value), len(positions)) == len(self.values):
                    self.values.append(value)
                self.groups.setdefault(name, {}).setdefault(positions[id(value)], []).append(group)
        self.layout = repr(self.groups)  # A plan depends on this alone, and not on the values.
