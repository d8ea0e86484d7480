"""The ways of undoing bad batches that belong to no one framework."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_optx.engine import undoing
from keras_optx.engine.undoing import Carry, Reading, Terms, Window
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.interface.overriding import overriding

_PARTS_OF_STATE = 4  # Trainable, untrained, optimizer's and metrics' variables. Any memory follows as a fifth.
_LARGEST_WINDOW = 1 << 22  # Elements. A window is made before a trace can tell that a large table is never written.


class NoUndoing(undoing.Undoing):
    """Warns that bad batches are not undone, on a backend whose `train_step` we do not know."""

    def install(self, make_train_function: Callable[[], Any]) -> None:
        if undoing.statistics_of(self.model):
            warnings.warn(
                f"On {backend.name}, a bad batch can spoil statistics such as batch normalization's, even if its step "
                "is skipped. keras-optx undoes that on the tensorflow, jax, torch and mlx backends.",
                stacklevel=1,
            )
        make_train_function()

    def count(self) -> int:
        return 0


class StatelessUndoing(undoing.Undoing):
    """Undoes bad batches in a `train_step` that takes the state and returns it, as on JAX and MLX."""

    def __init__(self, model: keras.Model, terms: Terms) -> None:
        super().__init__(model, terms)
        carried = _positions_in(model.non_trainable_variables)  # A step cannot write any other variable.
        self._variables = [variable for variable in undoing.statistics_of(model) if id(variable) in carried]
        self._memory: Carry | None = None

    def install(self, make_train_function: Callable[[], Any]) -> None:
        if not self._variables or keras_internals.uses_nnx():
            make_train_function()
            return
        with (
            overriding(self.model, train_step=self._protected(self.model.train_step)),
            keras_internals.with_longer_jax_state(self.model, int(self.terms.need_memory)),
        ):
            make_train_function()
        if self.terms.need_memory:
            self.model.train_function = self._remembering(self.model.train_function)

    def count(self) -> int:
        return 0 if self._memory is None or self._memory.counts is None else int(self._memory.counts[0])

    def _remembering(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def train_function(state: Sequence[Any], iterator: Any) -> Any:
            memory = self._memory and backend.trainer.carried_over(self._memory)
            logs, (*own, self._memory) = step((*state, memory or self._new_memory(state)), iterator)
            return logs, tuple(own)

        return train_function

    def _new_memory(self, state: Sequence[Any]) -> Carry:
        windows = [
            Window(keras.ops.zeros_like(x), keras.ops.zeros_like(x))
            if self.terms.accumulates and math.prod(x.shape) <= _LARGEST_WINDOW
            else None
            for x in (state[1][i] for i in self._positions())
        ]
        return Carry(windows, keras.ops.zeros(2, "int32") if self.terms.is_counted else None)

    def _protected(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def train_step(given: Sequence[Any], data: Any) -> Any:
            state, memories = given[:_PARTS_OF_STATE], given[_PARTS_OF_STATE:]
            positions = self._positions()
            before, counters = [state[1][i] for i in positions], self._counters_in(state)
            logs, state = step(state, data)
            untrained = list(state[1])
            memory = memories[0] if memories else Carry([None] * len(positions), None)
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
        """The positions of the statistics among the untrained variables. Freezing a layer changes them."""
        positions = _positions_in(self.model.non_trainable_variables)
        return [positions[id(variable)] for variable in self._variables]

    def _counters_in(self, state: Sequence[Any]) -> list[Tensor]:
        """An optimizer whose state the step does not carry counts as never skipping."""
        positions = _positions_in(self.model.optimizer.variables if self.model.optimizer else [])
        return [
            state[2][positions[id(v)]] if id(v) in positions else keras.ops.zeros(v.shape, "int32")
            for v in self.counters
        ]


def _positions_in(variables: Sequence[Variable]) -> dict[int, int]:
    return {id(variable): i for i, variable in enumerate(variables)}
