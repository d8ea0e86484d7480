"""The numbers that programs read: one for all variables, or a vector with an entry for each."""

import dataclasses
import enum
import functools
import math
import zlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optx.interface import Tensor, backend
from keras_optx.ir.expression import Complement, Norm
from keras_optx.ir.slots import SlotSpec
from keras_optx.lowering import norms
from keras_optx.settings import DEFAULT
from keras_optx.settings.table import RATE_SCALE, Schedules, rate_scale_in
from keras_optx.state.counters import Counts
from keras_optx.state.entry import Entry
from keras_optx.state.store import Store


class Fact(enum.Enum):
    """Scalars that are not in the table of hyperparameters."""

    RATE_VARIABLE = enum.auto()
    UNSCALE = enum.auto()
    MICRO_BATCHES = enum.auto()
    SEED = enum.auto()
    SIZE = enum.auto()
    ABSENT = enum.auto()
    STEP = enum.auto()  # The number of the optimizer's update, from 1.


@dataclasses.dataclass(frozen=True)
class EveryNth:
    """1 on every n-th update of the optimizer, and 0 otherwise."""

    period: int


@dataclasses.dataclass(frozen=True)
class OfEachVariable:
    """Each variable's `OwnNumber` of that name."""

    name: str


class StepInputs(NamedTuple):
    """The tensors that a step is given beside its gradients."""

    schedules: Sequence[Tensor]  # Their values, in the order of `Schedules`.
    absent: Tensor = None  # For each variable, whether its gradient is only a stand-in for `None`.
    unscale: Tensor = None  # One over a dynamic loss scale.

    def flat(self) -> list[Tensor]:
        """The inputs as one list, as a compiled step takes them."""
        return [*self.schedules, *(x for x in (self.absent, self.unscale) if x is not None)]


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where scalars come from, whichever variables they are for."""

    store: Store
    table_keys: Sequence[Hashable]
    schedules: Schedules
    iterations: keras.Variable  # Counts micro-batches.
    rate_variable: keras.Variable | None
    micro_batches: int
    seed: int
    unscale: float | None  # None: it is among the inputs.
    has_stand_ins: bool

    def inputs_of(self, flat: Sequence[Tensor]) -> StepInputs:
        count = len(self.schedules.values)
        return StepInputs(
            flat[:count], flat[count] if self.has_stand_ins else None, flat[-1] if self.unscale is None else None
        )


class Lineup:
    """The variables of a phase, in order, with what every step needs to know of them."""

    def __init__(self, by_position: Mapping[int, Entry], store: Store) -> None:
        self.positions, entries = list(by_position), list(by_position.values())
        self.groups = [entry.group for entry in entries]
        self.distinct_groups = sorted(set(self.groups))
        self.sizes = [math.prod(entry.shape) for entry in entries]
        self._entries = entries
        self._own_numbers: dict[str, list[float]] = {}
        self._store = store
        self._counts: dict[SlotSpec, Counts] = {}
        self._views: tuple[Tensor, dict[Hashable, Tensor]] = (None, {})

    def hyperparameters(self, keys: Sequence[Hashable]) -> dict[Hashable, Tensor]:
        """The rows of the table: each one number if the variables share a group, and otherwise a vector."""
        table = backend.read(self._store.table)
        if len(self.distinct_groups) > 1:
            return dict(zip(keys, backend.unstack(backend.take(table, self.groups, axis=1)), strict=True))
        if table is self._views[0]:
            return self._views[1]
        column = backend.reshape(table, (-1,)) if table.shape[1] == 1 else table[:, self.groups[0]]
        rows = dict(zip(keys, backend.unstack(column), strict=True))
        if backend.tracing.current_trace(list(rows.values())) is None:
            self._views = table, rows  # On PyTorch the table is written in place, and these views go on showing it.
        return rows

    def own_numbers(self, name: str) -> list[float]:
        if name not in self._own_numbers:
            self._own_numbers[name] = [float(dict(entry.options)[name]) for entry in self._entries]
        return self._own_numbers[name]

    def counts(self, spec: SlotSpec) -> Counts:
        if spec not in self._counts:
            self._counts[spec] = self._store.counts(spec, self._entries)
        return self._counts[spec]


class Scalars:
    """Computes each scalar when it is first asked for, and keeps it, so that it holds for the whole phase."""

    def __init__(self, sources: Sources, inputs: StepInputs, lineup: Lineup) -> None:
        self._sources = sources
        self._inputs = inputs
        self._lineup = lineup
        self._values: dict[Hashable, Tensor] = {}

    def __getitem__(self, key: Hashable) -> Tensor:
        if key not in self._values:
            self._values[key] = self._compute(key)
        return self._values[key]

    def __setitem__(self, norm: Norm, value: Tensor) -> None:
        self._values[norm] = value

    def optimizer_rate(self) -> Tensor:
        """The learning rate of the optimizer itself, whatever its groups do."""
        for position, groups in self._sources.schedules.groups.get("learning_rate", {}).items():
            if DEFAULT in groups:
                return self._inputs.schedules[position] * rate_scale_in(backend.read(self._sources.store.table))
        return self[Fact.RATE_VARIABLE]

    def pool(self, norm: Norm, per_variable: Tensor) -> Tensor:
        """Pools the norms of single variables over the norm's scope."""
        groups, distinct = self._lineup.groups, self._lineup.distinct_groups
        if self._sources.has_stand_ins:
            per_variable = backend.apply("where", self[Fact.ABSENT], _literal(0), per_variable)
        if norm.scope == "variable":
            return per_variable
        if norm.scope == "global" or len(distinct) == 1:
            return norms.pool(per_variable, norm.order)
        members = _literal(np.equal.outer(distinct, groups))
        per_group = norms.pool(backend.apply("where", members, per_variable, members), norm.order)
        return backend.take(per_group, np.searchsorted(distinct, groups).tolist())

    def _compute(self, key: Hashable) -> Tensor:
        sources, dtype = self._sources, backend.scalar_dtype
        match key:
            case SlotSpec():
                return backend.cast(self._lineup.counts(key).read(), dtype)
            case EveryNth(period):
                return backend.cast(next_update(sources.iterations, sources.micro_batches) % period == 0, dtype)
            case Fact.STEP:
                return backend.cast(next_update(sources.iterations, sources.micro_batches), dtype)
            case Fact.RATE_VARIABLE:
                variable = sources.rate_variable
                return _literal(0) if variable is None else backend.cast(backend.read(variable), dtype)
            case Fact.UNSCALE:
                return self._inputs.unscale if sources.unscale is None else _literal(sources.unscale)
            case Fact.MICRO_BATCHES:
                return _literal(sources.micro_batches)
            case Fact.SEED:
                return _literal(_folded(sources.seed))
            case Fact.SIZE:
                return _literal(self._lineup.sizes)
            case OfEachVariable(name):
                return _literal(self._lineup.own_numbers(name))
            case Fact.ABSENT:
                return backend.take(self._inputs.absent, self._lineup.positions)
        return self._hyperparameter(key)

    def _hyperparameter(self, key: Any) -> Tensor:
        value, name = self._table[key], key.name if isinstance(key, Complement) else key
        for position, groups in self._sources.schedules.groups.get(name, {}).items():
            applies = np.isin(self._lineup.groups, groups)
            scheduled = self._inputs.schedules[position]
            scheduled = scheduled * self._table[RATE_SCALE] if name == "learning_rate" else scheduled
            scheduled = scheduled if key is name else 1 - scheduled
            if applies.all():
                value = scheduled
            elif applies.any():
                value = backend.apply("where", _literal(applies), scheduled, value)
        return value

    @functools.cached_property
    def _table(self) -> dict[Hashable, Tensor]:
        return self._lineup.hyperparameters(self._sources.table_keys)


def next_update(iterations: keras.Variable, micro_batches: int) -> Tensor:
    done = backend.read(iterations)
    return (done if micro_batches == 1 else done // micro_batches) + 1


def _folded(seed: int) -> int:
    """The 24 bits of the seed that a float32 kernel gets."""
    return seed if seed < 1 << 24 else zlib.crc32(seed.to_bytes(8, "little")) >> 8


def _literal(value: object) -> Tensor:
    return backend.literal(value, backend.scalar_dtype)
