"""Numbers that are kept for each variable, such as its number of updates."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_optx.interface import Tensor, backend, keras_internals
from keras_optx.ir.slots import SlotSpec, Start


class Page(NamedTuple):
    variable: keras.Variable
    indices: range


class Counter:
    """A vector over the optimizer's variables, so that counting costs one operation and not one a variable.

    It grows by pages. Replacing it with a longer vector would leave a step that is already traced counting
    on the old one.
    """

    def __init__(self, spec: SlotSpec, new_variable: Callable[[str, np.ndarray, str], keras.Variable]) -> None:
        self.spec = spec
        self.pages: list[Page] = []
        self._new_variable = new_variable
        self._view: _CounterView | None = None

    def first_values(self, indices: Sequence[int]) -> np.ndarray:
        """The values that new entries start at. A stage's counter starts at 0, which the step replaces by `initial`."""
        return np.asarray(indices) * (self.spec.initial == Start.INDEX)

    def grow_to(self, size: int) -> None:
        indices = range(self.pages[-1].indices.stop if self.pages else 0, size)
        if indices:
            dtype = self.spec.dtype or backend.scalar_dtype
            self.pages.append(Page(self._new_variable(self.spec.name, self.first_values(indices), dtype), indices))

    def at(self, indices: Sequence[int]) -> "Counts":
        return Counts(tuple(self.pages), indices)

    def as_variable(self, indices: Sequence[int]) -> keras.Variable:
        """One variable with these entries, as a new optimizer built on the same list would have."""
        for page in self.pages:
            if list(page.indices) == list(indices):
                return page.variable
        if self._view is None or self._view.counts.indices != list(indices):
            with backend.tracing.eagerly():
                self._view = _CounterView(self.at(indices), self.pages[0].variable)
        return self._view


class Counts:
    """Some entries of a counter. Where they lie is worked out once, for all the steps that use them."""

    def __init__(self, pages: Sequence[Page], indices: Sequence[int]) -> None:
        self.indices = list(indices)
        self._pages = pages

    @functools.cached_property
    def _places(self) -> list[tuple[keras.Variable, np.ndarray]]:
        """The pages that hold any of these counts, each with a map from its entries to `indices`, or to -1."""
        positions = np.full(self._pages[-1].indices.stop, -1)
        positions[self.indices] = range(len(self.indices))
        places = [(variable, positions[span.start : span.stop]) for variable, span in self._pages]
        return [(variable, own) for variable, own in places if own.max() >= 0]

    @functools.cached_property
    def _order(self) -> list[int]:
        """The position of each count, once the pages of `_places` are joined."""
        positions = np.concatenate([own for _, own in self._places])
        return np.argsort(positions)[-len(self.indices) :].tolist()

    def read(self) -> Tensor:
        return backend.take(backend.concatenate([backend.read(page) for page, _ in self._places]), self._order)

    def add(self, increments: Tensor | int) -> None:
        """Adds one increment to all, or one to each."""
        for page, positions in self._places:
            is_whole = len(self._places) == 1 and len(positions) == len(self.indices)
            if isinstance(increments, int):
                backend.add(
                    page, increments if is_whole else backend.literal((positions >= 0) * increments, page.dtype)
                )
            else:
                own = backend.cast(increments, page.dtype)
                own = backend.take(own, np.maximum(positions, 0).tolist()) if len(own.shape) else own
                is_ready = is_whole and len(own.shape)
                backend.add(page, own if is_ready else own * backend.literal(positions >= 0, page.dtype))

    def write(self, values: Tensor) -> None:
        for page, positions in self._places:
            if positions.min() >= 0:
                backend.write(page, backend.take(values, positions.tolist()))
            else:
                # Entries that are not written are taken from the page itself, which follows `values`.
                sources = np.where(positions >= 0, positions, len(self.indices) + np.arange(len(positions)))
                backend.write(page, backend.take(backend.concatenate([values, backend.read(page)]), sources.tolist()))

    def get(self) -> list[float]:
        if not self.indices:
            return []
        return np.concatenate([backend.to_numpy(page) for page, _ in self._places])[self._order].tolist()

    def set(self, values: Sequence[float] | np.ndarray) -> None:
        if self.indices:
            with backend.tracing.eagerly():
                self.write(backend.constant(values, self._pages[0].variable.dtype))


class _CounterView(keras.Variable):
    """Some entries of a counter, as a variable. Keras pairs up an optimizer's variables by position."""

    _is_made = False

    def __init__(self, counts: Counts, like: keras.Variable) -> None:
        self.counts = counts
        super().__init__("zeros", shape=(len(counts.indices),), dtype=like.dtype, trainable=False, name=like.name)
        self._path = like.path
        self._is_made = True

    @property
    def value(self) -> Tensor:
        scoped = keras_internals.value_in_stateless_scope(self)
        if scoped is not None:
            return scoped
        return self.counts.read() if self._is_made else super().value

    def _direct_assign(self, value: Tensor) -> None:
        if self._is_made:
            self.counts.write(value)
        else:
            super()._direct_assign(value)


def push_views(variables: Sequence[keras.Variable]) -> None:
    """In a stateless scope, hands the values given for views on to their counters."""
    for view in variables:
        if isinstance(view, _CounterView):
            view.counts.write(view.value)


def current_value(variable: keras.Variable) -> Tensor:
    """In a stateless scope, a variable's value after a step, which writes to counters and not to views."""
    return variable.counts.read() if isinstance(variable, _CounterView) else variable.value
