"""A run with narrow slots whose bits are the same wherever it is computed."""

import numpy as np
import table
from helpers import apply, variable

import keras_optx as ox
from keras_optx import rules

# Dense and flat, with a short last block; lazy rows of one block and a bit; and rows that are padded with zeros.
SHAPES, SPARSE = [(3, 5, 47), (), (9, 70), (9, 64), (7, 30)], (2, 3, 4)


class Halving(ox.Optimizer):
    """Its arithmetic is exact, so contraction cannot change it."""

    slots = (rules.Slot("signed", holds="signed"), rules.Slot("size", holds="size"))

    @staticmethod
    def rule(g, w, state, h):
        state.signed, state.size = 0.5 * state.signed + g, 0.5 * state.size + abs(g)
        return state.signed


def exact_run(**arguments):
    weights, gradients = table.stream(SHAPES, SPARSE, 4)
    gradients[1][0][0, 0, :4] = np.inf, 1e30, 1e-30, 3e38
    variables = list(map(variable, weights))
    optimizer = Halving(groups=[ox.Group(variables[2:4], lazy=True)], **{"slot_dtype": "8bit"} | arguments)
    for step in gradients:
        apply(optimizer, step, variables)
    return optimizer.lowering, [slot for r in optimizer.state_dict()["variables"] for slot in r["slots"].values()]
