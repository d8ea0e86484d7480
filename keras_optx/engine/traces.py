"""What steps that are already traced have baked in, so that a change which they would miss can be refused."""

import dataclasses
import gc
import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

from keras_optx.settings import Settings, Structure


@dataclasses.dataclass(frozen=True)
class _Trace:
    owner: weakref.ref[Any]
    structures: Mapping[tuple[int, bool], Structure]  # By (group, has sparse gradients).
    dynamic: Mapping[int, Mapping[str, Any]]  # By group.
    variables: frozenset[int]

    def repeats(self, other: "_Trace") -> bool:
        return self.owner() is other.owner() and (self.variables, self.structures) == (
            other.variables,
            other.structures,
        )


class Traces:
    """The traced steps of one optimizer that may still be run."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._traces: list[_Trace] = []

    def record(self, owner: object, kinds: Iterable[tuple[int, bool]], variables: frozenset[int]) -> None:
        """Notes the settings of a step that has just been traced. `owner` lives as long as the trace does."""
        structures = {kind: self._settings.structure(*kind) for kind in kinds}
        dynamic = {group: self._settings.dynamic(group) for group, _ in structures}
        trace = _Trace(weakref.ref(owner), structures, dynamic, variables)
        self._traces = [*(other for other in self._live() if not other.repeats(trace)), trace]

    def forget(self) -> None:
        self._traces = []

    def variables(self) -> set[int]:
        if self._live():
            gc.collect()
        return {index for trace in self._live() for index in trace.variables}

    def check(self, groups: Container[int]) -> None:
        """Raises if a trace would go on ignoring today's settings of those groups."""
        if self._missed(groups):
            gc.collect()  # A graph that was dropped may still be held by a cycle.
            if name := self._missed(groups):
                raise ValueError(
                    f"This change to `{name}` would not reach a step that is already traced: only a "
                    "number that was in use then can change. Create the optimizer with it in use, or drop the "
                    "traced step (`model.compile` does) before the change."
                )

    def _live(self) -> list[_Trace]:
        return [trace for trace in self._traces if trace.owner() is not None]

    def _missed(self, groups: Container[int]) -> str | None:
        for trace in self._live():
            for (group, sparse), traced in trace.structures.items():
                if group in groups:
                    now, dynamic = self._settings.structure(group, sparse), self._settings.dynamic(group)
                    names = [name for name, _ in set(now.options) - set(traced.options)]
                    names += traced.off - now.off
                    names += [n for n in self._settings.numbers if dynamic.get(n) is not trace.dynamic[group].get(n)]
                    if names := [name for name in names if name != "manual_accumulation"]:
                        return names[0]
        return None
