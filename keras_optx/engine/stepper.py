"""Runs steps: checks a call, and feeds its plan."""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, NamedTuple

from keras_optx import lowering
from keras_optx.engine import averaging, gradients, training
from keras_optx.engine.engine import Engine
from keras_optx.engine.exclusive import exclusive, uninterrupted
from keras_optx.engine.planner import Call, Planner, warn_of_slow_paths
from keras_optx.engine.roster import as_list
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.settings import DEFAULT, hyperparameters
from keras_optx.state.entry import Entry
from keras_optx.state.slots import ACCUMULATOR, UPDATES
from keras_optx.step.order import Order
from keras_optx.step.plan import Action, Plan
from keras_optx.step.scalars import StepInputs
from keras_optx.step.tallies import Update, joined, note_update


class Gathered(NamedTuple):
    """A call whose gradients have been checked, and summed over the replicas."""

    action: Action
    entries: tuple[Entry, ...]
    gradients: list[Any]  # Of those entries that have one.
    kinds: tuple[int, ...]


class Stepper:
    """Runs the steps of one optimizer."""

    _by_owner: "weakref.WeakValueDictionary[int, Stepper]" = weakref.WeakValueDictionary()

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._planner = Planner(engine)
        self._last_call: tuple[list[Variable], tuple[Entry, ...], int] = ([], (), 0)
        self.last_lowering: lowering.Lowering | None = None
        self.last_order: Order | None = None
        self._by_owner[id(engine.owner)] = self

    @classmethod
    def all_in(cls, optimizer: Any) -> list["Stepper"]:
        """The stepper of one of our optimizers, or the steppers within loss scaling or a `MultiOptimizer`."""
        return [stepper for inner in keras_internals.unwrap_all(optimizer) if (stepper := cls._by_owner.get(id(inner)))]

    @classmethod
    def any_exists(cls) -> bool:
        return bool(cls._by_owner)

    def variables_for(self, action: Action, variables: Any) -> list[Variable] | None:
        """Checks a call, and gives its variables, or `None` for all that are being trained."""
        engine = self.engine
        averaging.check_may_step(engine)
        if action is Action.ACCUMULATE and engine.micro_batches > 1:
            raise ValueError("Use either `accumulate` or `gradient_accumulation_steps`, not both.")
        if variables is None and not engine.owner.built and (variables := engine.link.bound_variables()) is None:
            raise ValueError(
                "When passing `grads` without `variables`, the optimizer must already be built. "
                "Call `optimizer.build(variables)` or `optimizer.bind(model)` first."
            )
        if action is Action.ACCUMULATE and not engine.settings["manual_accumulation"]:
            backend.placement.once(lambda: engine.change({(DEFAULT, "manual_accumulation"): True}))
        return None if variables is None else as_list(variables, "trainable_variables")

    def entries_of_last_call(self, variables: Sequence[Variable] | None) -> tuple[Entry, ...] | None:
        """The entries of `variables`, if they are known without looking each one up."""
        if variables is None:
            return tuple(self.engine.store.listed())
        last, entries, enrolments = self._last_call
        is_same = len(variables) == len(last) and all(map(operator.is_, variables, last))
        return entries if entries and is_same and enrolments == self.engine.roster.enrolments else None

    def enrol(self, variables: Sequence[Variable]) -> tuple[Entry, ...]:
        entries = tuple(self.engine.roster.enrol(variables))
        self._last_call = list(variables), entries, self.engine.roster.enrolments
        return entries

    def accumulating(self) -> tuple[Entry, ...]:
        entries = self.engine.store.listed() if self.engine.settings["manual_accumulation"] else ()
        return tuple(entry for entry in entries if ACCUMULATOR in entry.needs.slots)

    def gather(
        self, action: Action, entries: tuple[Entry, ...], given: Sequence[Any] | None, then: Callable[[Gathered], None]
    ) -> None:
        """Checks the gradients, and calls `then` with them once for all replicas, which so clip and skip alike.

        They are summed over the replicas, but for those that each replica is to accumulate by itself.
        """
        backend.placement.check_context(self.engine.iterations, [entries[0].variable])
        if self.engine.store.at_average and action is not Action.ZERO_GRAD:
            backend.placement.once(lambda: averaging.return_to_training(self.engine))
        checked, kinds = ([], (gradients.DENSE,) * len(entries)) if given is None else gradients.check(given, entries)
        accumulates = action is not Action.APPLY or self.engine.micro_batches > 1
        if accumulates and backend.placement.is_asynchronous():
            raise NotImplementedError(
                "Gradients cannot be accumulated under `ParameterServerStrategy`: workers would add to the sums "
                "while others apply them. Add up the gradients of several batches in the step, and apply them once."
            )
        if backend.placement.replica_count() == 1:
            return backend.placement.together(lambda own: then(Gathered(action, entries, own, kinds)), checked)
        present = [entry for entry, kind in zip(entries, kinds, strict=True) if kind != gradients.ABSENT]
        apart = {i for i, entry in enumerate(present) if accumulates and entry.accumulates_apart}

        def sum_and_go_on(each: list[Any]) -> None:
            totals = backend.placement.summed(each, [entry.weight for entry in present[: len(each)]], but=apart)
            then(Gathered(action, entries, totals, kinds))

        backend.placement.together(sum_and_go_on, checked)

    def scheduled(self) -> list[Tensor]:
        return [hyperparameters.evaluate(value, self.engine.iterations) for value in self.engine.schedules.values]

    @exclusive
    def run(self, gathered: Gathered, unscale: Tensor = None) -> None:
        engine, (action, entries, checked, kinds) = self.engine, gathered
        scheduled = self.scheduled()
        trace = backend.tracing.current_trace([engine.iterations.value, *checked[:1]])
        has_stand_ins = gradients.ABSENT in kinds and trace is None and lowering.compiles_each_plan()
        absent = None
        if has_stand_ins:
            warn_of_slow_paths(engine, entries, kinds)
            checked, kinds, absent = gradients.with_stand_ins(checked, kinds, entries)
        inputs = StepInputs(scheduled, absent, unscale)
        plan, admitted = self._plan_for(
            Call(action, entries, kinds, unscale is not None, has_stand_ins), checked, inputs
        )
        if trace is not None:
            self._record(trace, plan)
        with uninterrupted():
            with self._around(plan):
                plan.run(admitted, inputs)
            if (period := engine.settings["broadcast_every"]) and plan.updates:
                self._broadcast_if_due(period, entries)
            self._note_call()
            self.last_lowering = plan.lowering
            if checked:
                self.last_order = plan.order
                # Outside XLA, the portable step is a program of its own.
                plan.order.is_apart = trace is None or not (plan.lowering.is_native or backend.tracing.in_xla())

    def run_part(self, gathered: Gathered, scheduled: Sequence[Tensor]) -> list[Update]:
        """Moves some of a step's variables. `end_parts` has to follow."""
        (action, entries, checked, kinds), inputs = gathered, StepInputs(scheduled)
        plan, admitted = self._plan_for(Call(action, entries, kinds, False, False, is_part=True), checked, inputs)
        self.last_lowering = plan.lowering
        with self._around(plan):
            return plan.run_part(admitted, inputs)

    @exclusive
    @uninterrupted()
    def end_parts(self, updates: Sequence[Update], count: int, moved: Set[Entry], scheduled: Sequence[Tensor]) -> None:
        engine = self.engine
        if engine.micro_batches > 1 and (others := tuple(e for e in engine.store.listed() if e not in moved)):
            self.run_part(Gathered(Action.APPLY, others, [], (gradients.ABSENT,) * len(others)), scheduled)  # Clears.
        if updates:
            note_update(engine.store, joined(updates), is_scaled=False)
        backend.add(engine.iterations, 1)
        self._note_call()
        self.last_order = Order(parts=count, is_released=True)

    def _plan_for(self, call: Call, checked: list[Any], inputs: StepInputs) -> tuple[Plan, list[Any]]:
        """Returns a plan for the call, and the gradients in the form that the plan takes."""
        plan = self._planner.plan_for(call)
        while (admitted := plan.admit(checked, inputs)) is None:
            plan = self._planner.plan_for(call._replace(obstacle="the step has a tensor that is not plain memory"))
        return plan, admitted

    def _note_call(self) -> None:
        if step := training.model_step():
            step.engines.add(self.engine)

    @contextlib.contextmanager
    def _around(self, plan: Plan) -> Iterator[None]:
        constrained = [entry for entry in plan.moved if entry.variable.constraint is not None]
        counts = self._counts(constrained) if constrained and plan.may_hold_back else None
        for entry in plan.complex:
            backend.write(entry.weight, backend.as_pairs(backend.read(entry.variable)))
        yield
        for entry in plan.complex:
            backend.write(entry.variable, backend.as_complex(backend.read(entry.weight)))
        self._constrain(constrained, counts)

    def _broadcast_if_due(self, period: int, entries: Sequence[Entry]) -> None:
        if backend.placement.replica_count() > 1:
            variables = self.engine.variables_of(entries)
            is_due = backend.read(self.engine.iterations) % (period * self.engine.micro_batches) == 0
            backend.tracing.when(is_due, lambda: backend.placement.broadcast_variables(variables), variables)

    def _record(self, trace: object, plan: Plan) -> None:
        # A backend that cannot tell how long a trace lives gives its `tracing`. Keras's dies with its function.
        if trace is backend.tracing and (model := self.engine.link.stepping_model()):
            trace = model.train_function or trace
        kinds = {(entry.group, variant.sparse) for entry, variant in plan.members}
        self.engine.traces.record(trace, kinds, frozenset(entry.index for entry, _ in plan.members))

    def _counts(self, entries: Sequence[Entry]) -> Tensor:
        return self.engine.store.counts(UPDATES, entries).read() + 0

    def _constrain(self, entries: Sequence[Entry], counts_before: Tensor) -> None:
        """Constraints are arbitrary code, so they run after the fused step, on the variables that it moved."""
        moves = None if counts_before is None else backend.unstack(self._counts(entries) - counts_before)
        for i, entry in enumerate(entries):
            variable: Variable = entry.variable
            shape, dtype = tuple(variable.shape), backend.dtype_of(variable)
            value = backend.gradients.standardized(variable.constraint(variable), shape, dtype, entry.name)
            if moves is not None:
                value = backend.apply("where", moves[i], value, backend.read(variable))
            backend.write(variable, value)
