"""Where PyTorch's variables are among its processes."""

from typing import Any

import numpy as np
import torch

from keras_optx.frameworks.torch import ddp, parallel
from keras_optx.interface import keras_internals
from keras_optx.interface.placement import Placement
from keras_optx.interface.types import BackendPart, Variable


class TorchPlacement(BackendPart, Placement):
    narrows_initial_values = True
    updates_rows_of_shards = False
    unsplit = staticmethod(parallel.unsplit)

    def averages_densely(self, model: Any, table: Variable) -> bool:
        wrapper = getattr(model, "ddp_model", None)
        return wrapper is not None and not ddp.is_sent_by_rows(wrapper, table.value)

    def has_other_processes(self) -> bool:
        return parallel.count() > 1

    def among_processes(self, lowering: Any) -> Any:
        from keras_optx.frameworks.torch.processes import AmongProcesses

        return AmongProcesses(lowering)

    def process(self) -> tuple[int, int]:
        return torch.distributed.get_rank() if parallel.count() > 1 else 0, parallel.count()

    def summed_over_processes(self, values: np.ndarray) -> np.ndarray:
        torch.distributed.all_reduce(total := self.backend.constant(values, values.dtype.name))
        return self.backend.on_host(total)

    def shares(self, variable: Variable) -> int:
        if parallel.is_split(variable.value) or keras_internals.is_model_parallel():
            raise NotImplementedError(
                "On PyTorch, `shard_state=True` needs `DistributedDataParallel` or Keras's `DataParallel`. Under "
                "`ModelParallel`, and for any `DTensor`, slots are already split as their variables are."
            )
        return parallel.count()

    def holds_share(self, owner: int | None) -> bool:
        return owner is None or owner == torch.distributed.get_rank()

    def whole(self, slot: Variable, shape: tuple[int, ...], owner: int) -> Variable:
        return parallel.OwnedSlot(slot, shape, owner)

    def shards_of(self, variable: Variable) -> tuple[int, ...]:
        return parallel.shards_of(variable.value)

    def slot_layout(self, variable: Variable | None, shape: tuple[int, ...], is_shared_out: bool) -> dict[str, Any]:
        if variable is not None and parallel.is_split(variable.value):
            return {"layout": parallel.layout_like(variable.value, len(shape))}
        return super().slot_layout(variable, shape, is_shared_out)
