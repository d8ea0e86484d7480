"""Two replicas under `MirroredStrategy`."""

import keras
import numpy as np
import pytest
import table
from helpers import apply, assert_close, assert_same_bits, fit, small_model, snapshot, variable

import keras_optx as ox

pytestmark = pytest.mark.only("tensorflow")


@pytest.fixture(scope="module")  # A second one would reuse the keys of the first one's collectives.
def strategy():
    import tensorflow as tf

    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def _step(strategy, optimizer, each, variables, in_graph=True):
    """`each` has a list of gradients for each replica."""
    import tensorflow as tf

    def on_replica():
        apply(optimizer, each[tf.distribute.get_replica_context()._replica_id], variables)

    (tf.function(lambda: strategy.run(on_replica), autograph=False) if in_graph else lambda: strategy.run(on_replica))()


def _assert_replicas_agree(variables):
    assert_same_bits(*([v.value.values[i].numpy() for v in variables] for i in (0, 1)))


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(
    ("make", "calls", "expected"),
    [
        (lambda: ox.SGD(1, global_clipnorm=1), [(3, 3)], -1),
        (lambda: ox.SGD(1, gradient_accumulation_steps=2), [(3, 3)] * 2, -6),
        (lambda: ox.SGD(1, guards=[ox.guards.SkipNonFinite()]), [(3, np.nan), (1, 2)], -3),
        (lambda: ox.LossScaleOptimizer(ox.SGD(1), 4), [(3, np.nan), (2, 4)], -3),
    ],
    ids=["m1", "m2", "m3", "loss-scaling"],
)
def test_replicas_sum_first_and_decide_alike(make, calls, expected, in_graph, strategy, lowering):
    with strategy.scope():
        w, optimizer = variable([0]), make()
    for first, second in calls:
        _step(strategy, optimizer, [[[first]], [[second]]], [w], in_graph)
    assert_close([w], [[expected]])
    _assert_replicas_agree([w, *optimizer.variables])
    assert optimizer.lowering == lowering


def test_groups_guards_and_sparse_gradients_match_one_device(strategy, lowering):
    case = table.Case("LazyAdam", table.RATE, (([0], {"beta_1": 0.5}),), (("ClipNorm", {"limit": 2.0}),))
    (weights, firsts), (_, seconds) = (table.stream([(3,), (9, 2)], [1], steps=3, seed=seed) for seed in (0, 1))
    with strategy.scope():
        variables = [variable(w) for w in weights]
        optimizer, reference = case.optimizer(variables), case.reference(weights)
    for first, second in zip(firsts, seconds, strict=True):
        _step(strategy, optimizer, [first, second], variables)
        rows = table.Sparse(*map(np.concatenate, zip(first[1], second[1], strict=True)))
        reference.apply([first[0] + second[0], rows])
    assert_close(variables, reference.weights)
    _assert_replicas_agree(variables + optimizer.variables)


def test_fit_matches_one_device_and_resumes(strategy, tmp_path):
    def compiled():
        model = small_model()
        model.weights[0].constraint = keras.constraints.MaxNorm(0.8)
        model.layers[1].trainable = False
        optimizer = ox.AdamW(0.05, global_clipnorm=0.5, use_ema=True, gradient_accumulation_steps=2)
        model.compile(optimizer, "mse")
        return model

    def train(model):
        slow_down = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        unfreeze = ox.callbacks.Unfreeze(model.layers[1], 1, lr_multiplier=0.5)
        fit(model, 3, callbacks=[ox.callbacks.LogStats(), slow_down, unfreeze])

    with strategy.scope():
        mirrored = compiled()
    plain = compiled()
    train(mirrored), train(plain)
    assert mirrored.optimizer.lowering == "native-cpu"
    assert_close(mirrored.weights, snapshot(plain.weights))
    mirrored.save(tmp_path / "model.keras")
    with strategy.scope():
        loaded = keras.models.load_model(tmp_path / "model.keras")
    _assert_replicas_agree(loaded.optimizer.variables)
    assert_same_bits(snapshot(loaded.optimizer.variables), snapshot(mirrored.optimizer.variables))


def test_keras_loss_scaling_is_warned_of(strategy):
    with strategy.scope():
        model = small_model()
        model.compile(keras.optimizers.LossScaleOptimizer(ox.SGD(), 8.0), "mse")
    with pytest.warns(UserWarning, match="one replica alone"):
        fit(model)
    _assert_replicas_agree(model.weights)


def test_what_would_be_wrong_is_refused(strategy):
    import tensorflow as tf

    outside = ox.SGD()
    with strategy.scope():
        w, inside = variable([0]), ox.SGD()
        with pytest.raises(ValueError, match="strategy.run"):
            apply(inside, [[1]], [w])
    with pytest.raises(ValueError, match="same `strategy.scope"):
        _step(strategy, outside, [[[1]]] * 2, [w], in_graph=False)
    with pytest.raises(ValueError, match="strategy.run"):
        apply(inside, [[1]], [w])
    central = tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"])
    with central.scope(), pytest.raises(NotImplementedError, match="CentralStorageStrategy"):
        apply(ox.SGD(), [[1]], [variable([0])])
