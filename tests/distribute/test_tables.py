"""Tables on two table servers, which run in this process."""

import json
import socket

import keras
import numpy as np
import pytest
import recommender
import table
from helpers import apply, assert_close, assert_same_bits, snapshot

import keras_optx as ox

pytestmark = pytest.mark.only("tensorflow")


def _table(values, servers):
    layer = ox.distribute.RemoteEmbedding(*values.shape, servers=servers)
    layer.set_weights([values])
    return layer.embeddings


def test_a_table_that_is_created_frozen_can_be_unfrozen(servers):
    layer = ox.distribute.RemoteEmbedding(3, 2, servers=servers, trainable=False)
    assert (len(layer.weights), layer.embeddings.trainable, layer.trainable_weights) == (1, False, [])
    layer.trainable = True
    assert [weight is layer.embeddings for weight in layer.trainable_weights] == [True]


@pytest.mark.parametrize(
    "case",
    [
        table.Case("Adagrad", {**table.RATE, "rowwise": True, "clipnorm": 0.5}),
        table.Case("AdamW", {"learning_rate": table.FALLING}, guards=(("SkipOnNorm", {"limit": 4.0}),)),
        table.Case("Lookahead", {**table.RATE, "sync_period": 2, "lazy": True}),
        table.Case("NovoGrad", table.RATE),
    ],
    ids=str,
)
def test_the_servers_apply_the_rule_as_to_one_table(case, servers, monkeypatch):
    monkeypatch.setenv("KERAS_OPTX_LOWERING", "portable" if case.name == "Adagrad" else "native")
    weights, gradients = table.stream([(11, 3), (1, 2)], [0, 1], steps=4)
    tables = [_table(w, servers) for w in weights]
    optimizer, reference = case.optimizer(tables), case.reference(weights)
    for step in gradients:
        apply(optimizer, step, tables)
        reference.apply(step)
    assert optimizer.lowering == "remote"
    assert_close(tables, reference.weights)


def test_a_batch_larger_than_one_request(servers, native):
    weights, _ = table.stream([(4000, 600)], steps=0)
    remote, optimizer = _table(weights[0], servers), ox.SGD(1)
    for rows in (np.arange(4000), np.array([5])):
        apply(optimizer, [table.Sparse(rows, np.ones((len(rows), 600)))], [remote])
        weights[0][rows] -= 1
    assert_close([remote], weights)


def test_servers_go_on_past_the_point_at_which_an_eager_loop_becomes_a_graph(servers, native):
    case = table.Case("LazyAdam", {**table.RATE, "clipnorm": 1.0})
    weights, gradients = table.stream([(11, 3)], [0], steps=25)
    remote = _table(weights[0], servers)
    optimizer, reference = case.optimizer([remote]), case.reference(weights)
    for step in gradients:
        apply(optimizer, step, [remote])
        reference.apply(step)
    assert_close([remote], reference.weights)


def test_a_tf_checkpoint_holds_the_table_and_its_slots(servers, native, tmp_path):
    import tensorflow as tf

    model, fresh = (recommender.model(ox.distribute.RemoteEmbedding, servers=servers) for _ in range(2))
    recommender.fit(model, 1)
    fresh.optimizer.build(fresh.trainable_variables)
    tf.train.Checkpoint(fresh).restore(tf.train.Checkpoint(model).save(tmp_path / "saved"))
    assert_same_bits(*(snapshot(m.weights + m.optimizer.variables) for m in (fresh, model)))


def test_bad_use_of_a_remote_table_is_refused(servers, native):
    remote = _table(np.zeros((4, 2)), servers)
    with pytest.raises(Exception, match="has no row 4"):
        apply(ox.SGD(), [table.Sparse(np.array([0, 4]), np.ones((2, 2)))], [remote])
    with pytest.raises(NotImplementedError, match="must be sparse"):
        apply(ox.SGD(), [np.ones((4, 2))], [remote])
    with pytest.raises(NotImplementedError, match="use_ema=False"):
        ox.SGD(use_ema=True).build([remote])
    with pytest.raises(ValueError, match=r"shape \(4, 2\)"):
        remote.assign(np.ones((4, 3)))
    assert not remote.numpy().any()
    for bad in (None, [], ["nowhere"], ["host:0"], servers * 2):
        with pytest.raises(ValueError, match="server"):
            ox.distribute.RemoteEmbedding(4, 2, servers=bad)
    model = recommender.model(ox.distribute.RemoteEmbedding, keras.optimizers.SGD(), servers=servers)
    with pytest.raises(Exception, match="shape|rank"):
        recommender.fit(model)


def test_a_server_outlives_bad_requests_and_says_when_a_table_is_gone(servers, monkeypatch):
    from keras_optx.distribute.tables import client as connections

    remote = _table(np.ones((4, 2)), servers)
    with pytest.raises(ox.distribute.TableServerError, match="Table server 0, .*Malformed program"):
        remote.servers.run(program="{}", columns=[remote.column], visit="dense", mark_column=0, scalars=[])
    assert remote.numpy().all()
    monkeypatch.setattr(connections, "_THIS_RUN", 1)
    _table(np.ones((4, 2)), servers)
    with pytest.raises(ox.distribute.TableServerError, match="another run"):
        remote.numpy()


def test_a_silent_server_is_named_within_the_time_limit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ox.distribute.TableServerError, match=f"{address}, did not answer"):
            ox.distribute.RemoteEmbedding(4, 2, servers=[address], timeout=0.3)


def test_serve_binds_loopback_and_refuses_what_it_cannot_honour(servers, monkeypatch):
    from keras_optx.distribute import cluster

    def serve(kind, address, host=None):
        config = {"cluster": {"ps": [address]}, "tables": [address], "task": {"type": kind, "index": 0}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        cluster.serve(host)

    # The port is taken on loopback, so the error shows where it would have listened.
    with pytest.raises(OSError, match="127.0.0.1"):
        serve("tables", servers[0].replace("127.0.0.1", "some-machine"))
    with pytest.raises(ValueError, match="every interface"):
        serve("ps", servers[0], "127.0.0.1")
    with pytest.raises(ValueError, match="TF_CONFIG"):
        serve("chief", servers[0])


@pytest.mark.parametrize("kind", ["ShardedEmbedding", "RemoteEmbedding"])
def test_fit_leaves_xla_off_on_a_host_with_a_gpu(kind, servers, monkeypatch):
    import tensorflow as tf

    table = getattr(ox.distribute, kind)(8, 2, **{"shards": 2} if kind == "ShardedEmbedding" else {"servers": servers})
    model = keras.Sequential([keras.Input((), dtype="int32"), table, keras.layers.Dense(1)])
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "list_physical_devices", lambda *_: [tf.config.PhysicalDevice("GPU:0", "GPU")])
        model.compile(ox.Adam(0.1), "mse")
    losses = model.fit(np.arange(8), np.ones(8), epochs=2, verbose=0).history["loss"]
    assert not model.jit_compile
    assert losses[1] < losses[0]
