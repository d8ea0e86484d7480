"""Runs programs on the memory of PyTorch's tensors, with the kernels and passes of the TensorFlow ops."""

import array
import contextlib
import ctypes
import functools
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from keras_optx.frameworks.torch import memory, parallel
from keras_optx.frameworks.torch.gate import Gate, lie_flat_on
from keras_optx.frameworks.torch.in_place import InPlaceLowering
from keras_optx.interface import Rows, Tensor, Variable, backend, keras_internals, system
from keras_optx.ir.program import Program
from keras_optx.lowering.job import Job, OrderedRows, Runner, Target, Visit
from keras_optx.lowering.native import NativeHost, NativeLowering
from keras_optx.native import host_library, kernels, verdict


class TorchHost(NativeHost):
    def portable(self) -> InPlaceLowering:
        return InPlaceLowering()

    def context(self) -> tuple[str | None, None]:
        is_stateless = keras_internals.in_stateless_scope()
        return "a stateless step cannot write in place" if is_stateless else memory.FOR_NATIVE.absence, None

    def placement(self, variables: Sequence[Variable], is_forced: bool) -> Any:
        """The one device that holds the variables as plain tensors, if it has a native lowering."""
        tensors = [parallel.local_part(variable.value) for variable in variables]
        device, *others = {tensor.device for tensor in tensors}
        is_known = device.type == "cpu" or (device.type == "cuda" and torch.version.cuda)
        return device if is_known and not others and memory.are_plain(tensors, device) else None

    def on(self, place: torch.device) -> "TorchLowering":
        return CpuLowering(place) if place.type == "cpu" else CudaLowering(place)


