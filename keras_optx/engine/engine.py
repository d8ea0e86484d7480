"""Holds an optimizer's parts together, and keeps them in step with its settings and its model."""

import functools
import warnings
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.link import ModelLink
from keras_optx.engine.roster import Roster
from keras_optx.engine.traces import Traces
from keras_optx.interface import Variable, keras_internals
from keras_optx.settings import DEFAULT, Key, Settings
from keras_optx.settings.given import Given
from keras_optx.settings.groups import Group, Groups, definition_of
from keras_optx.settings.hyperparameters import is_dynamic
from keras_optx.settings.roles import Role
from keras_optx.settings.table import Schedules, Table
from keras_optx.state.entry import Entry
from keras_optx.state.store import Store
from keras_optx.step.formulas import Formulas
from keras_optx.step.pipeline import Pipeline


class Owner(Protocol):
    """What the engine needs of its optimizer, all of which a subclass may override."""

    name: str
    built: bool
    learning_rate: Any

    def build(self, variables: Sequence[Variable]) -> None: ...
    def variable_options(self, variable: Variable) -> Mapping[str, Hashable]: ...
    def describe_rule(self, variable: Variable) -> str | None: ...


class Engine:
    """An optimizer's settings, state, formulas and link to its model.

    `keras_variables` is Keras's own list: the count of micro-batches, any learning rate, and a subclass's extras.
    """

    def __init__(
        self, owner: Owner, settings: Settings, pipeline: Pipeline, keras_variables: Sequence[keras.Variable]
    ) -> None:
        self.owner = owner
        self.settings = settings
        self.given = Given(settings)
        self.pipeline = pipeline
        self.keras_variables = keras_variables
        self.iterations = keras_variables[0]
        self._rate = None if is_dynamic(settings["learning_rate"]) else keras_variables[1]
        self.table = Table(settings, "float64" if self._rate is None else self._rate.dtype)
        self.store = Store(owner.name, self.iterations)
        self.formulas = Formulas(pipeline, list(settings.numbers))
        self.groups = Groups(self)
        self.link = ModelLink(owner)
        self.traces = Traces(settings)
        self.roster = Roster(
            settings,
            self.groups,
            self.store,
            self.formulas,
            self.link,
            owner,
            pipeline.pooled_settings,
            self._treat,
        )
        self.revision = 0  # Rises whenever steps have to be planned again.
        self.is_within_averaged = False  # `optimizer.averaged()` allows no step.
        self.loss_scale: keras.Variable | None = None  # The scale of any `LossScaleOptimizer` around it.
        self.calls = 0  # Of `apply` and `accumulate`, traced or not.
        self.lookups: dict[int, str | None] = {}  # The ids of variables that were looked up, and why not by rows.
        self._warned: set[Any] = set()

    @property
    def rate_variable(self) -> keras.Variable | None:
        return None if is_dynamic(self.settings["learning_rate"]) else self._rate

    @property
    def is_scaled(self) -> bool:
        return self.loss_scale is not None

    @property
    def micro_batches(self) -> int:
        return self.settings["gradient_accumulation_steps"] or 1

    @property
    def guards(self) -> tuple[Any, ...]:
        return tuple(place.stage for place in self.pipeline.guards)

    @functools.cached_property
    def schedules(self) -> Schedules:
        return Schedules(self.settings)

    def learning_rate(self) -> Any:
        return self.owner.learning_rate

    def listed_variables(self) -> list[Variable]:
        return [entry.variable for entry in self.store.listed()]

    def all_variables(self) -> list[keras.Variable]:
        return [*self.keras_variables, *self.store.all_variables()]

    def variables_of(self, entries: Iterable[Entry]) -> list[Variable]:
        """The variables and slots of `entries`, and all else that a step may touch."""
        own = [*self.keras_variables, *self.store.shared_variables()]
        return [*own, *(variable for entry in dict.fromkeys(entries) for variable in entry.variables())]

    def check_attached(self) -> None:
        if keras_internals.is_emptied(self.iterations):
            raise RuntimeError(
                "During `fit` on JAX the optimizer's state is held by the trainer. In a callback, reach the "
                "optimizer as `self.model.optimizer`, which brings the state back."
            )

    def warn_once(self, topic: Any, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    # Settings.

    @exclusive
    def change(self, changes: Mapping[Key, Any], assigned: set[Key] | None = None) -> None:
        """Makes all the changes, or raises and makes none. `assigned` replaces the set of assigned settings."""
        self.check_attached()
        settings, changes = self.settings, self.settings.checked(changes)
        if self.store.entries and changes.get((DEFAULT, "shard_state"), was := settings["shard_state"]) != was:
            raise ValueError(
                "`shard_state` cannot change once the optimizer is built. Create another optimizer with it, and give "
                "that the state: `new.load_state_dict(old.state_dict())`."
            )
        reshaping = [key for key, value in changes.items() if settings.reshapes(key, value)]
        pooled = {name for _, name in reshaping} & self.pipeline.pooled_settings
        used_before = settings.used_by_any_group(pooled)
        self.given.remember(changes)
        undoing = settings.put(changes)
        groups = {group for group, _ in changes}
        reaches_all = DEFAULT in groups or settings.used_by_any_group(pooled) != used_before
        reached = None if reaches_all or assigned is not None else groups
        try:
            if reshaping:
                self.traces.check(reached or range(len(settings.groups)))
                self._reshape(reached)
        except BaseException:
            settings.put(undoing)
            self._reshape(reached)
            raise
        if assigned is None:
            settings.changed.update(changes)
            self.note_assignments(changes)
        else:
            settings.changed = assigned
        self._write_table(reached)

    def note_assignments(self, assignments: Mapping[Key, Any]) -> None:
        """What is assigned outside `fit` is the script's setting. What callbacks assign is the run's state."""
        if self.link.fit is None:
            self.given.add(assignments)

    @exclusive
    def rescale_schedule(self, scale: float) -> None:
        self.check_attached()
        self.settings.rate_scale = scale if is_dynamic(self.settings["learning_rate"]) else 1.0
        self._write_table(None)

    @exclusive
    def refresh(self) -> None:
        """Catches up with a new list of groups."""
        self._write_table(None)
        self._reshape(None)

    def _reshape(self, groups: set[int] | None) -> None:
        self.revision += 1
        vars(self).pop("schedules", None)
        self.roster.reshape(groups)

    def _write_table(self, groups: set[int] | None) -> None:
        self.table.update(groups or range(len(self.settings.groups)))
        self.store.write_table(self.table.values, self._adopt_table)

    def _adopt_table(self, values: np.ndarray) -> None:
        """Takes over the hyperparameters in another optimizer's table, which has been copied into this one's."""
        try:
            scale = self.table.rate_scale_of(values)
            self.change(*self.table.changes_to(values))
            self.rescale_schedule(scale)
        except ValueError as error:
            raise ValueError(
                f"The last of `optimizer.variables` holds the hyperparameters, and cannot take that value: {error} "
                "To start training afresh, call `optimizer.reset()`."
            ) from error

    # Variables.

    def add_group(self, group: Group, model: keras.Model | None) -> Group:
        if model is not None:
            keras_internals.attach_state(model)
            self.link.bind(model)
        self.check_attached()
        group = self.roster.add_group(group, model, self.traces)
        self.refresh()
        if model is not None:
            self.retrace(model)
        elif self.owner.built:
            self.owner.build([variable for variable in definition_of(group).selection.members() if variable.trainable])
        return group

    def _treat(self, entries: Sequence[Entry]) -> None:
        if choose := getattr(self.pipeline.owners[0], "treatments", None):
            for entry, treatment in zip(entries, choose(self, entries), strict=True):
                entry.role = entry.read_role = entry.role._replace(treatment=treatment)

    def stuck_in_a_trace(self, entries: Collection[Entry]) -> Entry | None:
        """An entry among these whose step is already traced, if there is no model to trace it anew."""
        traced = self.traces.variables() if entries and self.link.model is None else ()
        return next((entry for entry in entries if entry.index in traced), None)

    def take_roles(self, roles: Mapping[Entry, Role]) -> None:
        """Gives entries the roles that they had in a saved run, so that the run goes on with the same matrices."""
        others = self.roster.reshaped_by(roles)
        for entry in roles.keys() - others.keys():  # Only its reasons can differ.
            entry.role = entry.role._replace(treatment=roles[entry].treatment)
        if others and not self.stuck_in_a_trace(others):
            self.revision += 1
            self.roster.recast(others)
            if (model := self.link.model) and self.traces.variables() & {entry.index for entry in others}:
                self.retrace(model)

    def follow_model(self, exactly: bool = False) -> None:
        """Builds on the trainable variables of the model that was compiled with it, if they are not those listed.

        Variables that belong to no model, such as a custom step may train, stay listed unless `exactly`.
        """
        model = self.link.model
        if model is not None and self.link.compiled() and self.owner.built:
            variables = model.trainable_variables
            if list(map(id, variables)) != list(map(id, self.listed_variables())):
                self.roster.set_aside_all_but(variables, exactly)
                self.owner.build(variables)

    def line_up_with(self, model: keras.Model) -> None:
        """Lists exactly the model's trainable variables, since a stateless step pairs the two lists by position."""
        if keras_internals.unwrap(model.optimizer) is self.owner:
            self.link.bind(model)
            self.follow_model(exactly=True)
            keras_internals.note_new_variables(model)

    def retrace(self, model: keras.Model) -> None:
        """Has `fit`, running or not, take up the model and the settings as they are now."""
        self.link.bind(model)
        self.follow_model()
        self.traces.forget()
        keras_internals.retrace(model)
