"""What test_clusters.py runs in real processes: `cluster_tasks.py SCENARIO FOLDER`. Each task pickles what it saw."""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
import warnings
from pathlib import Path

import keras
import numpy as np
import recommender
import tensorflow as tf
from local_cluster import LocalCluster

import keras_optx as ox
from keras_optx.interface import Remote

FOLDER = Path(sys.argv[2])


def _index():
    return json.loads(os.environ["TF_CONFIG"])["task"]["index"]


def _report(name, value):
    (FOLDER / f"{name}-{_index()}.pickle").write_bytes(pickle.dumps(value))


@contextlib.contextmanager
def _reporting_error(name):
    try:
        yield
    except Exception as error:
        _report(name, f"{type(error).__name__}: {error}")


def _outcome(model):
    optimizer = model.optimizer
    return {"weights": recommender.weights(model), "state": optimizer.state_dict(), "lowering": optimizer.lowering}


# Several workers, with and without table servers.


def _one_number(strategy, make, calls):
    with strategy.scope():
        w, optimizer = keras.Variable([0.0]), make()
    step = tf.function(lambda g: strategy.run(lambda: optimizer.apply([g], [w])), autograph=False)
    for gradients in calls:
        step(tf.constant([gradients[_index()]], tf.float32))
    return w.numpy().item()


def _all_reduce(strategy):
    cases = {
        "global_clipnorm": (lambda: ox.SGD(1, global_clipnorm=1), [(3, 3)]),
        "accumulated": (lambda: ox.SGD(1, gradient_accumulation_steps=2), [(3, 3)] * 2),
        "skipped": (lambda: ox.SGD(1, guards=[ox.guards.SkipNonFinite()]), [(3, np.nan), (1, 2)]),
        "scaled": (
            lambda: ox.LossScaleOptimizer(ox.SGD(1, gradient_accumulation_steps=2), 4),
            [(3, np.nan), (2, 4), (4, 2)],
        ),
    }
    _report("numbers", {name: _one_number(strategy, *case) for name, case in cases.items()})
    with _reporting_error("stock-scaling"):
        _one_number(strategy, lambda: ox.LossScaleOptimizer(ox.MultiOptimizer(ox.OptimizerMap(ox.SGD()))), [(1, 1)])

    with _reporting_error("unmirrored"):
        outside = keras.Variable([0.0])
        with strategy.scope():
            variables, optimizer = [keras.Variable([0.0]), outside], ox.SGD()
            optimizer.build(variables)
        tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones(1)] * 2, variables)), autograph=False)()

    with strategy.scope():
        model = recommender.model()
        with _reporting_error("sharded"):
            ox.distribute.ShardedEmbedding(4, 2)
    data = recommender.IDS, recommender.TARGETS
    history = recommender.fit(model, validation_data=data).history
    predictions = model.predict(recommender.IDS, batch_size=recommender.BATCH, verbose=0)
    _report("all-reduce", {**_outcome(model), "history": history, "predictions": predictions})

    model.weights[1].value.values[0].assign_add(tf.fill(model.weights[1].shape, float(_index())))
    model.optimizer.broadcast_variables()
    _report("broadcast", recommender.weights(model))


def _remote_model(strategy):
    with strategy.scope():
        return recommender.model(ox.distribute.RemoteEmbedding, timeout=20)


def _hybrid(strategy):
    Remote.BLOCK_BYTES = 100  # So that this small table is saved in blocks.
    model = _remote_model(strategy)
    recommender.fit(model)
    _report("hybrid", _outcome(model))
    model.save(FOLDER / f"hybrid-{_index()}.keras")
    with strategy.scope():
        loaded = keras.models.load_model(FOLDER / f"hybrid-{_index()}.keras")
    _report("hybrid-loaded", _outcome(loaded))


def _workers():
    strategy = ox.distribute.MultiWorkerMirroredStrategy()
    _all_reduce(strategy)
    _hybrid(strategy)


def workers():
    with LocalCluster(worker=2, tables=2) as cluster:
        cluster.start("tables")
        cluster.run("worker", _workers)


def _train_with_backups(name, victim):
    """Unless `victim` is `None`, that process, or with 0 worker 1, is killed in the middle of the second epoch."""
    strategy = ox.distribute.MultiWorkerMirroredStrategy()
    model, steps = _remote_model(strategy), []

    def on_step(batch, logs):
        steps.append(batch)
        if victim is not None and _index() == 1 and len(steps) == 5:
            os.kill(victim or os.getpid(), signal.SIGKILL)

    callbacks = [ox.distribute.Backup(FOLDER / "backup"), keras.callbacks.LambdaCallback(on_train_batch_end=on_step)]
    with open(FOLDER / f"{name}-{_index()}.log", "w") as log:
        os.dup2(log.fileno(), 2)
    recommender.fit(model, 3, callbacks=callbacks)
    _report(name, {**_outcome(model), "steps": len(steps)})


