"""Which variables an optimizer trains, in which group, and with which slots."""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from keras_optx.engine import sharing
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.layout import Layout, options_under
from keras_optx.engine.link import ModelLink
from keras_optx.engine.traces import Traces
from keras_optx.interface import Remote, Variable, backend
from keras_optx.ir.codes import SCALES
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings import Settings
from keras_optx.settings.groups import Definition, Group, Groups, check_matches, group_numbers
from keras_optx.settings.roles import Role
from keras_optx.settings.selection import Candidates, Selection, path_of
from keras_optx.state.entry import Entry, Needs
from keras_optx.state.store import Store
from keras_optx.step.formulas import Formulas
from keras_optx.step.stages import AVERAGE
from keras_optx.step.variant import Variant

MAX_VARIABLES = 100_000


class Exclusions:
    """The variables that `exclude_from_weight_decay` named."""

    def __init__(self, selection: Selection | None = None, names: Sequence[str] = ()) -> None:
        self.selection = selection or Selection([], "`var_list`")
        self.names = list(names)
        try:
            self._patterns = [re.compile(name) for name in names]
        except (re.error, TypeError) as error:
            raise ValueError(f"Argument `var_names` must hold regular expressions: {error}") from error
        self.is_empty = selection is None and not names

    def matches(self, candidates: Candidates) -> list[bool]:
        listed = set(self.selection.positions(candidates))
        return [
            position in listed or any(pattern.search(variable.name) for pattern in self._patterns)
            for position, variable in enumerate(candidates.variables)
        ]


class Draft(NamedTuple):
    """A copy of an optimizer's settings and entries, which loading compares saved state with before it writes."""

    settings: Settings
    group_names: list[str]
    entries: list[Entry]  # In the order in which they would be saved.


