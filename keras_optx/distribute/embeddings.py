"""Embedding layers whose table is held once, and of which only the rows that a batch uses travel."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_optx.distribute import cluster
from keras_optx.distribute.tables import wire
from keras_optx.distribute.tables.client import Servers
from keras_optx.distribute.tables.variable import RemoteVariable
from keras_optx.frameworks.tensorflow import replicas
from keras_optx.settings.hyperparameters import Number, check_integer
from keras_optx.state import blocks

_TIMEOUT = Number("(0, 86400]", fixed=True)


class _TableLayer(keras.Layer):
    """The base of our embedding layers. Subclasses define `_look_up`, and make the table in the constructor."""

    def __init__(self, input_dim: int, output_dim: int, initializer: Any, mask_zero: bool, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.supports_jit = False  # XLA reaches no other device or process, so `jit_compile="auto"` must leave it off.
        self.input_dim = check_integer(input_dim, "input_dim", 1, bits=53)
        self.output_dim = check_integer(output_dim, "output_dim", 1)
        self.embeddings_initializer = keras.initializers.get(initializer)
        self.supports_masking = self.mask_zero = bool(mask_zero)

    def _look_up(self, rows: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        rows, positions = tf.unique(tf.reshape(tf.cast(inputs, tf.int64), [-1]))
        values = _with_dense_gradient(self._look_up(rows))
        return tf.cast(tf.gather(values, tf.reshape(positions, tf.shape(inputs))), self.compute_dtype)

    def compute_mask(self, inputs: tf.Tensor, mask: Any = None) -> Any:
        return keras.ops.not_equal(inputs, 0) if self.mask_zero else None

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, ...]:
        return (*input_shape, self.output_dim)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("input_dim", "output_dim", "mask_zero")}
        initializer = keras.initializers.serialize(self.embeddings_initializer)
        return {**super().get_config(), **own, "embeddings_initializer": initializer}

    def _initializer_of_part(self, part: int) -> Any:
        """A Keras initializer gives the same numbers on every call, so each part has a seed of its own."""
        initializer = self.embeddings_initializer
        if part == 0 or not isinstance(getattr(initializer, "seed", None), int):
            return initializer
        seed = int(np.random.SeedSequence([abs(initializer.seed), part]).generate_state(1)[0] >> 1)
        return initializer.from_config({**initializer.get_config(), "seed": seed})


@tf.custom_gradient
def _with_dense_gradient(values: tf.Tensor) -> Any:
    """Adds up the gradients of a row that is used twice, before they travel."""

    def summed(gradient: Any) -> tf.Tensor:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, tf.shape(values)[0])

    return tf.identity(values), summed


@keras.saving.register_keras_serializable("keras_optx")
class ShardedEmbedding(_TableLayer):
    """An `Embedding` whose rows are looked up and updated where they are held.

    Under `ParameterServerStrategy` the shards go to the servers in turn. Under `MirroredStrategy` they are held
    once, while the rest of the model is mirrored. Row `r` is row `r // shards` of weight `r % shards`.

    Args:
        input_dim, output_dim, mask_zero: As in Keras's `Embedding`.
        embeddings_initializer: Called for each shard.
        shards: How many weights the table is split into. The default is one for each parameter server, or else 1.
        device: Where the table is held under `MirroredStrategy`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        mask_zero: bool = False,
        *,
        shards: int | None = None,
        device: str = "CPU:0",
        **kwargs: Any,
    ) -> None:
        super().__init__(input_dim, output_dim, embeddings_initializer, mask_zero, **kwargs)
        strategy = tf.distribute.get_strategy()
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            raise NotImplementedError(
                "Workers that all-reduce cannot share a `ShardedEmbedding`. Use `RemoteEmbedding`."
            )
        if shards is None:
            shards = len(replicas.tasks("ps")) if replicas.is_asynchronous() else 1
        self.shards, self.device = check_integer(shards, "shards", 1), device
        is_mirrored = isinstance(strategy, tf.distribute.MirroredStrategy)
        with replicas.held_once(device) if is_mirrored else contextlib.nullcontext():
            self.build()

    def build(self, input_shape: Any = None) -> None:
        if not self.built:
            sizes = [len(range(shard, self.input_dim, self.shards)) for shard in range(self.shards)]
            self.embeddings = [
                self.add_weight((size, self.output_dim), self._initializer_of_part(shard), name=f"embeddings_{shard}")
                for shard, size in enumerate(sizes)
            ]

    def _look_up(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.compat.v1.nn.embedding_lookup([shard.value for shard in self.embeddings], rows, "mod")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "shards": self.shards, "device": self.device}


@keras.saving.register_keras_serializable("keras_optx")
class RemoteEmbedding(_TableLayer):
    """An `Embedding` whose table and slots are sharded over table servers, which also run its updates.

    It is one weight, `embeddings`, and is trained as one by any keras-optx optimizer. Every worker creates the
    layer at the same point, in the strategy's scope.

    Args:
        input_dim, output_dim, mask_zero: As in Keras's `Embedding`.
        embeddings_initializer: Called for each block of rows.
        servers: The servers' addresses, as `"host:port"`. The default is `"tables"` in `TF_CONFIG`. They are not
            saved, so a run can resume on other servers, and on more or fewer.
        timeout: The seconds after which a server that has not answered is an error.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        mask_zero: bool = False,
        *,
        servers: Sequence[str] | None = None,
        timeout: float = 60.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_dim, output_dim, embeddings_initializer, mask_zero, **kwargs)
        if replicas.is_asynchronous():
            raise NotImplementedError("Under `ParameterServerStrategy`, use `ShardedEmbedding`.")
        if self.output_dim > wire.MAX_WIDTH:
            raise ValueError(f"Argument `output_dim` must be at most {wire.MAX_WIDTH}. Received: {output_dim}")
        self.timeout = _TIMEOUT.check(timeout, "timeout")
        self._servers = Servers(cluster.table_servers(servers), self.timeout)
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        shape = (self.input_dim, self.output_dim)
        with keras.name_scope(self.name, caller=self):
            table = RemoteVariable(self._servers, shape, self.variable_dtype, 0.0, name="embeddings")
        for part, block in enumerate(table.blocks() if replicas.is_first_worker() else ()):
            table.write_rows(block, self._initializer_of_part(part)((len(block), self.output_dim), dtype=table.dtype))
        replicas.from_first([tf.zeros(())])  # The others wait until it is filled.
        self.embeddings = table
        table.trainable = self.trainable  # After the layer has tracked it, so that it can be unfrozen later.

    def _look_up(self, rows: tf.Tensor) -> tf.Tensor:
        return self.embeddings.look_up(rows)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "timeout": self.timeout}

    def save_own_variables(self, store: Any) -> None:
        for index, block in enumerate(blocks.pieces(self.embeddings)):
            store[str(index)] = block

    def load_own_variables(self, store: Any) -> None:
        saved = blocks.Blocks(store, [str(index) for index in range(len(store.keys()))])
        if saved.shape != (shape := (self.input_dim, self.output_dim)):
            raise ValueError(
                f"Layer '{self.name}' has a table of shape {shape}. The saved one has shape {saved.shape}."
            )
        blocks.assign(self.embeddings, saved)
