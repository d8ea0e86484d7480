"""Which variables an optimizer trains, in which group, and with which slots."""

import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_optx.backends import Remote, Variable, backend, keras_internals
from keras_optx.ir.expression import WEIGHT, Column
from keras_optx.settings.groups import Group, Groups
from keras_optx.settings.selection import Selection, path_of
from keras_optx.settings.values import Settings, Structure
from keras_optx.state.names import AVERAGE, CLIPS
from keras_optx.state.store import Entry, Store
from keras_optx.step.formulas import Formulas, Needs
from keras_optx.step.recipe import Recipe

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

    def matches(self, variables: Sequence[Variable]) -> list[bool]:
        return [
            is_listed or any(pattern.search(variable.name) for pattern in self._patterns)
            for variable, is_listed in zip(variables, self.selection.matches(variables), strict=True)
        ]


class Roster:
    def __init__(self, optimizer: Any, settings: Settings, store: Store, formulas: Formulas) -> None:
        self._optimizer = optimizer
        self._settings = settings
        self._store = store
        self._formulas = formulas
        self.groups = Groups(settings, lambda: optimizer.learning_rate)
        self.exclusions = Exclusions()
        self.frozen_when_built: set[Any] = set()
        self._recipes: dict[tuple[Any, ...], Recipe] = {}

    def enrol(self, variables: Sequence[Variable]) -> list[Entry]:
        """The entries of `variables`. New ones get their state; a full list sets the order."""
        checked_variables(variables)
        store = self._store
        if new := [variable for variable in variables if store.find(variable) is None]:
            _check_count(len(store.entries) + len(new))
            if not store.entries:
                self._meet(variables)
            pairs = zip(new, self.groups._rows_of(new), self.exclusions.matches(new), strict=True)
            first = len(store.entries)
            added = [Entry(v, first + i, row, not excluded) for i, (v, row, excluded) in enumerate(pairs)]
            store.add(added)
            try:
                self.allocate()
            except BaseException:
                store.remove(added)
                raise
        entries = [store.entries[backend.identity(variable)] for variable in variables]
        store.adopt_order(entries)
        return entries

    def model_weights(self) -> list[Variable] | None:
        model = keras_internals.calling_model(self._optimizer, directly=False)
        return None if model is None else model.weights

    def _meet(self, variables: Sequence[Variable]) -> None:
        weights = self.model_weights()
        for selection in (self.exclusions.selection, *(group._selection for group in self.groups)):
            selection.restore(variables, weights)
        self.groups._check_matches(list(self.groups), [*variables, *(weights or ())])
        self.frozen_when_built = {backend.identity(w) for w in weights or () if not w.trainable}

    def add_group(self, group: Group, model: keras.Model | None) -> Group:
        entries = list(self._store.entries.values())
        variables, given_name = [entry.variable for entry in entries], getattr(group, "name", None)
        group = self.groups._attach(group, added=True)
        try:
            newcomers = model.trainable_variables if model else group._selection.members()
            if entries or model:
                self.groups._check_matches([group], [*variables, *(model.weights if model else newcomers)])
            moved = {e: row for e, row in zip(entries, self.groups._rows_of(variables), strict=True) if row != e.row}
            traced = self._settings.traced_variables() if moved and model is None else set()
            if stuck := next((entry for entry in moved if entry.index in traced), None):
                raise ValueError(
                    f"Group '{group.name}' takes variable '{stuck.name}', which a step that is already traced "
                    "would go on updating as before. Pass `model=`, or drop the traced function first."
                )
        except BaseException:
            self.groups._detach_last(given_name)
            raise
        for entry, row in moved.items():
            entry.row = row
        return group

    def recipe(self, entry: Entry, sparse: bool = False, half_gradient: bool = False) -> Recipe:
        overwritten = getattr(entry.variable, "overwrite_with_gradient", False)
        key = (entry.row, entry.options, entry.dtype, entry.decays, overwritten, sparse, half_gradient)
        if key not in self._recipes:
            structure = self._settings.structure(entry.row, sparse)
            # Norms are pooled across groups, so a clip that one group uses is traced for all, at no limit.
            off = structure.off - self._settings.used_by_any_row(CLIPS)
            off |= set() if entry.decays else {"weight_decay", "l2"}
            recipe = Recipe(Structure(structure.options, off), *key[2:]).with_options(**dict(entry.options))
            is_whole = recipe.option("lazy") and not self._formulas.needs(recipe).is_elementwise
            self._recipes[key] = recipe.with_options(lazy=False) if is_whole else recipe
        return self._recipes[key]

    def forget_recipes(self) -> None:
        self._recipes = {}

    def needs(self, entries: Sequence[Entry]) -> tuple[list[Needs], list[str]]:
        """What the settings call for: for each entry, and as counters."""
        for entry in entries:
            entry.options = tuple(self._optimizer.variable_options(entry.variable).items())
            if entry.dtype == "float64" and self.recipe(entry).option("slot_dtype"):
                raise ValueError(
                    f"Variable '{entry.name}' is float64, and so are its slots. Give it a group with `slot_dtype=None`."
                )
        recipes = [self.recipe(entry) for entry in entries]
        needs = {recipe: self._formulas.needs(recipe) for recipe in dict.fromkeys(recipes)}
        counters = {counter for own in needs.values() for counter in own.counters}
        return [needs[recipe] for recipe in recipes], sorted(counters, reverse=True)

    def start_of(self, entry: Entry, column: Column) -> float | Variable:
        if column.initial == WEIGHT.name:
            return entry.variable
        return self._settings.get(entry.row, column.initial) if isinstance(column.initial, str) else column.initial

    def allocate(self) -> None:
        """Creates whatever state is needed and missing."""
        entries = list(self._store.entries.values())
        needs, counters = self.needs(entries)
        for entry, own in zip(entries, needs, strict=True):
            if isinstance(entry.variable, Remote):
                _check_remote(entry, own)
        for entry, own in zip(entries, needs, strict=True):
            for column in own.slots:
                if column not in entry.slots:
                    in_other_type = next((old for old in entry.slots if old.name == column.name), None)
                    start = entry.slots.pop(in_other_type) if in_other_type else self.start_of(entry, column)
                    self._store.add_slot(entry, column, start)
            entry.columns, entry.is_elementwise = own.slots, own.is_elementwise
        self._store.use_counters(counters)


def _check_count(variables: int) -> None:
    if variables > MAX_VARIABLES:
        raise ValueError(f"An optimizer trains at most {MAX_VARIABLES:,} variables. Received {variables:,}.")


def _check_remote(entry: Entry, needs: Needs) -> None:
    if AVERAGE in needs.slots or entry.variable.constraint:
        raise NotImplementedError(
            f"Table '{entry.name}' is on servers, so it can have no weight average and no constraint. "
            "Give it a group with `use_ema=False`."
        )
    if not needs.is_elementwise:
        raise NotImplementedError(f"Table '{entry.name}' is on servers, where only elementwise rules run.")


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
