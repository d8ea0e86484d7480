"""Which variables an optimizer trains, in which group, and with which slots."""

import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_optx import keras_internals
from keras_optx.backends import Remote, Variable, backend
from keras_optx.expression import Column
from keras_optx.groups import Group, Groups
from keras_optx.selection import Selection, path_of
from keras_optx.settings import Settings, Structure
from keras_optx.step.formulas import AVERAGE, CLIPS, Formulas, Recipe
from keras_optx.store import Entry, Store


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
            if not store.entries:
                self._meet(variables)
            pairs = zip(new, self.groups._rows_of(new), self.exclusions.matches(new), strict=True)
            first = len(store.entries)
            store.add([Entry(v, first + i, row, not excluded) for i, (v, row, excluded) in enumerate(pairs)])
            self.allocate()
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

    def recipe(self, entry: Entry, sparse: bool = False) -> Recipe:
        key = (entry.row, entry.decays, entry.dtype, sparse, getattr(entry.variable, "overwrite_with_gradient", False))
        if key not in self._recipes:
            self._recipes[key] = self._new_recipe(entry, sparse)
        return self._recipes[key]

    def _new_recipe(self, entry: Entry, sparse: bool) -> Recipe:
        settings = self._settings
        structure = settings.structure(entry.row, sparse)
        # Norms are pooled across groups, so a clip that one group uses is traced for all, at no limit.
        off = structure.off - settings.used_by_any_row(CLIPS)
        if not entry.decays:
            off |= {"weight_decay", "l2"}
        overwritten = getattr(entry.variable, "overwrite_with_gradient", False)
        return Recipe(Structure(structure.options, off), entry.dtype, sparse, overwritten)

    def forget_recipes(self) -> None:
        self._recipes = {}

    def needs(self, entries: Sequence[Entry]) -> tuple[list[Sequence[Column]], list[str]]:
        """The slots of each entry, and the counters, that the settings call for."""
        recipes = [self.recipe(entry) for entry in entries]
        needs = {recipe: self._formulas.state_of(recipe) for recipe in dict.fromkeys(recipes)}
        counters = {counter for _, own in needs.values() for counter in own}
        return [needs[recipe][0] for recipe in recipes], sorted(counters, reverse=True)

    def allocate(self) -> None:
        """Creates whatever state is needed and missing."""
        entries = list(self._store.entries.values())
        slots, counters = self.needs(entries)
        for entry, columns in zip(entries, slots, strict=True):
            if isinstance(entry.variable, Remote) and (AVERAGE in columns or entry.variable.constraint):
                raise NotImplementedError(
                    f"Table '{entry.name}' is on servers, so it can have no weight average and no constraint. "
                    "Give it a group with `use_ema=False`."
                )
            for column in columns:
                if column not in entry.slots:
                    self._store.add_slot(entry, column, self._settings.start_of(entry.row, column))
            entry.columns = columns
        self._store.use_counters(counters)


def checked_variables(variables: Sequence[Variable]) -> Sequence[Variable]:
    seen = set()
    for variable in variables:
        if not backend.is_variable(variable):
            raise TypeError(f"An optimizer updates Keras variables. Received: {variable!r}")
        if backend.identity(variable) in seen:
            raise ValueError(f"Variable '{path_of(variable)}' is given twice. Add its gradients up, and give it once.")
        seen.add(backend.identity(variable))
    return variables


def as_list(variables: Any, argument: str) -> list[Any]:
    if (
        isinstance(variables, set | frozenset | dict)
        or backend.is_variable(variables)
        or keras.ops.is_tensor(variables)
    ):
        raise TypeError(f"Argument `{argument}` must be a list. Received a {type(variables).__name__}.")
    return list(variables)
