"""Tables get sparse gradients in an unchanged `fit`, on every backend."""

import warnings
import zipfile

import helpers
import keras
import numpy as np
import pytest
from helpers import BACKEND, assert_close, no_warning, policy, snapshot
from keras import layers, ops

import keras_optx as ox

IDS = np.random.default_rng(0).integers(0, 12, (12, 3)).astype("int32")
IDS[4:] %= 6  # So that rows which the first batch moves are then left out.
IDS[:, 0] += 1  # The mean of a sequence that is all masked is NaN.
TARGETS = np.cos(IDS.sum(axis=1, keepdims=True)).astype("float32")
dense_lookups = pytest.mark.only("jax", "torch")


@keras.saving.register_keras_serializable("tests")
class Scaled(layers.Embedding):
    def call(self, ids):
        return super().call(ids) * 2


class Tied(layers.Embedding):
    def call(self, ids):
        return super().call(ids) + ops.mean(self.embeddings)


class Unseen(layers.Embedding):
    def call(self, ids):
        return ops.matmul(ops.one_hot(ids, self.input_dim), self.embeddings)


def make_model(cls=Scaled, model_class=keras.Model, **arguments):
    """Its table is nested, masks, and is looked up twice."""
    table = cls(20, 4, keras.initializers.RandomNormal(seed=1), mask_zero=True, name="table", **arguments)
    encoder = keras.Sequential([keras.Input((None,), dtype="int32"), table, layers.GlobalAveragePooling1D()])
    ids = keras.Input((3,), dtype="int32")
    head = layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 1, seed=2))
    return model_class(ids, head(encoder(ids) - encoder(ids[:, :1]) * 0.5))


def fitted(optimizer, model=None, **arguments):
    model = model or make_model()
    model.compile(optimizer, "mse", **arguments)
    model.fit(IDS, TARGETS, batch_size=4, shuffle=False, verbose=0)
    return model


def by_hand(steps=None):
    """Lazy momentum, as dense momentum after which the rows that were not looked up are put back."""
    model, stock = make_model(), keras.optimizers.SGD(0.1, 0.9)
    model.compile(stock, "mse", run_eagerly=True)
    stock.build(model.trainable_variables)
    for batch in np.split(np.arange(12), 3) if steps is None else [np.arange(12)]:
        others, parts = ~np.isin(np.arange(20), IDS[batch])[:, None], [model.weights[0], stock.momentums[0]]
        before = snapshot(parts)
        model.train_on_batch(IDS[batch], TARGETS[batch])
        for part, old in zip(parts, before, strict=True):
            part.assign(np.where(others, old, part.numpy()))
    assert np.isfinite(model.weights[0].numpy()).all()
    return snapshot(model.weights)


def summary_of(model):
    return helpers.summary_of(model.optimizer)


@pytest.fixture(scope="module")
def lazy_result():
    return by_hand()


@pytest.mark.parametrize(
    "arguments", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}][: 3 - (BACKEND == "torch")], ids=str
)
@pytest.mark.sampled(2)
def test_lazy_moves_only_the_rows_that_are_looked_up(arguments, lazy_result, lowering, table_size):
    with no_warning("dense"):
        model = fitted(ox.SGD(0.1, 0.9, lazy=True), **arguments)
    assert_close(model.weights, lazy_result)
    assert model.optimizer.lowering == lowering
    assert "table/embeddings (lazy)" in summary_of(model)


@dense_lookups
def test_under_loss_scaling_and_accumulation(scaling, lazy_result):
    with no_warning("(dense|mask)"):
        assert_close(fitted(scaling(ox.SGD(0.1, 0.9, lazy=True))).weights, lazy_result)
        model = fitted(scaling(ox.SGD(0.1, 0.9, lazy=True, gradient_accumulation_steps=3)))
    assert_close(model.weights, by_hand(steps=3))


@dense_lookups
def test_mixed_float16_skips_an_overflow_as_keras_does():
    with policy("mixed_float16"):
        ours, theirs = (
            fitted(keras.optimizers.LossScaleOptimizer(library.SGD(0.1), 2.0**17)) for library in (ox, keras.optimizers)
        )
    assert float(ours.optimizer.dynamic_scale) == float(theirs.optimizer.dynamic_scale) < 2.0**17
    assert_close(ours.weights, snapshot(theirs.weights), 1e-3)
    assert "Sparse gradient" in summary_of(ours)


