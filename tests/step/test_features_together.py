"""What has to hold whichever options meet: seeded draws of an optimizer and two features, and hostile gradients."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from helpers import BACKEND, apply, assert_close, assert_same_bits, policy, small_data, small_model, snapshot, variable

import keras_optx as ox
from keras_optx import guards
from keras_optx.functions.catalogue import BY_NAME

pytestmark = pytest.mark.filterwarnings("ignore:.*(has no effect|Gradients do not exist|lazy)")

NAMES = sorted(BY_NAME)
SHAPES = [(6, 5), (7,), (4, 9)]
FEATURES = {
    "global_clipnorm": lambda: {"global_clipnorm": 1.0},
    "use_ema": lambda: {"use_ema": True},
    "weight_decay": lambda: {"weight_decay": 0.1},
    "l2": lambda: {"l2": 0.1},
    "cautious": lambda: {"cautious": True},
    "accumulation": lambda: {"gradient_accumulation_steps": 2},
    "bfloat16": lambda: {"slot_dtype": "bfloat16"},
    "8bit": lambda: {"slot_dtype": "8bit"},
    "ClipNorm": lambda: {"guards": [guards.ClipNorm(1.0)]},
    "ClipNorm of groups": lambda: {"guards": [guards.ClipNorm(1.0, 1, "group")]},
    "ClipMoment": lambda: {"guards": [guards.ClipMoment(1.2, 1, 0.9)]},
    "ClipMomentNorm": lambda: {"guards": [guards.ClipMomentNorm(0.8, 1, 0.9, scope="global")]},
    "ClipAdaptive": lambda: {"guards": [guards.ClipAdaptive(0.5)]},
}


def make(name, **arguments):
    cls = BY_NAME[name]
    return cls(*[ox.Adam()] * issubclass(cls, ox.Wrapper), **arguments)


def drawn(seed):
    """Each optimizer in turn, with two features."""
    random, arguments = np.random.default_rng(seed), {"guards": []}
    for feature in random.choice(list(FEATURES), 2, replace=False):
        own = FEATURES[feature]()
        arguments |= own | {"guards": arguments["guards"] + own.get("guards", [])}
    starts, *steps = ([random.normal(size=shape) for shape in SHAPES] for _ in range(9))
    return random, NAMES[seed % len(NAMES)], arguments, starts, steps


def trained(name, arguments, starts, steps):
    variables = list(map(variable, starts))
    optimizer = make(name, **arguments, groups=[ox.Group(variables[:1])])
    for step in steps:
        apply(optimizer, step, variables)
    return variables


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("seed", range(len(NAMES)))
@pytest.mark.sampled(16)
def test_a_skipped_variable_never_changes_a_healthy_one(seed, lowering):
    random, name, arguments, starts, steps = drawn(seed)
    scope = random.choice(["variable", "group"]).item()
    arguments["guards"].insert(random.integers(len(arguments["guards"]) + 1), guards.SkipNonFinite(scope=scope))
    steps[4][0][2, 3] = steps[5][0][1, 1] = random.choice([np.nan, np.inf, -np.inf])
    without = [[None if 4 <= i <= 5 else step[0], *step[1:]] for i, step in enumerate(steps)]
    expected = snapshot(trained(name, arguments, starts, without))
    assert all(np.isfinite(weight).all() for weight in expected)
    assert_close(trained(name, arguments, starts, steps), expected, 1e-3 if "slot_dtype" in arguments else 2e-5)


@pytest.mark.parametrize("seed", range(len(NAMES), 2 * len(NAMES)))
@pytest.mark.sampled(16)
def test_finite_gradients_give_finite_weights(seed, lowering):
    random, name, arguments, starts, steps = drawn(seed)
    for i in (1, 2, 5):
        for gradient in steps[i]:
            gradient[random.random(gradient.shape) < random.choice([0.1, 1])] *= 10.0 ** random.uniform(18, 37)
    assert all(np.isfinite(weight).all() for weight in snapshot(trained(name, arguments, starts, steps)))


@pytest.mark.parametrize("slot_dtype", ["bfloat16", "8bit"])
@pytest.mark.parametrize("name", [*NAMES, "centered"])
@pytest.mark.sampled(20)
def test_narrow_slots_stay_near_float32_on_gradients_of_low_rank(name, slot_dtype):
    random = np.random.default_rng(0)
    left, right, start = random.normal(size=(24, 2)), random.normal(size=(2, 32)), random.normal(size=(24, 32)) / 5
    left[:4] = 0
    steps = [[left * random.normal(1, 0.3 if name != "centered" else 0.03, 2) @ right] for _ in range(30)]
    name, arguments = ("rmsprop", {"centered": True}) if name == "centered" else (name, {})
    wide, narrow = (
        trained(name, arguments | {"slot_dtype": dtype}, [start], steps)[0].numpy() for dtype in (None, slot_dtype)
    )
    assert np.linalg.norm(narrow - wide) <= (0.1 if slot_dtype == "8bit" else 0.02) * np.linalg.norm(wide - start)


@pytest.mark.once
@pytest.mark.parametrize("slot_dtype", ["bfloat16", "8bit"])
def test_soap_keeps_its_momentum_wide_and_says_so(slot_dtype):
    x, results = np.eye(16, dtype="float32"), []
    for dtype in (None, slot_dtype):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(8, "softmax")])
        model.compile(ox.SOAP(slot_dtype=dtype), "sparse_categorical_crossentropy")
        with pytest.warns(UserWarning, match="no effect on the slot `momentum`") if dtype else nullcontext():
            model.fit(x[:12], np.arange(12) % 8, epochs=64, batch_size=6, shuffle=False, verbose=0)
        results.append(max(np.abs(w).max() for w in model.get_weights()))
    assert results[1] == pytest.approx(results[0], rel=0.2)


@pytest.mark.parametrize("mode", ["step", "gradient"])
@pytest.mark.sampled(2)
def test_a_clip_measures_only_what_was_not_skipped(mode, lowering):
    variables = [variable([0]), variable([0]), variable([0, 0])]
    optimizer = ox.SGD(1, guards=[guards.SkipOnValue(100, mode, "variable"), guards.ClipNorm(1), guards.SkipOnNorm(2)])
    apply(optimizer, [[np.nan], [1e6], [3, 4]], variables)
    assert_close(variables, [[0], [0], [-0.6, -0.8]])
    assert (optimizer.stats()["skipped_steps"], optimizer.stats()["clipped_steps"]) == (1, 0)


@pytest.mark.parametrize("slot_dtype", [None, "bfloat16", "8bit"])
@pytest.mark.sampled(3)
def test_a_huge_gradient_gives_no_step_far_above_the_rate(slot_dtype, lowering):
    w, optimizer = variable([0, 0]), ox.Adam(0.1, slot_dtype=slot_dtype)
    for gradient in ([1e21, 1], [1, 1], [-3e38, 1], [1, 1]):
        before = w.numpy().copy()
        apply(optimizer, [gradient], [w])
        assert np.abs(w.numpy() - before).max() < 0.3
    apply(optimizer, [[np.inf, 1]], [w])
    assert slot_dtype == "8bit" or np.isnan(w.numpy()[0])  # As with Keras's, it shows.


@pytest.mark.only("torch")
@pytest.mark.parametrize("case", ["decay", "warm-up", "rising schedule"])
def test_schedule_free_follows_its_authors(case, lowering):
    import schedulefree
    import torch

    arguments = {"decay": {"weight_decay": 0.1}, "warm-up": {"warmup_steps": 20, "weight_decay": 0.1}}.get(case, {})
    rate = ox.schedules.OneCycle(0.05, 60, start=0.0) if case == "rising schedule" else lambda step=0: 0.05
    w, theirs = variable([1, -2], "float64"), torch.tensor([1, -2], dtype=torch.float64, requires_grad=True)
    optimizer, peer = ox.ScheduleFreeAdamW(rate, **arguments), schedulefree.AdamWScheduleFree([theirs], **arguments)
    peer.train()
    for step, noise in enumerate(np.random.default_rng(0).normal(size=(60, 2))):
        apply(optimizer, [w.numpy() + noise], [w])
        peer.param_groups[0]["lr"], theirs.grad = float(rate(step)), theirs.detach() + torch.tensor(noise)
        peer.step()
    assert_close([w], [theirs.detach().numpy()], float64=1e-6)


@pytest.mark.only("torch")
@pytest.mark.parametrize("safeguard", [False, True])
def test_prodigy_leaves_out_a_group_that_stands_still(safeguard, lowering):
    import torch
    from prodigyopt import Prodigy

    ours = [variable(np.zeros(4), "float64") for _ in range(2)]
    theirs = [torch.zeros(4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    optimizer = ox.Prodigy(safeguard_warmup=safeguard, groups=[ox.Group(ours[1:], lr_multiplier=0)])
    peer = Prodigy([{"params": theirs[:1]}, {"params": theirs[1:], "lr": 0.0}], safeguard_warmup=safeguard)
    for step in range(60):
        if step == 50:
            optimizer.groups[0].lr_multiplier = peer.param_groups[1]["lr"] = 1.0
        apply(optimizer, [(w.numpy() - 3) * size for w, size in zip(ours, (1, 10), strict=True)], ours)
        for x, size in zip(theirs, (1, 10), strict=True):
            x.grad = (x.detach() - 3) * size
        peer.step()
    assert optimizer.d == pytest.approx(peer.param_groups[0]["d"], rel=1e-5)
    assert_close(ours, [x.detach().numpy() for x in theirs], float64=1e-5)


class NanGradient(keras.layers.Layer):
    def call(self, x):
        return keras.ops.custom_gradient(_with_nan_gradient)(x)


def _with_nan_gradient(x):
    return x * 1, lambda *upstream, **named: [*upstream, *named.values()][-1] * np.nan


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.sampled(2)
def test_steps_that_loss_scaling_skips_are_counted_and_warned_of(guarded):
    with policy("mixed_float16"):
        model = keras.Sequential([small_model(), NanGradient()])
        model.compile(ox.SGD(guards=[guards.SkipNonFinite()] if guarded else []), "mse")
    before = snapshot(model.weights)
    with pytest.warns(UserWarning, match=r"last \d+ steps was skipped by loss scaling"):
        model.fit(*small_data(80), batch_size=1, verbose=0)
    assert model.optimizer.stats()["skipped_steps"] == 80
    assert_same_bits(snapshot(model.weights), before)


@pytest.mark.only("tensorflow", "torch")
def test_the_end_of_fit_warns_for_every_optimizer_that_it_stepped():
    part, optimizers = small_model(), [ox.SGD(guards=[guards.SkipNonFinite()]) for _ in range(2)]

    class Gan(keras.Model):
        def train_step(self, data):
            optimizers[0].apply([keras.ops.ones_like(part.weights[0])], part.weights[:1])
            optimizers[1].apply([part.weights[1] * np.nan], part.weights[1:2])
            return {"loss": 0.0}

    model = Gan()
    model.compile(jit_compile=False)
    model.built = BACKEND == "torch"
    with pytest.warns(UserWarning, match="last 3 steps was skipped") as caught:
        model.fit(*small_data(), batch_size=8, verbose=0)
    assert sum("skipped" in str(warning.message) for warning in caught) == 1
