"""The step on a backend that has no kernels of ours. `test_other_backends.py` and `nox -s mlx` run this file."""

import itertools

import keras
import numpy as np
import pytest
import table
from helpers import BACKEND, apply, assert_close, variable

import keras_optx as ox

pytestmark = pytest.mark.only("mlx", "unheard_of")
FLOAT32 = itertools.repeat("float32")


def _is_lazy(case):
    return case.arguments.get("lazy") or any(overrides.get("lazy") for _, overrides in case.groups)


@pytest.mark.parametrize("case", [case for case in table.STOCK + table.OURS if not _is_lazy(case)], ids=str)
def test_a_step_matches_the_formula(case):
    variables, optimizer, reference = table.train(case, *table.stream(), FLOAT32)
    assert optimizer.lowering == "plain"
    assert_close(variables, reference.weights)


@pytest.mark.parametrize("case", [case for case in table.GUARDED if not _is_lazy(case)], ids=str)
def test_guards_match_the_formula(case):
    weights, gradients = table.stream(sparse=table.SPARSE, steps=10)
    table.spoil(case, gradients)
    for step, i in itertools.product(gradients, table.SPARSE):
        step[i] = step[i].dense(table.SHAPES[i])
    variables, optimizer, reference = table.train(case, weights, gradients, FLOAT32)
    assert_close(variables, reference.weights)
    assert optimizer.stats()["skipped_steps"] == reference.skipped_steps


@pytest.mark.parametrize("slot_dtype", ["bfloat16", "8bit"])
def test_narrow_slots_stay_near_the_formula(slot_dtype):
    w, optimizer = variable(np.zeros((64, 80))), ox.SGD(1.0, momentum=0.5, slot_dtype=slot_dtype)
    gradient = np.random.default_rng(0).uniform(1, 2, (64, 80))
    for _ in range(3):
        apply(optimizer, [gradient], [w])
    assert optimizer.variables[2].dtype != "float32"
    np.testing.assert_allclose(w.numpy(), -(1 + 1.5 + 1.75) * gradient, rtol=0.1)


def test_loss_scaling_drops_an_overflow():
    w, optimizer = variable([0]), ox.LossScaleOptimizer(ox.SGD(1.0), initial_scale=8.0)
    optimizer.build([w])
    weights, state = [w.value], [v.value for v in optimizer.variables]
    for gradient in (8.0, np.inf, 8.0):
        weights, state = optimizer.stateless_apply(state, [keras.ops.array([gradient])], weights)
    assert float(weights[0][0]) == -(8 / 8 + 8 / 4)


def test_the_check_for_users_rules_passes():
    ox.testing.check_optimizer(ox.Adam)


def test_the_native_mode_names_the_backends_that_have_it(native):
    with pytest.raises(ox.NativeUnavailableError, match="only the tensorflow, jax and torch backends"):
        apply(ox.SGD(), [np.ones(1)], [variable([0])])


def test_a_lazy_group_names_the_backends_with_sparse_gradients():
    w = variable(np.zeros((3, 2)))
    with pytest.warns(UserWarning, match="only the tensorflow, jax and torch backends have sparse gradients"):
        apply(ox.SGD(groups=[ox.Group(w, lazy=True)]), [np.ones((3, 2))], [w])


@pytest.mark.only("unheard_of")
def test_a_guard_names_the_backends_that_undo_a_bad_batch():
    model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization()])
    model.compile(ox.SGD(guards=[ox.guards.SkipNonFinite()]), "mse")
    with pytest.warns(UserWarning, match="undoes that on the tensorflow, jax, torch and mlx backends"):
        model.make_train_function()


def test_minimize_works_or_names_the_backends_that_have_it():
    w, optimizer = variable([3]), ox.SGD(0.25)
    if BACKEND == "mlx":
        assert float(optimizer.minimize(lambda: keras.ops.sum(w * w), [w])) == 9
        assert_close([w], [[1.5]])
    else:
        with pytest.raises(NotImplementedError, match="tensorflow, jax, torch and mlx backends"):
            optimizer.minimize(lambda: keras.ops.sum(w * w), [w])
