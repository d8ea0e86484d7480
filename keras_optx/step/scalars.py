"""The numbers that programs read: one for all variables, or a vector with an entry for each."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from keras_optx.backends import Tensor, backend
from keras_optx.ir.expression import Norm, complement_name
from keras_optx.lowering import norms
from keras_optx.state import names
from keras_optx.state.store import Store


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where scalars come from, whichever variables they are for."""

    store: Store
    iterations: keras.Variable  # Counts micro-batches.
    rate_variable: keras.Variable | None
    micro_batches: int
    seed: int
    unscale: float | None  # None: it is the last of the scheduled values.
    # For each dynamic hyperparameter: which scheduled value holds for which rows of the settings.
    scheduled_rows: Mapping[str, Mapping[int, Sequence[int]]]


class Scalars:
    """Computes each scalar when it is first asked for, and keeps it, so that it holds for the whole phase."""

    def __init__(self, sources: Sources, scheduled: Sequence[Tensor], indices: Sequence[int], rows: Sequence[int]):
        self._sources = sources
        self._scheduled = scheduled
        self._indices = indices
        self._rows = rows
        self._values: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            self._values[name] = self._compute(name)
        return self._values[name]

    def optimizer_rate(self) -> Tensor:
        """The learning rate of the optimizer itself, whatever its groups do."""
        for position, rows in self._sources.scheduled_rows.get("learning_rate", {}).items():
            if 0 in rows:
                return self._scheduled[position]
        return self[names.RATE_VARIABLE]

    def add_norm(self, norm: Norm, per_variable: Tensor) -> None:
        """Pools the norms of single variables over the norm's scope."""
        rows = sorted(set(self._rows))
        if norm.scope == "variable":
            pooled = per_variable
        elif norm.scope == "global" or len(rows) == 1:
            pooled = norms.pool(per_variable, norm.order)
        else:
            members = self._constant(np.equal.outer(rows, self._rows))
            per_group = norms.pool(backend.apply("where", members, per_variable, members), norm.order)
            pooled = backend.take(per_group, np.searchsorted(rows, self._rows).tolist())
        self._values[norm.label] = pooled

    def _compute(self, name: str) -> Tensor:
        sources, dtype = self._sources, backend.scalar_dtype
        if name.startswith(names.COUNT_PREFIX):
            counter = sources.store.counters[name.removeprefix(names.COUNT_PREFIX)]
            return backend.cast(counter.read(self._indices), dtype)
        if name.startswith(names.PERIOD_PREFIX):
            updates = backend.read(sources.iterations) // sources.micro_batches + 1
            return backend.cast(updates % int(name.removeprefix(names.PERIOD_PREFIX)) == 0, dtype)
        if name == names.RATE_VARIABLE:
            variable = sources.rate_variable
            return self._constant(0) if variable is None else backend.cast(backend.read(variable), dtype)
        if name == names.UNSCALE:
            return self._scheduled[-1] if sources.unscale is None else self._constant(sources.unscale)
        if name == names.MICRO_BATCHES:
            return self._constant(sources.micro_batches)
        if name == names.SEED:
            return self._constant(sources.seed)
        if name == names.SIZE:
            sizes = {entry.index: math.prod(entry.shape) for entry in sources.store.entries.values()}
            return self._constant([sizes[index] for index in self._indices])
        return self._hyperparameter(name)

    def _hyperparameter(self, name: str) -> Tensor:
        value, plain_name = self._table[name], name.removeprefix(complement_name(""))
        for position, rows in self._sources.scheduled_rows.get(plain_name, {}).items():
            applies = np.isin(self._rows, rows)
            scheduled = self._scheduled[position] if name == plain_name else 1 - self._scheduled[position]
            if applies.all():
                value = scheduled
            elif applies.any():
                value = backend.apply("where", self._constant(applies), scheduled, value)
        return value

    @functools.cached_property
    def _table(self) -> dict[str, Tensor]:
        store, is_shared = self._sources.store, len(set(self._rows)) == 1
        table = backend.take(backend.read(store.table), self._rows[:1] if is_shared else self._rows, axis=1)
        parts = backend.unstack(backend.reshape(table, (-1,)) if is_shared else table)
        return dict(zip(store.table_names, parts, strict=True))

    def _constant(self, value: object) -> Tensor:
        return backend.constant(value, backend.scalar_dtype)
