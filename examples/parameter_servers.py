"""Two servers that hold and update the model, and two workers that take steps on it, each in its own time."""

import numpy as np
import pixel_model
import tensorflow as tf
from local_cluster import LocalCluster

import keras_optx as ox


def coordinate():
    strategy = tf.distribute.ParameterServerStrategy(tf.distribute.cluster_resolver.TFConfigClusterResolver())
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    with strategy.scope():
        model = pixel_model.compiled(ox.distribute.ShardedEmbedding(pixel_model.ROWS, pixel_model.WIDTH))
        model.optimizer.build(model.trainable_variables)
    training, (ids, labels) = pixel_model.data()

    def batches():
        return tf.data.Dataset.from_tensor_slices(training).shuffle(2048).repeat().batch(pixel_model.BATCH)

    @tf.function
    def step(iterator):
        strategy.run(model.train_step, (next(iterator),))

    iterators = iter(coordinator.create_per_worker_dataset(batches))
    for _ in range(44):
        coordinator.schedule(step, (iterators,))
    coordinator.join()
    pixel_model.report(np.asarray(model(ids)), labels)


if __name__ == "__main__":
    with LocalCluster(chief=1, ps=2, worker=2) as cluster:
        cluster.start("ps")
        cluster.start("worker")
        cluster.run("chief", coordinate)
