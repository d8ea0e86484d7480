"""The current value of every hyperparameter, for the optimizer (row 0) and for each group."""

import contextlib
import dataclasses
import gc
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_optx.ir.expression import complement_name
from keras_optx.settings.hyperparameters import Number, Setting, evaluate, is_dynamic

FALL_BACK = object()  # As a new value: the group stops overriding.
Key = tuple[int, str]  # (row, name)

# Keras keeps the rate in a `floatx` variable that anyone may assign. While that still holds the rounding
# of the number that we were given, the step uses the number itself, which matters in float64.
FOLLOWS_RATE_VARIABLE = "learning_rate.follows_variable"
ROUNDED_RATE = "learning_rate.rounded"


@dataclasses.dataclass(frozen=True)
class Structure:
    """What a row's values decide about the shape of a step, as opposed to the numbers fed to it."""

    options: tuple[tuple[str, Any], ...]
    off: frozenset[str]


@dataclasses.dataclass(frozen=True)
class _Trace:
    owner: weakref.ref[Any]
    structures: Mapping[tuple[int, bool], Structure]  # By (row, has sparse gradients).
    dynamic: Mapping[Key, Any]
    variables: frozenset[int]


class Settings:
    def __init__(self, specs: Mapping[str, Setting], values: Mapping[str, Any]) -> None:
        self.specs = specs
        self.numbers = [name for name, spec in specs.items() if isinstance(spec, Number)]
        self.rows = [{name: spec.check(values[name], name) for name, spec in specs.items()}]
        self.changed: set[Key] = set()  # Since construction: these are state, and are saved as such.
        # Called around a change. The second is told whether steps need to be planned again.
        self.before_change: Callable[[], None] = lambda: None
        self.after_change: Callable[[bool], None] = lambda reshaped: None
        self._traces: list[_Trace] = []

    def get(self, row: int, name: str) -> Any:
        return self.rows[row].get(name, self.rows[0][name])

    def check(self, row: int, name: str, value: Any, owner: str = "a group") -> Any:
        spec = self.specs.get(name)
        if spec is None or (row > 0 and not spec.per_group):
            allowed = sorted(name for name, spec in self.specs.items() if spec.per_group)
            hint = ' Use the guard `ClipNorm(limit, scope="group")`.' if name == "global_clipnorm" else ""
            raise ValueError(f"`{name}` cannot be set for {owner}.{hint} These can: {', '.join(allowed)}.")
        return spec.check(value, name)

    def change(self, changes: Mapping[Key, Any]) -> None:
        """Makes all the changes, or raises and makes none."""
        self.before_change()
        reshapes = any(self._reshapes(key, value) for key, value in changes.items())
        previous = self.rows
        self.rows = self._rows_with(changes)
        try:
            if reshapes and self._unseen_change():
                gc.collect()  # A graph that was dropped may still be held by a cycle.
                if problem := self._unseen_change():
                    raise ValueError(problem)
            self.after_change(reshapes)
        except BaseException:
            self.rows = previous
            self.after_change(reshapes)
            raise
        self.changed.update(changes)

    @contextlib.contextmanager
    def supposing(self, changes: Mapping[Key, Any]) -> Iterator[None]:
        previous = self.rows
        self.rows = self._rows_with(changes)
        try:
            yield
        finally:
            self.rows = previous

    def structure(self, row: int, sparse: bool = False) -> Structure:
        options, off = [], set()
        for name, spec in self.specs.items():
            value = self.get(row, name)
            if not isinstance(spec, Number):
                options.append((name, value))
            elif _is_off(spec, value) and (value is None or sparse or not spec.traced_when_off):
                off.add(name)
        return Structure(tuple(options), frozenset(off))

    def used_by_any_row(self, names: Iterable[str]) -> set[str]:
        specs: Mapping[str, Any] = self.specs
        return {name for name in names for row in self.rows if name in row and not _is_off(specs[name], row[name])}

    def as_numbers(self, step: int, learning_rate: float, t: float) -> Any:
        """What a rule sees as `h`, for row 0 at `step`, in plain numbers."""
        values = {name: float(evaluate(v, step)) if is_dynamic(v) else v for name, v in self.rows[0].items()}
        return types.SimpleNamespace(**values | {"learning_rate": learning_rate * values["lr_multiplier"], "t": t})

    def dynamic(self) -> dict[Key, Any]:
        """The schedules, callables and variables in force."""
        values = (((row, name), self.get(row, name)) for row in range(len(self.rows)) for name in self.numbers)
        return {key: value for key, value in values if is_dynamic(value)}

    def table(self, rate_dtype: str) -> dict[str, list[float]]:
        """Every number that a step may read, with an entry for each row. Dynamic values hold 0."""
        rows, table = range(len(self.rows)), {}
        for name in self.numbers:
            spec: Any = self.specs[name]
            values = [spec.in_effect(self.get(row, name)) for row in rows]
            table[name] = [0.0 if is_dynamic(value) else value for value in values]
            table[complement_name(name)] = [1 - value for value in table[name]]
        has_variable = not is_dynamic(self.rows[0]["learning_rate"])
        follows = [has_variable and (row == 0 or "learning_rate" not in self.rows[row]) for row in rows]
        table[FOLLOWS_RATE_VARIABLE] = [float(flag) for flag in follows]
        table[ROUNDED_RATE] = np.asarray(table["learning_rate"], rate_dtype).astype("float64").tolist()
        return table

    def record_trace(
        self, owner: object, structures: Mapping[tuple[int, bool], Structure], variables: frozenset[int]
    ) -> None:
        trace = _Trace(weakref.ref(owner), structures, self.dynamic(), variables)
        self._traces = [*(t for t in self._live_traces() if not _same_trace(t, trace)), trace]

    def traced_variables(self) -> set[int]:
        if self._live_traces():
            gc.collect()
        return {index for trace in self._live_traces() for index in trace.variables}

    def forget_traces(self) -> None:
        self._traces = []

    def _live_traces(self) -> list[_Trace]:
        return [trace for trace in self._traces if trace.owner() is not None]

    def _rows_with(self, changes: Mapping[Key, Any]) -> list[dict[str, Any]]:
        rows = [dict(row) for row in self.rows]
        for (row, name), value in changes.items():
            if value is FALL_BACK and row > 0:
                rows[row].pop(name, None)
            else:
                rows[row][name] = self.check(row, name, value)
        return rows

    def _reshapes(self, key: Key, new: Any) -> bool:
        """False for the common change, from one ordinary number to another."""
        spec = self.specs.get(key[1])
        if not isinstance(spec, Number):
            return True
        return any(type(value) is not float or _is_off(spec, value) for value in (self.get(*key), new))

    def _unseen_change(self) -> str | None:
        """Says what a step that is already traced would go on ignoring, if anything."""
        dynamic = self.dynamic()
        for trace in self._live_traces():
            for (row, sparse), traced in trace.structures.items():
                now = self.structure(row, sparse)
                names = [name for name, _ in set(now.options) - set(traced.options)]
                names += traced.off - now.off
                names += [n for n in self.numbers if dynamic.get((row, n)) is not trace.dynamic.get((row, n))]
                if names := [name for name in names if name != "manual_accumulation"]:
                    return (
                        f"This change to `{names[0]}` would not reach a step that is already traced: only a "
                        "number that was in use then can change. Create the optimizer with it in use, or drop the "
                        "traced step (`model.compile` does) before the change."
                    )
        return None


def _is_off(spec: Number, value: Any) -> bool:
    return not is_dynamic(value) and spec.in_effect(value) == spec.off


def _same_trace(a: _Trace, b: _Trace) -> bool:
    return a.owner() is b.owner() and a.variables == b.variables and a.structures == b.structures
