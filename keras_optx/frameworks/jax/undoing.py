"""Undoing bad batches on JAX."""

from collections.abc import Callable
from typing import Any

import jax

from keras_optx.engine.undoing import Carry
from keras_optx.frameworks.undoing import StatelessUndoing
from keras_optx.interface import keras_internals


class JaxUndoing(StatelessUndoing):
    def install(self, make_train_function: Callable[[], Any]) -> None:
        if not self._variables or keras_internals.uses_nnx():
            make_train_function()
            return
        with keras_internals.with_longer_jax_state(self.model, int(self.terms.need_memory)):
            super().install(make_train_function)

    def _carried_over(self, memory: Carry) -> Carry | None:
        """A step that fails may have deleted the arrays that were donated to it."""
        return None if any(x.is_deleted() for x in jax.tree.leaves(memory)[:1]) else memory
