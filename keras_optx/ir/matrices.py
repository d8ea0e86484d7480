"""A variable seen as a matrix, and the functions that take a stack of those."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

SIDES = ("rows", "columns")


def matrix_shape(shape: tuple[int, ...], split: int | None = None) -> tuple[int, int]:
    """The first `split` axes make the rows. By default that is the squarest way, and a vector is one row."""
    ways = [(math.prod(shape[:k]), math.prod(shape[k:])) for k in range(1, len(shape))]
    if not ways:
        return 1, math.prod(shape)
    if split is None:
        return min(reversed(ways), key=max)
    if not 1 <= split <= len(ways):
        raise ValueError(f"`matrix_split={split}` leaves no axis for the columns of a variable of shape {shape}.")
    return ways[split - 1]


@dataclasses.dataclass(frozen=True)
class OnMatrices:
    """A function whose last inputs are the slots of these names. It gives its result, and then their new values."""

    function: Callable[..., Any]
    slots: tuple[str, ...]
    split: int | None
