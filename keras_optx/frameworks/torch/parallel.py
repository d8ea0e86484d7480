"""PyTorch's processes: slots that one of them owns, and `DTensor`s."""

import types
from collections.abc import Sequence
from typing import Any

import keras
import torch
import torch.distributed
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication as implicit_replication

from keras_optx.interface.types import Tensor, Variable


def from_all(x: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(torch.distributed.get_world_size(group))]
    torch.distributed.all_gather(parts, x, group)
    return parts


def count() -> int:
    is_running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_running else 1


def broadcast(tensors: Sequence[Tensor], owners: Sequence[int]) -> None:
    flat = [x.detach().contiguous() for x in tensors]
    for work in [torch.distributed.broadcast(x, owner, async_op=True) for x, owner in zip(flat, owners, strict=True)]:
        work.wait()
    for x, received in zip(tensors, flat, strict=True):
        if not x.is_contiguous():
            x.detach().copy_(received)
    torch.autograd.graph.increment_version(tensors)


class OwnedSlot(keras.Variable):
    """A slot that one process holds. Reading it fetches it from there, so all the processes have to read together."""

    def __init__(self, own: Variable, shape: tuple[int, ...], owner: int) -> None:
        self._own, self._owner = own, owner
        super().__init__("zeros", shape=(), dtype=own.dtype, trainable=False, autocast=False, name=own.name)
        self._shape, self._ndim = shape, len(shape)

    @property
    def value(self) -> Tensor:
        _meet()
        held = self._own.value.detach()
        value = held if torch.distributed.get_rank() == self._owner else held.new_empty(self._shape)
        torch.distributed.broadcast(value, self._owner)
        return value

    def _direct_assign(self, value: Tensor) -> None:
        if torch.distributed.get_rank() == self._owner:
            self._own.assign(value)


def _meet() -> None:
    """Waits for all processes. A collective would be answered with gradients by one that has gone on training."""
    store = torch.distributed.group.WORLD.get_group_store()
    meeting, earlier = divmod(store.add("keras_optx/arrivals", 1) - 1, count())
    if earlier == count() - 1:
        store.set(f"keras_optx/met/{meeting}", "")
    try:
        store.wait([f"keras_optx/met/{meeting}"])
    except torch.distributed.DistError as error:
        raise RuntimeError(
            "With `shard_state=True` each process holds only a share of the optimizer's state, so all of them have to "
            "save or read it together. Another process did not. Let it save too, to a path that can be thrown away."
        ) from error


def is_split(x: Any) -> bool:
    return isinstance(x, DTensor)


def local_part(x: Tensor) -> Tensor:
    return x._local_tensor if is_split(x) else x


def unsplit(x: Tensor) -> Tensor:
    return x.full_tensor() if is_split(x) else x


def _cuts(placement: Any) -> bool:
    """Whether a placement splits the tensor. `is_shard` misses the strided kind, which FSDP can make."""
    return not (placement.is_replicate() or placement.is_partial())


def shards_of(x: Tensor) -> tuple[int, ...]:
    counts = [1] * x.dim()
    for axis, placement in enumerate(x.placements if is_split(x) else ()):
        if _cuts(placement):
            counts[placement.dim] *= x.device_mesh.size(axis) * getattr(placement, "split_factor", 1)
    return tuple(counts)


def layout_like(x: Tensor, rank: int) -> Any:
    """What Keras takes for a layout, split as the first `rank` axes of `x` are. Keras may not have split `x` itself."""
    placements = tuple(p if _cuts(p) and p.dim < rank else Replicate() for p in x.placements)
    return types.SimpleNamespace(device_mesh=x.device_mesh, placements=placements)


def is_first_copy(x: Tensor, groups: Sequence[Any]) -> bool:
    """Whether no process before this one holds the same part. `groups` are those along the axes of its mesh."""
    placements = x.placements if is_split(x) else [Replicate()] * len(groups)
    return all(_cuts(p) or torch.distributed.get_rank(group) == 0 for p, group in zip(placements, groups, strict=True))


def part_like(gradient: Any, weight: Tensor) -> Any:
    """The part of a gradient that goes with this process's part of the weight."""
    if not is_split(weight):
        return unsplit(gradient)
    if not is_split(gradient):
        gradient = DTensor.from_local(gradient, weight.device_mesh, [Replicate()] * weight.device_mesh.ndim)
    part = gradient.redistribute(weight.device_mesh, weight.placements).to_local()
    return part.wait() if hasattr(part, "wait") else part


def joined_like(part: Any, weight: Tensor) -> Any:
    if not is_split(weight):
        return part
    return DTensor.from_local(part, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


class _LocalPart:
    """As much of a variable as a lowering uses, for this process's part of one that is a `DTensor`."""

    def __init__(self, whole: Variable) -> None:
        self._whole = whole
        self.path, self.shape = whole.path, tuple(self._value.shape)

    @property
    def _value(self) -> Tensor:
        return local_part(self._whole._value)

    value = _value

    def assign(self, value: Tensor) -> None:
        self._value.copy_(value)


def local_variable(variable: Variable) -> Variable:
    return _LocalPart(variable) if is_split(variable._value) else variable
