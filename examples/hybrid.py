"""Two workers that all-reduce the dense layers, and two servers that hold and update the table."""

import tempfile

import pixel_model
from local_cluster import LocalCluster

import keras_optx as ox


def train(shared_folder):
    strategy = ox.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = pixel_model.compiled(ox.distribute.RemoteEmbedding(pixel_model.ROWS, pixel_model.WIDTH))
    training, (ids, labels) = pixel_model.data()
    backup = ox.distribute.Backup(shared_folder)  # Started again after a crash, `fit` resumes from here.
    model.fit(*training, batch_size=pixel_model.BATCH, epochs=4, shuffle=False, verbose=0, callbacks=[backup])
    pixel_model.report(model.predict(ids, pixel_model.BATCH, verbose=0), labels)


if __name__ == "__main__":
    with LocalCluster(worker=2, tables=2) as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.start("tables")
        cluster.run("worker", train, folder)