@dense_lookups
def test_without_lazy_it_is_stock_keras_and_the_model_is_as_it_was(tmp_path):
    def saved(model):
        model.compile(keras.optimizers.Adam(), "mse")
        model.save(tmp_path / "model.keras")
        return len(zipfile.ZipFile(tmp_path / "model.keras").read("model.weights.h5"))

    ours, theirs = (fitted(library.AdamW(0.05, 0.1, global_clipnorm=0.5)) for library in (ox, keras.optimizers))
    assert "table/embeddings\n" in summary_of(ours)
    assert [vars(layer).keys() for layer in ours._flatten_layers()] == [
        vars(layer).keys() for layer in theirs._flatten_layers()
    ]
    for model in (ours, theirs):
        fitted(keras.optimizers.Adam(0.05), model)
    assert_close(ours.weights, snapshot(theirs.weights), 1e-4)
    assert saved(ours) == saved(theirs)


@dense_lookups
def test_a_negative_index_counts_from_the_end():
    models = [make_model(layers.Embedding) for _ in range(2)]
    for model, library in zip(models, (ox, keras.optimizers), strict=True):
        model.compile(library.SGD(0.1), "mse")
        model.train_on_batch(-IDS, TARGETS)
    assert_close(models[0].weights, snapshot(models[1].weights))


@pytest.mark.exhaustive("tensorflow")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"cls": Tied}, "dense use"),
        ({"embeddings_regularizer": "l2"}, "regularizer"),
        ({"cls": Unseen}, "dense use" if BACKEND == "tensorflow" else "no lookup"),
    ],
)
def test_where_lazy_cannot_take_effect_one_warning_says_why(arguments, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fitted(ox.SGD(0.1, 0.9, lazy=True), make_model(**arguments))
    (message,) = [str(warning.message) for warning in caught if "lazy" in str(warning.message)]
    assert "table/embeddings'" in message
    assert cause in message
    assert "Sparse gradient" not in summary_of(model)
    assert_close(model.weights, snapshot(fitted(keras.optimizers.SGD(0.1, 0.9), make_model(**arguments)).weights))


@pytest.mark.only("jax")
def test_a_lookup_under_remat_is_dense_and_right():
    import jax

    class Recomputed(layers.Embedding):
        def call(self, ids):
            return super().call(ids) + jax.checkpoint(lambda: layers.Embedding.call(self, ids // 2))()

    with pytest.warns(UserWarning, match="remat"):
        model = fitted(ox.SGD(0.1, lazy=True), make_model(Recomputed))
    assert_close(model.weights, snapshot(fitted(keras.optimizers.SGD(0.1), make_model(Recomputed)).weights))


def test_a_loop_of_ones_own(lazy_result):
    model, optimizer = make_model(), ox.SGD(0.1, 0.9, lazy=True)
    for x, y in zip(np.split(IDS, 3), np.split(TARGETS, 3), strict=True):
        with ox.sparse_gradients(model):
            optimizer.minimize(
                lambda x=x, y=y: ops.mean(ops.square(model(x) - ops.array(y))), model.trainable_variables
            )
    assert_close(model.weights, lazy_result)
    with pytest.raises(TypeError, match="`model`"), ox.sparse_gradients(optimizer):
        pass


@dense_lookups
@pytest.mark.skipif(not hasattr(ox, "MultiOptimizer"), reason="This Keras has none.")
@pytest.mark.parametrize("has_table", [False, True])
def test_in_a_multi_optimizer_only_ours_gets_rows(has_table, lazy_result):
    pair = [ox.SGD(0.1, 0.9, lazy=has_table), keras.optimizers.SGD(0.1, 0.9)][:: 1 if has_table else -1]
    model = fitted(ox.MultiOptimizer(ox.OptimizerMap(pair[1], {".*table.*": pair[0]})))
    assert_close(model.weights, lazy_result if has_table else snapshot(fitted(keras.optimizers.SGD(0.1, 0.9)).weights))
