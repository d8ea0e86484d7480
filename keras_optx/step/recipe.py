"""What decides a variable's formulas, and what they come to."""

import dataclasses
from typing import Any

from keras_optx.ir.expression import Column, Operand
from keras_optx.settings.values import Structure


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Variables with equal recipes run in one call."""

    structure: Structure
    dtype: str
    decays: bool
    overwritten: bool  # Keras's `overwrite_with_gradient`.
    sparse: bool = False
    half_gradient: bool = False  # Whether it comes in the variable's half-precision type.

    def option(self, name: str) -> Any:
        return dict(self.structure.options)[name]

    def with_options(self, **options: Any) -> "Recipe":
        merged = tuple((dict(self.structure.options) | options).items())
        return dataclasses.replace(self, structure=Structure(merged, self.structure.off))


@dataclasses.dataclass
class Formula:
    """What one phase of a step does to a variable."""

    writes: dict[Column, Operand] = dataclasses.field(default_factory=dict)
    increments: dict[str, Operand] = dataclasses.field(default_factory=dict)  # By counter.
    assignments: dict[str, Operand] = dataclasses.field(default_factory=dict)  # By counter.
    reports: dict[str, Operand] = dataclasses.field(default_factory=dict)
    touched_rows_only: bool = False
    then_on_all_rows: dict[Column, Operand] = dataclasses.field(default_factory=dict)
    is_measured: bool = True  # Whether the variable counts towards norms.

    def written(self) -> list[Operand]:
        return [*self.writes.values(), *self.then_on_all_rows.values()]

    def results(self) -> list[Operand]:
        return [*self.written(), *self.increments.values(), *self.assignments.values(), *self.reports.values()]
