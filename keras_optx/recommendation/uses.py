"""How a model uses each of its variables, as far as its layers and the shapes that they were built on tell."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import keras
from keras import layers

from keras_optx.interface import backend, keras_internals
from keras_optx.settings import roles
from keras_optx.state.entry import Entry

_USUAL_LENGTH = 32  # For an axis whose length the model leaves open.
_HIDING_THE_LENGTH = (layers.RNN, layers.TimeDistributed, layers.MultiHeadAttention)  # From their parts.
_STRIDED = (layers.Conv1D, layers.Conv2D, layers.Conv3D, layers.SeparableConv1D, layers.SeparableConv2D)


class Use(NamedTuple):
    """How a variable is used.

    Attributes:
        positions: The rows that it multiplies for each example: one in a dense layer, and more along a sequence.
        reads_input: Whether it is the model's first kernel, with no table before it.
    """

    positions: int
    is_recurrent: bool = False
    reads_input: bool = False


def in_model(model: keras.Layer | None) -> dict[Hashable, Use]:
    """The use of each variable whose layer knows the shape that it was built on, by the variable's identity."""
    if model is None:
        return {}
    known = roles.of_model(model)
    first = next((key for key in map(backend.identity, model.weights) if known[key].is_linear), None)
    found: dict[Hashable, Use] = {}
    for layer in keras_internals.all_layers(model):
        weights = layer.weights if isinstance(layer, _HIDING_THE_LENGTH) else keras_internals.own_weights(layer)
        if weights and (shape := _input_shape(layer)):
            for key in map(backend.identity, weights):
                found.setdefault(key, Use(_positions(layer, shape), isinstance(layer, layers.RNN), key == first))
    return found


def by_shape(entry: Entry) -> Use:
    """A variable's use if no layer tells. Kernels with more than two axes serve images or sequences."""
    return Use(_USUAL_LENGTH if len(entry.shape) > 2 else 1)


def _input_shape(layer: keras.Layer) -> list[int | None] | None:
    config = layer.get_build_config() or {}
    shape = config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), None)
    while shape and isinstance(shape, list | tuple) and isinstance(shape[0], list | tuple):  # Of several inputs.
        shape = shape[0]
    if isinstance(shape, list | tuple) and all(isinstance(length, int | None) for length in shape):
        return list(shape)
    return None


def _positions(layer: keras.Layer, shape: list[int | None]) -> int:
    if isinstance(layer, layers.EinsumDense):
        given, kernel = layer.equation.partition("->")[0].split(",")
        lengths = shape[1 : len(shape) - len(set(given) & set(kernel))]
    else:
        lengths = shape[2:] if getattr(layer, "data_format", None) == "channels_first" else shape[1:-1]
    strides = math.prod(layer.strides) if isinstance(layer, _STRIDED) else 1
    return max(math.prod(length or _USUAL_LENGTH for length in lengths) // strides, 1)