class Roster:
    """Gives each variable that an optimizer meets an entry, and keeps its slots in step with the settings."""

    def __init__(
        self,
        settings: Settings,
        groups: Groups,
        store: Store,
        formulas: Formulas,
        link: ModelLink,
        optimizer: Any,
        pooled_settings: Collection[str],
        treat: Callable[[Sequence[Entry]], None],
    ) -> None:
        """`treat` may add to the roles of new entries, before their slots are worked out."""
        self._treat = treat
        self._settings = settings
        self._groups = groups
        self._store = store
        self._formulas = formulas
        self._link = link
        self._optimizer = optimizer
        self._pooled_settings = pooled_settings
        self._layout = Layout(settings, formulas, set())
        self.exclusions = Exclusions()
        self.enrolments = 0
        self.dropped_slots = 0

    @exclusive
    def enrol(self, variables: Sequence[Variable]) -> list[Entry]:
        """The entries of `variables`, with state for new ones. A list of all that are trained also sets their order."""
        checked_variables(variables)
        store = self._store
        if unmet := [variable for variable in variables if store.find(variable) is None]:
            _check_count(len(store.entries) + len(unmet))
            weights, new = self.model_weights(), self.candidates(unmet)
            definitions = self._groups.definitions()
            added = self._new_entries(new, definitions, weights)
            if not store.entries:
                check_matches(definitions, self.candidates([*unmet, *(weights.variables if weights else ())]))
            _note_owned(added, weights)
            store.add(added)
            try:
                self._treat(added)
                self._allocate(added, are_new=True)
            except BaseException:
                store.remove(added)
                raise
        entries = [store.entries[backend.identity(variable)] for variable in variables]
        store.adopt_order(entries)
        self.enrolments += 1
        return entries

    def _new_entries(self, new: Candidates, groups: Sequence[Definition], weights: Candidates | None) -> list[Entry]:
        if not (first := len(self._store.entries)):  # Selections from a config hold positions in the first list.
            for selection in (self.exclusions.selection, *(group.selection for group in groups)):
                selection.restore(new, weights)
        places = zip(new.variables, group_numbers(groups, new), self.exclusions.matches(new), new.roles, strict=True)
        return [Entry(v, first + i, group, not excluded, role) for i, (v, group, excluded, role) in enumerate(places)]

    def draft(self, variables: Sequence[Variable] = (), groups: Sequence[Group] = ()) -> Draft:
        """The optimizer as it would be if it also trained `variables`, and `groups` had been added."""
        added = self._groups.proposed(groups, added=True)
        definitions = [*self._groups.definitions(), *added]
        entries = {key: copy.copy(entry) for key, entry in self._store.entries.items()}
        if added:
            numbers = group_numbers(definitions, self.candidates([entry.variable for entry in entries.values()]))
            for entry, number in zip(entries.values(), numbers, strict=True):
                entry.group = number
        if variables:
            weights = self.model_weights()
            unmet = {backend.identity(v): v for v in variables if self._store.find(v) is None}
            new = self._new_entries(self.candidates(list(unmet.values())), definitions, weights)
            entries.update(zip(unmet, new, strict=True))
            for key in map(backend.identity, variables):
                entries[key].was_trainable = entries[key].is_set_aside = False
            entries = {key: entries[key] for key in (weights.keys if weights else ()) if key in entries} | entries
        settings = self._settings.with_groups([definition.overrides for definition in added])
        return Draft(settings, [str(definition.name) for definition in definitions], list(entries.values()))

    def needs_under(self, settings: Settings, roles: Mapping[Entry, Role]) -> dict[Entry, Needs]:
        """The state that each entry would need under `settings`, in the role that `roles` gives it."""
        layout = Layout(settings, self._formulas, settings.used_by_any_group(self._pooled_settings))
        return dict(zip(roles, map(layout.needs, self._copies_under(settings, roles)), strict=True))

    def reshaped_by(self, roles: Mapping[Entry, Role], settings: Settings | None = None) -> dict[Entry, Role]:
        """The part of `roles` that would change a variable's step, under `settings` or else the optimizer's own."""
        settings = settings or self._settings
        others = {entry: role for entry, role in roles.items() if role != entry.role}
        before, after = options_under(self._optimizer, settings, list(others)), self._copies_under(settings, others)
        return {entry: new.role for entry, old, new in zip(others, before, after, strict=True) if new.options != old}

    def _copies_under(self, settings: Settings, roles: Mapping[Entry, Role]) -> list[Entry]:
        copies = list(map(copy.copy, roles))
        for entry, role in zip(copies, roles.values(), strict=True):
            entry.role = role
        for entry, options in zip(copies, options_under(self._optimizer, settings, copies), strict=True):
            entry.options = options
        return copies

    def model_weights(self) -> Candidates | None:
        return None if (model := self._link.model) is None else Candidates(model.weights, model)

    def candidates(self, variables: Sequence[Variable]) -> Candidates:
        return Candidates(variables, self._link.model)

    def set_aside_all_but(self, variables: Sequence[Variable], with_ownerless: bool) -> None:
        """Takes other variables out of `optimizer.variables` until they are trained again. They keep their state."""
        kept = set(map(backend.identity, variables))
        _note_owned(self._store.entries.values(), self.model_weights())
        for key, entry in self._store.entries.items():
            entry.is_set_aside = key not in kept and (entry.had_model or with_ownerless)

    def add_group(self, group: Group, retraced: keras.Model | None, traces: Traces) -> Group:
        """Adds the group and moves its variables. `retraced` is the model whose step is about to be traced anew."""
        entries, model = list(self._store.entries.values()), self._link.model
        variables = [entry.variable for entry in entries]
        (definition,) = self._groups.proposed([group], added=True)
        if entries or model:
            others = [*definition.selection.members(), *(model.weights if model else ())]
            check_matches([definition], self.candidates([*variables, *(retraced.weights if retraced else others)]))
        numbers = group_numbers([*self._groups.definitions(), definition], self.candidates(variables))
        moved = {entry: number for entry, number in zip(entries, numbers, strict=True) if number != entry.group}
        traced = traces.variables() if moved and retraced is None else set()
        if stuck := next((entry for entry in moved if entry.index in traced), None):
            raise ValueError(
                f"Group '{definition.name}' takes variable '{stuck.name}', which a step that is already traced "
                "would go on updating as before. Pass `model=`, or drop the traced function first."
            )
        group = self._groups.attach(group, added=True)
        for entry, number in moved.items():
            entry.group = number
        self._store.regroup()
        return group

    def variant(
        self, entry: Entry, sparse: bool = False, half_gradient: bool = False, may_be_absent: bool = False
    ) -> Variant:
        return self._layout.variant(entry, sparse, half_gradient, may_be_absent)

    def reshape(self, groups: Collection[int] | None) -> None:
        """Updates the slots after the settings of `groups`, or of any group, have changed the structure of the step."""
        pooled = self._layout.pooled_in_use if groups else self._settings.used_by_any_group(self._pooled_settings)
        self._layout = Layout(self._settings, self._formulas, pooled)
        by_group = self._store.by_group
        self._allocate(
            [entry for group in (by_group if groups is None else groups) for entry in by_group.get(group, ())]
        )

    def recast(self, roles: Mapping[Entry, Role]) -> None:
        """Gives entries other roles, and replaces the slots that had the shapes of their old matrices."""
        for entry, role in roles.items():
            entry.role, entry.slots = role, {spec: x for spec, x in entry.slots.items() if spec.shape is None}
        self.dropped_slots += 1
        self._allocate(list(roles))

    def start_of(self, entry: Entry, spec: SlotSpec) -> float | Variable:
        if spec.copies_weight:
            return entry.weight
        return self._settings.get(entry.group, spec.initial_setting) if spec.initial_setting else spec.initial

    def _allocate(self, entries: Sequence[Entry], are_new: bool = False) -> None:
        """Creates the slots and counters that the entries need and do not have yet."""
        for entry in entries:
            entry.options = tuple(self._optimizer.variable_options(entry.variable).items())
        needs = list(map(self._layout.needs, entries))
        for entry, own in zip(entries, needs, strict=True):
            if isinstance(entry.variable, Remote):
                _check_remote(entry, own)
            if entry.is_complex:
                _check_elementwise(own, f"Variable '{entry.name}' is complex")
            _check_shapes(entry, own)
        if are_new and self._settings["shard_state"]:
            sharing.share_out(entries, needs, self._store.entries.values())
        for entry, own in zip(entries, needs, strict=True):
            for spec in (spec for spec in own.slots if spec not in entry.slots and spec.dtype != SCALES):
                if in_other_type := next((old for old in entry.slots if old.name == spec.name), None):
                    self._store.convert_slot(entry, in_other_type, spec)
                    self.dropped_slots += 1
                else:
                    self._store.add_slot(entry, spec, self.start_of(entry, spec))
        self._store.set_needs(entries, needs)


