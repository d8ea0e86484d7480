"""Ordinary loops plan, trace and compile a bounded number of times."""

import itertools
import unittest.mock

import keras
import numpy as np
import pytest
import table
from helpers import BACKEND, apply, assert_close, snapshot, variable

import keras_optx as ox
from keras_optx import lowering as lowerings
from keras_optx.step.formulas import Formulas

pytestmark = pytest.mark.filterwarnings("ignore:Gradients do not exist")


@pytest.fixture
def count(monkeypatch):
    def counted(owner, name):
        original, calls = getattr(owner, name), unittest.mock.Mock()
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls() and original(*args, **kwargs))
        return calls

    return counted


@pytest.mark.parametrize(
    ("name", "values", "plans"),
    [
        ("learning_rate", [np.float64(0.1), np.float32(0.2), 1, np.array(0.3), keras.ops.array(0.4)], 1),
        ("beta_1", [np.cos(1), 0, np.float16(0.5)], 1),
        ("learning_rate", [lambda: 0.1, lambda: 0.2, ox.schedules.StepDecay(0.1, 2)], 1),
        ("amsgrad", [True, np.True_], 1),
        ("l2", [0, 0.1], 2),
    ],
)
def test_assigning_before_each_step_does_not_plan_again(name, values, plans, count):
    w, optimizer, lowered = variable([1]), ox.Adam(), count(lowerings, "lower")
    for value in values * 2:
        setattr(optimizer, name, value)
        apply(optimizer, [[1]], [w])
    assert lowered.call_count == plans


def test_a_plan_that_is_used_again_reads_todays_values(lowering):
    w, optimizer = variable([1]), ox.SGD(1)
    for optimizer.l2, optimizer.learning_rate in [(0, lambda: 1), (0.5, lambda: 2), (0, lambda: 3), (2, lambda: 0.5)]:
        apply(optimizer, [[1]], [w])
    assert_close([w], [[-5 - 0.5 * (1 - 10)]])


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize(
    "make",
    [
        lambda: ox.Lookahead(ox.NovoGrad(0.1, weight_decay=0.1, global_clipnorm=1.0, use_ema=True), 2),
        lambda: ox.Adam(0.1, gradient_accumulation_steps=2, guards=[ox.guards.ClipMomentNorm(0.5, after=1)]),
    ],
    ids=["clipped", "accumulated"],
)
@pytest.mark.sampled(2)
def test_other_gradients_are_none_on_each_step(make, lowering, count):
    weights, gradients = table.stream([(3,), (2, 2), (), (4,)], steps=6)
    patterns = list(itertools.product([True, False], repeat=4))[1:13:2]
    ours, apart, optimizers = [variable(w) for w in weights], [variable(w) for w in weights], [make(), make()]
    lowered, traced = count(lowerings, "lower"), count(Formulas, "_trace_update")
    for variables, optimizer in zip((ours, apart), optimizers, strict=True):
        variables[0].constraint = keras.constraints.NonNeg()
        optimizer.build(variables)
    traced.reset_mock()
    for step, pattern in zip(gradients, patterns, strict=True):
        apply(optimizers[0], [g if is_given else None for g, is_given in zip(step, pattern, strict=True)], ours)
    assert traced.call_count <= 1
    is_compiled = lowering == "xla" or BACKEND == "jax"  # Elsewhere a plan is cheap, and each pattern has its own.
    assert lowered.call_count == (1 if is_compiled else len(patterns))
    for step, pattern in zip(gradients, patterns, strict=True):
        apply(optimizers[1], *(list(itertools.compress(whole, pattern)) for whole in (step, apart)))
    assert_close(ours + optimizers[0].variables, snapshot(apart + optimizers[1].variables), 2e-6, 1e-6)


@pytest.mark.once
def test_one_apply_for_each_of_many_variables_plans_each_once(count):
    variables, optimizer = [variable([0]) for _ in range(100)], ox.Adam(0.1)
    lowered, traced = count(lowerings, "lower"), count(Formulas, "_trace_update")
    for w in variables * 2:
        apply(optimizer, [[1]], [w])
    assert (lowered.call_count, traced.call_count) == (100, 1)
    assert_close(variables, [[-0.2]] * 100)


@pytest.mark.once
@pytest.mark.parametrize("kind", ["lists", "patterns"])
def test_work_on_many_groups_is_linear(kind, count):
    variables = [variable([0], name=f"w{i}_") for i in range(60)]
    optimizer = ox.Adam(groups=[ox.Group([w] if kind == "lists" else w.name) for w in variables])
    optimizer.build(variables)
    asked, searched = count(optimizer._engine.formulas, "needs"), unittest.mock.Mock()
    for group in optimizer.groups:
        if pattern := group._definition.selection.pattern:
            group._definition.selection.pattern = unittest.mock.Mock(pattern=pattern.pattern, flags=0, search=searched)
        group.beta_1, group.l2 = np.float32(0.5), 0.1
    config = optimizer.get_config()
    assert (asked.call_count, searched.call_count) == (60, 0)
    assert [group["variables"]["in_optimizer"]["positions"] for group in config["groups"]] == [[i] for i in range(60)]
