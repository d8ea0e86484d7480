"""Prints the bytes and time of a training step in each distributed mode, for a table and for one ten times as long.

Every task is a process on this machine. Bytes are those that cross loopback, in both directions and with their
headers, so they mean something only where the run can have a network of its own.
"""

import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))
os.environ.update(KERAS_BACKEND="tensorflow", TF_CPP_MIN_LOG_LEVEL="3", KERAS_OPTX_LOWERING="native")

import keras
import tensorflow as tf
from local_cluster import LocalCluster, isolate
from workloads import TABLE_WIDTH, skewed_ids

import keras_optx as ox

ROWS, IDS_PER_EXAMPLE, STEPS, ROUNDS = 100_000, 16, 8, 5


def _loopback_bytes():
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith("lo:"))
    return int(line.split(":")[1].split()[0])


def _train_step(strategy, embedding, rows, optimizer):
    with strategy.scope():
        body = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(128, "relu"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((IDS_PER_EXAMPLE,), dtype="int64"), embedding(rows, TABLE_WIDTH), *body])
        optimizer = optimizer()
        optimizer.build(model.trainable_variables)

    def on_replica(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(ids) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return tf.function(lambda ids: strategy.run(on_replica, (ids,)), autograph=False)


def _batches():
    """The same ids for both tables, so that only the table's length differs."""
    return [skewed_ids(seed, ROWS).reshape(-1, IDS_PER_EXAMPLE) for seed in range(STEPS)]


def _measure(run_batches):
    run_batches()
    times, start_bytes = [], _loopback_bytes()
    for _ in range(ROUNDS):
        start = time.perf_counter()
        run_batches()
        times.append((time.perf_counter() - start) / STEPS)
    return (_loopback_bytes() - start_bytes) / (ROUNDS * STEPS), statistics.median(times)


def _in_step(results, embedding, optimizer):
    strategy = ox.distribute.MultiWorkerMirroredStrategy()
    index = strategy.cluster_resolver.task_id
    batches = [tf.constant(ids[index::2]) for ids in _batches()]
    for rows in (ROWS, 10 * ROWS):
        step = _train_step(strategy, embedding, rows, optimizer)
        figures = _measure(lambda step=step: [step(ids) for ids in batches])
        if index == 0:
            results.put(figures)


def _coordinated(results, embedding, optimizer):
    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    batches = list(map(tf.constant, _batches()))
    for rows in (ROWS, 10 * ROWS):
        step = _train_step(strategy, embedding, rows, optimizer)

        def run_batches(step=step):
            for ids in batches:
                coordinator.schedule(step, (ids,))
            coordinator.join()

        results.put(_measure(run_batches))


MODES = {
    "AllReduce": (_in_step, {}, keras.layers.Embedding, ox.LazyAdam),
    "AllReduce, stock Keras": (_in_step, {}, keras.layers.Embedding, keras.optimizers.Adam),
    "Hybrid": (_in_step, {"tables": 2}, ox.distribute.RemoteEmbedding, ox.LazyAdam),
    "Parameter servers": (_coordinated, {"ps": 2, "chief": 1}, ox.distribute.ShardedEmbedding, ox.LazyAdam),
}


def main():
    isolate()
    print("| Mode | MB a step | With 10x the rows | ms a step | With 10x the rows |\n|---|--:|--:|--:|--:|")
    for name, (function, others, *arguments) in MODES.items():
        results = multiprocessing.get_context("fork").SimpleQueue()
        with LocalCluster(worker=2, **others) as cluster:
            leader = "chief" if "chief" in others else "worker"
            for kind in cluster.addresses.keys() - {leader}:
                cluster.start(kind)
            cluster.run(leader, function, results, *arguments)
        sizes, times = zip(results.get(), results.get(), strict=True)
        cells = [*(f"{size / 1e6:.2f}" for size in sizes), *(f"{1e3 * seconds:.1f}" for seconds in times)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
