"""What is kept for each variable, described once for the step, the store, saving and `summary`."""

import enum
import math
from typing import NamedTuple

from keras_optx.ir.program import HALF_DTYPES

COUNT = "int"  # The type of a slot that counts: Keras's widest integer.
_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}


class Start(enum.StrEnum):
    """First values that depend on the variable."""

    WEIGHT = "weight"  # A copy of it.
    INDEX = "its index"  # Its number among the optimizer's variables.


class SlotSpec(NamedTuple):
    """A slot, or the variable itself. Pickles hold these by position, so new fields go last."""

    name: str
    per_row: bool = False
    initial: float | str = 0.0  # A number, the name of a hyperparameter, or a `Start`.
    per_replica: bool = False  # Whether the replicas' copies differ, and stand for their sum.
    per_variable: bool = False  # One number. All variables' together are a `Counter`.
    without_axis: int | None = None  # Along this axis it has one entry.
    dtype: str | None = None  # How it is stored, if not in the type of the arithmetic.
    keeps_precision: bool = False  # Whether `slot_dtype` passes it by.
    optional: bool = False  # Whether saved state may lack it, and then means its first value.

    @property
    def copies_weight(self) -> bool:
        return self.initial == Start.WEIGHT

    @property
    def initial_setting(self) -> str | None:
        """The hyperparameter that it starts at, if any."""
        return self.initial if isinstance(self.initial, str) and self.initial not in tuple(Start) else None

    def dtype_for(self, variable_dtype: str) -> str:
        return variable_dtype if self == WEIGHT else self.dtype or arithmetic_dtype(variable_dtype)

    def shape_for(self, variable_shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.without_axis is None:
            return variable_shape[:1] if self.per_row else variable_shape
        shape = list(variable_shape)
        shape[self.without_axis] = 1
        return tuple(shape)

    def bytes_for(self, variable_shape: tuple[int, ...], variable_dtype: str) -> int:
        return math.prod(self.shape_for(variable_shape)) * _BYTES[self.dtype_for(variable_dtype)]

    def stored_as(self, slot_dtype: str | None) -> "SlotSpec":
        """In the type that `slot_dtype` asks for. Small slots, and copies of the weights, stay as they are."""
        is_small = self.per_row or self.per_variable or self.without_axis is not None
        is_exempt = is_small or self.keeps_precision or self.copies_weight
        return self._replace(dtype=slot_dtype) if slot_dtype in HALF_DTYPES and not is_exempt else self


def counter(name: str, initial: float | Start = 0.0, optional: bool = False) -> SlotSpec:
    return SlotSpec(name, initial=initial, per_variable=True, dtype=COUNT, optional=optional)


def arithmetic_dtype(variable_dtype: str) -> str:
    return "float32" if variable_dtype in HALF_DTYPES else variable_dtype


WEIGHT = SlotSpec("weight")
