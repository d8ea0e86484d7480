"""How many rows a kernel multiplies for each example: one in a dense layer, and more along a sequence or an image."""

import math
from collections.abc import Hashable

import keras
from keras import layers

from keras_optx.interface import backend, keras_internals
from keras_optx.state.entry import Entry

_USUAL_LENGTH = 32  # For an axis whose length the model leaves open.
_HIDING_THE_LENGTH = (layers.RNN, layers.TimeDistributed, layers.MultiHeadAttention)  # From their parts.


def positions_in(model: keras.Layer) -> dict[Hashable, int]:
    """The rows for each example, by the identity of each variable whose layer knows the shape that it was built on."""
    found: dict[Hashable, int] = {}
    for layer in keras_internals.all_layers(model):
        weights = layer.weights if isinstance(layer, _HIDING_THE_LENGTH) else keras_internals.own_weights(layer)
        if weights and (shape := _input_shape(layer)):
            count = _positions(layer, shape)
            for variable in weights:
                found.setdefault(backend.identity(variable), count)
    return found


def positions_by_shape(entry: Entry) -> int:
    """The rows for each example if no layer tells. Kernels with more than two axes serve images or sequences."""
    return _USUAL_LENGTH if len(entry.shape) > 2 else 1


def _input_shape(layer: keras.Layer) -> list[int | None] | None:
    config = layer.get_build_config() or {}
    shape = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)
    while shape and isinstance(shape, list | tuple) and isinstance(shape[0], list | tuple):  # Of several inputs.
        shape = shape[0]
    return list(shape) if isinstance(shape, list | tuple) else None


def _positions(layer: keras.Layer, shape: list[int | None]) -> int:
    if isinstance(layer, layers.EinsumDense):
        given, kernel = layer.equation.partition("->")[0].split(",")
        lengths = shape[1 : len(shape) - len(set(given) & set(kernel))]
    else:
        lengths = shape[2:] if getattr(layer, "data_format", None) == "channels_first" else shape[1:-1]
    is_strided = hasattr(layer, "strides") and not hasattr(layer, "output_padding")  # A transposed one skips no input.
    strides = math.prod(keras.tree.flatten(layer.strides)) if is_strided else 1
    return max(math.prod(length or _USUAL_LENGTH for length in lengths) // strides, 1)
