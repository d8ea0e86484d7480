"""Reads from the graph that is being traced when each part of a step can run."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_optx.interface import Variable, backend
from keras_optx.lowering.job import values_of
from keras_optx.lowering.turns import Turn, in_order


def turns(parts: Sequence[range], gradients: Sequence[Any], variables: Sequence[Variable]) -> list[Turn]:
    graph, gradients = tf.compat.v1.get_default_graph(), list(map(values_of, gradients))
    if tf.executing_eagerly() or not all(tf.is_symbolic_tensor(x) and x.graph is graph for x in gradients):
        return []
    return in_order(parts, [backend.read(v).ref() for v in variables], [x.ref() for x in gradients], _inputs_of)


def _inputs_of(reference: Any) -> list[Any] | None:
    operation = reference.deref().op
    return None if operation.type == "Placeholder" else [x.ref() for x in operation.inputs]
