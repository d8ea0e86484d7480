"""Numbers that are kept for each variable, such as its number of updates."""

from collections.abc import Callable, Sequence

import keras
import numpy as np

from keras_optx.backends import Tensor, backend, keras_internals


class Counter:
    """A vector over the optimizer's variables, so that counting costs one operation and not one a variable.

    It grows by pages. Replacing it with a longer vector would leave a step that is already traced counting
    on the old one.
    """

    def __init__(self, name: str, new_page: Callable[[str, range], keras.Variable]) -> None:
        self.name = name
        self.pages: list[keras.Variable] = []
        self._new_page = new_page
        self._spans: list[range] = []
        self._view: _View | None = None

    def grow_to(self, size: int) -> None:
        start = self._spans[-1].stop if self._spans else 0
        if size > start:
            self.pages.append(self._new_page(self.name, range(start, size)))
            self._spans.append(range(start, size))

    def read(self, indices: Sequence[int]) -> Tensor:
        return backend.take(backend.concatenate([backend.read(page) for page in self.pages]), indices)

    def add(self, indices: Sequence[int], increments: Tensor | int) -> None:
        """Adds one increment to all those entries, or one to each."""
        position_of = {index: position for position, index in enumerate(indices)}
        for page, span in zip(self.pages, self._spans, strict=True):
            is_counted = np.array([index in position_of for index in span])
            if not is_counted.any():
                continue
            if isinstance(increments, int):
                backend.add(page, backend.constant(is_counted * increments, page.dtype))
            else:
                own = backend.cast(increments, page.dtype)
                own = backend.take(own, [position_of.get(index, 0) for index in span]) if len(own.shape) else own
                backend.add(page, own * backend.constant(is_counted, page.dtype))

    def write(self, indices: Sequence[int], values: Tensor) -> None:
        position_of = {index: position for position, index in enumerate(indices)}
        for page, span in zip(self.pages, self._spans, strict=True):
            positions = [position_of.get(index, -1) for index in span]
            if min(positions) >= 0:
                backend.write(page, backend.take(values, positions))
            elif max(positions) >= 0:
                # Entries that are not written are taken from the page itself, which follows `values`.
                sources = [p if p >= 0 else len(indices) + i for i, p in enumerate(positions)]
                backend.write(page, backend.take(backend.concatenate([values, backend.read(page)]), sources))

    def get(self, indices: Sequence[int]) -> list[float]:
        values = np.concatenate([backend.to_numpy(page) for page in self.pages]) if self.pages else np.zeros(0)
        return values[list(indices)].tolist()

    def set(self, indices: Sequence[int], values: Sequence[float]) -> None:
        if indices:
            with backend.eagerly():
                self.write(indices, backend.constant(values, self.pages[0].dtype))

    def as_variable(self, indices: Sequence[int]) -> keras.Variable:
        """One variable with these entries, as a new optimizer built on the same list would have."""
        for page, span in zip(self.pages, self._spans, strict=True):
            if list(span) == list(indices):
                return page
        if self._view is None or self._view.indices != list(indices):
            with backend.eagerly():
                self._view = _View(self, list(indices))
        return self._view


class _View(keras.Variable):
    """Some entries of a counter, as a variable. Keras pairs up an optimizer's variables by position."""

    def __init__(self, counter: Counter, indices: list[int]) -> None:
        self.counter: Counter | None = None
        self.indices = indices
        first = counter.pages[0]
        super().__init__("zeros", shape=(len(indices),), dtype=first.dtype, trainable=False, name=first.name)
        self._path = first.path
        self.counter = counter

    @property
    def value(self) -> Tensor:
        scoped = keras_internals.value_in_stateless_scope(self)
        if scoped is not None:
            return scoped
        return self.counter.read(self.indices) if self.counter else super().value

    def _direct_assign(self, value: Tensor) -> None:
        if self.counter:
            self.counter.write(self.indices, value)
        else:
            super()._direct_assign(value)


def push_views(variables: Sequence[keras.Variable]) -> None:
    """In a stateless scope, hands the values given for views on to their counters."""
    for view in variables:
        if isinstance(view, _View) and view.counter:
            view.counter.write(view.indices, view.value)


def current_value(variable: keras.Variable) -> Tensor:
    """In a stateless scope, a variable's value after a step, which writes to counters and not to views."""
    if isinstance(variable, _View) and variable.counter:
        return variable.counter.read(variable.indices)
    return variable.value
