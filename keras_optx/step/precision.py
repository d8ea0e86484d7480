"""Half precision: a step computes in float32, and only what it stores is narrow."""

from collections.abc import Mapping

from keras_optx.ir import expression as e
from keras_optx.ir.expression import WEIGHT, Column, Operand, Value
from keras_optx.ir.program import HALF_DTYPES
from keras_optx.state import names
from keras_optx.step.recipe import Recipe
from keras_optx.step.rule import unless

_DROPPED_BITS = {"float16": 13, "bfloat16": 16}
_FLOAT16_NORMAL, _FLOAT16_SMALLEST = 2.0**-14, 2.0**-24


def is_narrow(recipe: Recipe) -> bool:
    return recipe.dtype in HALF_DTYPES or recipe.option("slot_dtype") == "bfloat16"


def as_held(slot: Column, recipe: Recipe) -> Column:
    """The slot in the type that `slot_dtype` asks for. Small slots, and copies of the weights, stay as they are."""
    is_exempt = slot.per_row or slot.per_variable or slot.without_axis is not None or slot.initial == WEIGHT.name
    return slot if is_exempt or recipe.option("slot_dtype") != "bfloat16" else slot._replace(dtype="bfloat16")


def full_weight(recipe: Recipe) -> Value:
    w = e.column(WEIGHT)
    if recipe.dtype not in HALF_DTYPES:
        return w
    # No rounding loses more than this, so anything larger dates from before the variable was assigned.
    most = abs(w) * 2.0 ** (_DROPPED_BITS[recipe.dtype] - 24)
    most = e.maximum(most, _FLOAT16_SMALLEST / 2) if recipe.dtype == "float16" else most
    return w + e.limit(e.column(as_held(names.COMPENSATION, recipe)), most)


def stored(writes: Mapping[Column, Operand], recipe: Recipe, held: Operand, first_stream: int) -> dict[Column, Operand]:
    """`writes`, with each value rounded to its column's type."""
    writes = dict(writes)
    if recipe.dtype in HALF_DTYPES and WEIGHT in writes:
        full = e.as_value(writes[WEIGHT])
        writes[WEIGHT] = _nearest(full, recipe.dtype)
        if not recipe.overwritten:
            lost = e.where(e.isfinite(full), full - writes[WEIGHT], 0.0)
            writes |= unless(held, {as_held(names.COMPENSATION, recipe): lost})
    key = e.scalar(names.SEED), names.count(names.UPDATES), names.count(names.NOISE_STREAM)
    for stream, column in enumerate([column for column in writes if column.dtype], first_stream):
        writes[column] = Value("dither", (e.as_value(writes[column]), *key), stream)
    return writes


def _nearest(x: Value, dtype: str) -> Value:
    rounded = Value("round", (x,), _DROPPED_BITS[dtype])
    if dtype == "bfloat16":
        return rounded
    return e.where(abs(x) < _FLOAT16_NORMAL, e.floor(x * (1 / _FLOAT16_SMALLEST) + 0.5) * _FLOAT16_SMALLEST, rounded)
