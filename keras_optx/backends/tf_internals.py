"""Everything that this package knows about TensorFlow's private parts, in one place."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute.values import PerReplica
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2


def own_copy(mirrored: tf.Variable) -> tf.Variable:
    """Inside `strategy.run`, this replica's."""
    return mirrored._get()


def unwrapped(variable: tf.Variable) -> tf.Variable:
    """Without the wrappers of central storage and parameter servers, which cache reads and redirect writes."""
    while "_v" in vars(variable):
        variable = variable._v
    return variable


def per_replica(values: Sequence[Any]) -> Any:
    return PerReplica(values)


def create_undistributed(next_creator: Any, **arguments: Any) -> tf.Variable:
    """A variable creator that passes by the strategy's."""
    return default_variable_creator_v2(**arguments)


def call_unchecked(function: Any, tensors: list[tf.Tensor]) -> Any:
    """The public call checks each argument again, which takes longer than a small model's step."""
    return function._call_flat(tensors, function.captured_inputs)
