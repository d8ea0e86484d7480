"""Schedules, against values worked by hand and against PyTorch's."""

import json

import keras
import numpy as np
import pytest
from helpers import apply, assert_close, variable

import keras_optx as ox
from keras_optx import schedules

LINEAR = keras.optimizers.schedules.PolynomialDecay(1.0, 4, 0.0)
CASES = [
    (schedules.Warmup(LINEAR, 2), [0, 0.5, 1, 0.75, 0.5, 0.25, 0, 0]),
    (schedules.Warmup(2, 4, start=1), [1, 1.25, 1.5, 1.75, 2, 2]),
    (schedules.Warmup(2, 0), [2, 2]),
    (schedules.Join([3, LINEAR, schedules.Warmup(1, 2)], [1, 3]), [3, 1, 0.75, 0, 0.5, 1]),
    (schedules.StepDecay(8, 2, 0.5, floor=1.5), [8, 8, 4, 4, 2, 2, 1.5]),
    (schedules.MilestoneDecay(4, [1, 4], 0.5), [4, 2, 2, 2, 1, 1]),
    (schedules.OneCycle(4, 6, 0.5, start=2, end=1, shape="linear"), [2, 3, 4, 3, 2, 1, 1]),
    (schedules.Cyclical(1, 5, 2, cycle_decay=0.5), [1, 3, 5, 3, 1, 2, 3, 2, 1]),
    (schedules.WarmupStableDecay(4, 2, 1, 2, end=1), [0, 2, 4, 4, 2.5, 1, 1]),
    (schedules.WarmupStableDecay(1, 0, 0, 4, shape="sqrt"), [1, 0.5, 1 - 0.5**0.5]),
]


@pytest.mark.parametrize(("schedule", "expected"), CASES, ids=lambda case: type(case).__name__)
def test_values_after_saving_and_inside_a_step(schedule, expected):
    config = json.loads(json.dumps(keras.optimizers.schedules.serialize(schedule)))
    loaded = keras.optimizers.schedules.deserialize(config)
    np.testing.assert_allclose([float(loaded(step)) for step in range(len(expected))], expected, atol=1e-6)
    w, optimizer = variable([0]), ox.SGD(1, update_scale=loaded)
    for _ in expected:
        apply(optimizer, [[1]], [w])
    assert_close([w], [[-sum(expected)]])


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("ours", "name", "arguments"),
    [
        (schedules.OneCycle(0.5, 40), "OneCycleLR", {"max_lr": 0.5, "total_steps": 40}),
        (
            schedules.Cyclical(0.1, 0.5, 7, step_decay=0.95),
            "CyclicLR",
            {"base_lr": 0.1, "max_lr": 0.5, "step_size_up": 7, "mode": "exp_range", "gamma": 0.95},
        ),
    ],
)
def test_matches_pytorch(ours, name, arguments):
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = getattr(torch.optim.lr_scheduler, name)(optimizer, **arguments)
    for step in range(39):
        assert float(ours(step)) == pytest.approx(theirs.get_last_lr()[0], abs=1e-6)
        optimizer.step()
        theirs.step()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: schedules.Warmup("cosine", 1), "schedule"),
        (lambda: schedules.Warmup(1, -1), "steps"),
        (lambda: schedules.Join([1, 2], []), "schedules"),
        (lambda: schedules.MilestoneDecay(1, [3, 2]), "milestones"),
        (lambda: schedules.StepDecay(1, 0), "every"),
        (lambda: schedules.OneCycle(1, 10, shape="step"), "shape"),
    ],
)
@pytest.mark.once
def test_a_bad_argument_is_named(make, named):
    with pytest.raises(ValueError, match=f"`{named}`"):
        make()
