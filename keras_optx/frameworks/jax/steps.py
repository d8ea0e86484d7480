"""Steps as jitted JAX functions."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from keras_optx.interface import keras_internals
from keras_optx.interface.stateless import PureStep, assign
from keras_optx.interface.types import Rows, StepFunction, Tensor, Variable, padding_for

_WORTH_DONATING = 1 << 14  # Elements.


def is_traced(tensors: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tensors))


def jitted(step: PureStep, variables: Sequence[Variable], in_a_trace: PureStep | None = None) -> StepFunction:
    """Jits `step`. An eager call writes large slots in place, but not weights, whose old values callers often keep."""
    slots = [i for i, v in enumerate(variables) if not v.trainable and math.prod(v.shape) >= _WORTH_DONATING]
    order = [*slots, *sorted(set(range(len(variables))) - set(slots))]

    def optimizer_step(donated: dict[int, Tensor], kept: list[Tensor], *arguments: Any) -> list[Tensor]:
        values = step([donated.get(i, x) for i, x in enumerate(kept)], *arguments)
        return [values[i] for i in order]  # JAX gives a donated buffer to the first result of its shape.

    keeping, donating = jax.jit(step), jax.jit(optimizer_step, donate_argnums=0)

    def run(gradients: list[Any], scalars: list[Tensor]) -> None:
        is_eager = not is_traced([gradients, scalars, variables[0].value])
        gradients = [_padded(g) if is_eager and type(g) is Rows else g for g in gradients]
        if is_eager and slots and not keras_internals.in_stateless_scope():
            donated = {i: _for_donation(variables[i]) for i in slots}
            kept = [None if i in donated else v.value for i, v in enumerate(variables)]
            return assign([variables[i] for i in order], donating(donated, kept, gradients, scalars))
        function = keeping if is_eager or in_a_trace is None else in_a_trace
        assign(variables, function([v.value for v in variables], gradients, scalars))

    return run


def _references(variable: Variable) -> int:
    return sys.getrefcount(variable.value)


class _SoleHolder:
    """Holds a value as a variable does, to show how many references this Python counts when nobody else has one."""

    def __init__(self) -> None:
        self._value = object()

    @property
    def value(self) -> object:
        return self._value


def _for_donation(variable: Variable) -> Tensor:
    """The variable's array, or a copy if anyone else holds it, since donating deletes the array.

    Keras hands out the array itself, so only its count of references tells whether a caller has kept it.
    """
    return variable.value if _references(variable) == _references(_SoleHolder()) else jnp.copy(variable.value)


def _padded(gradient: Rows) -> Rows:
    """Pads the gradient to a power of two, with rows that the step drops."""
    indices, values = gradient
    missing = padding_for(len(indices))
    widths = [(0, missing), *[(0, 0)] * (values.ndim - 1)]
    return Rows(jnp.pad(indices, widths[:1], constant_values=-1), jnp.pad(values, widths)) if missing else gradient
