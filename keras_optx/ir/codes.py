"""One byte a number: small floats, under a power of two that a block of them shares.

With `unit` that power, the code `k` stands for `unit * (f(k) - 1)`, where `f` counts up from 1 through the floats that
have `MANTISSA_BITS`. So 0 is exact, codes near it are evenly spaced, and the largest is almost `2**BINADES` units.
"""

import math

BLOCK = 64  # As in tf_ops/core/kernel_abi.h.
BINADES = 16
SIGNED, UNSIGNED, SCALES = "signed8", "unsigned8", "scales8"  # The last holds the exponent of each block's unit.
MANTISSA_BITS = {SIGNED: 3, UNSIGNED: 4}
CODES = tuple(MANTISSA_BITS)


def tensor_dtype(storage: str) -> str:
    return "uint8" if storage in (*CODES, SCALES) else storage


def scales_shape(shape: tuple[int, ...], by_rows: bool) -> tuple[int, ...]:
    """Blocks run through memory, or start anew `by_rows`. Axes that none crosses are kept, so they can be sharded."""
    kept = max((k for k in range(1, len(shape)) if math.prod(shape[k:]) % BLOCK == 0), default=int(by_rows))
    return (*shape[:kept], -(-math.prod(shape[kept:]) // BLOCK))


def follow_shards(shape: tuple[int, ...], by_rows: bool, shards: tuple[int, ...]) -> bool:
    """Whether no block is cut in two when each axis is split into so many parts."""
    kept = len(scales_shape(shape, by_rows)) - 1
    count, *later = shards[kept:] or (1,)
    is_even = count == 1 or (shape[kept] % count == 0 and math.prod(shape[kept:]) % (count * BLOCK) == 0)
    return is_even and math.prod(later) == 1
