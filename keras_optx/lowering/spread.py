"""Runs a step whose variables are in several places, with one call for each place."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_optx.interface import Copies, Tensor, Variable, backend
from keras_optx.lowering.job import Job, Lowering, Runner, Target


class _SiteJob(NamedTuple):
    """The copies of some of a job's variables that are at one site."""

    site: Hashable
    copy: int
    is_first: bool
    positions: Sequence[int]
    run: Runner


def _copy_of(gradient: Any, copy: int) -> Any:
    return gradient[copy] if isinstance(gradient, Copies) else gradient


def _copies(columns: Sequence[Variable], owner: int | None) -> list[tuple[int, Sequence[Variable]]]:
    """The copies of a variable and its slots that a pass runs on, each with its number."""
    weights, *slots = map(backend.placement.copies, columns)
    if owner is None:
        return list(enumerate(zip(weights, *slots, strict=True)))
    if len(weights) == 1:
        raise NotImplementedError("`shard_state=True` needs the replicas to meet in the step. Use `jit_compile=False`.")
    return [(owner, [weights[owner], *(slot for (slot,) in slots)])]


def _hand_on(variable: Variable, owner: int) -> None:
    others = list(backend.placement.copies(variable))
    value = backend.read(others.pop(owner))
    for copy in others:
        backend.write(copy, value)


class Spread(Lowering):
    """Every copy of a variable is written. Only the first is measured, since the others would give the same.

    A variable whose slots one replica owns is stepped there alone, and then copied to the others.
    """

    def __init__(self, by_site: Mapping[Hashable, Lowering]) -> None:
        self._by_site = by_site
        self.name = next((lowering.name for lowering in by_site.values() if not lowering.is_remote), "remote")

    def lower(self, job: Job) -> Runner:
        members: dict[tuple[Hashable, int, bool], dict[int, Sequence[Variable]]] = {}
        for position, columns in enumerate(job.columns):
            for i, (copy, own) in enumerate(_copies(columns, job.owners.get(position))):
                if i == 0 or job.program.writes:
                    members.setdefault((backend.placement.site(own[0]), copy, i == 0), {})[position] = own
        parts = []
        for (site, copy, is_first), own_columns in members.items():
            own_job = dataclasses.replace(job, columns=list(own_columns.values()), first=0, owners={})
            parts.append(_SiteJob(site, copy, is_first, list(own_columns), self._by_site[site].lower(own_job)))
        order = np.argsort([position for part in parts if part.is_first for position in part.positions]).tolist()
        moved = job.owners if 0 in job.program.written_columns else {}

        def run(gradients: Sequence[Any], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
            measured = []
            for part in parts:
                entries = [job.first + position for position in part.positions]
                own_scalars = [backend.take(x, entries) if len(x.shape) else x for x in scalars]
                own_gradients = [gradients[position][part.copy] for position in part.positions] if gradients else []
                with backend.placement.at(part.site):
                    norms = part.run(own_gradients, own_scalars)
                if part.is_first:
                    measured.append(norms)
            for position, owner in moved.items():
                _hand_on(job.columns[position][0], owner)
            return [backend.take(backend.concatenate(pieces), order) for pieces in zip(*measured, strict=True)]

        return run

    @contextlib.contextmanager
    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> Iterator[list[Any]]:
        members: dict[Hashable, list[tuple[int, int]]] = {}
        for position, target in enumerate(targets):
            for copy, variable in enumerate(backend.placement.copies(target.variable)):
                members.setdefault(backend.placement.site(variable), []).append((position, copy))
        checked: list[dict[int, Any]] = [{} for _ in targets]
        with contextlib.ExitStack() as checks:
            for site, own in members.items():
                given = [_copy_of(gradients[position], copy) for position, copy in own]
                results = checks.enter_context(self._by_site[site].checked(given, [targets[i] for i, _ in own]))
                for (position, copy), result in zip(own, results, strict=True):
                    checked[position][copy] = result
            yield checked
