"""The portable step on PyTorch. The other tests' variables are all small, and lie side by side."""

import itertools

import keras
import numpy as np
import pytest
import table
from helpers import apply, assert_close, variable

import keras_optx as ox
from keras_optx import rules

pytestmark = [pytest.mark.only("torch"), pytest.mark.filterwarnings("ignore:.*lazy group")]


@pytest.fixture(autouse=True)
def in_place():
    from keras_optx.frameworks.torch import in_place

    ox.set_lowering("portable")
    yield in_place
    ox.set_lowering(None)


@pytest.mark.parametrize("case", (table.STOCK + table.OURS + table.GUARDED)[::3], ids=str)
def test_the_table_in_pieces(case, in_place, monkeypatch, table_size):
    monkeypatch.setattr(in_place, "_sizes_on", lambda device: in_place._Sizes(piece=16, small=19))
    weights, gradients = table.stream(sparse=table.SPARSE)
    if case.guards:
        table.spoil(case, gradients)
    variables, _, reference = table.train(case, weights, gradients, itertools.repeat("float32"))
    assert_close(variables, reference.weights)


def operations_of(step):
    """Those that launch a kernel on a GPU, with the bytes that each allocates."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if not function.is_view:
                launched.append(0 if function._schema.is_mutable else getattr(result, "nbytes", 0))
            return result

    launched = []
    step()
    with Noting():
        step()
    return launched


def test_launches_do_not_grow_with_the_number_of_variables():
    def launches(count):
        variables, optimizer = [variable(np.ones((4, i % 9 + 1))) for i in range(count)], ox.AdamW()
        gradients = [keras.ops.ones(v.shape) for v in variables]
        return len(operations_of(lambda: optimizer.apply(gradients, variables)))

    assert launches(200) == launches(2) <= 65


def test_a_large_variable_needs_room_only_for_a_piece(in_place, monkeypatch):
    monkeypatch.setattr(in_place, "_sizes_on", lambda device: in_place._Sizes(piece=1000, small=10))
    w, gradient, optimizer = variable(np.ones(50_000)), keras.ops.ones(50_000), ox.AdamW(amsgrad=True, use_ema=True)
    assert sum(operations_of(lambda: optimizer.apply([gradient], [w]))) < 0.2 * gradient.nbytes


def test_slots_that_trade_places_or_share_a_value():
    class Shuffling(ox.Optimizer):
        slots = (rules.Slot("a", initial=1.0), rules.Slot("b", initial=2.0), *map(rules.Slot, ("c", "d", "e")))

        @staticmethod
        def rule(g, w, state, h):
            old = state.c
            state.a, state.b = state.b, state.a
            state.c = state.d = old + g
            state.e = w
            return old * state.a - state.c

    w, optimizer = variable([10]), Shuffling()
    for g in (3, 4):
        apply(optimizer, [[g]], [w])
    assert_close([w], [[13 - (3 * 1 - 7)]])
    slots = optimizer.state_dict()["variables"][0]["slots"]
    assert {name: x.item() for name, x in slots.items()} == {"a": 1, "b": 2, "c": 7, "d": 7, "e": 13}
