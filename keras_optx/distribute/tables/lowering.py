"""Runs programs on the table servers.

Each worker sends its rows to the servers that own them. The first worker then asks for each pass, and shares
what it measured. That sharing is also the barrier which keeps the workers in step.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_optx.distribute.tables.client import Servers
from keras_optx.frameworks.tensorflow import replicas
from keras_optx.interface import Rows, Tensor, backend
from keras_optx.lowering import Job, Lowering, Runner, Target, norms


def in_python(function: Callable[..., Any], inputs: Sequence[Tensor], dtype: Any = None, shape: Any = ()) -> Tensor:
    """`function` of NumPy arrays, as an operation. One without a result gives something to wait for."""

    def for_effect(*arrays: np.ndarray) -> np.ndarray:
        function(*arrays)
        return np.zeros(())

    with tf.device("CPU:0"):
        result = tf.numpy_function(function if dtype else for_effect, inputs, dtype or tf.float64)
    result.set_shape(shape)
    return result


def _worker_number() -> int:
    resolver = tf.distribute.get_strategy().cluster_resolver
    return -1 if replicas.is_first_worker() else resolver.task_id


class RemoteLowering(Lowering):
    name = "remote"
    is_remote = True

    def __init__(self, servers: Servers) -> None:
        self._servers = servers

    @contextlib.contextmanager
    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> Iterator[list[Any]]:
        staged = []
        for gradient, target in zip(gradients, targets, strict=True):
            if not isinstance(gradient, Rows):
                raise NotImplementedError(f"Table '{target.name}' is on servers, so its gradient must be sparse.")
            staged.append(in_python(functools.partial(self._stage, target.variable, _worker_number()), gradient))
        with tf.control_dependencies(staged):
            ((all_have_staged, *_),) = replicas.from_first([staged[0]])
        yield [all_have_staged] * len(gradients)

    def _stage(self, table: Any, worker: int, rows: np.ndarray, values: np.ndarray) -> None:
        self._servers.stage(table.column, worker, table.checked_rows(rows), values)

    def lower(self, job: Job) -> Runner:
        shape = (len(job.program.norms), len(job.columns), len(self._servers))

        def ask(*scalars: np.ndarray) -> np.ndarray:
            measured = [
                self._servers.run(
                    program=job.program.text,
                    columns=[column.column for column in columns],
                    visit=job.visit.value,
                    mark_column=job.mark_column,
                    scalars=[float(x[job.first + i] if np.ndim(x) else x) for x in scalars],
                )
                for i, columns in enumerate(job.columns)
            ]
            return np.append(np.stack(measured, axis=1), 0.0)  # Never empty, or no worker would wait for it.

        def run(all_have_staged: Sequence[Tensor], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
            tables = [columns[0] for columns in job.columns]
            # Each pass reads and writes the tables' stand-ins, so TensorFlow keeps passes and lookups in order.
            with tf.control_dependencies([*all_have_staged, *(tf.convert_to_tensor(t.value) for t in tables)]):
                size = [np.prod(shape) + 1]
                is_asker = replicas.is_first_worker()
                own = in_python(ask, scalars, tf.float64, size) if is_asker else tf.zeros(size, tf.float64)
                ((measured, *_),) = replicas.from_first([own])
            with tf.control_dependencies([measured]):
                for table in tables:
                    backend.write(table.value, tf.zeros((), table.dtype))
            by_shard = tf.reshape(measured[:-1], shape)
            return [norms.pool(by_shard[k], order) for k, (_, order) in enumerate(job.program.norms)]

        return run
