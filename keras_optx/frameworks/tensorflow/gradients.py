"""TensorFlow's gradients, dense and sparse."""

import gc
import re
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_optx.frameworks.tensorflow import internals
from keras_optx.frameworks.tensorflow.placement import inner
from keras_optx.interface.base import Backend
from keras_optx.interface.gradients import Gradients
from keras_optx.interface.sparse import RowOperations
from keras_optx.interface.types import Rows, Tensor, Variable

DTYPES = {dtype.name: dtype for dtype in (tf.float32, tf.float64, tf.float16, tf.bfloat16)}


class TensorFlowGradients(Gradients):
    finds_variables = True
    shape_of = staticmethod(internals.shape_of)

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self._owners: dict[Hashable, weakref.ref[Variable]] = {}  # By the id of the `tf.Variable` inside.

    def standardized(self, given: Any, shape: tuple[int, ...], dtype: str, name: str) -> Tensor | Rows:
        if type(given) is tf.__internal__.EagerTensor:
            return given if given.dtype is DTYPES.get(dtype) else self.converted(given, dtype)
        if isinstance(given, tf.IndexedSlices):
            indices, values = tf.convert_to_tensor(given.indices), tf.convert_to_tensor(given.values)
            if indices.dtype.is_integer and indices.dtype != tf.int32:
                indices = tf.cast(indices, tf.int64)
            return Rows(
                _with_shape(indices, (None,), name),
                _with_shape(self.converted(values, dtype), (None, *shape[1:]), name),
            )
        if isinstance(given, tf.SparseTensor):
            given = tf.scatter_nd(given.indices, given.values, given.dense_shape)
        if not isinstance(given, tf.Tensor):
            given = tf.convert_to_tensor(given, dtype_hint=None if np.iscomplexobj(given) else dtype)
        return _with_shape(self.converted(given, dtype), shape, name)

    def form(self, shape: tuple[int, ...], dtype: str) -> Hashable:
        return shape, tf.as_dtype(dtype).as_datatype_enum

    def forms_of(self, given: Sequence[Any]) -> list[Hashable] | None:
        return internals.forms_of(given) if set(map(type, given)) == {tf.__internal__.EagerTensor} else None

    def differentiate(
        self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None, scale: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Sequence[Any], Sequence[Variable]]:
        with tf.GradientTape() as tape:
            for variable in variables or ():
                tape.watch(inner(variable))
            loss = loss_fn()
            scaled = scale(loss)
        if variables is None:
            variables = [owner for owner in self._keras_variables(tape.watched_variables()) if owner.trainable]
        return loss, tape.gradient(scaled, [inner(variable) for variable in variables]), variables

    @tf.autograph.experimental.do_not_convert
    def _keras_variables(self, resources: Sequence[tf.Variable]) -> list[Variable]:
        """The Keras variables around the `tf.Variable`s that a tape saw, which lack their paths and constraints."""

        def owner(resource: tf.Variable) -> Variable | None:
            found = self._owners[id(resource)]() if id(resource) in self._owners else None
            return found if found is not None and inner(found) is resource else None

        if any(owner(resource) is None for resource in resources):
            wrappers = [found for found in gc.get_objects() if issubclass(type(found), keras.Variable)]
            bare = [found() for found in self._owners.values() if isinstance(found(), tf.Variable)]
            self._owners = {self.backend.identity(v): weakref.ref(v) for v in (*bare, *resources, *wrappers)}
        return [owner(resource) for resource in resources]


class TensorFlowRows(RowOperations):
    def as_gradient(self, indices: Tensor, values: Tensor, shape: Sequence[int]) -> Any:
        return tf.IndexedSlices(values, indices, tf.constant(shape))

    def sum_duplicates(self, gradient: Rows, row_count: int) -> Rows:
        indices = tf.cast(gradient.indices, tf.int64)
        indices = tf.where((indices >= 0) & (indices < row_count), indices, row_count)
        if row_count < tf.int32.max:
            indices = tf.cast(indices, tf.int32)
        count = tf.size(indices)
        order = tf.argsort(indices, stable=True)
        rows = tf.gather(indices, order)
        starts_run = tf.not_equal(rows, tf.pad(rows, [[1, 0]], constant_values=-1)[:-1])
        run = tf.cumsum(tf.cast(starts_run, tf.int32)) - 1
        unique = tf.minimum(tf.math.unsorted_segment_min(rows, run, count), row_count)
        sums = tf.math.unsorted_segment_sum(tf.gather(gradient.values, order), run, count)
        if self.backend.portable_name == "xla":
            return Rows(unique, sums)
        return Rows(*(tf.boolean_mask(part, unique < row_count) for part in (unique, sums)))

    def sort(self, indices: Tensor) -> Tensor:
        # A negative row is dropped whatever its value, and the sort's arithmetic must not overflow.
        indices = tf.clip_by_value(tf.cast(indices, tf.int64), -1, 1 << 62)
        positions = tf.cast(tf.argsort(indices, stable=True), tf.int64)
        return tf.stack([tf.gather(indices, positions), positions])

    def dense(self, gradient: Rows, shape: Sequence[int]) -> Tensor:
        return tf.scatter_nd(tf.cast(gradient.indices, tf.int64)[:, None], gradient.values, shape)

    def scatter(self, x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
        # XLA drops indices that are out of range, and works in place. Without it, `sum_duplicates` has left none.
        return tf.tensor_scatter_nd_update(x, indices[:, None], rows)


def _with_shape(x: Tensor, shape: tuple[int | None, ...], name: str) -> Tensor:
    """Has the graph check, before anything is written, what is not known of the shape yet."""
    if tf.executing_eagerly() or x.shape.is_fully_defined() or not x.shape.is_compatible_with(shape):
        return x
    if x.shape.is_subtype_of(tf.TensorShape(shape)):
        return x
    return tf.ensure_shape(x, shape, name="gradient_of_" + re.sub("[^A-Za-z0-9]", "_", name))
