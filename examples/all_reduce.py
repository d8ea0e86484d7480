"""Two workers that each hold the whole model, and add up their gradients on every step."""

import keras
import pixel_model
from local_cluster import LocalCluster

import keras_optx as ox


def train():
    strategy = ox.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model = pixel_model.compiled(keras.layers.Embedding(pixel_model.ROWS, pixel_model.WIDTH))
    training, (ids, labels) = pixel_model.data()
    model.fit(*training, batch_size=pixel_model.BATCH, epochs=4, shuffle=False, verbose=0)
    pixel_model.report(model.predict(ids, pixel_model.BATCH, verbose=0), labels)


if __name__ == "__main__":
    with LocalCluster(worker=2) as cluster:
        cluster.run("worker", train)
