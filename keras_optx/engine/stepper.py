"""Runs steps: checks a call, finds or makes its plan, and feeds that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from keras_optx import lowering
from keras_optx.backends import Tensor, Variable, backend
from keras_optx.engine import gradients
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.roster import as_list
from keras_optx.settings import DEFAULT, hyperparameters
from keras_optx.state.slots import ACCUMULATOR, UPDATES
from keras_optx.state.store import Entry
from keras_optx.step.plan import Action, Member, Plan
from keras_optx.step.scalars import Sources

_MAX_PLANS = 32


class Gathered(NamedTuple):
    action: Action
    entries: tuple[Entry, ...]
    gradients: list[Any]  # Of those entries that have one.
    kinds: tuple[int, ...]


class Stepper:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._planned_revision = engine.revision
        self._last_call: tuple[Sequence[Variable], tuple[Entry, ...], int] = ((), (), 0)
        self.lowering_name: str | None = None
        self.calls = 0

    def entries_for(self, action: Action, variables: Any) -> tuple[Entry, ...]:
        """Those of a call's variables, which get their state if they are new."""
        engine, owner = self._engine, self._engine.owner
        if action is Action.ACCUMULATE and engine.micro_batches > 1:
            raise ValueError("Use either `accumulate` or `gradient_accumulation_steps`, not both.")
        if variables is None and not owner.built:
            variables = engine.link.bound_variables()
            if variables is None:
                raise ValueError(
                    "When passing `grads` without `variables`, the optimizer must already be built. "
                    "Call `optimizer.build(variables)` or `optimizer.bind(model)` first."
                )
        if action is Action.ACCUMULATE and not engine.settings["manual_accumulation"]:
            backend.once(lambda: engine.change({(DEFAULT, "manual_accumulation"): True}))
        if variables is None:
            return tuple(engine.store.listed())
        variables = as_list(variables, "trainable_variables")
        last, entries, enrolments = self._last_call
        if entries and enrolments == engine.roster.enrolments and list(map(id, variables)) == list(map(id, last)):
            return entries
        if not owner.built or not all(map(engine.store.find, variables)):
            backend.check_context(engine.iterations, list(filter(backend.is_variable, variables)))
            backend.once(lambda: owner.build(variables))
        entries = engine.enrol(variables)
        self._last_call = variables, entries, engine.roster.enrolments
        return entries

    def accumulating(self) -> tuple[Entry, ...]:
        entries = self._engine.store.listed() if self._engine.settings["manual_accumulation"] else ()
        return tuple(entry for entry in entries if ACCUMULATOR in entry.needs.slots)

    def gather(
        self, action: Action, entries: tuple[Entry, ...], given: Sequence[Any] | None, then: Callable[[Gathered], None]
    ) -> None:
        """Checks the gradients, and calls `then` with them once for all replicas, which so clip and skip alike.

        They are summed over the replicas, but for those that each replica is to accumulate by itself.
        """
        backend.check_context(self._engine.iterations, [entries[0].variable])
        checked, kinds = ([], (gradients.DENSE,) * len(entries)) if given is None else gradients.check(given, entries)
        accumulates = action is not Action.APPLY or self._engine.micro_batches > 1
        if accumulates and backend.is_asynchronous():
            raise NotImplementedError(
                "Gradients cannot be accumulated under `ParameterServerStrategy`: workers would add to the sums "
                "while others apply them. Add up the gradients of several batches in the step, and apply them once."
            )
        if backend.replica_count() == 1:
            return backend.together(lambda own: then(Gathered(action, entries, own, kinds)), checked)
        self._check_loss_scaling()
        variables = [entry.variable for entry, kind in zip(entries, kinds, strict=True) if kind != gradients.ABSENT]

        def sum_and_go_on(each: list[Any]) -> None:
            totals = backend.summed(each, variables[: len(each)], with_mirrored=not accumulates)
            then(Gathered(action, entries, totals, kinds))

        backend.together(sum_and_go_on, checked)

    @exclusive
    def run(self, gathered: Gathered, unscale: Tensor = None) -> None:
        engine, (_, entries, checked, _) = self._engine, gathered
        plan = self._plan_for(gathered, is_scaled=unscale is not None)
        scheduled = [hyperparameters.evaluate(value, engine.iterations) for value in engine.schedules.values]
        if unscale is not None:
            scheduled.append(unscale)
        if (trace := backend.current_trace([engine.iterations.value, *checked[:1]])) is not None:
            self._record(trace, plan)
        constrained = [e for e in plan.moved if e.variable.constraint is not None]
        counts = self._counts(constrained) if constrained and plan.may_hold_back else None
        plan.run(checked, scheduled)
        self._constrain(constrained, counts)
        if (period := engine.settings["broadcast_every"]) and plan.updates:
            self._broadcast_if_due(period, entries)
        self.calls += 1
        self.lowering_name = plan.lowering_name

    def _plan_for(self, gathered: Gathered, is_scaled: bool) -> Plan:
        action, entries, _, kinds = gathered
        if self._planned_revision != self._engine.revision:
            self._plans, self._planned_revision = {}, self._engine.revision
        copies = tuple(map(id, backend.copies(self._engine.iterations)))
        key = (action, entries, kinds, is_scaled, lowering.situation(), copies)
        plan = self._plans.pop(key, None) or self._plan(action, entries, kinds, is_scaled)
        self._plans[key] = plan
        if len(self._plans) > _MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def _plan(self, action: Action, entries: Sequence[Entry], kinds: Sequence[int], is_scaled: bool) -> Plan:
        engine, variant = self._engine, self._engine.roster.variant
        backend.check_context(engine.iterations, [entry.variable for entry in entries])
        members = [
            Member(entry, variant(entry, kind == gradients.SPARSE, kind == gradients.HALF))
            for entry, kind in zip(entries, kinds, strict=True)
            if kind != gradients.ABSENT
        ]
        for entry, own in members:
            if own.sparse and not entry.has_been_sparse:
                entry.has_been_sparse, self._plans = True, {}
        present = {entry for entry, _ in members}
        others = engine.store.listed() if action is Action.APPLY and engine.micro_batches > 1 else ()
        absent = [Member(entry, variant(entry)) for entry in others if entry not in present]
        if action in (Action.APPLY, Action.ACCUMULATE):
            self._warn_of_slow_paths(members)
        sources = Sources(
            engine.store,
            engine.table.keys,
            engine.schedules,
            engine.iterations,
            engine.rate_variable,
            micro_batches=engine.micro_batches,
            seed=engine.settings["seed"],
            unscale=None if is_scaled else 1 / (engine.settings["loss_scale_factor"] or 1),
        )
        involved = [entry for entry, _ in (*members, *absent)]
        variables = engine.variables_of(involved)
        return lowering.lower(
            lambda chosen: Plan(action, members, absent, engine.formulas, sources, chosen, variables),
            [entry.variable for entry in involved],
            home=engine.iterations,
        )

    def _broadcast_if_due(self, period: int, entries: Sequence[Entry]) -> None:
        if backend.replica_count() > 1:
            variables = self._engine.variables_of(entries)
            is_due = backend.read(self._engine.iterations) % (period * self._engine.micro_batches) == 0
            backend.when(is_due, lambda: backend.broadcast_variables(variables), variables)

    def _record(self, trace: object, plan: Plan) -> None:
        if trace is backend and (model := self._engine.link.look().model):
            trace = model.train_function or trace
        kinds = {(entry.group, variant.sparse) for entry, variant in plan.members}
        self._engine.traces.record(trace, kinds, frozenset(entry.index for entry, _ in plan.members))

    def _counts(self, entries: Sequence[Entry]) -> Tensor:
        return self._engine.store.counts(UPDATES, entries).read() + 0

    def _constrain(self, entries: Sequence[Entry], counts_before: Tensor) -> None:
        """Constraints are arbitrary code, so they run after the fused step, on the variables that it moved."""
        moves = None if counts_before is None else backend.unstack(self._counts(entries) - counts_before)
        for i, entry in enumerate(entries):
            variable: Variable = entry.variable
            value = backend.gradient(variable.constraint(variable), entry.shape, entry.dtype, entry.name)
            if moves is not None:
                value = backend.apply("where", moves[i], value, backend.read(variable))
            backend.write(variable, value)

    def _warn_of_slow_paths(self, members: Sequence[Member]) -> None:
        engine = self._engine
        for entry, variant in members:
            if entry.group != DEFAULT and engine.settings.groups[entry.group].get("lazy") and not variant.sparse:
                cause = (
                    "a regularizer or a dense use" if backend.has_sparse_gradients else "JAX has no sparse gradients"
                )
                cause = cause if entry.needs.is_elementwise else "a rule that takes whole tensors"
                engine.warn_once(
                    ("dense", entry.group),
                    f"Variable '{entry.name}' is in a lazy group, but its gradient is dense, so every row is "
                    f"updated. The likely cause: {cause}.",
                )
        if any(variant.sparse for _, variant in members) and engine.link.look().stock_loss_scaling:
            engine.warn_once(
                "loss scaling",
                "Keras's LossScaleOptimizer builds a mask as large as the table to check a sparse gradient. "
                "Pass `keras_optx.LossScaleOptimizer(optimizer)` to `compile`, which checks the given rows alone.",
            )

    def _check_loss_scaling(self) -> None:
        if self._engine.link.look().stock_loss_scaling:
            message = (
                "Keras's LossScaleOptimizer looks for overflow on one replica alone, so weights can turn NaN and "
                "workers can hang. Pass `keras_optx.LossScaleOptimizer(optimizer)` to `compile`, which looks at all."
            )
            if backend.has_other_workers():
                raise NotImplementedError(message)
            self._engine.warn_once("loss scaling", message)
