"""What a model's graph shows of its layers: which form a block, as in a residual branch, and which are side by side."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras

from keras_optx.interface import keras_internals
from keras_optx.settings.roles import DEPTHWISE_LAYERS, LINEAR_LAYERS, is_a_norm

_MAPS = (*LINEAR_LAYERS, *DEPTHWISE_LAYERS)
_MOST_IN_A_BLOCK = 12  # Layers, norms aside. A longer skip, such as a U-Net's, goes around many blocks.


def of_layers(model: keras.Layer) -> dict[int, int]:
    """Maps the id of each layer that shares a block with others, at any depth, to a number for that block."""
    members: dict[int, set[int]] = {}
    for inner in keras_internals.all_layers(model):
        for together in _together(inner):
            block = set().union(*(members.get(key, {key}) for key in together))
            members |= dict.fromkeys(block, block)
    return {key: min(block) for key, block in members.items()}


def side_by_side(model: keras.Layer) -> set[frozenset[int]]:
    """The pairs of layers, by their ids and at any depth of the model, of which neither leads to the other."""
    apart, chained = set[frozenset[int]](), set[frozenset[int]]()
    for inner in keras_internals.all_layers(model):
        behind: dict[int, set[keras.Layer]] = {}  # By the id of a tensor: the layers with weights that it comes from.
        before: dict[keras.Layer, set[keras.Layer]] = {}
        for tensor, operation, inputs in _in_order(inner):
            behind[id(tensor)] = set().union(*(behind[id(x)] for x in inputs))
            if getattr(operation, "weights", None):
                before.setdefault(operation, set()).update(behind[id(tensor)])
                behind[id(tensor)].add(operation)
        parts = {layer: list(map(id, keras_internals.all_layers(layer))) for layer in before}
        for a, b in itertools.combinations(before, 2):
            pairs = chained if a in before[b] or b in before[a] else apart
            pairs.update(map(frozenset, itertools.product(parts[a], parts[b])))
    return apart - chained


def _together(model: keras.Layer) -> Iterator[set[int]]:
    learned: list[keras.Layer] = []  # Each use of a layer with weights. Sets of those are the bits of a number.
    behind: dict[int, int] = {}  # By the id of a tensor: the uses that it comes from.
    before: list[int] = []  # The same for each use.
    for tensor, operation, inputs in _in_order(model):
        branches = [behind[id(x)] for x in inputs if behind[id(x)]]
        everything, shared = 0, -1
        for branch in branches:
            everything, shared = everything | branch, shared & branch
        behind[id(tensor)] = everything
        if getattr(operation, "weights", None):
            source = inputs and keras_internals.maker_of(inputs[0])[0]
            if is_a_norm(operation) and isinstance(source, _MAPS):
                yield {id(source), id(operation)}
            behind[id(tensor)] |= 1 << len(learned)
            learned.append(operation)
            before.append(everything)
        elif len(branches) > 1 and shared:  # Branches that had parted meet again.
            between = [x for i, x in enumerate(learned) if (everything & ~shared) >> i & 1 and before[i] & shared]
            if between and sum(not is_a_norm(layer) for layer in between) <= _MOST_IN_A_BLOCK:
                yield set(map(id, between))


def _in_order(model: keras.Layer) -> Iterator[tuple[Any, Any, list[Any]]]:
    """Each tensor of a model's graph, in topological order, with the operation that made it and its inputs."""
    pending, seen = [(x, False) for x in keras_internals.symbolic_outputs(model)], set()
    while pending:
        tensor, has_inputs = pending.pop()
        operation, inputs = keras_internals.maker_of(tensor)
        if has_inputs:
            yield tensor, operation, inputs
        elif id(tensor) not in seen:
            seen.add(id(tensor))
            pending += [(tensor, True), *((x, False) for x in inputs)]
