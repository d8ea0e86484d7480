// Sixteen-bit floats, as bit operations on float32. Each function serves one number or a vector of
// them: the includer supplies `Floats`, `Bits`, `BitsOf` and `FloatsOf`.
// keras_optx/lowering/rounding.py gives the same bits.
#ifndef OPTX_NARROW_H_
#define OPTX_NARROW_H_

namespace optx {

struct Bfloat16 {
  static OPTX_INLINE Floats Widen(Bits stored) { return FloatsOf(stored << 16); }
  static OPTX_INLINE Bits Narrow(Floats rounded) { return BitsOf(rounded) >> 16; }

  uint16_t bits;
};

// Its subnormals are multiples of 2^-24, which is also the last place of 0.5.
struct Float16 {
  static OPTX_INLINE Floats Widen(Bits stored) {
    const Bits size = stored & 0x7fff;
    const Bits normal = size < 0x7c00 ? (size << 13) + kRebias : size << 13 | kInfinity;
    const Bits subnormal = BitsOf(FloatsOf(size | kHalf) - 0.5f);
    return FloatsOf((size < 0x400 ? subnormal : normal) | (stored & 0x8000) << 16);
  }

  static OPTX_INLINE Bits Narrow(Floats rounded) {
    const Bits size = BitsOf(rounded) & 0x7fffffff, infinity = (size & 0) | 0x7c00;
    const Bits subnormal = BitsOf(FloatsOf(size) + 0.5f) - kHalf;
    const Bits finite = size < kRebias + (1 << 23) ? subnormal : (size - kRebias) >> 13;
    const Bits not_finite = size > kInfinity ? infinity | 0x200 : infinity;
    return (size < kRebias + (31 << 23) ? finite : not_finite) | (BitsOf(rounded) >> 16 & 0x8000);
  }

  static constexpr uint32_t kRebias = (127 - 15) << 23, kHalf = 0x3f000000, kInfinity = 0x7f800000;
  uint16_t bits;
};

// Adds `carry` to the last bits of `x`, and then clears them. A NaN stays one.
template <int kDropped, class Carry>
OPTX_INLINE Floats DropBits(Floats x, Carry carry) {
  return FloatsOf((x == x ? BitsOf(x) + carry : BitsOf(x)) & (~0u << kDropped));
}

// Chris Wellons's lowbias32.
OPTX_INLINE Bits Mix(Bits x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Rounds to bfloat16, up or down in proportion to the distance. Two streams share each hash.
template <int kStream>
OPTX_INLINE Floats Dither(Floats x, Floats seed, Floats step, Floats variable, Bits position) {
  const Bits key = Mix(Mix(Mix(BitsOf(seed) + kStream / 2) + BitsOf(step)) + BitsOf(variable));
  const Bits random = Mix(position + key);
  return DropBits<16>(x, kStream % 2 ? random >> 16 : random & 0xffff);
}

}  // namespace optx

#endif  // OPTX_NARROW_H_
