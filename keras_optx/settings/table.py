"""The hyperparameters as a step reads them: a table of numbers, and the schedules that stand in for some."""

import enum
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from keras_optx.ir.expression import Complement
from keras_optx.settings.hyperparameters import is_dynamic
from keras_optx.settings.values import DEFAULT, Settings


class Rate(enum.Enum):
    """Keras keeps the rate in a `floatx` variable that anyone may assign.

    While that still holds the rounding of the number that we were given, the step uses the number itself, which
    matters in float64.
    """

    FOLLOWS_VARIABLE = enum.auto()
    ROUNDED = enum.auto()


class Table:
    """Every number that a step may read, as `values[key, group]`. Dynamic values hold 0."""

    def __init__(self, settings: Settings, rate_dtype: str) -> None:
        self._settings = settings
        self._rate_dtype = rate_dtype
        self.keys: list[Hashable] = [*(key for name in settings.numbers for key in (name, Complement(name))), *Rate]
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
        return [
            *(number for value in numbers.values() for number in (value, 1 - value)),
            not has_own_rate and not is_dynamic(settings["learning_rate"]),
            float(np.asarray(numbers["learning_rate"], self._rate_dtype)),
        ]


class Schedules:
    """The dynamic values in force, each once."""

    def __init__(self, settings: Settings) -> None:
        self.values: list[Any] = []
        self.groups: dict[str, dict[int, list[int]]] = {}  # By name and position in `values`: where it holds.
        positions: dict[int, int] = {}
        for group in range(len(settings.groups)):
            for name, value in settings.dynamic(group).items():
                if positions.setdefault(id(value), len(positions)) == len(self.values):
                    self.values.append(value)
                self.groups.setdefault(name, {}).setdefault(positions[id(value)], []).append(group)
