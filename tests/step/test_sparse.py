"""Sparse gradients."""

import keras
import numpy as np
import pytest
import table
from helpers import (
    BACKEND,
    ON_GPU,
    Sparse,
    apply,
    assert_close,
    assert_same_bits,
    no_warning,
    policy,
    snapshot,
    tensor,
    variable,
)

import keras_optx as ox

on_tensorflow = pytest.mark.only("tensorflow")
NO_ROWS = Sparse(np.zeros(0, "int64"), np.zeros((0, 1)))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("cls", "arguments", "expected"),
    [
        (ox.Adam, {"learning_rate": 0.1}, -0.1),
        (ox.Adagrad, {"learning_rate": 0.1, "initial_accumulator_value": 0}, -0.1),
        (ox.SGD, {"learning_rate": 1, "clipvalue": 1}, -1),
        (ox.SGD, {"learning_rate": 1, "clipnorm": 1}, -1),
    ],
)
def test_duplicate_rows_are_summed_first(cls, arguments, expected, lazy, lowering, table_size):
    w = variable(np.zeros((3, 1)))
    apply(cls(**arguments, lazy=lazy), [Sparse([1] * 4, np.ones(4))], [w])
    assert_close([w], [[[0], [expected], [0]]])


@pytest.mark.parametrize("lazy", [False, True])
def test_no_rows_at_all(lazy, lowering, table_size):
    case = table.Case("Adam", {"learning_rate": 0.1, "lazy": lazy, "clipnorm": 5.0})
    one = Sparse([1], np.ones((1, 1)))
    variables, _, reference = table.train(case, [np.zeros((3, 1))], [[one], [NO_ROWS], [one]], ["float32"])
    assert_close(variables, reference.weights)


@on_tensorflow
@pytest.mark.skipif(ON_GPU, reason="A GPU drops the row.")
@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("index", [-1, 3, 2**40])
def test_a_bad_index_is_named_and_nothing_is_written(index, in_graph, native):
    import tensorflow as tf

    variables = [variable([1, 1]), variable(np.ones((3, 1))), variable(np.ones((3, 1)), "float64", "victim")]
    optimizer = ox.Adam(0.1, use_ema=True, groups=[ox.Group("victim", lazy=True)])
    optimizer.build(variables)
    before = snapshot(variables + optimizer.variables)

    def step():
        apply(optimizer, [[1, 1], Sparse([0], [1]), Sparse([0, index], [1, 1])], variables)

    with pytest.raises(tf.errors.InvalidArgumentError, match=f"'victim' has index {index} at position 1"):
        (tf.function(step) if in_graph else step)()
    assert_same_bits(snapshot(variables + optimizer.variables), before)


@pytest.mark.parametrize("lazy", [False, True])
def test_the_portable_lowering_drops_a_bad_row(lazy, monkeypatch, table_size):
    monkeypatch.setenv("KERAS_OPTX_LOWERING", "portable")
    w, optimizer = variable(np.zeros((3, 1))), ox.SGD(1, momentum=0.5, clipnorm=1, lazy=lazy)
    apply(optimizer, [Sparse([-1, 1, 3, 2**30 if BACKEND == "jax" else 2**32 + 2, 7], [9, 2, 9, 9, np.nan])], [w])
    assert_close([w], [[[0], [-1], [0]]])


@on_tensorflow
def test_rows_of_the_wrong_shape_are_named(lowering):
    import tensorflow as tf

    w = variable(np.zeros((3, 2)), name="victim")
    for values, indices in (([[1.0]], [0]), ([[1.0, 1.0]], [0, 1]), ([[1.0, 1.0]], [0.0]), ([[1.0, 1.0]], [[0]])):
        with pytest.raises(ValueError, match="victim"):
            ox.SGD().apply([tf.IndexedSlices(tf.constant(values), tf.constant(indices))], [w])