def hybrid_crashes():
    """A worker dies in epoch 2, and a server in epoch 3. The run ends on a different number of servers."""
    codes = {}
    for name, servers in (("worker-killed", 2), ("server-killed", 2), ("resumed", 1)):
        with LocalCluster(worker=2, tables=servers) as cluster:
            cluster.start("tables")
            victim = {"worker-killed": 0, "server-killed": cluster.processes["tables", servers - 1].pid}.get(name)
            cluster.start("worker", _train_with_backups, name, victim)
            codes[name] = cluster.wait("worker", 150)
    (FOLDER / "codes-0.pickle").write_bytes(pickle.dumps(codes))


# Parameter servers.


def _coordinator():
    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    return strategy, tf.distribute.coordinator.ClusterCoordinator(strategy)


def _sharded_model(strategy):
    with strategy.scope():
        model = recommender.model(ox.distribute.ShardedEmbedding, recommender.optimizer())
        model.optimizer.build(model.trainable_variables)
        model.compute_loss(y=tf.zeros((1, 1)), y_pred=tf.zeros((1, 1)))
    return model, tf.function(lambda x, y: strategy.run(model.train_step, ((x, y),)), autograph=False)


def _epoch(coordinator, step, in_turn=True):
    for x, y in zip(*(np.split(part, 4) for part in (recommender.IDS, recommender.TARGETS)), strict=True):
        coordinator.schedule(step, (tf.constant(x), tf.constant(y)))
        if in_turn:
            coordinator.join()


def _chief(worker, server):
    strategy, coordinator = _coordinator()
    model, step = _sharded_model(strategy)
    _epoch(coordinator, step)
    ox.distribute.save_weights(model, FOLDER / "epoch-1.weights.h5")
    _epoch(coordinator, step)
    graph = step.get_concrete_function(tf.TensorSpec((8, 2), tf.int64), tf.TensorSpec((8, 1))).graph
    passes = [op.device for op in graph.get_operations() if op.type == "OptxPass"]
    _report("in-turn", {**_outcome(model), "passes": passes, "devices": [w.value.device for w in model.weights]})

    for _ in range(15):
        _epoch(coordinator, step, in_turn=False)
    coordinator.join()
    _report("at-once", _outcome(model))

    with _reporting_error("accumulation"):
        with strategy.scope():
            w, optimizer = keras.Variable([0.0]), ox.SGD(gradient_accumulation_steps=2)
        tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.ones(1)], [w]))).get_concrete_function()

    for epoch in range(10):
        _epoch(coordinator, step, in_turn=False)
        if epoch == 5:
            os.kill(worker, signal.SIGKILL)
    coordinator.join()
    _report("worker-killed", _outcome(model))

    os.kill(server, signal.SIGKILL)
    with _reporting_error("server-killed"):
        _epoch(coordinator, step)
    os._exit(0)  # TensorFlow's own farewell would wait for the dead.


def _bare_server():
    config = json.loads(os.environ["TF_CONFIG"])
    server = tf.distribute.Server(config["cluster"], config["task"]["type"], config["task"]["index"])
    threading.Event().wait()
    del server


def _chief_without_ops():
    strategy, coordinator = _coordinator()
    model, step = _sharded_model(strategy)
    model.load_weights(FOLDER / "epoch-1.weights.h5")
    ox.set_lowering("native")
    with _reporting_error("no-ops"):
        _epoch(coordinator, step)
    ox.set_lowering("auto")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _epoch(coordinator, step)
    _report("resumed", {**_outcome(model), "warnings": [str(warning.message) for warning in caught]})
    os._exit(0)


def parameter_servers():
    with LocalCluster(chief=1, ps=2, worker=2) as cluster:
        cluster.start("ps")
        cluster.start("worker")
        cluster.run("chief", _chief, cluster.processes["worker", 1].pid, cluster.processes["ps", 1].pid)
    with LocalCluster(chief=1, ps=2, worker=1) as cluster:
        cluster.start("ps", only=0)
        cluster.start("ps", _bare_server, only=1)
        cluster.start("worker")
        cluster.run("chief", _chief_without_ops)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
