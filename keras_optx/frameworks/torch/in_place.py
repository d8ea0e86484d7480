"""The portable step on PyTorch, which has no compiler to fuse it.

It works in place, on pieces of about one size. A large variable is cut up, so that on a CPU each piece stays in the
cache through all of the operations. Small ones are copied side by side, so that on a GPU they share each launch.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from keras_optx.frameworks.torch import memory
from keras_optx.frameworks.torch.operations import Operations
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.interface.private import PrivateParts
from keras_optx.ir.program import NEVER, ROUNDINGS
from keras_optx.lowering.job import Job, Runner, Target, Visit
from keras_optx.lowering.portable import PortableLowering, evaluate_uniform, hoisted_values

FOR_LISTS = PrivateParts("a quick portable step", copy="torch:_foreach_copy_")
_ROW = 256  # Side by side, each variable fills whole rows, so that its scalars are a column to broadcast.
_MOST_BYTES_KEPT = 1 << 24  # Between steps. Laying out small variables takes longer than their step.


class _Sizes(NamedTuple):
    """The sizes, in elements, by which variables are cut up or bundled."""

    piece: int
    small: int  # Up to here, copying a variable costs less than calling each operation for it.


def _sizes_on(device: torch.device) -> _Sizes:
    return _Sizes(torch.get_num_threads() << 16, 1 << 14) if device.type == "cpu" else _Sizes(1 << 22, 1 << 20)


class InPlaceLowering(PortableLowering):
    def __init__(self) -> None:
        super().__init__()
        self._memory = memory.Memory([])
        self._addresses: list[int] = []
        self._can_write = False

    def admit(
        self, gradients: list[Any], targets: Sequence[Target], scalars: Sequence[Tensor], variables: Sequence[Variable]
    ) -> list[Any] | None:
        tensors = keras_internals.tensors_of(variables)
        everything = [*tensors, *memory.tensors_in(gradients)]
        self._can_write = not keras_internals.in_any_scope() and memory.are_plain(everything, tensors[-1].device)
        if not self._can_write:
            return super().admit(gradients, targets, scalars, variables)
        if (addresses := list(map(torch.Tensor.data_ptr, tensors))) != self._addresses:
            self._memory, self._addresses = memory.Memory(tensors), addresses
        self._can_write = not self._memory.overlaps_itself and all(map(torch.Tensor.is_contiguous, tensors))
        return self._memory.copied_out(gradients)

    def lower(self, job: Job) -> Runner:
        program, plainly = job.program, super().lower(job)
        is_wide = set(program.storage) == {program.dtype} and not any(node.op in ROUNDINGS for node in program.nodes)
        if not (program.writes and is_wide) or program.functions or program.has_row_values or FOR_LISTS.absence:
            return plainly
        measure = super().lower(_with(job, writes=()))
        write = _Writer(_with(job, norms=()))

        def run(gradients: Sequence[Any], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
            if not self._can_write:
                return plainly(gradients, scalars)
            norms = measure(gradients, scalars) if program.norms else []
            write(gradients, scalars)
            return norms

        return run


def _with(job: Job, **changes: Any) -> Job:
    return dataclasses.replace(job, program=dataclasses.replace(job.program, **changes))


class _JobMember(NamedTuple):
    position: int  # In its job.
    tensors: Sequence[Tensor]  # Its columns, and then any gradient.


class _Writer:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._main = _InPlaceSweep(job)
        self._variables = [variable for own in job.columns for variable in own]

    @functools.cached_property
    def _idle(self) -> "_InPlaceSweep":
        """For the rows whose gradient is 0."""
        nodes = tuple(NEVER if node.op == "gradient" else node for node in self._job.program.nodes)
        return _InPlaceSweep(_with(self._job, nodes=nodes))

    def __call__(self, gradients: Sequence[Any], scalars: Sequence[Tensor]) -> None:
        program, visit = self._job.program, self._job.visit
        tensors, stride = keras_internals.tensors_of(self._variables), len(program.storage)
        members, idle, listed = [], [], []
        for position, start in enumerate(range(0, len(tensors), stride)):
            columns, own = tensors[start : start + stride], [gradients[position]] if program.reads_gradient else []
            if visit is Visit.PADDED and own[0].is_best_dense(visit):
                own = [own[0].dense()]
            elif visit is not Visit.DENSE:
                indices, values = own[0].distinct
                rows = [column.index_select(0, indices) for column in columns]
                idle += [_JobMember(position, columns)] if visit is Visit.PADDED else []
                listed += [(columns[c], indices, rows[c]) for c in program.written_columns]
                columns, own = rows, [values]
            members.append(_JobMember(position, [*columns, *own]))
        self._main(members, scalars)
        if idle:
            self._idle(idle, scalars)
        for table, indices, values in listed:
            table.index_copy_(0, indices, values)


class _InPlaceSweep:
    """Runs a job's writes on all elements of some tensors."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._operations = Operations(job.program)
        self._bundles: _Bundles | None = None

    def __call__(self, members: Sequence[_JobMember], scalars: Sequence[Tensor]) -> None:
        program, sizes = self._job.program, _sizes_on(members[0].tensors[0].device)
        uniforms = list(hoisted_values(self._job, evaluate_uniform(program, program.hoisted, scalars)).values())
        if large := [member for member in members if member.tensors[0].numel() > sizes.small]:
            self._run_in_pieces(large, uniforms, sizes.piece)
        if small := [member for member in members if 0 < member.tensors[0].numel() <= sizes.small]:
            is_kept = self._bundles is not None and self._bundles.forms == _forms_of(small)
            bundles = self._bundles if is_kept else _Bundles(self._operations, small, sizes.piece)
            assert bundles
            self._bundles = bundles if bundles.nbytes <= _MOST_BYTES_KEPT else None
            bundles(small, uniforms)

    def _run_in_pieces(self, members: Sequence[_JobMember], uniforms: Sequence[Tensor], piece: int) -> None:
        longest = min(piece, max(member.tensors[0].numel() for member in members))
        scratch = members[0].tensors[0].new_empty((self._operations.scratch_count, longest))
        scratch_of = functools.cache(lambda length: scratch[:, :length].unbind())
        for position, tensors in members:
            own = [x[position] if x.dim() else x for x in uniforms]
            for pieces in zip(*(x.reshape(-1).split(piece) for x in tensors), strict=True):
                self._operations([*pieces, *own, *scratch_of(pieces[0].numel())])


