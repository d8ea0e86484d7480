"""Runs steps: finds or makes the plan for a call, and feeds it."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_optx import lowering
from keras_optx.backends import Tensor, Variable, backend, keras_internals
from keras_optx.engine import gradients
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.roster import Roster
from keras_optx.guards import Guard
from keras_optx.settings import hyperparameters
from keras_optx.settings.values import Settings
from keras_optx.state.names import ACCUMULATOR, UPDATES
from keras_optx.state.store import Entry, Store
from keras_optx.step.formulas import Formulas
from keras_optx.step.plan import Action, Member, Plan
from keras_optx.step.rule import Rule
from keras_optx.step.scalars import Sources

_MAX_PLANS = 32


class Gathered(NamedTuple):
    action: Action
    entries: tuple[Entry, ...]
    gradients: list[Any]  # Of those entries that have one.
    kinds: tuple[int, ...]


class Engine:
    def __init__(self, optimizer: Any, settings: Settings, guards: Sequence[Guard]) -> None:
        self._optimizer = optimizer
        self.settings = settings
        self.guards = guards
        self.store = Store(optimizer)
        rule = Rule(type(optimizer).__name__, optimizer.slots, optimizer.rule, optimizer.after_update)
        self._formulas = Formulas(rule, settings.numbers, guards)
        self.roster = Roster(optimizer, settings, self.store, self._formulas)
        self.lowering_name: str | None = None
        self.calls = 0
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._last_call: tuple[Sequence[Variable], tuple[Entry, ...]] = ((), ())
        self._schedules: list[Any] = []
        self._scheduled_rows: Mapping[str, Mapping[int, Sequence[int]]] = {}
        self._warned: set[Any] = set()
        settings.before_change = self.check_attached
        settings.after_change = self.refresh

    @property
    def iterations(self) -> keras.Variable:
        """Counts micro-batches."""
        return self._optimizer._iterations

    @property
    def rate_variable(self) -> keras.Variable | None:
        is_dynamic = hyperparameters.is_dynamic(self.settings.get(0, "learning_rate"))
        return None if is_dynamic else self._optimizer._learning_rate

    def all_variables(self) -> list[keras.Variable]:
        return [*self._optimizer._variables, *self.store.all_variables()]

    def variables_of(self, entries: Iterable[Entry]) -> list[Variable]:
        """The variables and slots of `entries`, and all else that a step may touch."""
        own = [*self._optimizer._variables, *self.store.shared_variables()]
        return [*own, *(variable for entry in dict.fromkeys(entries) for variable in entry.variables())]

    def check_attached(self) -> None:
        if keras_internals.is_emptied(self.iterations):
            raise RuntimeError(
                "During `fit` on JAX the optimizer's state is held by the trainer. In a callback, reach the "
                "optimizer as `self.model.optimizer`, which brings the state back."
            )

    @exclusive
    def refresh(self, reshaped: bool = True) -> None:
        """Catches up with a change of settings."""
        variable = self.rate_variable
        self.store.write_table(self.settings.table("float64" if variable is None else variable.dtype))
        if not reshaped:
            return
        self._plans = {}
        self.roster.forget_recipes()
        self.roster.allocate()
        positions: dict[int, int] = {}
        rows: dict[str, dict[int, list[int]]] = {}
        self._schedules = []
        for (row, name), value in self.settings.dynamic().items():
            if positions.setdefault(id(value), len(positions)) == len(self._schedules):
                self._schedules.append(value)
            rows.setdefault(name, {}).setdefault(positions[id(value)], []).append(row)
        self._scheduled_rows = rows

    @exclusive
    def enrol(self, variables: Sequence[Variable]) -> tuple[Entry, ...]:
        known = len(self.store.entries)
        self._last_call = variables, tuple(self.roster.enrol(variables))
        if len(self.store.entries) > known:
            self._plans = {}
        return self._last_call[1]

    def entries_of_last_call(self, variables: Sequence[Variable]) -> tuple[Entry, ...] | None:
        last, entries = self._last_call
        return entries if list(map(id, variables)) == list(map(id, last)) else None

    def gather(
        self, action: Action, entries: tuple[Entry, ...], given: Sequence[Any] | None, then: Callable[[Gathered], None]
    ) -> None:
        """Checks the gradients, and calls `then` with them once for all replicas, which so clip and skip alike.

        They are summed over the replicas, but for those that each replica is to accumulate by itself.
        """
        backend.check_context(self.iterations, [entries[0].variable])
        checked, kinds = ([], (gradients.DENSE,) * len(entries)) if given is None else gradients.check(given, entries)
        accumulates = action is not Action.APPLY or self.settings.get(0, "gradient_accumulation_steps")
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
        action, entries, checked, kinds = gathered
        copies = tuple(map(id, backend.copies(self.iterations)))
        key = (action, entries, kinds, unscale is None, lowering.situation(), copies)
        plan = self._plans.pop(key, None) or self._plan(action, entries, kinds, unscale is not None)
        self._plans[key] = plan
        if len(self._plans) > _MAX_PLANS:
            del self._plans[next(iter(self._plans))]

        scheduled = [hyperparameters.evaluate(value, self.iterations) for value in self._schedules]
        if unscale is not None:
            scheduled.append(unscale)
        if (trace := backend.current_trace([self.iterations.value, *checked[:1]])) is not None:
            self._record(trace, plan)
        constrained = [e for e in plan.moved if e.variable.constraint is not None]
        counts = self._counts(constrained) if constrained and plan.may_hold_back else None
        plan.run(checked, scheduled)
        self._constrain(constrained, counts)
        if (period := self.settings.get(0, "broadcast_every")) and plan.updates:
            self._broadcast_if_due(period, entries)
        self.calls += 1
        self.lowering_name = plan.lowering_name

    def _plan(self, action: Action, entries: Sequence[Entry], kinds: Sequence[int], is_scaled: bool) -> Plan:
        backend.check_context(self.iterations, [entry.variable for entry in entries])
        recipe = self.roster.recipe
        members = [
            Member(entry, recipe(entry, kind == gradients.SPARSE, kind == gradients.HALF))
            for entry, kind in zip(entries, kinds, strict=True)
            if kind != gradients.ABSENT
        ]
        for entry, own in members:
            if own.sparse and not entry.has_been_sparse:
                entry.has_been_sparse, self._plans = True, {}
        present = {entry for entry, _ in members}
        absent = [Member(e, recipe(e)) for e in self.store.listed() if e not in present and ACCUMULATOR in e.columns]
        if action in (Action.APPLY, Action.ACCUMULATE):
            self._warn_of_slow_paths(members)
        sources = Sources(
            self.store,
            self.iterations,
            self.rate_variable,
            micro_batches=self.settings.get(0, "gradient_accumulation_steps") or 1,
            seed=self.settings.get(0, "seed"),
            unscale=None if is_scaled else 1 / (self.settings.get(0, "loss_scale_factor") or 1),
            scheduled_rows=self._scheduled_rows,
        )
        involved = [entry for entry, _ in (*members, *absent)]
        return lowering.lower(
            lambda chosen: Plan(action, members, absent, self._formulas, sources, chosen, self.variables_of(involved)),
            [entry.variable for entry in involved],
            home=self.iterations,
        )

    def _broadcast_if_due(self, period: int, entries: Sequence[Entry]) -> None:
        if backend.replica_count() > 1:
            calls = period * (self.settings.get(0, "gradient_accumulation_steps") or 1)
            variables = self.variables_of(entries)
            is_due = backend.read(self.iterations) % calls == 0
            backend.when(is_due, lambda: backend.broadcast_variables(variables), variables)

    def _record(self, trace: object, plan: Plan) -> None:
        if trace is backend and (model := keras_internals.calling_model(self._optimizer, directly=False)):
            trace = model.train_function or trace
        kinds = {(entry.row, recipe.sparse) for entry, recipe in plan.members}
        structures = {kind: self.settings.structure(*kind) for kind in kinds}
        self.settings.record_trace(trace, structures, frozenset(entry.index for entry, _ in plan.members))

    def _counts(self, entries: Sequence[Entry]) -> Tensor:
        return self.store.counters[UPDATES].read([entry.index for entry in entries]) + 0

    def _constrain(self, entries: Sequence[Entry], counts_before: Tensor) -> None:
        """Constraints are arbitrary code, so they run after the fused step, on the variables that it moved."""
        moves = None if counts_before is None else backend.unstack(self._counts(entries) - counts_before)
        for i, entry in enumerate(entries):
            variable = entry.variable
            value = backend.gradient(variable.constraint(variable), entry.shape, entry.dtype, entry.name)
            if moves is not None:
                value = backend.apply("where", moves[i], value, backend.read(variable))
            backend.write(variable, value)

    def _warn_of_slow_paths(self, members: Sequence[Member]) -> None:
        for entry, recipe in members:
            if entry.row > 0 and self.settings.rows[entry.row].get("lazy") and not recipe.sparse:
                cause = "JAX has no sparse gradients" if backend.name == "jax" else "a regularizer or a dense use"
                cause = cause if entry.is_elementwise else "a rule that takes whole tensors"
                self.warn_once(
                    ("dense", entry.row),
                    f"Variable '{entry.name}' is in a lazy group, but its gradient is dense, so every row is "
                    f"updated. The likely cause: {cause}.",
                )
        if any(recipe.sparse for _, recipe in members) and keras_internals.called_by_stock_loss_scaling():
            self.warn_once(
                "loss scaling",
                "Keras's LossScaleOptimizer builds a mask as large as the table to check a sparse gradient. "
                "Pass `keras_optx.LossScaleOptimizer(optimizer)` to `compile`, which checks the given rows alone.",
            )

    def _check_loss_scaling(self) -> None:
        if keras_internals.called_by_stock_loss_scaling():
            message = (
                "Keras's LossScaleOptimizer looks for overflow on one replica alone, so weights can turn NaN and "
                "workers can hang. Pass `keras_optx.LossScaleOptimizer(optimizer)` to `compile`, which looks at all."
            )
            if backend.has_other_workers():
                raise NotImplementedError(message)
            self.warn_once("loss scaling", message)

    def warn_once(self, topic: Any, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)
