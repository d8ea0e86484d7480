"""Undoing bad batches on JAX, where `train_step` takes the state and returns it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_optx.backends import Tensor, Variable, keras_internals
from keras_optx.backends.overriding import overriding
from keras_optx.engine import undoing
from keras_optx.engine.undoing import Memory, Reading, Terms, Window

_PARTS_OF_STATE = 4  # Trainable, untrained, optimizer's and metrics' variables. Any memory follows as a fifth.
_LARGEST_WINDOW = 1 << 22  # Elements. Memory is made before a trace can tell that a large table is never written.


class JaxUndoing(undoing.Undoing):
    def __init__(self, model: keras.Model, terms: Terms) -> None:
        super().__init__(model, terms)
        carried = _positions_in(model.non_trainable_variables)  # A step cannot write any other variable.
        self._variables = [variable for variable in undoing.statistics_of(model) if id(variable) in carried]
        self._memory: Memory | None = None

    def install(self, make_train_function: Callable[[], Any]) -> None:
        model = self.model
        if not self._variables or keras_internals.uses_nnx():
            make_train_function()
            return
        with (
            overriding(model, train_step=self._protected(model.train_step)),
            keras_internals.with_longer_jax_state(model, int(self.terms.need_memory)),
        ):
            make_train_function()
        if self.terms.need_memory:
            model.train_function = self._remembering(model.train_function)

    def count(self) -> int:
        return 0 if self._memory is None or self._memory.counts is None else int(self._memory.counts[0])

    def _remembering(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def train_function(state: Sequence[Any], iterator: Any) -> Any:
            if self._memory is None or any(x.is_deleted() for x in jax.tree.leaves(self._memory)[:1]):
                self._memory = self._new_memory(state)  # A step that fails may have used up the last one.
            logs, (*own, self._memory) = step((*state, self._memory), iterator)
            return logs, tuple(own)

        return train_function

    def _new_memory(self, state: Sequence[Any]) -> Memory:
        windows = [
            Window(jnp.zeros_like(x), jnp.zeros_like(x))
            if self.terms.accumulates and math.prod(x.shape) <= _LARGEST_WINDOW
            else None
            for x in (state[1][i] for i in self._positions())
        ]
        return Memory(windows, jnp.zeros(2, "int32") if self.terms.is_counted else None)

    def _protected(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def train_step(given: Sequence[Any], data: Any) -> Any:
            state, memories = given[:_PARTS_OF_STATE], given[_PARTS_OF_STATE:]
            positions = self._positions()
            before, counters = [state[1][i] for i in positions], self._counters_in(state)
            logs, state = step(state, data)
            untrained = list(state[1])
            memory = memories[0] if memories else Memory([None] * len(positions), None)
            written = [n for n, i in enumerate(positions) if untrained[i] is not before[n]]
            values, new, _ = self.settle(
                Reading([before[n] for n in written], counters),
                Reading([untrained[positions[n]] for n in written], self._counters_in(state)),
                memory._replace(windows=[memory.windows[n] for n in written]),
            )
            windows = list(memory.windows)
            for n, value, window in zip(written, values, new.windows, strict=True):
                untrained[positions[n]], windows[n] = value, window
            return logs, (state[0], untrained, *state[2:], *([new._replace(windows=windows)] if memories else []))

        return train_step

    def _positions(self) -> list[int]:
        """Of the statistics among the untrained variables, which change as layers are frozen."""
        positions = _positions_in(self.model.non_trainable_variables)
        return [positions[id(variable)] for variable in self._variables]

    def _counters_in(self, state: Sequence[Any]) -> list[Tensor]:
        """An optimizer whose state the step does not carry counts as never skipping."""
        positions = _positions_in(self.model.optimizer.variables if self.model.optimizer else [])
        return [state[2][positions[id(v)]] if id(v) in positions else jnp.zeros(v.shape, int) for v in self.counters]


def _positions_in(variables: Sequence[Variable]) -> dict[int, int]:
    return {id(variable): i for i, variable in enumerate(variables)}
