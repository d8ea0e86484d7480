"""Where JAX's variables are. XLA places the collectives, so only the layout of slots is left to us."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils

from keras_optx.interface import keras_internals
from keras_optx.interface.placement import Placement
from keras_optx.interface.types import Variable


class JaxPlacement(Placement):
    slices_slots = True

    def beside(
        self, variable: Variable, to_copy: bool = False, owner: int | None = None
    ) -> AbstractContextManager[Any]:
        return jax.ensure_compile_time_eval()

    def shares(self, variable: Variable) -> int:
        distribution = keras.distribution.distribution()
        if distribution is None or distribution.device_mesh.devices.size == 1:
            return 1
        if not isinstance(distribution, keras.distribution.DataParallel):
            raise NotImplementedError(
                f"On JAX, `shard_state=True` needs Keras's `DataParallel`, and this is {type(distribution).__name__}. "
                "Under `ModelParallel`, slots are already split as their variables are."
            )
        return distribution.device_mesh.shape[0]

    def process(self) -> tuple[int, int]:
        return jax.process_index(), jax.process_count()

    def summed_over_processes(self, values: np.ndarray) -> np.ndarray:
        return np.sum(multihost_utils.process_allgather(values), 0)

    def shards_of(self, variable: Variable) -> tuple[int, ...]:
        return keras_internals.shards_by_layout(variable)

    def slot_layout(self, variable: Variable | None, shape: tuple[int, ...], is_shared_out: bool) -> dict[str, Any]:
        """JAX slices evenly or not at all, so a slot is sliced along the first axis that the replicas divide."""
        if not is_shared_out:
            return super().slot_layout(variable, shape, is_shared_out)
        mesh, axes = keras.distribution.distribution().device_mesh, [None] * len(shape)
        if even := [axis for axis, size in enumerate(shape) if size % mesh.shape[0] == 0]:
            axes[even[0]] = mesh.axis_names[0]
        return {"layout": keras.distribution.TensorLayout(axes, mesh)}
