"""Undoing bad batches on TensorFlow, within each replica's `train_step`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_optx.engine import undoing
from keras_optx.engine.undoing import Carry, Reading, Terms, Window
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.interface.overriding import overriding

_ONLY_READING = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


class TensorFlowUndoing(undoing.Undoing):
    def __init__(self, model: keras.Model, terms: Terms) -> None:
        super().__init__(model, terms)
        self._windows: dict[int, Window] = {}  # Of variables, by the `id` of the variable that they remember.
        with keras_internals.strategy_scope(model):
            self._counts = _zeros((2,), "int32") if terms.is_counted else None

    def install(self, make_train_function: Callable[[], Any]) -> None:
        with overriding(self.model, train_step=self._protected(self.model.train_step)):
            make_train_function()

    def count(self) -> int:
        return 0 if self._counts is None else max(int(copy[0]) for copy in backend.placement.copies(self._counts))

    def _protected(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @backend.tracing.untraced
        def train_step(data: Any) -> Any:
            variables = undoing.statistics_of(self.model)
            before, counters = {id(v): _read(v) for v in variables}, list(map(_read, self.counters))
            logs = step(data)
            firsts = {key: first() for key, first in undoing.first_values(self.model).items() if key not in before}
            before = {key: read for key, read in before.items() if _may_have_been_written(read)} | firsts
            if written := [v for v in undoing.statistics_of(self.model) if id(v) in before]:
                self._undo(written, Reading([before[id(v)] for v in written], counters))
            return logs

        return train_step

    def _undo(self, variables: Sequence[Variable], before: Reading) -> None:
        if self.terms.accumulates and (new := [v for v in variables if id(v) not in self._windows]):
            backend.placement.once(functools.partial(self._add_windows, new))
        held = [self._windows.get(id(variable)) for variable in variables]
        counts = None if self._counts is None else _read(self._counts)
        memory = Carry([window and Window(*map(_read, window)) for window in held], counts)
        after = Reading(list(map(_read, variables)), list(map(_read, self.counters)))
        values, memory, _ = self.settle(before, after, memory)
        targets, results = (variables, held, self._counts), (values, memory.windows, memory.counts)
        for target, result in zip(tf.nest.flatten(targets), tf.nest.flatten(results), strict=True):
            if target is not None:
                backend.write(target, result)

    def _add_windows(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            with backend.placement.beside(variable):
                self._windows[id(variable)] = Window(*(_zeros(variable.shape, variable.dtype) for _ in Window._fields))


def _zeros(shape: Sequence[int], dtype: str) -> keras.Variable:
    with backend.placement.recurring_names():
        return keras.Variable("zeros", shape, dtype, trainable=False, autocast=False, name="undoing")


def _read(variable: Variable) -> Tensor:
    (own,) = backend.placement.copies(variable)
    return tf.raw_ops.ReadVariableOp(resource=own.handle, dtype=own.dtype)


def _may_have_been_written(read: Tensor) -> bool:
    """A graph shows whether the variable that was `read` is a constant, which is then spared all work."""
    return tf.executing_eagerly() or any(op.type not in _ONLY_READING for op in read.op.inputs[0].consumers())
