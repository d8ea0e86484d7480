"""The table of configurations against stock Keras and against the formulas."""

import contextlib
import itertools

import keras
import numpy as np
import pytest
import table
from helpers import BACKEND, OWN_LOWERING, apply, assert_close, variable, with_float64

pytestmark = pytest.mark.filterwarnings("ignore:.*lazy group", "ignore:Gradients do not exist")
FLOAT32, FLOAT64 = itertools.repeat("float32"), itertools.repeat("float64")


@pytest.mark.parametrize("lowering", OWN_LOWERING, indirect=True)
@pytest.mark.parametrize("case", table.STOCK, ids=str)
@pytest.mark.sampled(3)
def test_matches_stock_keras(case, lowering):
    weights, gradients = table.stream()
    ours, optimizer, _ = table.train(case, weights, gradients, FLOAT32)
    theirs, stock = [variable(w) for w in weights], getattr(keras.optimizers, case.name)(**case.arguments)
    for step in gradients:
        apply(stock, step, theirs)
    assert optimizer.lowering == lowering
    assert_close(ours, [v.numpy() for v in theirs])
    assert int(optimizer.iterations) == int(stock.iterations)
    optimizer.finalize_variable_values(ours)
    stock.finalize_variable_values(theirs)
    assert_close(ours, [v.numpy() for v in theirs])


@pytest.mark.parametrize("case", table.STOCK + table.OURS, ids=str)
@pytest.mark.sampled(3)
def test_matches_the_formula_on_dense_and_sparse_gradients_of_both_types(case, lowering, table_size):
    weights, gradients = table.stream(sparse=table.SPARSE)
    # Compiling takes the time, so XLA has each case in one type: the one here on TensorFlow, and the other on JAX.
    turn = ((table.STOCK + table.OURS).index(case) + (BACKEND == "jax")) % 2
    for dtypes in [FLOAT64, FLOAT32] if lowering != "xla" and BACKEND != "jax" else [(FLOAT64, FLOAT32)[turn]]:
        with with_float64() if dtypes is FLOAT64 else contextlib.nullcontext():
            variables, optimizer, reference = table.train(case, weights, gradients, dtypes)
            assert optimizer.lowering == lowering
            assert_close(variables, reference.weights)
            optimizer.finalize_variable_values(variables)
            reference.finalize()
            assert_close(variables, reference.weights)


@pytest.mark.exhaustive("tensorflow")
@pytest.mark.parametrize("case", table.GUARDED, ids=str)
@pytest.mark.sampled(3)
def test_guards_match_the_formula(case, lowering, table_size):
    weights, gradients = table.stream(sparse=table.SPARSE, steps=10)
    table.spoil(case, gradients)
    variables, optimizer, reference = table.train(case, weights, gradients, FLOAT32)
    assert optimizer.lowering == lowering
    assert reference.clipped_steps + reference.skipped_steps > 0
    assert reference.skipped_steps < 5
    assert_close(variables, reference.weights)
    expected = {name: getattr(reference, name) for name in ("grad_norm", "clipped_steps", "skipped_steps")}
    assert optimizer.stats() == pytest.approx(expected, rel=1e-5)
    optimizer.finalize_variable_values(variables)
    reference.finalize()
    assert_close(variables, reference.weights)


@pytest.mark.parametrize("steps", [None, 2])
def test_a_variable_without_a_gradient_stands_still(steps, lowering):
    case = table.Case("AdamW", {**table.RATE, "use_ema": True, "gradient_accumulation_steps": steps})
    weights, gradients = table.stream(table.SHAPES[:3])
    for index, step in enumerate(gradients):
        step[1] = None if index in (1, 2, 4) else step[1]
        step[2] = None
    variables, optimizer, reference = table.train(case, weights, gradients, FLOAT32)
    optimizer.finalize_variable_values(variables)
    reference.finalize()
    assert_close(variables, reference.weights)
    assert variables[2].numpy() == weights[2]


def test_odd_sizes_and_both_types_in_one_model(lowering):
    sizes = range(1, 68) if lowering != "xla" else (1, 7, 67)
    weights, gradients = table.stream([(), (0,), (3, 0), *((size,) for size in sizes)], steps=3)
    case = table.Case("AdamW", {**table.RATE, "clipnorm": 1.0, "use_ema": True})
    with with_float64():
        for dtypes in (["float32", "float64"], ["float64", "float32"]):
            variables, _, reference = table.train(case, weights, gradients, itertools.cycle(dtypes))
            assert_close(variables, reference.weights)


def test_tensors_that_span_many_tasks_and_threads(lowering):
    weights, gradients = table.stream([(300_001,), (3000, 50), (5,)], steps=2)
    case = table.Case("Adagrad", {**table.RATE, "global_clipnorm": 100.0}, groups=(([1], {"rowwise": True}),))
    variables, optimizer, reference = table.train(case, weights, gradients, FLOAT32)
    assert_close(variables, reference.weights)
    np.testing.assert_allclose(optimizer.stats()["grad_norm"], reference.grad_norm, rtol=1e-5)
