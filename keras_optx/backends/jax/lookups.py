"""Lookups whose gradient the optimizer can have as rows.

JAX insists that a table's gradient is dense, so the backward pass returns a true, dense one, and notes the rows that it
is made of. An optimizer that is handed that very array reads the note, and XLA drops the array. Any other use of the
table, or any change to the gradient, gives another array, which has no note.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from keras_optx.backends.jax import internals
from keras_optx.backends.types import Rows, Tensor

# By the id of an array, for as long as that lives.
_notes: dict[int, Rows] = {}
_tables: dict[int, list["_Table"]] = {}


def rows_of(gradient: Any) -> Rows | None:
    return _notes.get(id(gradient))


def dense(gradient: Rows, shape: Sequence[int]) -> Tensor:
    indices = jnp.where(gradient.indices < 0, shape[0], gradient.indices)
    return jnp.zeros(shape, gradient.values.dtype).at[indices].add(gradient.values, mode="drop")


def look_up(table: Tensor, indices: Tensor) -> Tensor:
    if not isinstance(table, jax.core.Tracer):
        return jnp.take(table, indices, axis=0)
    # Under `remat` or `scan` the backward pass is a trace of its own, which the rows must not leave.
    trace, known = internals.current_trace(), _remember(_tables, table, [])
    if (found := next((other for other in known if other.trace == trace), None)) is None:
        known.append(found := _Table(table, trace))
    return found.tap(jnp.take(jax.lax.stop_gradient(table), indices, axis=0), indices)


def _remember(memory: dict[int, Any], array: Tensor, value: Any) -> Any:
    if id(array) not in memory:
        weakref.finalize(array, memory.pop, id(array), None)
    return memory.setdefault(id(array), value)


class _Table:
    """All lookups depend on the table through one number, so its backward step comes after theirs."""

    def __init__(self, table: Tensor, trace: object) -> None:
        shape = table.shape
        parts: list[tuple[Tensor, Tensor]] = []

        def join(_: None, __: Tensor) -> tuple[Tensor]:
            rows = Rows(*(jnp.concatenate(pieces) for pieces in zip(*parts, strict=True)))
            parts.clear()
            gradient = dense(rows, shape)
            _remember(_notes, gradient, rows)
            return (gradient,)

        def collect(indices: Tensor, cotangent: Tensor) -> tuple[Tensor, None, None]:
            indices = indices.reshape(-1).astype(int)
            parts.append((jnp.where(indices < 0, indices + shape[0], indices), cotangent.reshape(-1, *shape[1:])))
            return jnp.zeros(()), None, None

        gate = jax.custom_vjp(lambda table: jnp.zeros(()))
        gate.defvjp(lambda table: (jnp.zeros(()), None), join)
        self._tap = jax.custom_vjp(lambda token, rows, indices: rows)
        self._tap.defvjp(lambda token, rows, indices: (rows, indices), collect)
        self._token, self.trace = gate(table), trace

    def tap(self, rows: Tensor, indices: Tensor) -> Tensor:
        return self._tap(self._token, rows, indices)
