"""What the script has given each hyperparameter, as opposed to what training has made of it since.

A file holds this record too, which is how loading knows whether the script has been edited.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_optx.settings import hyperparameters
from keras_optx.settings.values import FALL_BACK, RATE, Key, Settings

DYNAMIC = "dynamic"
_INHERITED = "inherited"


def plain(value: Any) -> Any:
    """A hyperparameter's value as JSON, without the contents of a schedule or a callable."""
    return DYNAMIC if hyperparameters.is_dynamic(value) else hyperparameters.serialize(value)


def described(value: Any) -> Any:
    """A hyperparameter's value as JSON that tells one schedule from another."""
    if not isinstance(value, hyperparameters.Schedule):
        return _INHERITED if value is FALL_BACK else plain(value)
    try:
        return json.dumps([type(value).__name__, value.get_config()], sort_keys=True)
    except (NotImplementedError, TypeError):
        return type(value).__name__


def is_unedited(own: Sequence[Any], saved: Sequence[Any]) -> bool:
    """Whether a script that has given a hyperparameter the `own` values so far can be the one that gave the `saved`."""
    return own[0] == saved[0] and (len(own) == 1 or own[-1] in saved[1:])


class Given:
    """For each hyperparameter, the constructor's value, then the first and the last that were assigned outside `fit`.

    A script that is started again loads either near its top or just before the same `fit`, so those three are enough.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.values: dict[Key, list[Any]] = {}  # Of the learning rate, and of whatever has changed.
        self.remember([RATE])

    def of(self, key: Key, settings: Settings) -> list[Any]:
        """What the script has given one hyperparameter. If that never changed, it is the value in `settings`."""
        group, name = key
        return self.values.get(key) or [described(settings.groups[group].get(name, FALL_BACK))]

    def remember(self, keys: Iterable[Key]) -> None:
        """Keeps the constructor's values of hyperparameters that are about to change."""
        self.values |= {key: self.of(key, self._settings) for key in keys}

    def add(self, assignments: Mapping[Key, Any]) -> None:
        self.remember(assignments)
        self.values |= {key: [*self.values[key][:2], described(value)] for key, value in assignments.items()}
