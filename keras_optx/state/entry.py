"""A variable that an optimizer trains, with its slots."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optx.interface import Remote, Variable, backend
from keras_optx.ir import codes
from keras_optx.ir.program import DTYPES, HALF_DTYPES
from keras_optx.ir.slots import WEIGHT, SlotSpec, arithmetic_dtype
from keras_optx.settings.roles import Role, path_of

_PARTS_OF_COMPLEX = {"complex64": "float32", "complex128": "float64"}
_NARROWEST_TABLE = 20  # For narrower rows, a scale each would add more than a twentieth.


def form_of(variable: Variable) -> tuple[tuple[int, ...], str]:
    """The variable's shape and type, with a complex number as a pair of reals."""
    shape, dtype = tuple(variable.shape), backend.dtype_of(variable)
    return ((*shape, 2), _PARTS_OF_COMPLEX[dtype]) if dtype in _PARTS_OF_COMPLEX else (shape, dtype)


class Aside(NamedTuple):
    """A variable's value in training, while it shows its average."""

    value: np.ndarray | None  # If it is `None`, training goes on from what is shown.
    checksum: int  # Of what is shown. If the variable has another, it has been assigned since.


class OwnNumber(float):
    """A value of `variable_options` that reaches the step as data, so that variables which differ share a kernel."""


class Needs(NamedTuple):
    """What a variable's steps use."""

    slots: tuple[SlotSpec, ...] = ()  # In the order in which they are listed.
    counters: frozenset[SlotSpec] = frozenset()
    is_elementwise: bool = True
    works_by_rows: bool = False


@dataclasses.dataclass(eq=False)
class Entry:
    """A variable that the optimizer trains."""

    variable: Variable
    index: int  # In order of arrival. It never changes.
    group: int
    decays: bool
    read_role: Role
    slots: dict[SlotSpec, keras.Variable] = dataclasses.field(default_factory=dict)
    needs: Needs = dataclasses.field(default_factory=Needs)  # With today's settings.
    options: tuple[tuple[str, Any], ...] = ()  # What the optimizer's `variable_options` says of it.
    is_shared_out: bool = False  # Whether the replicas hold its slots once between them: each a slice, or one all.
    owner: int | None = None  # That one.
    has_been_sparse: bool = False
    had_model: bool = False  # Whether it has been among the weights of the optimizer's model.
    is_set_aside: bool = False  # Since the optimizer now serves a model that does not train it.

    def __post_init__(self) -> None:
        self.name = path_of(self.variable)
        self.role = self.read_role  # Or that of the saved run which it resumes.
        # What a step computes on. For a complex variable that is a copy, as pairs of reals.
        self.weight: Variable = self.variable
        self.shape, self.dtype = form_of(self.variable)
        self.is_complex = self.dtype != backend.dtype_of(self.variable)
        self.was_trainable = self.variable.trainable
        self.arithmetic_dtype = arithmetic_dtype(self.dtype)
        if self.arithmetic_dtype not in DTYPES:
            trained = ", ".join((*DTYPES, *HALF_DTYPES, *_PARTS_OF_COMPLEX))
            raise ValueError(f"Variable '{self.name}' is {self.dtype}, and keras-optx trains {trained} variables.")
        self.usual_gradient = None if self.is_complex else backend.gradients.form(self.shape, self.arithmetic_dtype)

    @property
    def is_listed(self) -> bool:
        """Whether the variable is being trained: it has been neither frozen nor set aside."""
        return not self.is_set_aside and (self.variable.trainable or not self.was_trainable)

    @property
    def accumulates_apart(self) -> bool:
        """Whether each replica keeps its own sum of gradients until the update is due."""
        return self.owner is None and backend.placement.is_mirrored(self.variable)

    def __getitem__(self, spec: SlotSpec) -> Variable:
        return self.weight if spec == WEIGHT else self.slots[spec]

    def variables(self) -> list[Variable]:
        weights = [self.variable, self.weight] if self.is_complex else [self.variable]
        return [*weights, *(self.slots[spec] for spec in self.needs.slots)]

    def shape_of(self, spec: SlotSpec) -> tuple[int, ...]:
        return spec.shape_for(self.shape)

    def whole(self, spec: SlotSpec) -> Variable:
        """The slot, to read or assign outside a step. If one process owns it, all have to do so together."""
        slot = self.slots[spec]
        return slot if self.owner is None else backend.placement.whole(slot, self.shape_of(spec), self.owner)

    def blocks_by_rows(self, needs_rows: bool) -> bool | None:
        """Whether rows cut short the blocks of one-byte slots. `None` if no blocks would serve."""
        width = math.prod(self.shape[1:])
        needs_rows |= isinstance(self.variable, Remote)
        by_rows = width % codes.BLOCK != 0 and (needs_rows or (len(self.shape) == 2 and width >= _NARROWEST_TABLE))
        is_useless = by_rows and width == 1
        return by_rows if not is_useless and codes.follow_shards(self.shape, by_rows, self.shards) else None

    @functools.cached_property
    def shards(self) -> tuple[int, ...]:
        """Into how many parts each axis of the variable is split among devices."""
        return backend.placement.shards_of(self.variable)

    def obstacle_to_rows(self) -> str | None:
        """Why a sparse gradient has to be made dense, if it does."""
        if not self.needs.is_elementwise:
            return "its rule takes whole tensors"
        if not backend.placement.updates_rows_of_shards and math.prod(self.shards) > 1:
            return "it is split among processes"
        spans_rows = any(spec.dtype == codes.SCALES and len(self.shape_of(spec)) == 1 for spec in self.needs.slots)
        return "its 8-bit slots share their scales among rows" if spans_rows else None
