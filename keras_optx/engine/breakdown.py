"""`stats(by=...)`: the statistics of each variable, or of each group."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_optx.engine.engine import Engine
from keras_optx.interface import Remote, Tensor, backend
from keras_optx.settings.groups import DEFAULT_NAME
from keras_optx.settings.hyperparameters import Choice
from keras_optx.state import blocks
from keras_optx.state.entry import Entry
from keras_optx.state.slots import GRAD_NORM, NON_FINITE, UPDATE_NORM

BY = Choice("variable", "group")
NORMS = ("grad_norm", "weight_norm", "update_norm")


class Breakdown:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._measure: tuple[list[Entry], Callable[[], Tensor]] = ([], lambda: [])

    def by(self, by: str) -> dict[str, dict[str, Any]]:
        engine, by = self._engine, BY.check(by, "by")
        if not engine.settings["track_variables"]:
            raise ValueError(f'`stats(by="{by}")` needs an optimizer with `track_variables=True`.')
        engine.check_attached()
        if not (entries := engine.store.listed()):
            return {}
        specs = GRAD_NORM, UPDATE_NORM, *NON_FINITE
        gradients, updates, counts, firsts = (engine.store.counts(spec, entries).get() for spec in specs)
        sizes = dict(zip(NORMS, (gradients, self._weight_norms(entries), updates), strict=True))
        return {
            name: {
                **{key: math.hypot(*(values[i] for i in members)) for key, values in sizes.items()},
                "non_finite_steps": max(counts[i] for i in members),
                "first_non_finite_step": min((firsts[i] - 1 for i in members if firsts[i]), default=None),
            }
            for name, members in self._members(entries, by).items()
        }

    def _members(self, entries: Sequence[Entry], by: str) -> dict[str, list[int]]:
        members: dict[str, list[int]] = {}
        groups, seen = [DEFAULT_NAME, *self._engine.groups.names()], collections.Counter[str]()
        for position, entry in enumerate(entries):
            seen[entry.name] += 1  # Two models may have the same paths.
            path = entry.name if seen[entry.name] == 1 else f"{entry.name} ({seen[entry.name]})"
            members.setdefault(path if by == "variable" else groups[entry.group], []).append(position)
        return members

    def _weight_norms(self, entries: Sequence[Entry]) -> list[float]:
        """Measures the norms of the weights now. A step could not, since it visits only some rows of a table."""
        here = [entry for entry in entries if not isinstance(entry.variable, Remote)]
        if here != self._measure[0]:
            self._measure = here, backend.tracing.traced(functools.partial(_norms_of, here), [e.variable for e in here])
        found = dict(zip(here, backend.on_host(self._measure[1]()).tolist(), strict=True)) if here else {}
        return [
            found[e] if e in found else math.hypot(*map(np.linalg.norm, blocks.pieces(e.variable))) for e in entries
        ]


@backend.tracing.untraced
def _norms_of(entries: Sequence[Entry]) -> Tensor:
    def as_real(entry: Entry) -> Tensor:
        x = backend.placement.unsplit(backend.read(entry.variable))
        return backend.as_pairs(x) if entry.is_complex else backend.cast(x, entry.arithmetic_dtype)

    squares = [backend.cast(backend.sum_of_squares(as_real(entry), None), backend.scalar_dtype) for entry in entries]
    return backend.apply("sqrt", backend.stack(squares))
