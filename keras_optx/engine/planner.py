"""Finds the plan for a call, and makes one only if no earlier plan would do."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from keras_optx import lowering
from keras_optx.engine import gradients
from keras_optx.engine.engine import Engine
from keras_optx.interface import backend, sparse
from keras_optx.settings import DEFAULT
from keras_optx.state.entry import Entry
from keras_optx.step.plan import Action, Member, Plan
from keras_optx.step.scalars import Sources

_WHOLE_PLANS_KEPT = 32  # Or as many more as they are smaller.


class Call(NamedTuple):
    """All that a call's plan depends on, beside the optimizer itself."""

    action: Action
    entries: tuple[Entry, ...]
    kinds: tuple[int, ...]
    is_scaled: bool
    has_stand_ins: bool
    obstacle: str | None = None  # To the native lowering.
    is_part: bool = False


class _Recent:
    """The plans that were used last."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}
        self._members = 0

    def get(self, key: Hashable, make: Callable[[], Plan], room: int) -> Plan:
        if (plan := self._plans.pop(key, None)) is None:
            plan = make()
            self._members += len(plan.members)
            while self._members > room:
                self._members -= len(self._plans.pop(next(iter(self._plans))).members)
        self._plans[key] = plan
        return plan


class Planner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._by_call = _Recent()  # Quick to look up, and good until the settings change their structure.
        self._by_content = _Recent()
        self._revision = engine.revision
        self._dropped_slots = 0

    def plan_for(self, call: Call) -> Plan:
        engine, store = self._engine, self._engine.store
        if self._revision != engine.revision:
            self._by_call, self._revision = _Recent(), engine.revision
        if self._dropped_slots != engine.roster.dropped_slots:  # The plans would keep them in memory.
            self._by_content, self._dropped_slots = _Recent(), engine.roster.dropped_slots
        setting = (lowering.situation(), *map(id, backend.placement.copies(engine.iterations)))
        others = len(store.entries) if engine.micro_batches > 1 else None
        return self._by_call.get((call, setting, others), lambda: self._plan(call, setting), self._room())

    def _room(self) -> int:
        return _WHOLE_PLANS_KEPT * len(self._engine.store.entries)

    def _plan(self, call: Call, setting: Hashable) -> Plan:
        engine, variant, action = self._engine, self._engine.roster.variant, call.action
        backend.placement.check_context(engine.iterations, [entry.variable for entry in call.entries])
        members = [
            Member(entry, variant(entry, kind == gradients.SPARSE, kind == gradients.HALF, call.has_stand_ins))
            for entry, kind in zip(call.entries, call.kinds, strict=True)
            if kind != gradients.ABSENT
        ]
        for entry, own in members:
            if own.sparse and not entry.has_been_sparse:
                entry.has_been_sparse = True
                engine.revision += 1
        present = {entry for entry, _ in members}
        all_entries = call.entries if call.is_part else engine.store.listed()
        others = all_entries if action is Action.APPLY and engine.micro_batches > 1 else ()
        absent = [Member(entry, variant(entry)) for entry in others if entry not in present]
        if action in (Action.APPLY, Action.ACCUMULATE) and not call.has_stand_ins:
            warn_of_slow_paths(engine, call.entries, call.kinds)
        sources = Sources(
            engine.store,
            engine.table.keys,
            engine.schedules,
            engine.iterations,
            engine.rate_variable,
            micro_batches=engine.micro_batches,
            seed=engine.settings["seed"],
            unscale=None if call.is_scaled else 1 / (engine.settings["loss_scale_factor"] or 1),
            has_stand_ins=call.has_stand_ins,
        )
        involved = [entry for entry, _ in (*members, *absent)]
        variables = engine.variables_of(involved)

        def make() -> Plan:
            return lowering.lower(
                lambda chosen: Plan(action, members, absent, engine.formulas, sources, chosen, variables, call.is_part),
                [entry.weight for entry in involved],
                home=engine.iterations,
                obstacle=call.obstacle,
                is_elementwise=all(entry.needs.is_elementwise for entry in involved),
            )

        # The variants hold the other settings.
        of_entries = ((entry.group, entry.options, entry.has_been_sparse) for entry in involved)
        content: tuple[Any, ...] = (*members, *absent, *of_entries)
        key = (call, setting, content, engine.schedules.layout, tuple(map(id, variables)))
        return self._by_content.get(key, make, self._room())


def warn_of_slow_paths(engine: Engine, entries: Sequence[Entry], kinds: Sequence[int]) -> None:
    for entry, kind in zip(entries, kinds, strict=True):
        if engine.settings.get(entry.group, "lazy") and kind in (gradients.DENSE, gradients.HALF):
            is_table = id(entry.variable) in engine.lookups or entry.role.kind == "embedding"
            if is_table or (entry.group != DEFAULT and "lazy" in engine.settings.groups[entry.group]):
                engine.warn_once(
                    ("dense", entry if is_table else entry.group),
                    f"Variable '{entry.name}' is {'lazy' if is_table else 'in a lazy group'}, but its gradient is "
                    f"dense, so every row is updated. The cause: {_why_dense(engine, entry)}.",
                )


def _why_dense(engine: Engine, entry: Entry) -> str:
    if backend.name not in sparse.SPARSE_BACKENDS:
        return sparse.NO_SPARSE_GRADIENTS
    if obstacle := entry.obstacle_to_rows():
        return obstacle
    if getattr(entry.variable, "regularizer", None):
        return "it has a regularizer; use `l2` or `weight_decay` instead"
    if obstacle := engine.lookups.get(id(entry.variable)):
        return obstacle
    if not backend.lookups or id(entry.variable) in engine.lookups:
        others = ", or it is looked up under `vmap`, `remat` or `scan`, or other code uses its gradient first"
        return f"it has a dense use, as tied weights have{others if backend.lookups else ''}"
    return (
        "no lookup of it with `keras.ops.take` was seen. A loop of your own needs "
        "`keras_optx.sparse_gradients(model)`. On PyTorch, `torch.nn.Embedding` needs `sparse=True`, and "
        "`torch.compile`, `ModelParallel` and a `DistributedDataParallel` of your own hide lookups"
    )
