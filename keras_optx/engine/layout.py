"""The layout of optimizer state: which slots a variable has under given settings. Nothing here changes an optimizer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from keras_optx.interface import Variable, backend
from keras_optx.settings import Settings, Structure
from keras_optx.settings.roles import Role
from keras_optx.state.entry import Entry, Needs, OwnNumber
from keras_optx.step.formulas import Formulas
from keras_optx.step.scalars import OfEachVariable
from keras_optx.step.stages import DECAYS
from keras_optx.step.variant import Variant


class Layout:
    """Works out each variable's variant and slots. It caches them, so a change of structure needs a new `Layout`.

    `pooled_in_use` names the hyperparameters that are traced for every group, because one group uses them.
    """

    def __init__(self, settings: Settings, formulas: Formulas, pooled_in_use: set[str]) -> None:
        self._settings = settings
        self._formulas = formulas
        self.pooled_in_use = pooled_in_use
        self._variants: dict[tuple[Any, ...], Variant] = {}

    def needs(self, entry: Entry) -> Needs:
        variant = self.variant(entry)
        if entry.dtype == "float64" and variant.option("slot_dtype"):
            raise ValueError(
                f"Variable '{entry.name}' is float64, so its state must be too. Give it a group with `slot_dtype=None`."
            )
        return self._formulas.needs(variant)

    def variant(
        self, entry: Entry, sparse: bool = False, half_gradient: bool = False, may_be_absent: bool = False
    ) -> Variant:
        overwritten = getattr(entry.variable, "overwrite_with_gradient", False)
        key = (entry.group, entry.options, entry.dtype, entry.decays, overwritten, sparse, half_gradient, may_be_absent)
        if key not in self._variants:
            structure = self._settings.structure(entry.group, sparse)
            off = (structure.off - self.pooled_in_use) | (frozenset() if entry.decays else DECAYS)
            variant = Variant(Structure(structure.options, off), *key[2:])
            variant = variant.with_options(
                **{name: OfEachVariable(name) if isinstance(x, OwnNumber) else x for name, x in entry.options}
            )
            is_whole = variant.option("lazy") and not self._formulas.needs(variant).is_elementwise
            self._variants[key] = variant.with_options(lazy=False) if is_whole else variant
        variant = self._variants[key]
        return self._in_blocks(entry, variant) if variant.option("slot_dtype") == "8bit" else variant

    def _in_blocks(self, entry: Entry, variant: Variant) -> Variant:
        """Chooses the blocks of 8-bit slots, or falls back to bfloat16 if no blocks suit the variable."""
        wider = variant.with_options(slot_dtype="bfloat16")
        needs = self._formulas.needs(wider)
        by_rows = entry.blocks_by_rows(variant.option("lazy") or needs.works_by_rows)
        is_joined = not backend.placement.updates_rows_of_shards and max(entry.shards, default=1) > 1
        if by_rows is None or (is_joined and (needs.works_by_rows or not needs.is_elementwise)):
            return wider
        return dataclasses.replace(variant, blocks_by_rows=by_rows)


def options_under(optimizer: Any, settings: Settings, entries: Sequence[Entry]) -> list[tuple[tuple[str, Any], ...]]:
    """What `optimizer.variable_options` gives for each entry under `settings`, and the entry's own group and role.

    Users override that method, and read those three through `self`. So it is called on a shallow copy of the
    optimizer, which answers from the arguments.
    """
    by_variable = {backend.identity(entry.variable): entry for entry in entries}

    def get_hyperparameter(name: str, variable: Variable = None) -> Any:
        if variable is None:
            return settings[name]
        entry = by_variable.get(backend.identity(variable))
        return settings.get(entry.group, name) if entry else optimizer.get_hyperparameter(name, variable)

    def role_of(variable: Variable) -> Role:
        entry = by_variable.get(backend.identity(variable))
        return entry.role if entry else optimizer.role_of(variable)

    stand_in = object.__new__(type(optimizer))  # `copy.copy` would save and load the optimizer.
    vars(stand_in).update(vars(optimizer), get_hyperparameter=get_hyperparameter, role_of=role_of)
    return [tuple(stand_in.variable_options(entry.variable).items()) for entry in entries]
