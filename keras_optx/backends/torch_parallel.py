"""Gradients under `DistributedDataParallel`, whose buckets take no sparse ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed

from keras_optx.backends.types import Rows, Tensor


def take_over(parallel: torch.nn.parallel.DistributedDataParallel) -> Callable[[list[Any]], list[Any]] | None:
    """Turns its all-reduce off for the forward pass in progress, and returns what averages the gradients instead."""

    def restore(*_: Any) -> None:
        parallel.require_backward_grad_sync = True
        hook.remove()

    if parallel.require_backward_grad_sync:
        if parallel._get_active_ddp_module() is not parallel:  # The forward pass has ended, and has armed it.
            return None
        parallel.require_backward_grad_sync = False
        hook = parallel.register_forward_pre_hook(restore)  # It runs however this step ends.
    return lambda gradients: _averaged(gradients, parallel.process_group)


def _averaged(gradients: list[Any], group: Any) -> list[Any]:
    count, averages = torch.distributed.get_world_size(group), list(gradients)
    by_type: dict[torch.dtype, list[int]] = {}
    for i, gradient in enumerate(gradients):
        if type(gradient) is Rows:
            averages[i] = Rows(*_joined([gradient.indices, gradient.values / count], group))
        else:
            by_type.setdefault(gradient.dtype, []).append(i)
    for positions in by_type.values():
        flat = torch.cat([gradients[i].reshape(-1) for i in positions]).div_(count)
        torch.distributed.all_reduce(flat, group=group)
        for i, part in zip(positions, flat.split([gradients[i].numel() for i in positions]), strict=True):
            averages[i] = part.view(gradients[i].shape)
    return averages


def _joined(tensors: Sequence[Tensor], group: Any) -> list[Tensor]:
    """Each tensor with the other processes' rows, whose number may differ."""

    def from_all(x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(torch.distributed.get_world_size(group))]
        torch.distributed.all_gather(parts, x, group)
        return parts

    lengths = list(map(int, from_all(tensors[0].new_tensor([len(tensors[0])]))))
    padded = [torch.cat([x, x.new_zeros((max(lengths) - len(x), *x.shape[1:]))]) for x in tensors]
    return [torch.cat([part[:length] for part, length in zip(from_all(x), lengths, strict=True)]) for x in padded]
