"""Training on several devices and machines, with `tf.distribute`."""

from keras_optx.interface import backend

if backend.name != "tensorflow":
    raise ImportError("`keras_optx.distribute` needs the TensorFlow backend. On JAX, use `keras.distribution`.")

from keras_optx.distribute.backup import Backup, save_weights
from keras_optx.distribute.embeddings import RemoteEmbedding, ShardedEmbedding
from keras_optx.distribute.strategy import MultiWorkerMirroredStrategy
from keras_optx.distribute.tables.client import TableServerError

__all__ = [
    "Backup",
    "MultiWorkerMirroredStrategy",
    "RemoteEmbedding",
    "ShardedEmbedding",
    "TableServerError",
    "save_weights",
]
