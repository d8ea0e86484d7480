"""LoRA after one of Keras's files.

Keras saves a kernel with the product of its two factors added in, and loads both factors as zeros. Each one's gradient
is a multiple of the other, so neither would ever move again.
"""

import itertools
from collections.abc import Sequence

import keras

from keras_optx.interface import Variable, backend
from keras_optx.state import blocks

_FACTORS = {(f"lora_{weight}_a", f"lora_{weight}_b") for weight in ("kernel", "embeddings")}


def is_factor(path: str) -> bool:
    return any(path.rpartition("/")[2] in pair for pair in _FACTORS)


def redraw_zeroed(weights: Sequence[Variable]) -> list[Variable]:
    """Draws the first of each pair of zeroed factors anew, which changes no output. Returns both of each pair."""
    zeroed: list[Variable] = []
    for position, pair in enumerate(itertools.pairwise(weights)):
        if (pair[0].name, pair[1].name) not in _FACTORS:
            continue
        with backend.tracing.eagerly():
            if not any(backend.to_numpy(factor).any() for factor in pair):
                # As `enable_lora` draws it, but alike on every replica, and without using up a random number.
                start = keras.initializers.HeUniform(seed=position)(pair[0].shape, "float32")
                blocks.assign(pair[0], backend.on_host(start))
                zeroed += pair
    return zeroed
