"""Guards and wrappers that users write."""

import math

import keras
import numpy as np
import pytest
from helpers import Sparse, apply, assert_close, assert_same_bits, fit, small_model, snapshot, variable

import keras_optx as ox
from keras_optx import rules


@keras.saving.register_keras_serializable("tests")
class ClipToRecord(ox.guards.Guard):
    """Keeps each variable's gradient within `ratio` times the largest norm so far, and zeroes flat elements."""

    slots = (rules.Slot("record", initial="start", per="variable"), rules.Slot("last"))
    ratio = rules.Number("(0, inf)")
    start = rules.Number(fixed=True, default=1.0)
    drops_repeats = rules.Flag(default=False)

    @staticmethod
    def check(g, w, state, h, watch):
        scale = rules.minimum(1.0, h.ratio * state.record / rules.norm(g))
        watch.note_clip(scale < 1)
        watch.hold(watch.non_finite(g))
        state.record = rules.maximum(state.record, scale * rules.norm(g))
        if h.drops_repeats:
            scale, state.last = rules.where(g == state.last, 0.0, scale), g
        return g * scale


def test_a_guard_with_its_own_arguments_and_slots_is_fused_and_grouped(lowering):
    a, b = variable([0, 0]), variable([0, 0])
    optimizer = ox.SGD(1, guards=[ClipToRecord(2, start=0.5)], groups=[ox.Group(b, ratio=4)])
    for _ in range(2):
        apply(optimizer, [[30, 40]] * 2, [a, b])
    assert_close([a, b], [-(1 + 2) * np.array([0.6, 0.8]), -(2 + 8) * np.array([0.6, 0.8])])
    optimizer.groups[0].ratio = 1
    apply(optimizer, [[0, 0], [30, 40]], [a, b])
    assert_close([b], [-(2 + 8 + 8) * np.array([0.6, 0.8])])
    assert (optimizer.lowering, optimizer.stats()["clipped_steps"], optimizer.groups[0].ratio) == (lowering, 3, 1)


def test_a_guard_holds_its_slots_through_a_nan(lowering):
    w, optimizer = variable([0]), ox.SGD(1, guards=[ox.guards.SkipNonFinite(), ClipToRecord(2, 1, True)])
    for gradient in (np.nan, 1.5, np.nan, 1.5, 9):
        apply(optimizer, [[gradient]], [w])
    assert_close([w], [[-1.5 - 3]])


@keras.saving.register_keras_serializable("tests")
class Damped(ox.Wrapper):
    slots = (rules.Slot("last_step"),)
    damping = rules.Number("[0, 1]", default=0.5)

    @staticmethod
    def before_rule(g, w, state, h):
        return g + 1

    @staticmethod
    def after_rule(step, g, w, state, h):
        state.last_step = rules.moving_average(state.last_step, step, h.damping)
        return state.last_step


def test_a_wrapper_changes_the_gradient_and_the_step_but_not_the_decay(lowering):
    a, b = variable([8.0]), variable([8.0])
    optimizer = Damped(ox.SGD(0.5, weight_decay=0.5), groups=[ox.Group(b, damping=0.75)])
    apply(optimizer, [[3]] * 2, [a, b])
    assert_close([a, b], [[8 - 2 - 1], [8 - 2 - 0.5]])
    assert optimizer.lowering == lowering


@pytest.mark.once
def test_wrappers_nest():
    w, optimizer = variable([0.0]), ox.Lookahead(Damped(ox.SGD(1, momentum=0.5), damping=0), 2)
    for _ in range(2):
        apply(optimizer, [[1]], [w])
    assert_close([w], [[-(2 + 3) / 2]])


def test_a_guard_and_a_wrapper_of_your_own_resume_from_a_saved_model(tmp_path):
    model, groups = small_model(), [ox.Group("low", ratio=0.5, damping=0.1)]
    model.compile(Damped(ox.Adam(0.01), guards=[ClipToRecord(1.5, 0.1, True)], groups=groups), "mse")
    fit(model)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    fit(model), fit(loaded)
    assert model.optimizer.stats()["clipped_steps"] > 0
    assert_same_bits(*(snapshot(m.weights + m.optimizer.variables) for m in (loaded, model)))


@pytest.mark.once
def test_what_could_not_take_effect_is_refused():
    rule = staticmethod(lambda g, w, state, h: g)
    with pytest.raises(TypeError, match="Mine defines `rule`.*`before_rule`"):
        type("Mine", (ox.Wrapper,), {"rule": rule})
    with pytest.raises(TypeError, match="Mine defines `rule`.*`check`"):
        type("Mine", (ox.guards.Guard,), {"rule": rule})
    with pytest.raises(TypeError, match="rato"):
        ClipToRecord(1, rato=2)
    with pytest.raises(TypeError, match="declares no hyperparameter `share`"):
        type("Mine", (ox.guards.Guard,), {})(share=0.5)
    with pytest.raises(ValueError, match="slot `last_step`: the name is taken"):
        Damped(Damped(ox.SGD()))
    with pytest.raises(ValueError, match=r"Several guards take `limit`.*guard_0.limit, guard_1.limit"):
        ox.SGD(guards=[ox.guards.ClipNorm(1), ox.guards.ClipValue(1)], groups=[ox.Group(".", limit=2)])
    with pytest.raises(ValueError, match="`scope` cannot be set"):
        ox.SGD(guards=[ox.guards.ClipNorm(1)], groups=[ox.Group(".", scope="group")])


@pytest.mark.once
@pytest.mark.parametrize(
    ("check", "advice"),
    [
        (lambda g, w, state, h, watch: watch.skip(g, g > 1), "one condition for a whole variable"),
        (lambda g, w, state, h, watch: watch.note_clip(watch.norm(g) > 1), "must return the gradient"),
        (lambda g, w, state, h, watch: g * watch.norm(g, scope="layer"), "`scope` must be one of"),
    ],
)
def test_a_guard_that_cannot_be_traced_is_told_what_to_write(check, advice):
    guard = type("Own", (ox.guards.Guard,), {"check": staticmethod(check)})()
    with pytest.raises(rules.RuleError, match=f"The guard Own cannot be traced.*{advice}"):
        apply(ox.SGD(guards=[guard]), [[1]], [variable([0])])


class Sharpness(ox.Optimizer):
    slots = (rules.Slot("last", per="variable"),)

    @staticmethod
    def rule(g, w, state, h):
        before, state.last = state.last, rules.norm(g / rules.norm(g), math.inf)
        return g * before


def test_a_norm_of_a_norm_may_feed_only_a_slot_of_one_number(lowering):
    w, optimizer = variable([0, 0]), Sharpness()
    for gradient in ([3, 4], [1, 1]):
        apply(optimizer, [gradient], [w])
    assert_close([w], [[-0.8, -0.8]])


class OnASphere(ox.Optimizer):
    slots = (rules.Slot("radius", per="variable"),)

    @staticmethod
    def rule(g, w, state, h):
        state.radius += 2
        return g

    @staticmethod
    def after_update(w, state, h):
        return w * state.radius / rules.norm(w)


@pytest.mark.parametrize("lazy", [False, True])
def test_after_update_sees_the_new_weights_of_all_rows_and_the_new_slots(lazy, lowering, table_size):
    w = variable([[1.0], [4.0]])
    apply(OnASphere(lazy=lazy), [Sparse([0], np.array([[-2.0]]))], [w])
    assert_close([w], [[[1.2], [1.6]]])
