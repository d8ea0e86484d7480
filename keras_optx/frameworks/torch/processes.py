"""A step that PyTorch's processes share: each runs it on the variables that it owns, or on its part of a `DTensor`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from keras_optx.frameworks.torch import parallel
from keras_optx.interface import Tensor, Variable, backend
from keras_optx.lowering import norms
from keras_optx.lowering.job import Job, Lowering, Runner, Target, Visit
from keras_optx.lowering.portable import PortableJobs


class _LocalGradient(NamedTuple):
    given: Any  # Of this process's part.
    checked: Any


class AmongProcesses(Lowering):
    def __init__(self, inner: Lowering) -> None:
        self._inner = inner
        self._views: dict[int, Variable] = {}
        self.name, self.is_native = inner.name, inner.is_native

    def _view(self, variable: Variable) -> Variable:
        if id(variable) not in self._views:
            self._views[id(variable)] = parallel.local_variable(variable)
        return self._views[id(variable)]

    def admit(
        self, gradients: list[Any], targets: Sequence[Target], scalars: Sequence[Tensor], variables: Sequence[Variable]
    ) -> list[Any] | None:
        own = [parallel.part_like(g, target.variable.value) for g, target in zip(gradients, targets, strict=True)]
        return self._inner.admit(own, targets, scalars, list(map(self._view, variables)))

    @contextlib.contextmanager
    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> Iterator[list[Any]]:
        with self._inner.checked(gradients, targets) as checked:
            yield list(map(_LocalGradient, gradients, checked))

    def lower(self, job: Job) -> Runner:
        weights = [columns[0].value for columns in job.columns]
        meshes = {x.device_mesh for x in weights if parallel.is_split(x)}
        cuts_rows = any(max(backend.placement.shards_of(columns[0])[1:], default=1) > 1 for columns in job.columns)
        if meshes and (job.program.functions or len(meshes) > 1 or (cuts_rows and job.program.has_row_values)):
            return _on_whole_tensors(job)
        here = [i for i in range(len(weights)) if backend.placement.holds_share(job.owners.get(i))]
        columns = [list(map(self._view, job.columns[i])) for i in here]
        inner = self._inner.lower(dataclasses.replace(job, columns=columns, first=0, owners={})) if here else None
        groups = meshes.pop().get_all_groups() if meshes else [None] if job.owners else []
        # Each element has to be counted by one process.
        counted = [n for n, i in enumerate(here) if i in job.owners or parallel.is_first_copy(weights[i], groups)]

        def run(gradients: Sequence[Any], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
            own_scalars = [
                backend.take(x, [job.first + i for i in here]) if len(x.shape) and here else x for x in scalars
            ]
            measured = inner([gradients[i].checked for i in here] if gradients else [], own_scalars) if inner else ()
            if 0 in job.program.written_columns:
                _hand_on(job, gradients)
            if not (groups and job.program.norms):
                return measured
            totals = backend.full((len(job.program.norms), len(weights)), 0, backend.scalar_dtype)
            if counted:
                totals[:, [here[n] for n in counted]] = torch.stack(list(measured))[:, counted]
            return _pooled(totals, [order for _, order in job.program.norms], groups)

        return run


def _pooled(measured: Tensor, orders: Sequence[float], groups: Sequence[Any]) -> Sequence[Tensor]:
    for group in groups:
        of_all = torch.stack(parallel.from_all(measured, group), -1)
        measured = torch.stack(list(map(norms.pool, of_all, orders)))
    return measured.unbind()


def _hand_on(job: Job, gradients: Sequence[_LocalGradient]) -> None:
    """Sends each variable from its owner to the others; of a lazy table, only the rows that have changed."""
    weights, owners = [job.columns[i][0].value for i in job.owners], list(job.owners.values())
    if job.visit is not Visit.LISTED:
        return parallel.broadcast(weights, owners)
    listed = [
        gradients[i].given.indices.clamp(0, len(w) - 1).unique() for i, w in zip(job.owners, weights, strict=True)
    ]
    rows = [weight[indices] for weight, indices in zip(weights, listed, strict=True)]
    parallel.broadcast(rows, owners)
    for weight, indices, values in zip(weights, listed, rows, strict=True):
        weight.index_copy_(0, indices, values)


def _on_whole_tensors(job: Job) -> Runner:
    """PyTorch's own operations on `DTensor`s talk to the other processes where they need to."""
    portable = PortableJobs().lower(job)

    def run(gradients: Sequence[Any], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
        joined = [parallel.joined_like(g.given, own[0].value) for g, own in zip(gradients, job.columns, strict=False)]
        with parallel.implicit_replication():
            return list(map(parallel.unsplit, portable(joined, scalars)))

    return run