def _note_owned(entries: Iterable[Entry], weights: Candidates | None) -> None:
    for entry in entries:
        entry.had_model |= weights is not None and backend.identity(entry.variable) in weights.position_of


def _check_count(variables: int) -> None:
    if variables > MAX_VARIABLES:
        raise ValueError(f"An optimizer trains at most {MAX_VARIABLES:,} variables. Received {variables:,}.")


def _check_shapes(entry: Entry, needs: Needs) -> None:
    held = {spec.name: entry.shape_of(spec) for spec in entry.slots if spec.has_own_shape}
    for spec in needs.slots:
        if held.get(spec.name, shape := entry.shape_of(spec)) != shape:
            raise ValueError(
                f"This change would reshape the slot `{spec.name}` of variable '{entry.name}' from {held[spec.name]} "
                f"to {shape}. Create another optimizer with it."
            )


def _check_remote(entry: Entry, needs: Needs) -> None:
    if AVERAGE in needs.slots or entry.variable.constraint:
        raise NotImplementedError(
            f"Table '{entry.name}' is on servers, so it can have no weight average and no constraint. "
            "Give it a group with `use_ema=False`."
        )
    _check_elementwise(needs, f"Table '{entry.name}' is on servers")


def _check_elementwise(needs: Needs, reason: str) -> None:
    if not needs.is_elementwise:
        raise NotImplementedError(
            f"{reason}, so it cannot have an optimizer or a guard that computes with the whole tensor at once, as Muon "
            "does. Train it with one that treats each weight by itself, such as Adam."
        )


def checked_variables(variables: Sequence[Variable]) -> Sequence[Variable]:
    _check_count(len(variables))
    seen = set()
    for variable in variables:
        if not backend.is_variable(variable):
            raise TypeError(f"An optimizer updates Keras variables. Received: {variable!r}")
        if backend.identity(variable) in seen:
            raise ValueError(f"Variable '{path_of(variable)}' is given twice. Add its gradients up, and give it once.")
        seen.add(backend.identity(variable))
    return variables


def as_list(variables: Any, argument: str) -> list[Any]:
    if type(variables) is not list and (
        isinstance(variables, set | frozenset | dict)
        or backend.is_variable(variables)
        or keras.ops.is_tensor(variables)
    ):
        raise TypeError(f"Argument `{argument}` must be a list. Received a {type(variables).__name__}.")
    return list(variables)
