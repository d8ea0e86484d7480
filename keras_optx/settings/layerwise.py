"""Learning rates that fall with a layer's distance from the output."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_optx.settings import blocks
from keras_optx.settings.groups import Group
from keras_optx.settings.hyperparameters import Flag, Number


def layerwise_decay(
    layers: keras.Model | Sequence[Any], decay: float, *, nested: bool | None = None, **hyperparameters: Any
) -> list[Group]:
    """Groups in which each layer learns at `decay` times the rate of the one above it.

    Args:
        layers: A built model, whose layers with weights count by their distance from its outputs; or a list, from
            input to output, of anything that `Group` takes. The last keeps the full rate.
        decay: A number in (0, 1].
        nested: Whether a model among the layers, such as a backbone, stands for its own layers. Those of one block,
            such as a residual branch, then share a rate. Otherwise it is one group, with a warning unless this is
            `False`.
        **hyperparameters: Set on every group.
    """
    decay = Number("(0, 1]", fixed=True).check(decay, "decay")
    models = [x for x in (layers if isinstance(layers, list | tuple) else [layers]) if isinstance(x, keras.Model)]
    block_of: dict[int, int] = {}
    apart: set[frozenset[int]] = set()
    if isinstance(layers, keras.Model):
        apart = blocks.side_by_side(layers)
        layers = _with_weights(layers)
        inner = next(
            (layer for layer in layers if isinstance(layer, keras.Model) and len(_with_weights(layer)) > 1), None
        )
        if inner is not None and nested is None:
            warnings.warn(
                f"All the layers of '{inner.name}' get one rate. Pass `nested=True` to give each its own, or "
                "`nested=False` to keep this.",
                stacklevel=2,
            )
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"Argument `layers` must be a built model or a non-empty list. Received: {layers!r}")
    if nested is not None and Flag().check(nested, "nested"):
        layers = list(_opened(layers, set()))
        block_of = {key: block for model in models for key, block in blocks.of_layers(model).items()}
        apart = apart or apart.union(*map(blocks.side_by_side, models))
    units = [block_of.get(id(layer), position) for position, layer in enumerate(layers)]
    heights = _heights(units, layers, apart)
    top = hyperparameters.pop("lr_multiplier", 1.0)
    return [
        Group(layer, lr_multiplier=top * decay ** heights[unit], **hyperparameters)
        for unit, layer in zip(units, layers, strict=True)
    ]


def _heights(units: Sequence[int], layers: Sequence[Any], apart: set[frozenset[int]]) -> dict[int, int]:
    """For each unit, the most units that lie on one way from it to an output."""
    members: dict[int, list[int]] = {}
    for unit, layer in zip(units, layers, strict=True):
        members.setdefault(unit, []).append(id(layer))

    def are_apart(a: int, b: int) -> bool:
        return all(frozenset(pair) in apart for pair in itertools.product(members[a], members[b]))

    heights: dict[int, int] = {}
    for unit in reversed(members):
        heights[unit] = max((height + 1 for later, height in heights.items() if not are_apart(unit, later)), default=0)
    return heights


def _with_weights(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in model.layers if layer.weights]


def _opened(layers: Sequence[Any], seen: set[int]) -> Iterator[Any]:
    """A layer that is used twice, as tied embeddings are, keeps its first place."""
    for layer in layers:
        if isinstance(layer, keras.Model):
            yield from _opened(_with_weights(layer), seen)
        own = set(map(id, layer.weights)) if isinstance(layer, keras.Layer) else {id(layer)}
        if not own <= seen:  # Of a model, these are the weights that it holds itself.
            seen |= own
            yield layer
