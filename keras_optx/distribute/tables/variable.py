"""A Keras variable whose rows are on the table servers."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_optx.distribute.tables.client import Servers
from keras_optx.distribute.tables.lowering import RemoteLowering, in_python
from keras_optx.frameworks.tensorflow import replicas
from keras_optx.interface import Remote, backend


class RemoteVariable(keras.Variable, Remote):
    """A table that servers hold. It has the table's shape, but its `value` is one number for a tape to watch.

    Every worker creates it at the same point, outside `strategy.run`.
    """

    def __init__(self, servers: Servers, shape: Sequence[int], dtype: str, initial: float, **arguments: Any) -> None:
        self.servers = servers
        column = secrets.randbits(62)
        if replicas.is_first_worker():
            servers.create(column, shape, dtype, initial)
        self.column = int(replicas.from_first([tf.constant(column, tf.int64)])[0][0])
        super().__init__("zeros", shape=(), dtype=dtype, autocast=False, **arguments)
        self._shape, self._ndim = tuple(shape), len(shape)

    @property
    def site(self) -> Servers:
        return self.servers

    def lowering(self) -> RemoteLowering:
        return RemoteLowering(self.servers)

    def new_slot(self, name: str, shape: Sequence[int], dtype: str, initial: float) -> "RemoteVariable":
        return RemoteVariable(self.servers, shape, dtype, initial, trainable=False, name=name)

    def read_rows(self, rows: Any) -> np.ndarray:
        return self.servers.read(self.column, self.checked_rows(rows), self._shape[1:], self.dtype)

    def write_rows(self, rows: Any, values: np.ndarray) -> None:
        rows, values = self.checked_rows(rows), np.asarray(values, self.dtype)
        if values.shape != (len(rows), *self._shape[1:]):
            raise ValueError(f"Table '{self.path}' has shape {self._shape}. Received rows of shape {values.shape}.")
        self.servers.write(self.column, rows, values)

    def checked_rows(self, rows: Any) -> np.ndarray:
        rows = np.asarray(rows, np.int64)
        if (outside := rows[(rows < 0) | (rows >= self._shape[0])]).size:
            raise ValueError(f"Table '{self.path}' has no row {outside[0]}: it has {self._shape[0]} rows.")
        return rows

    def look_up(self, rows: tf.Tensor) -> tf.Tensor:
        """Fetches rows from the servers. Their gradient comes back as this variable's sparse gradient."""

        @tf.custom_gradient
        def fetch(stand_in: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.IndexedSlices]]:
            with tf.control_dependencies([stand_in]):  # So the fetch follows the last step, which ends by writing it.
                values = in_python(self.read_rows, [rows], self.dtype, [None, *self._shape[1:]])
            shape = tf.constant(self._shape, tf.int64)
            return values, lambda gradient: tf.IndexedSlices(tf.convert_to_tensor(gradient), rows, shape)

        return fetch(tf.convert_to_tensor(self.value))

    def numpy(self) -> np.ndarray:
        with backend.tracing.eagerly():
            return np.concatenate([self.read_rows(block) for block in self.blocks()])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> tf.Tensor:
        if not tf.executing_eagerly():
            raise NotImplementedError(f"Table '{self.path}' is on servers, so a step can only look up its rows.")
        return tf.convert_to_tensor(self.numpy(), dtype, name=name)

    def __repr__(self) -> str:
        return f"<RemoteVariable path={self.path}, shape={self._shape}, dtype={self.dtype}>"

    def assign(self, value: Any) -> None:
        if np.shape(value) != self._shape:
            raise ValueError(f"Table '{self.path}' has shape {self._shape}. Received shape {np.shape(value)}.")
        values = np.asarray(value)
        for block in self.blocks():
            self.write_rows(block, values[block.start : block.stop])

    # For `tf.train.Checkpoint`.

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        return {"VARIABLE_VALUE": in_python(self.numpy, [], self.dtype, self._shape)}

    def _restore_from_tensors(self, restored: dict[str, tf.Tensor]) -> Any:
        return in_python(self.assign, [restored["VARIABLE_VALUE"]])