def _forms_of(members: Sequence[_JobMember]) -> list[Any]:
    return [(position, tensors[0].shape) for position, tensors in members]


class _Bundle(NamedTuple):
    members: slice
    owners: Tensor  # The position of each row's variable.
    shared: Sequence[Tensor]  # One for each tensor of a member, and then the scratch.
    places: Sequence[Sequence[Tensor]]  # Of each member, in each of the first.


class _Bundles:
    """Where small variables lie side by side. One bundle after another uses the same memory."""

    @torch.inference_mode(False)
    def __init__(self, operations: Operations, members: Sequence[_JobMember], piece: int) -> None:
        self._operations = operations
        self.forms = _forms_of(members)
        self._given = len(members[0].tensors)
        rows = [-(-shape.numel() // _ROW) for _, shape in self.forms]
        pieces = [start * _ROW // piece for start in itertools.accumulate(rows[:-1], initial=0)]
        spans = [slice(bisect.bisect_left(pieces, i), bisect.bisect(pieces, i)) for i in dict.fromkeys(pieces)]
        longest = max(sum(rows[span]) for span in spans)
        room = members[0].tensors[0].new_zeros((self._given + operations.scratch_count, longest, _ROW))
        self.nbytes = room.nbytes
        self._all = [self._bundle(span, rows[span], room) for span in spans]

    def _bundle(self, span: slice, rows: Sequence[int], room: Tensor) -> _Bundle:
        positions, shapes = zip(*self.forms[span], strict=True)
        shared = room[:, : sum(rows)].unbind()
        places = [
            [own.view(-1)[: shape.numel()].view(shape) for own, shape in zip(x.split(rows), shapes, strict=True)]
            for x in shared[: self._given]
        ]
        return _Bundle(span, backend.constant(np.repeat(positions, rows), "int64").to(room.device), shared, places)

    def __call__(self, members: Sequence[_JobMember], uniforms: Sequence[Tensor]) -> None:
        for span, owners, shared, places in self._all:
            given = list(zip(*(member.tensors for member in members[span]), strict=True))
            for own, sources in zip(places, given, strict=True):
                FOR_LISTS.copy(own, sources)
            by_row = [x.index_select(0, owners).unsqueeze(1) if x.dim() else x for x in uniforms]
            self._operations([*shared[: self._given], *by_row, *shared[self._given :]])
            for column in self._operations.program.written_columns:
                FOR_LISTS.copy(given[column], places[column])
