"""A loss on all the data, from its values on batches.

How they add up depends on the loss's reduction, on masks and on the model's own terms. So each way is tried on all the
examples, and taken only if it gives the loss of a batch from those of its two parts.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np

from keras_optx.interface import backend

OnBatch = Callable[[Any], np.ndarray]  # The gradient, followed by the loss.
Shares = Callable[["Examples", Sequence[np.ndarray]], np.ndarray]
_TOLERANCE = 1e-4


class Examples:
    def __init__(self, data: tuple[Any, Any, Any]) -> None:
        arrays = [part for part in keras.tree.flatten(data) if part is not None]
        counts = {part.shape[0] if len(getattr(part, "shape", ())) else 0 for part in arrays}
        if len(counts) != 1 or not min(counts):
            raise ValueError("Arguments `x`, `y` and `sample_weight` must be arrays with the same number of examples.")
        self._count = min(counts)
        self._data = keras.tree.map_structure(lambda part: None if part is None else backend.on_host(part), data)
        weights = next((part for part in keras.tree.flatten(self._data[2]) if part is not None), np.ones(len(self)))
        self.weights = weights.reshape(len(self), -1).sum(1, "float64")

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: np.ndarray) -> Any:
        return keras.tree.map_structure(
            lambda part: None if part is None else keras.ops.convert_to_tensor(part[rows]), self._data
        )


def _by_count(examples: Examples, parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.divide(counts := list(map(len, parts)), sum(counts))


def _whole(examples: Examples, parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.ones(len(parts))


def _by_weight(examples: Examples, parts: Sequence[np.ndarray]) -> np.ndarray:
    totals = np.array([examples.weights[rows].sum() for rows in parts])
    return totals / (totals.sum() or 1)


def added_up(
    on: OnBatch,
    penalty: Callable[[], np.ndarray],
    examples: Examples,
    size: int,
    elsewhere: Callable[[], AbstractContextManager[None]],
) -> Callable[[], np.ndarray]:
    """`penalty` is what every batch's loss has for the weights alone. `elsewhere` is a scope with other weights."""
    parts = np.split(np.arange(len(examples)), range(size, len(examples), size))
    if len(parts) > 1:
        with elsewhere():
            shares_of = _way_that_holds(on, penalty(), examples, max(size, 3))
        if shares_of:
            batches, shares = [examples[rows] for rows in parts], shares_of(examples, parts)
            return functools.partial(_total, on, batches, shares, penalty if shares_of is _whole else None)
        warnings.warn(
            "Argument `batch_size` has no effect: this loss is neither a sum nor a mean over the examples, so it is "
            "taken on all of them at once.",
            stacklevel=4,
        )
    everything = examples[np.arange(len(examples))]
    return lambda: on(everything)


def _total(
    on: OnBatch, batches: Sequence[Any], shares: np.ndarray, repeated: Callable[[], np.ndarray] | None
) -> np.ndarray:
    total = np.zeros(()) if repeated is None else (1 - shares.sum()) * repeated()
    for share, batch in zip(shares, batches, strict=True):
        total = total + share * on(batch)
    return total


def _way_that_holds(on: OnBatch, penalty: np.ndarray, examples: Examples, size: int) -> Shares | None:
    ways: list[Shares] = [_by_count, _whole, _by_weight]
    shuffled = np.random.default_rng(0).permutation(len(examples))
    for rows in np.resize(shuffled, (-(-len(examples) // size), size)):  # The last batch is filled from the first.
        if ways:
            parts = np.split(rows, [size // 3])
            whole, *own = (on(examples[part]) for part in (rows, *parts))
            bound = _TOLERANCE * sum(map(_sizes, (whole, *own)))
            errors = (way(examples, parts) @ np.subtract(own, penalty) + penalty - whole for way in ways)
            ways = [way for way, error in zip(ways, errors, strict=True) if (_sizes(error) <= bound).all()]
    return ways[0] if ways else None


def _sizes(gradient_and_loss: np.ndarray) -> np.ndarray:
    return np.array([np.linalg.norm(gradient_and_loss[:-1]), abs(gradient_and_loss[-1])])
