"""The one gate between PyTorch's tensors and native code. It admits what is known to be plain memory."""

import array
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from keras_optx.frameworks.torch import memory
from keras_optx.interface import Tensor, Variable, keras_internals
from keras_optx.ir.codes import tensor_dtype
from keras_optx.lowering.job import Job

_DTYPE, _DEVICE = operator.attrgetter("dtype"), operator.attrgetter("device")


class Columns:
    """The variables and slots of a job, as addresses.

    Anyone can replace a parameter's data, so on every step the addresses are read again, and a change leads to a new
    check. The model's own variables may also be reshaped where they lie.
    """

    def __init__(self, columns: Sequence[Sequence[Variable]], storage: Sequence[str], device: torch.device) -> None:
        self._variables = [variable for own in columns for variable in own]
        self._forms = [
            (math.prod(variable.shape), getattr(torch, tensor_dtype(dtype)))
            for own in columns
            for variable, dtype in zip(own, storage, strict=True)
        ]
        self._device = device
        self._stride = len(storage)
        self._weight_forms = self._forms[:: self._stride]
        self.tensors: list[Tensor] = []
        self.addresses = array.array("Q")
        self.lie_flat = False
        self.changes = 0

    def admit(self) -> bool:
        """Whether all the tensors are plain. Raises if one no longer holds what its variable was made with."""
        tensors = keras_internals.tensors_of(self._variables)
        weights = tensors[:: self._stride]
        if self.lie_flat and all(map(operator.is_, tensors, self.tensors)):
            is_unmoved = array.array("Q", map(torch.Tensor.data_ptr, tensors)) == self.addresses
            if is_unmoved and _forms_of(weights) == self._weight_forms and _lie_flat(weights):
                return True
        self.lie_flat = False
        if not memory.are_plain(tensors, self._device):
            return False
        _check_memory(tensors, self._variables)
        for variable, tensor, form, made in zip(self._variables, tensors, _forms_of(tensors), self._forms, strict=True):
            if form != made or tensor.device != self._device:
                raise ValueError(
                    f"Variable '{variable.path}' now holds {tensor.dtype} of shape {tuple(tensor.shape)} on "
                    f"{tensor.device}, and the optimizer was built for {made[1]} of shape {tuple(variable.shape)} "
                    f"on {self._device}."
                )
        self.tensors, self.lie_flat = tensors, _lie_flat(tensors)
        self.addresses = array.array("Q", map(torch.Tensor.data_ptr, tensors))
        self.changes += 1
        return True


class Gate:
    """Stands before all the jobs of one step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._columns: dict[tuple[int, ...], Columns] = {}
        self._memory = memory.Memory([])
        self._changes = 0

    def columns(self, job: Job) -> Columns:
        """Passes over the same tensors share their check."""
        key = tuple(id(variable) for own in job.columns for variable in own)
        if key not in self._columns:
            self._columns[key] = Columns(job.columns, job.program.storage, self._device)
        return self._columns[key]

    def admit(self, gradients: list[Any], scalars: Sequence[Tensor]) -> list[Any] | None:
        """The gradients, safe to read while the step writes; or `None` if the step is not for native code."""
        if not all(columns.admit() for columns in self._columns.values()):
            return None
        if (changes := sum(columns.changes for columns in self._columns.values())) != self._changes:
            tensors = {id(tensor): tensor for columns in self._columns.values() for tensor in columns.tensors}
            self._memory, self._changes = memory.Memory(list(tensors.values())), changes
        if self._memory.overlaps_itself:  # Threads would race for it.
            return None
        if not memory.are_plain(parts := memory.tensors_in(gradients), self._device):
            # A copy puts into memory what was only implied, such as zeros or a sign, and can change the device.
            gradients = memory.map_parts(self._written_out, gradients)
            if not memory.are_plain(parts := memory.tensors_in(gradients), self._device):
                return None
        if memory.without_memory(parts) is not None:
            raise ValueError("A gradient's memory has been freed. Step before its storage is resized.")
        are_plain = all(memory.are_plain([scalar], scalar.device) for scalar in scalars)
        return self._memory.copied_out(gradients) if are_plain else None

    def _written_out(self, x: Tensor) -> Tensor:
        is_final = type(x) is not torch.Tensor or memory.are_plain([x], self._device)
        return x if is_final else x.to(self._device, copy=True)


def _check_memory(tensors: Sequence[Tensor], variables: Sequence[Variable]) -> None:
    if (position := memory.without_memory(tensors)) is not None:
        raise ValueError(
            f"The memory of variable '{variables[position].path}' has been freed. Restore it before the step."
        )


def lie_flat_on(device: torch.device, tensors: Sequence[Tensor]) -> bool:
    return _lie_flat(tensors) and set(map(_DEVICE, tensors)) <= {device}


# With `map`, because on a GPU a Python loop over the tensors takes longer than the step.


def _lie_flat(tensors: Sequence[Tensor]) -> bool:
    return all(map(torch.Tensor.is_contiguous, tensors))


def _forms_of(tensors: Sequence[Tensor]) -> list[tuple[int, torch.dtype]]:
    return list(zip(map(torch.Tensor.numel, tensors), map(_DTYPE, tensors), strict=True))
