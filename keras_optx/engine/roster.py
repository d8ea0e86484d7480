"""Which variables an optimizer trains, in which group, and with which slots."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_optx.backends import Remote, Variable, backend
from keras_optx.engine import sharing
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.link import ModelLink
from keras_optx.engine.traces import Traces
from keras_optx.ir.codes import SCALES
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings import Settings, Structure
from keras_optx.settings.groups import Group, Groups, check_matches, definition_of
from keras_optx.settings.roles import Role
from keras_optx.settings.selection import Candidates, Selection, path_of
from keras_optx.state.entry import Entry, Needs
from keras_optx.state.store import Store
from keras_optx.step.formulas import Formulas
from keras_optx.step.stages import AVERAGE, DECAYS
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


class Roster:
    def __init__(
        self,
        settings: Settings,
        groups: Groups,
        store: Store,
        formulas: Formulas,
        link: ModelLink,
        variable_options: Callable[[Variable], Mapping[str, Hashable]],
        pooled_settings: Collection[str],
    ) -> None:
        self._settings = settings
        self._groups = groups
        self._store = store
        self._formulas = formulas
        self._link = link
        self._variable_options = variable_options
        self._pooled_settings = pooled_settings
        self._pooled_in_use: set[str] = set()
        self._variants: dict[tuple[Any, ...], Variant] = {}
        self.exclusions = Exclusions()
        self.enrolments = 0
        self.dropped_slots = 0

    @exclusive
    def enrol(self, variables: Sequence[Variable]) -> list[Entry]:
        """The entries of `variables`. New ones get their state; a full list sets the order."""
        checked_variables(variables)
        store = self._store
        if unmet := [variable for variable in variables if store.find(variable) is None]:
            _check_count(len(store.entries) + len(unmet))
            weights, new = self.model_weights(), self.candidates(unmet)
            if not store.entries:
                self._meet(new, weights)
            added = self._new_entries(new)
            _note_owned(added, weights)
            store.add(added)
            try:
                self._allocate(added, are_new=True)
            except BaseException:
                store.remove(added)
                raise
        entries = [store.entries[backend.identity(variable)] for variable in variables]
        store.adopt_order(entries)
        self.enrolments += 1
        return entries

    def _new_entries(self, new: Candidates) -> list[Entry]:
        places = zip(new.variables, self._groups.numbers_of(new), self.exclusions.matches(new), new.roles, strict=True)
        first = len(self._store.entries)
        return [Entry(v, first + i, group, not excluded, role) for i, (v, group, excluded, role) in enumerate(places)]

    @contextlib.contextmanager
    def supposing(self, variables: Sequence[Variable], group: Group | None) -> Iterator[None]:
        """A scope in which those variables are trained, and the group has been added. No state is made for them."""
        store, weights, name = self._store, self.model_weights(), getattr(group, "name", None)
        order, before = store.entries, {e: (e.group, e.was_trainable, e.is_set_aside) for e in store.entries.values()}
        if group is not None:
            self._groups.attach(group, added=True)
        try:
            unmet = {backend.identity(v): v for v in variables if store.find(v) is None}
            everyone = order | dict(zip(unmet, self._new_entries(self.candidates(list(unmet.values()))), strict=True))
            store.entries = {key: everyone[key] for key in (weights.keys if weights else ()) if key in everyone}
            store.entries |= everyone
            numbers = self._groups.numbers_of(self.candidates([entry.variable for entry in before]))
            for entry, number in zip(before, numbers, strict=True):
                entry.group = number
            for entry in map(store.entries.__getitem__, map(backend.identity, variables)):
                entry.was_trainable = entry.is_set_aside = False
            yield
        finally:
            store.entries = order
            for entry, was in before.items():
                entry.group, entry.was_trainable, entry.is_set_aside = was
            if group is not None:
                self._groups.detach_last(name)
            self.forget_variants()

    def model_weights(self) -> Candidates | None:
        self._link.look()
        return None if (model := self._link.model) is None else Candidates(model.weights, model)

    def candidates(self, variables: Sequence[Variable]) -> Candidates:
        return Candidates(variables, self._link.model)

    def set_aside_all_but(self, variables: Sequence[Variable], with_ownerless: bool) -> None:
        """Takes the others off the list until they are trained again. They keep their state."""
        kept = set(map(backend.identity, variables))
        _note_owned(self._store.entries.values(), self.model_weights())
        for key, entry in self._store.entries.items():
            entry.is_set_aside = key not in kept and (entry.had_model or with_ownerless)

    def _meet(self, variables: Candidates, weights: Candidates | None) -> None:
        definitions = self._groups.definitions()
        for selection in (self.exclusions.selection, *(definition.selection for definition in definitions)):
            selection.restore(variables, weights)
        of_model = weights.variables if weights else []
        check_matches(definitions, self.candidates([*variables.variables, *of_model]))

    def add_group(self, group: Group, retraced: keras.Model | None, traces: Traces) -> Group:
        """`retraced` is the model whose step is about to be traced anew."""
        entries, model = list(self._store.entries.values()), self._link.model
        variables, given_name = [entry.variable for entry in entries], getattr(group, "name", None)
        group = self._groups.attach(group, added=True)
        try:
            if entries or model:
                others = [*definition_of(group).selection.members(), *(model.weights if model else ())]
                check_matches(
                    [definition_of(group)], self.candidates([*variables, *(retraced.weights if retraced else others)])
                )
            numbers = self._groups.numbers_of(self.candidates(variables))
            moved = {entry: number for entry, number in zip(entries, numbers, strict=True) if number != entry.group}
            traced = traces.variables() if moved and retraced is None else set()
            if stuck := next((entry for entry in moved if entry.index in traced), None):
                raise ValueError(
                    f"Group '{group.name}' takes variable '{stuck.name}', which a step that is already traced "
                    "would go on updating as before. Pass `model=`, or drop the traced function first."
                )
        except BaseException:
            self._groups.detach_last(given_name)
            raise
        for entry, number in moved.items():
            entry.group = number
        self._store.regroup()
        return group

    def variant(
        self, entry: Entry, sparse: bool = False, half_gradient: bool = False, may_be_absent: bool = False
    ) -> Variant:
        overwritten = getattr(entry.variable, "overwrite_with_gradient", False)
        key = (entry.group, entry.options, entry.dtype, entry.decays, overwritten, sparse, half_gradient, may_be_absent)
        if key not in self._variants:
            structure = self._settings.structure(entry.group, sparse)
            off = (structure.off - self._pooled_in_use) | (frozenset() if entry.decays else DECAYS)
            variant = Variant(Structure(structure.options, off), *key[2:]).with_options(**dict(entry.options))
            is_whole = variant.option("lazy") and not self._formulas.needs(variant).is_elementwise
            self._variants[key] = variant.with_options(lazy=False) if is_whole else variant
        variant = self._variants[key]
        return self._in_blocks(entry, variant) if variant.option("slot_dtype") == "8bit" else variant

    def _in_blocks(self, entry: Entry, variant: Variant) -> Variant:
        wider = variant.with_options(slot_dtype="bfloat16")
        needs = self._formulas.needs(wider)
        by_rows = entry.blocks_by_rows(variant.option("lazy") or needs.works_by_rows)
        is_joined = not backend.updates_rows_of_shards and max(entry.shards, default=1) > 1
        if by_rows is None or (is_joined and (needs.works_by_rows or not needs.is_elementwise)):
            return wider
        return dataclasses.replace(variant, blocks_by_rows=by_rows)

    def forget_variants(self) -> None:
        self._variants = {}
        self._pooled_in_use = self._settings.used_by_any_group(self._pooled_settings)

    def reshape(self, groups: Collection[int] | None) -> None:
        """Catches up with a change in the structure of those groups, or of any."""
        if groups is None:
            self.forget_variants()
        else:
            self._variants = {}
        by_group = self._store.by_group
        self._allocate(
            [entry for group in (by_group if groups is None else groups) for entry in by_group.get(group, ())]
        )

    def needs(self, entry: Entry) -> Needs:
        """What the settings call for."""
        entry.options = tuple(self._variable_options(entry.variable).items())
        variant = self.variant(entry)
        if entry.dtype == "float64" and variant.option("slot_dtype"):
            raise ValueError(
                f"Variable '{entry.name}' is float64, so its state must be too. Give it a group with `slot_dtype=None`."
            )
        return self._formulas.needs(variant)

    def reshaped_by(self, roles: Mapping[Entry, Role]) -> dict[Entry, Role]:
        """Those of the roles that would change their variable's step."""
        others = {entry: role for entry, role in roles.items() if role != entry.role}
        now = {entry: self._variable_options(entry.variable) for entry in others}
        with supposing_roles(others):
            return {e: role for e, role in others.items() if self._variable_options(e.variable) != now[e]}

    def recast(self, roles: Mapping[Entry, Role]) -> None:
        """Slots in the shapes of the old matrices are dropped."""
        for entry, role in roles.items():
            entry.role, entry.slots = role, {spec: x for spec, x in entry.slots.items() if spec.shape is None}
        self.dropped_slots += 1
        self._allocate(list(roles))

    def start_of(self, entry: Entry, spec: SlotSpec) -> float | Variable:
        if spec.copies_weight:
            return entry.weight
        return self._settings.get(entry.group, spec.initial_setting) if spec.initial_setting else spec.initial

    def _allocate(self, entries: Sequence[Entry], are_new: bool = False) -> None:
        """Creates whatever state they need and lack."""
        needs = list(map(self.needs, entries))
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


@contextlib.contextmanager
def supposing_roles(roles: Mapping[Entry, Role]) -> Iterator[None]:
    before = {entry: (entry.role, entry.options) for entry in roles}
    for entry, role in roles.items():
        entry.role = role
    try:
        yield
    finally:
        for entry, was in before.items():
            entry.role, entry.options = was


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