class TorchLowering(NativeLowering):
    """The part of PyTorch's native lowering that is the same on every device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.gate = Gate(device)
        self._library = host_library.load()

    def lower_elementwise(self, job: Job) -> Runner:
        self.prepare(job.program)
        return _Runner(job, self)

    def admit(
        self, gradients: list[Any], targets: Sequence[Target], scalars: Sequence[Tensor], variables: Sequence[Variable]
    ) -> list[Any] | None:
        admitted = self.gate.admit(gradients, scalars)
        return super().admit(admitted, targets, scalars, variables) if admitted and self.has_portable_jobs else admitted

    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> AbstractContextManager[list[Any]]:
        if Rows not in map(type, gradients) and lie_flat_on(self.device, gradients):
            return contextlib.nullcontext(list(gradients))
        checked = []
        for gradient, target in zip(gradients, targets, strict=True):
            if type(gradient) is Rows:
                indices = self._here(gradient.indices).to(torch.int64)
                checked.append(OrderedRows(self.order(indices, target), self._here(gradient.values)))
            else:
                checked.append(self._here(gradient))
        return contextlib.nullcontext(checked)

    def _here(self, tensor: Tensor) -> Tensor:
        return (tensor if tensor.device == self.device else tensor.to(self.device)).contiguous()

    def prepare(self, program: Program) -> None:
        kernels.kernel_address(program)

    def order(self, indices: Tensor, target: Target) -> Tensor:
        """The sorted rows, above the position of each."""
        raise NotImplementedError

    def run(self, call: host_library.HostCall) -> None:
        raise NotImplementedError


class CpuLowering(TorchLowering):
    name = "native-cpu"

    def order(self, indices: Tensor, target: Target) -> Tensor:
        order = indices.new_empty((2, len(indices)))
        bad = self._library.optx_order_rows(indices.data_ptr(), len(indices), target.shape[0], order.data_ptr())
        if bad < -1:
            raise MemoryError
        if bad >= 0:
            raise ValueError(
                f"The sparse gradient of '{target.name}' has index {int(indices[bad])} at position {bad}, "
                f"outside [0, {target.shape[0]})."
            )
        return order

    def run(self, call: host_library.HostCall) -> None:
        # OpenMP's threads do not survive a fork, and it would wait for them for ever.
        open_mp = _open_mp() if os.getpid() == memory.IMPORTED_IN else None
        _check(call, self._library.optx_run_on_cpu(call, torch.get_num_threads(), open_mp))


class CudaLowering(TorchLowering):
    name = "native-cuda"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._workspace_bytes = 0
        model, self._architecture = self._describe_device()
        verdict.require_on_gpu("torch", str(device), device.index or 0, self._architecture, [model])

    def _describe_device(self) -> tuple[str, int]:
        properties = torch.cuda.get_device_properties(self.device)
        return properties.name, 10 * properties.major + properties.minor

    def _stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def prepare(self, program: Program) -> None:
        kernels.add_cuda_image(self._library, program, self._architecture)

    def order(self, indices: Tensor, target: Target) -> Tensor:
        return backend.rows.sort(indices)

    def run(self, call: host_library.HostCall) -> None:
        while True:
            # PyTorch reuses freed memory in stream order, so this need not outlive the launch.
            workspace = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self.device)
            place = (self._stream(), self.device.index or 0)
            needed = _check(call, self._library.optx_run_on_cuda(call, *place, workspace.data_ptr(), len(workspace)))
            if needed <= len(workspace):
                return
            self._workspace_bytes = needed


class _Runner:
    def __init__(self, job: Job, lowering: TorchLowering) -> None:
        program = job.program
        self._job = job
        self._lowering = lowering
        self._columns = lowering.gate.columns(job)
        written = program.written_columns
        self._written = [
            i for i in range(len(job.columns) * len(program.per_row)) if i % len(program.per_row) in written
        ]
        shapes = [tuple(columns[0].shape) for columns in job.columns]
        self._sizes = [size for shape in shapes for size in (math.prod(shape[:1]), math.prod(shape[1:]), 0)]
        self._header = (kernels.kernel_address(program), list(Visit).index(job.visit), job.mark_column, job.first)

    def __call__(self, gradients: Sequence[Any], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
        job, device = self._job, self._lowering.device
        tensors = self._columns.tensors
        assert tensors, "The gate has not admitted them."
        columns = tensors if self._columns.lie_flat else [tensor.contiguous() for tensor in tensors]
        sizes, orders = list(self._sizes), []
        if not job.program.reads_gradient:
            gradients = []
        elif job.visit in (Visit.LISTED, Visit.PADDED):
            orders, gradients = [g.order for g in gradients], [g.values for g in gradients]
            sizes[2::3] = map(len, gradients)
        scalars = scalars if lie_flat_on(device, scalars) else [scalar.to(device).contiguous() for scalar in scalars]
        scalars = [backend.cast(scalar, "float64") for scalar in scalars]
        norms = torch.empty((len(job.program.norms), len(job.columns)), dtype=torch.float64, device=device)
        own = self._columns.addresses if columns is tensors else map(torch.Tensor.data_ptr, columns)
        lists = [sizes, own, *(map(torch.Tensor.data_ptr, group) for group in (gradients, orders, scalars))]
        arrays = [array.array("Q", values) for values in (*lists, (scalar.dim() for scalar in scalars))]
        addresses = (values.buffer_info()[0] if values else None for values in arrays)
        self._lowering.run(host_library.HostCall(*self._header, len(job.columns), *addresses, norms.data_ptr()))

        for i in () if columns is tensors else self._written:
            if columns[i] is not tensors[i]:
                tensors[i].copy_(columns[i])
        # So that autograd notices if a saved tensor has been overwritten.
        torch.autograd.graph.increment_version([tensors[i] for i in self._written])
        return norms.unbind() if job.program.norms else ()


def _check(call: host_library.HostCall, result: int) -> int:
    if result < 0:
        raise RuntimeError(f"The native step failed: {call.error.decode(errors='replace')}")
    return result


@functools.cache
def _open_mp() -> host_library.OpenMp | None:
    try:
        library = ctypes.CDLL(str(Path(torch.__file__).parent / system.HERE.torch_openmp))
    except OSError:
        return None
    starts = [ctypes.cast(getattr(library, name, 0), ctypes.c_void_p) for name in ("GOMP_parallel", "__kmpc_fork_call")]
    return host_library.OpenMp(*starts) if any(starts) else None
