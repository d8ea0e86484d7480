"""Where TensorFlow's variables are, in terms of Keras's."""

import contextlib
from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_optx.frameworks.tensorflow import replicas
from keras_optx.interface.placement import Placement
from keras_optx.interface.types import Copies, Remote, Rows, Tensor, Variable


def inner(variable: Variable) -> tf.Variable:
    """The `tf.Variable`, with all its copies."""
    return getattr(variable, "_value", None) if isinstance(variable, keras.Variable) else variable


class TensorFlowPlacement(Placement):
    is_asynchronous = staticmethod(replicas.is_asynchronous)
    replica_count = staticmethod(replicas.count)
    once = staticmethod(replicas.once)
    together = staticmethod(replicas.together)

    def check_context(self, own: Variable, variables: Sequence[Variable]) -> None:
        replicas.check(inner(own), [inner(variable) for variable in variables])

    def has_other_workers(self) -> bool:
        return replicas.count() > len(tf.distribute.get_strategy().extended.worker_devices)

    def process(self) -> tuple[int, int]:
        if replicas.count() == 1 or not self.has_other_workers():
            return 0, 1
        strategy = tf.distribute.get_strategy()
        numbers = strategy.experimental_local_results(strategy.run(lambda: replicas.context().replica_id_in_sync_group))
        return int(numbers[0]) // len(numbers), replicas.count() // len(numbers)

    def summed_over_processes(self, values: np.ndarray) -> np.ndarray:
        return replicas.summed([replicas.padded_with_zeros([tf.constant(values)])])[0][0].numpy()

    def is_mirrored(self, variable: Variable) -> bool:
        return not isinstance(variable, Remote) and replicas.is_mirrored(inner(variable))

    def copies(self, variable: Variable) -> Sequence[Variable]:
        return (variable,) if isinstance(variable, Remote) else replicas.copies(inner(variable))

    def site(self, copy: Variable) -> Hashable:
        return copy.site if isinstance(copy, Remote) else copy.device

    def at(self, site: Hashable) -> AbstractContextManager[Any]:
        return tf.device(site) if isinstance(site, str) else contextlib.nullcontext()

    @contextlib.contextmanager
    def beside(self, variable: Variable, to_copy: bool = False, owner: int | None = None) -> Iterator[None]:
        # A variable that was made in the trace in progress gets its value when that ends, and so must its copy.
        with tf.init_scope():
            must_wait = to_copy and not self.copies(variable)[0].is_initialized()
        with contextlib.nullcontext() if must_wait else tf.init_scope(), replicas.beside(inner(variable), owner):
            yield

    def recurring_names(self) -> AbstractContextManager[Any]:
        # TensorFlow keeps a kernel of some 100 KiB for each name that it has ever seen. The slash drops the scope.
        return tf.variable_creator_scope(lambda create, **given: create(**{**given, "name": f"{given['name']}/"}))

    def shares(self, variable: Variable) -> int:
        return 1 if isinstance(variable, Remote) else replicas.shares(inner(variable))

    def summed(self, gradients: Sequence[Any], variables: Sequence[Variable], but: Container[int] = ()) -> list[Any]:
        results, reduced = list(gradients), []
        for i, (gradient, variable) in enumerate(zip(gradients, variables, strict=True)):
            if not self.is_mirrored(variable) and isinstance(gradient[0], Rows):
                results[i] = Copies([replicas.joined(gradient)])
            elif i not in but:
                reduced.append(i)
        for i, total in zip(reduced, replicas.summed([gradients[i] for i in reduced]), strict=True):
            results[i] = total
        return results

    def on_all_replicas(self, conditions: Copies) -> Tensor:
        own = [tf.cast(~holds, tf.float32) for holds in conditions]
        (failures,) = replicas.summed([replicas.padded_with_zeros(own)])
        return tf.equal(failures[0], 0)

    def in_every_replica(self, condition: Tensor) -> Tensor:
        replica = replicas.context()
        return tf.equal(replica.all_reduce("SUM", tf.cast(~condition, tf.float32)), 0) if replica else condition

    def used_rows(self, total: Variable, marks: Variable | None) -> Rows:
        values = tf.convert_to_tensor(total)
        # The value is read, and not the variable: one gather on that would have every later read copy it.
        used = tf.not_equal(values if marks is None else tf.convert_to_tensor(marks), 0)
        indices = tf.where(tf.reduce_any(used, list(range(1, used.shape.rank))))[:, 0]
        return Rows(indices, tf.gather(values, indices))

    def broadcast_variables(self, variables: Sequence[Variable]) -> None:
        replicas.broadcast([inner(variable) for variable in variables if self.is_mirrored(variable)])
