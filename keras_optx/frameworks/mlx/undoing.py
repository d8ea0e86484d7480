"""Undoing bad batches on MLX."""

import mlx.core as mx

from keras_optx.engine.undoing import Carry
from keras_optx.frameworks.undoing import StatelessUndoing


class MlxUndoing(StatelessUndoing):
    def _carried_over(self, memory: Carry) -> Carry:
        """Keras evaluates only its own state, so the memory's lazy graph would grow with every step."""
        mx.eval(memory)
        return memory
