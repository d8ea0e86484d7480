"""Half precision: a step computes in float32, and only what it stores is narrow."""

from collections.abc import Mapping

from keras_optx.ir import expression as e
from keras_optx.ir import tracer
from keras_optx.ir.expression import Operand, Value
from keras_optx.ir.program import HALF_DTYPES
from keras_optx.ir.slots import WEIGHT, Holds, SlotSpec
from keras_optx.state.slots import COMPENSATION, NOISE_STREAM, UPDATES
from keras_optx.step.rule import unless
from keras_optx.step.scalars import Fact
from keras_optx.step.variant import Variant, Writes

_DROPPED_BITS = {"float16": 13, "bfloat16": 16}
_FLOAT16_NORMAL, _FLOAT16_SMALLEST = 2.0**-14, 2.0**-24


def is_narrow(variant: Variant) -> bool:
    return variant.dtype in HALF_DTYPES or variant.option("slot_dtype") in ("bfloat16", "8bit")


def _compensation(variant: Variant) -> SlotSpec:
    return COMPENSATION.stored_as(variant.option("slot_dtype"))


def full_weight(variant: Variant) -> Value:
    w = e.stored(WEIGHT)
    if variant.dtype not in HALF_DTYPES:
        return w
    # No rounding loses more than this, so anything larger dates from before the variable was assigned.
    most = abs(w) * 2.0 ** (_DROPPED_BITS[variant.dtype] - 24)
    most = e.maximum(most, _FLOAT16_SMALLEST / 2) if variant.dtype == "float16" else most
    return w + e.limit(e.stored(_compensation(variant)), most)


def rounded(writes: Mapping[SlotSpec, Operand], variant: Variant, still: Operand, first_stream: int) -> Writes:
    """`writes`, with each value rounded to its slot's type."""
    writes = dict(writes)
    if variant.dtype in HALF_DTYPES and WEIGHT in writes:
        full = e.as_value(writes[WEIGHT])
        writes[WEIGHT] = _nearest(full, variant.dtype)
        if not variant.overwritten:
            lost = e.where(e.isfinite(full), full - writes[WEIGHT], 0.0)
            writes |= unless(still, {_compensation(variant): lost})
    key = e.scalar(Fact.SEED), e.stored(UPDATES), e.stored(NOISE_STREAM)
    for stream, slot in enumerate([slot for slot in writes if slot.dtype], first_stream):
        new = e.as_value(writes[slot])
        if slot.is_coded:
            kept = e.sqrt(new) if slot.holds == Holds.SQUARE else new
            writes[slot] = Value("encode", (kept, *key, e.as_value(_stays(slot, new))), stream)
        else:
            writes[slot] = Value("dither", (new, *key), stream)
    return writes


def _stays(slot: SlotSpec, new: Value) -> Operand:
    """The condition that the whole slot is written as it was. Coding it anew could change its scales."""
    if new.op != "where" or not tracer.is_uniform(new.inputs[0]):
        return 0.0
    condition, *branches = new.inputs
    return e.where(condition, *(1.0 if e.is_stored(x, slot) else _stays(slot, x) for x in branches))


def _nearest(x: Value, dtype: str) -> Value:
    nearest = Value("round", (x,), _DROPPED_BITS[dtype])
    if dtype == "bfloat16":
        return nearest
    return e.where(abs(x) < _FLOAT16_NORMAL, e.floor(x * (1 / _FLOAT16_SMALLEST) + 0.5) * _FLOAT16_SMALLEST, nearest)
