"""TensorFlow's strategy for several workers, mended for Keras 3."""

from typing import Any

import tensorflow as tf


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's, with its arguments, under which `fit`, `evaluate` and `predict` work.

    Keras asks it to reduce whole batches, and scalars along their first axis. TensorFlow's own refuses both.
    """

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        reduce = super().reduce

        def reduce_one(leaf: Any) -> Any:
            is_scalar = len(getattr(self.experimental_local_results(leaf)[0], "shape", ())) == 0
            return reduce(reduce_op, leaf, None if is_scalar else axis)

        return tf.nest.map_structure(reduce_one, value)
