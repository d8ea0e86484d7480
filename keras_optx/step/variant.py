"""What decides a variable's formulas, and what they come to."""

import dataclasses
import functools
from typing import Any

from keras_optx.ir import tracer
from keras_optx.ir.expression import Norm, Operand, Value
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings import Structure


@dataclasses.dataclass(frozen=True)
class Variant:
    """Variables of one variant have the same formulas, and run in one call."""

    structure: Structure
    dtype: str
    decays: bool
    overwritten: bool  # Keras's `overwrite_with_gradient`.
    sparse: bool = False
    half_gradient: bool = False  # Whether it comes in the variable's half-precision type.
    may_be_absent: bool = False  # Whether a scalar tells if its gradient is only a stand-in for `None`.
    blocks_by_rows: bool = False  # Whether rows cut short the blocks of its one-byte slots.

    def option(self, name: str) -> Any:
        return dict(self.structure.options)[name]

    def with_options(self, **options: Any) -> "Variant":
        merged = tuple((dict(self.structure.options) | options).items())
        return dataclasses.replace(self, structure=Structure(merged, self.structure.off))


Writes = dict[SlotSpec, Operand]


@dataclasses.dataclass(eq=False)
class Formula:
    """What one phase of a step does to a variable."""

    writes: Writes = dataclasses.field(default_factory=dict)
    increments: Writes = dataclasses.field(default_factory=dict)  # Of counts.
    assignments: Writes = dataclasses.field(default_factory=dict)  # To other slots of one number.
    reports: dict[str, Operand] = dataclasses.field(default_factory=dict)
    touched_rows_only: bool = False
    then_on_all_rows: Writes = dataclasses.field(default_factory=dict)
    is_measured: bool = True  # Whether the variable counts towards norms.

    def results(self) -> list[Operand]:
        parts = self.writes, self.then_on_all_rows, self.increments, self.assignments, self.reports
        return [value for part in parts for value in part.values()]

    @functools.cached_property
    def wide_norms(self) -> list[Norm]:
        """The norms that span variables, and that more than a report depends on."""
        acted_on = dataclasses.replace(self, reports={}).results()
        return [norm.argument for norm, _ in tracer.norms_by_depth(acted_on) if norm.argument.scope != "variable"]

    @functools.cached_property
    def traced_outputs(self) -> tracer.Traced:
        increments = {spec: value for spec, value in self.increments.items() if isinstance(value, Value)}
        return tracer.trace("float64", outputs={**increments, **self.reports})

    @functools.cached_property
    def traced_assignments(self) -> tracer.Traced:
        return tracer.trace("float64", outputs=self.assignments)
