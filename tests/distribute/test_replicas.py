"""Two replicas in one process."""

import helpers
import keras
import numpy as np
import pytest
import recommender
import table
from helpers import apply, assert_close, assert_same_bits, fit, small_model, snapshot, variable

import keras_optx as ox

pytestmark = pytest.mark.only("tensorflow")


@pytest.fixture(scope="module")
def central():
    import tensorflow as tf

    return tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"], "CPU:0")


@pytest.fixture(scope="module")
def on_one_device():
    model = recommender.model()
    recommender.fit(model)
    assert model.optimizer.stats()["clipped_steps"] > 0
    return model


def _step(strategy, optimizer, each, variables, in_graph=True):
    """`each` has a list of gradients for each replica."""
    import tensorflow as tf

    def on_replica():
        apply(optimizer, each[tf.distribute.get_replica_context()._replica_id], variables)

    (tf.function(lambda: strategy.run(on_replica), autograph=False) if in_graph else lambda: strategy.run(on_replica))()


def _assert_replicas_agree(variables):
    mirrored = [v.value for v in variables if hasattr(v.value, "values")]
    assert_same_bits(*([v.values[i].numpy() for v in mirrored] for i in (0, 1)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("which", "in_graph", "lowering"),
    [
        ("strategy", False, "native"),
        ("strategy", True, "native"),
        ("strategy", True, "portable"),
        ("central", True, "native"),
    ],
    indirect=["lowering"],
)
@pytest.mark.parametrize(
    ("make", "calls", "expected"),
    [
        (lambda: ox.SGD(1, global_clipnorm=1), [(3, 3)], -1),
        (lambda: ox.SGD(1, gradient_accumulation_steps=2), [(3, 3)] * 2, -6),
        (lambda: ox.SGD(1, guards=[ox.guards.SkipNonFinite()]), [(3, np.nan), (1, 2)], -3),
        (lambda: ox.LossScaleOptimizer(ox.SGD(1), 4), [(3, np.nan), (2, 4)], -3),
    ],
    ids=["clipped", "accumulated", "skipped", "loss-scaling"],
)
def test_replicas_sum_first_and_decide_alike(make, calls, expected, which, in_graph, lowering, request):
    strategy = request.getfixturevalue(which)
    with strategy.scope():
        w, optimizer = variable([0]), make()
    for first, second in calls:
        _step(strategy, optimizer, [[[first]], [[second]]], [w], in_graph)
    assert_close([w], [[expected]])
    _assert_replicas_agree([w, *optimizer.variables])
    assert optimizer.lowering == lowering


@pytest.mark.exhaustive
def test_groups_guards_and_sparse_gradients_match_one_device(strategy, lowering, table_size):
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


@pytest.mark.exhaustive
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


@pytest.mark.parametrize(
    ("which", "layer", "arguments"),
    [
        ("strategy", None, {}),
        ("strategy", "ShardedEmbedding", {"shards": 2}),
        ("strategy", "RemoteEmbedding", {}),
        ("central", None, {}),
    ],
    ids=["all-reduce", "hybrid", "hybrid-with-servers", "central-storage"],
)
def test_fit_with_every_feature_matches_one_device(which, layer, arguments, on_one_device, native, request):
    if layer == "RemoteEmbedding":
        arguments = {"servers": request.getfixturevalue("servers")}
    with request.getfixturevalue(which).scope():
        model = recommender.model(getattr(ox.distribute, layer) if layer else keras.layers.Embedding, **arguments)
    recommender.fit(model)
    for actual, expected in zip(recommender.weights(model), on_one_device.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert model.optimizer.stats() == pytest.approx(on_one_device.optimizer.stats(), rel=1e-4)
    _assert_replicas_agree(model.weights + model.optimizer.variables)
    if layer == "ShardedEmbedding":
        of_table = [v for v in model.weights + model.optimizer.variables if "embeddings" in v.path]
        assert len(of_table) == 2 * 6
        assert not any(hasattr(v.value, "values") for v in of_table)
        assert hasattr(model.weights[-1].value, "values")


@pytest.mark.parametrize("sparse", [[], [1]], ids=["dense", "sparse"])
def test_accumulation_communicates_once_for_each_update(sparse, strategy, native, monkeypatch):
    import tensorflow as tf

    sent, reduce = [], strategy.extended.batch_reduce_to

    def counting(operation, pairs):
        first = [strategy.experimental_local_results(value)[0] for value, _ in pairs]
        sizes = [tf.size(getattr(value, "values", value)) for value in first]
        tf.numpy_function(lambda *sizes: sent.append(sum(sizes)), sizes, [])
        return reduce(operation, pairs)

    monkeypatch.setattr(strategy.extended, "batch_reduce_to", counting)
    case = table.Case("Adam", {**table.RATE, "gradient_accumulation_steps": 3})
    (weights, (first,)), (_, (second,)) = (table.stream([(3,), (900, 2)], sparse, 1, seed) for seed in (0, 1))
    with strategy.scope():
        variables = [variable(w) for w in weights]
        optimizer, reference = case.optimizer(variables), case.reference(weights)
    step = tf.function(lambda: _step(strategy, optimizer, [first, second], variables, False), autograph=False)
    for _ in range(6):
        step()
        reference.apply([first[0] + second[0], sum(g.dense((900, 2)) if sparse else g for g in (first[1], second[1]))])
    assert sorted(sent) == ([3, 3, *[2 * len(set(first[1].indices))] * 2] if sparse else [3 + 1800] * 2)
    assert_close(variables, reference.weights)


def test_manual_accumulation_is_saved_as_the_sum_of_the_replicas(strategy, native, tmp_path):
    import tensorflow as tf

    def new():
        with strategy.scope():
            w, optimizer = variable([0]), ox.SGD(1, manual_accumulation=True)
            optimizer.build([w])
        return w, optimizer

    def own_gradient():
        return [tf.fill([1], 1.0 + tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32))]

    w, optimizer = new()
    strategy.run(lambda: optimizer.accumulate(own_gradient(), [w]))
    state, path = optimizer.state_dict(), tf.train.Checkpoint(optimizer).save(tmp_path / "saved")
    assert state["variables"][0]["slots"]["gradient_accumulator"] == [3]
    for restore in (lambda fresh: fresh.load_state_dict(state), lambda fresh: tf.train.Checkpoint(fresh).restore(path)):
        w, optimizer = new()
        restore(optimizer)
        strategy.run(lambda w=w, optimizer=optimizer: (optimizer.accumulate(own_gradient(), [w]), optimizer.step()))
        assert_close([w], [[-6]])
        _assert_replicas_agree([w, *optimizer.variables])


def test_broadcasts_bring_replicas_to_the_first(strategy, native):
    def copies():
        return [copy.numpy().item() for copy in w.value.values]

    with strategy.scope():
        w, optimizer = variable([0]), ox.SGD(1, 0.5, gradient_scale=1 / 2, broadcast_every=2)
    w.value.values[1].assign([np.nan])
    optimizer.broadcast_variables([w])
    assert copies() == [0, 0]
    w.value.values[1].assign([10])
    _step(strategy, optimizer, [[[1]], [[3]]], [w])
    assert copies() == [-2, 8]
    optimizer.variables[2].value.values[1].assign([7])  # The momentum.
    _step(strategy, optimizer, [[[1]], [[3]]], [w])
    assert copies() == [-5, -5]
    _assert_replicas_agree(optimizer.variables)


def test_replicas_that_cannot_meet_each_take_the_same_step(strategy, native, monkeypatch):
    """So it is under XLA on GPUs."""
    with strategy.scope():
        w, optimizer = variable([0]), ox.SGD(1, global_clipnorm=1, broadcast_every=2)
        optimizer.build([w])
    w.value.values[1].assign([10])
    monkeypatch.setattr(strategy.extended, "_use_merge_call", lambda: False)
    for _ in range(2):
        _step(strategy, optimizer, [[[3]], [[3]]], [w])
    assert_close([w], [[-2]])
    _assert_replicas_agree([w])


def test_variables_on_two_devices_without_a_strategy(lowering):
    import tensorflow as tf

    case = table.Case("Adam", {**table.RATE, "global_clipnorm": 1.0}, (([1], {"beta_1": 0.5}),))
    weights, gradients = table.stream([(3,), (9, 2), (4,), (2,)], [1], steps=2)
    variables = []
    for w, device in zip(weights, (0, 1, 1, 0), strict=True):
        with tf.device(f"CPU:{device}"):
            variables.append(variable(w))
    optimizer, reference = case.optimizer(variables), case.reference(weights)
    for step in gradients:
        apply(optimizer, step, variables)
        reference.apply(step)
    assert optimizer.lowering == lowering
    assert_close(variables, reference.weights)


def test_stochastic_rounding_and_whole_tensor_rules_agree_across_replicas(strategy, native):
    (weights, firsts), (_, seconds) = (table.stream([(300,), (9, 2)], [1], steps=2, seed=seed) for seed in (0, 1))
    with strategy.scope():
        variables = [variable(w, "bfloat16") for w in weights]
        optimizer = ox.Lookahead(ox.Muon(0.01, slot_dtype="bfloat16"), 2)
    for pair in zip(firsts, seconds, strict=True):
        _step(strategy, optimizer, pair, variables)
    _assert_replicas_agree(variables + optimizer.variables)
    assert all(np.abs(v.numpy() - w).mean() > 0.001 for v, w in zip(variables, weights, strict=True))


def test_one_device_strategy(native):
    import tensorflow as tf

    strategy = tf.distribute.OneDeviceStrategy("CPU:1")
    with strategy.scope():
        w, optimizer = variable([0]), ox.SGD(1, gradient_accumulation_steps=2)
    for _ in range(2):
        _step(strategy, optimizer, [[[3]]], [w])
    assert_close([w], [[-3]])


def test_shards_start_apart_and_look_up_as_one_table():
    layer = ox.distribute.ShardedEmbedding(7, 2, keras.initializers.RandomNormal(seed=1), True, shards=2)
    even, odd = layer.get_weights()
    assert not np.isin(odd, even).any()
    ids = np.array([[6, 1], [0, 1]])
    copy = ox.distribute.ShardedEmbedding.from_config(layer.get_config())
    np.testing.assert_array_equal(copy(ids), [[even[3], odd[0]], [even[0], odd[0]]])
    np.testing.assert_array_equal(copy.compute_mask(ids), ids != 0)
    with pytest.raises(Exception, match="is not in"):
        layer(np.array([7]))


@pytest.mark.skipif(not hasattr(ox, "MultiOptimizer"), reason="This Keras has none.")
def test_loss_scaling_around_several_optimizers_sees_overflow_on_any_replica(strategy):
    with strategy.scope():
        w = keras.Variable([0.0])
        optimizer = ox.LossScaleOptimizer(ox.MultiOptimizer(ox.OptimizerMap(ox.SGD(1))), 4)
        optimizer.build([w])
    for each in ([[[4]], [[np.nan]]], [[[2]], [[4]]]):
        _step(strategy, optimizer, each, [w])
    assert_close([w, optimizer.dynamic_scale], [[-3], 2])
    _assert_replicas_agree([w])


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
    with tf.compat.v1.distribute.OneDeviceStrategy("CPU:0").scope(), pytest.raises(NotImplementedError, match="V1"):
        apply(ox.SGD(), [[1]], [variable([0])])


def test_saving_removes_what_a_killed_process_left(tmp_path):
    for folder, name in (("unfinished-a1b2c3d4", "own.weights.h5"), ("unfinished-business", "notes.txt")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).touch()
    (tmp_path / "checkpoint-000005.partial").touch()
    model = small_model()
    model.compile(ox.SGD(), "mse")
    fit(model, 2, callbacks=[ox.distribute.Backup(tmp_path)])
    ox.distribute.save_weights(model, tmp_path / "own.weights.h5")
    left = sorted(path.name for path in tmp_path.iterdir() if path.suffix != ".lock")
    assert left == ["checkpoint-000002.zip", "own.weights.h5", "unfinished-business"]


def test_a_backup_resumes_from_a_weights_file_of_an_epoch_and_then_with_more_replicas(strategy, tmp_path):
    def compiled(seed):
        (model := small_model(seed)).compile(ox.Adam(0.05), "mse")
        return model

    fit(straight := compiled(0), 1)
    straight.save_weights(tmp_path / "epoch-1.weights.h5")
    fit(straight, 2)
    assert fit(compiled(5), 2, callbacks=[ox.distribute.Backup(tmp_path)]).epoch == [1]
    with strategy.scope():
        resumed = compiled(9)
    assert fit(resumed, 3, callbacks=[ox.distribute.Backup(tmp_path)]).epoch == [2]
    assert_close(resumed.weights, helpers.snapshot(straight.weights))


def test_a_backup_of_another_optimizer_is_refused_and_stays(tmp_path):
    (model := small_model()).compile(ox.Adam(), "mse")
    fit(model, 1, callbacks=[ox.distribute.Backup(tmp_path)])
    model.compile(ox.SGD(), "mse")
    with pytest.raises(ValueError, match=r"checkpoint-000001.zip' is of another run.*Adam"):
        fit(model, 2, callbacks=[ox.distribute.Backup(tmp_path)])
    assert [path.name for path in tmp_path.glob("*.zip")] == ["checkpoint-000001.zip"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("shard_state", [False, True])
def test_soap(shard_state, strategy):
    def trained():
        model = helpers.small_model()
        model.compile(ox.SOAP(0.01, epsilon=1e-3, precondition_frequency=2, shard_state=shard_state), "mse")
        helpers.fit(model)
        return model

    with strategy.scope():
        mirrored = trained()
    helpers.assert_close(mirrored.weights, helpers.snapshot(trained().weights), 2e-4)