@on_tensorflow
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_what_a_tape_gives_equals_its_dense_form(mode):
    import tensorflow as tf

    weights, _ = table.stream([(6, 2), (6, 2), (6,), (6, 2, 3)])

    def train(library, prepare):
        variables, optimizer = [variable(w) for w in weights], library.Adam(0.1, global_clipnorm=1.0)

        def step(ids):
            twice, also_dense, vector, cube = variables
            with tf.GradientTape() as tape:
                parts = [tf.gather(twice, ids), tf.gather(twice, ids // 2), tf.gather(also_dense, ids), also_dense * 2]
                parts += [tf.gather(vector, tf.cast(ids, "int64")), tf.gather(cube, ids[None])]
                loss = sum(tf.reduce_sum(tf.sin(part)) for part in parts)
            optimizer.apply(list(map(prepare, tape.gradient(loss, variables))), variables)

        if mode != "eager":
            step = tf.function(step, jit_compile=mode == "xla", input_signature=[tf.TensorSpec([None], "int32")])
        for ids in ([1, 1, 4], [5, 0, 5, 5, 2]):
            step(tf.constant(ids))
        return variables

    assert_close(train(ox, lambda g: g), snapshot(train(keras.optimizers, tf.convert_to_tensor)))


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(3)
def test_sparse_equals_dense_over_random_rules_shapes_and_duplicates(seed, lowering, table_size):
    random = np.random.default_rng(seed)
    cases = [case for case in table.STOCK + table.OURS if not case.groups and "lazy" not in str(case).lower()]
    case = cases[random.integers(len(cases))]
    shapes = [(random.choice([1, 5, 3000]), *random.integers(1, 40, random.integers(0, 3))) for _ in range(2)]
    counts = random.choice([1, 30, 4000], 2)
    sparse, dense = ([variable(np.ones(shape)) for shape in shapes] for _ in range(2))
    on_sparse, on_dense = case.optimizer(sparse), case.optimizer(dense)
    for _ in range(3):
        # Eighths add up exactly, in any order.
        gradients = [
            Sparse(random.zipf(1.2, count) % shape[0], random.integers(-8, 9, (count, *shape[1:])) / 8)
            for shape, count in zip(shapes, counts, strict=True)
        ]
        apply(on_sparse, gradients, sparse)
        apply(on_dense, [g.dense(shape) for g, shape in zip(gradients, shapes, strict=True)], dense)
    assert_close(sparse, snapshot(dense))


@pytest.mark.parametrize("steps", [None, 2])
def test_lazy_leaves_other_rows_bit_for_bit_and_moves_a_row_that_sums_to_zero(steps, lowering, table_size):
    w = variable(np.arange(8.0).reshape(4, 2) + 0.1)
    optimizer = ox.LazyAdam(0.1, weight_decay=0.1, l2=0.1, gradient_accumulation_steps=steps)
    for _ in range(2):
        apply(optimizer, [Sparse([0, 1, 2, 3], np.ones(8))], [w])
    tables = [v for v in (w, *optimizer.variables) if tuple(v.shape) == (4, 2) and "accumulator" not in v.name]
    before = snapshot(tables)
    for rows in (Sparse([1, 1], [1, 1, -1, -1]), Sparse([3], [1, 1])):
        apply(optimizer, [rows], [w])
    assert len(tables) == 3
    for old, new in zip(before, snapshot(tables), strict=True):
        assert (old == new).tolist() == [[True] * 2, [False] * 2] * 2


def test_rowwise_adagrad_keeps_one_number_a_row():
    optimizer = ox.Adagrad(rowwise=True)
    optimizer.build([variable(np.zeros((10, 4)))])
    assert optimizer.state_dict()["variables"][0]["slots"]["row_accumulator"].shape == (10,)
    assert all(tuple(v.shape) != (10, 4) for v in optimizer.variables)


def test_a_lazy_group_with_a_dense_gradient_warns_once():
    w = variable(np.zeros((3, 1)), name="table")
    optimizer = ox.SGD(1, groups=[ox.Group("table", lazy=True)])
    with pytest.warns(UserWarning, match="'table' is in a lazy group.*The cause"):
        apply(optimizer, [np.ones((3, 1))], [w])
    optimizer.weight_decay = 0.0
    with no_warning("lazy group"):
        apply(optimizer, [np.ones((3, 1))], [w])
    assert_close([w], [np.full((3, 1), -2)])


def _embedding_model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(20, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
    return keras.Sequential([keras.Input((3,), dtype="int32"), *layers])


IDS = np.random.default_rng(0).integers(0, 12, (20, 3))


@pytest.mark.exhaustive
@on_tensorflow
@pytest.mark.parametrize("steps", [None, 2])
def test_lazy_fit_is_the_same_with_and_without_xla(steps):
    results = {}
    for jit_compile in (False, True):
        model = _embedding_model()
        start = model.layers[0].embeddings.numpy()
        model.compile(
            ox.LazyAdam(0.1, weight_decay=0.5, gradient_accumulation_steps=steps), "mse", jit_compile=jit_compile
        )
        model.fit(IDS, IDS[:, 0] / 10, batch_size=8, epochs=2, shuffle=False, verbose=0)
        results[jit_compile] = model.weights
        np.testing.assert_array_equal(model.layers[0].embeddings.numpy()[12:], start[12:])
    assert_close(results[True], snapshot(results[False]))


@on_tensorflow
def test_the_loss_scaling_that_compile_adds_is_ours():
    results = []
    for wrap in (lambda inner: inner, ox.LossScaleOptimizer):
        with policy("mixed_float16"):
            model = _embedding_model()
            model.compile(wrap(ox.LazyAdam(0.01)), "mse")
            model.fit(IDS, IDS[:, 0] / 10, batch_size=4, epochs=2, shuffle=False, verbose=0)
        assert int(model.optimizer.iterations) > 0
        assert type(model.optimizer) is ox.LossScaleOptimizer
        results.append(snapshot([*model.weights, model.optimizer.dynamic_scale]))
    assert_same_bits(*results)


def test_our_loss_scaling_sees_an_overflow_in_sparse_values(lowering, table_size):
    w, optimizer = variable(np.zeros((3, 1))), ox.LossScaleOptimizer(ox.SGD(1), initial_scale=8)
    for value in (np.inf, 4):
        optimizer.apply([tensor(Sparse([2], [value]), w)], [w])
    assert_close([w], [[[0], [0], [-1]]])
    assert optimizer.lowering == lowering
