"""Runs a step whose variables are in several places, with one call for each place."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_optx.backends import Copies, Tensor, Variable, backend
from keras_optx.lowering.job import Job, Lowering, Runner, Target


class _Part(NamedTuple):
    """The copies of some of a job's variables that are at one site."""

    site: Hashable
    copy: int
    positions: Sequence[int]
    run: Runner


def _copy_of(gradient: Any, copy: int) -> Any:
    return gradient[copy] if isinstance(gradient, Copies) else gradient


class Spread(Lowering):
    """Every copy of a variable is written. Only the first is measured, since the others would give the same."""

    def __init__(self, by_site: Mapping[Hashable, Lowering]) -> None:
        self._by_site = by_site
        self.name = next((lowering.name for lowering in by_site.values() if not lowering.is_remote), "remote")

    def lower(self, job: Job) -> Runner:
        members: dict[tuple[Hashable, int], dict[int, Sequence[Variable]]] = {}
        for position, columns in enumerate(job.columns):
            for copy, own in enumerate(zip(*map(backend.copies, columns), strict=True)):
                if copy == 0 or job.program.writes:
                    members.setdefault((backend.site(own[0]), copy), {})[position] = own
        parts = []
        for (site, copy), own_columns in members.items():
            own_job = dataclasses.replace(job, columns=list(own_columns.values()), first=0)
            parts.append(_Part(site, copy, list(own_columns), self._by_site[site].lower(own_job)))
        order = np.argsort([position for part in parts if part.copy == 0 for position in part.positions]).tolist()

        def run(gradients: Sequence[Any], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
            measured = []
            for part in parts:
                entries = [job.first + position for position in part.positions]
                own_scalars = [backend.take(x, entries) if len(x.shape) else x for x in scalars]
                own_gradients = [gradients[position][part.copy] for position in part.positions] if gradients else []
                with backend.at(part.site):
                    norms = part.run(own_gradients, own_scalars)
                if part.copy == 0:
                    measured.append(norms)
            return [backend.take(backend.concatenate(pieces), order) for pieces in zip(*measured, strict=True)]

        return run

    @contextlib.contextmanager
    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> Iterator[list[Any]]:
        members: dict[Hashable, list[tuple[int, int]]] = {}
        for position, target in enumerate(targets):
            for copy, variable in enumerate(backend.copies(target.variable)):
                members.setdefault(backend.site(variable), []).append((position, copy))
        checked: list[dict[int, Any]] = [{} for _ in targets]
        with contextlib.ExitStack() as checks:
            for site, own in members.items():
                given = [_copy_of(gradients[position], copy) for position, copy in own]
                results = checks.enter_context(self._by_site[site].checked(given, [targets[i] for i, _ in own]))
                for (position, copy), result in zip(own, results, strict=True):
                    checked[position][copy] = result
            yield checked
