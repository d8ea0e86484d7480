// Sixteen-bit floats, as bit operations on float32. Each function serves one number or a vector of
// them: the includer supplies `Floats`, `Bits`, `BitsOf`, `FloatsOf` and `OnesUnlessNan`.
// keras_optx/lowering/rounding.py gives the same bits.
#ifndef OPTX_CORE_NARROW_H_
#define OPTX_CORE_NARROW_H_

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

// Adds to the last bits of `x`, which are about to be dropped. A NaN stays one.
template <class Carry>
OPTX_INLINE Bits Nudge(Floats x, Carry carry) { return BitsOf(x) + (OnesUnlessNan(x) & carry); }

template <int kDropped>
OPTX_INLINE Floats Round(Floats x) { return FloatsOf(Nudge(x, 1u << (kDropped - 1)) & (~0u << kDropped)); }

// Chris Wellons's hash lowbias32, and its second half.
constexpr uint32_t kSpread = 0x7feb352d;
OPTX_INLINE Bits FinishMix(Bits x) {
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}
OPTX_INLINE Bits Mix(Bits x) { return FinishMix((x ^ x >> 16) * kSpread); }

// Two streams share each hash. The key is new on each step, which makes the bits fair; half a hash is then enough to
// tell neighbours apart.
template <int kStream>
OPTX_INLINE Bits Random(Floats seed, Floats step, Floats variable, uint32_t position, Bits lane) {
  const Bits key = Mix(Mix(Mix(BitsOf(seed) + kStream / 2) + BitsOf(step)) + BitsOf(variable));
  return FinishMix((key + lane * kSpread) + position * kSpread);
}

template <int kStream, int kCount>
OPTX_INLINE Bits ShareOf(Bits random) { return kStream % 2 ? random >> (32 - kCount) : random & ((1u << kCount) - 1); }

// Stored as bfloat16, the result is `x` rounded up or down in proportion to the distance.
template <int kStream>
OPTX_INLINE Floats Dither(Floats x, Bits random) { return FloatsOf(Nudge(x, ShareOf<kStream, 16>(random))); }

}  // namespace optx

#endif  // OPTX_CORE_NARROW_H_
