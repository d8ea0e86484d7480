"""The codes of tf_ops/core/codes.h, bit for bit, as the backend's own operations on int32."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras

from keras_optx.interface import Tensor, backend
from keras_optx.ir.codes import BINADES, BLOCK, MANTISSA_BITS, SIGNED
from keras_optx.lowering.rounding import hashed, high_bits, int32, share_of

_EXPONENT, _GOLDEN_RATIO = 1 << 23, 0x9E3779B9
_HUGE, _LEAST_UNIT, _RANGE = 253 * _EXPONENT, 26 * _EXPONENT, (BINADES - 1) * _EXPONENT
_and, _where, _maximum = (backend.functions[name] for name in ("bitwise_and", "where", "maximum"))


class _CodeBlocks:
    """Views a slot, or some of its rows, with each block along a new last axis."""

    def __init__(self, shape: tuple[int, ...], scales_rank: int) -> None:
        kept = scales_rank - 1
        self._shape = (-1, *shape[1:]) if kept else shape
        self._outer, self._length = self._shape[:kept], math.prod(shape[kept:])
        self._count = -(-self._length // BLOCK)

    def split(self, x: Tensor) -> Tensor:
        if missing := -self._length % BLOCK:
            widths = [(0, 0)] * len(self._outer) + [(0, missing)]
            x = keras.ops.pad(backend.reshape(x, (*self._outer, self._length)), widths)
        return backend.reshape(x, (*self._outer, self._count, BLOCK))

    def join(self, x: Tensor) -> Tensor:
        if self._length % BLOCK:
            x = backend.reshape(x, (*self._outer, self._count * BLOCK))[..., : self._length]
        return backend.reshape(x, self._shape)


def _floats(bits: Tensor) -> Tensor:
    return backend.bitcast(bits, "float32")


def decoded(codes: Tensor, scales: Tensor, kind: str) -> Tensor:
    blocks = _CodeBlocks(tuple(codes.shape), len(scales.shape))
    codes, unit = blocks.split(backend.cast(codes, "int32")), backend.cast(scales, "int32")[..., None] * _EXPONENT
    magnitude = _and(codes, int32(0x7F)) if kind == SIGNED else codes
    size = _floats(magnitude * (_EXPONENT >> MANTISSA_BITS[kind]) + unit) - _floats(unit)
    return blocks.join(_where(codes > 0x7F, -size, size) if kind == SIGNED else size)


class Noise(NamedTuple):
    key: Sequence[Tensor]
    stream: int
    positions: Tensor  # Of the elements, in their variable.


def encoded(x: Tensor, kind: str, scales_rank: int, noise: Noise | None = None) -> tuple[Tensor, Tensor]:
    """The codes and their scales. Without `noise`, it rounds to nearest."""
    blocks, dropped = _CodeBlocks(tuple(x.shape), scales_rank), 23 - MANTISSA_BITS[kind]
    bits = blocks.split(backend.bitcast(x, "int32"))
    size = _and(bits, int32(0x7FFFFFFF)) if kind == SIGNED else bits
    size = _where((size >= 0) & (size < _HUGE), size, int32(0))
    # XLA would store all of `size` to reduce more than 32 numbers.
    largest = backend.max(_maximum(size[..., : BLOCK // 2], size[..., BLOCK // 2 :]), -1)
    exponent = _and(largest + ((1 << dropped) + 512), int32(0x7F800000))
    unit = _maximum(exponent, int32(_LEAST_UNIT + _RANGE)) - _RANGE
    carry = int32(1 << (dropped - 1))
    if noise:
        hashes = hashed(noise.key, noise.stream, blocks.split(noise.positions)[..., :1])
        carry = share_of(hashes + backend.arange(BLOCK) * int32(_GOLDEN_RATIO), noise.stream, dropped)
    above = backend.bitcast(_floats(size) + _floats(unit)[..., None], "int32") - unit[..., None]
    codes = high_bits(above + carry, dropped)
    if kind == SIGNED:
        codes = _where(bits < 0, codes + 0x80, codes)
    else:
        codes = _where(size > 0, _maximum(codes, int32(1)), codes)
    return blocks.join(backend.cast(codes, "uint8")), backend.cast(high_bits(unit, 23), "uint8")
