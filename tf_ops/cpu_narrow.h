// What a float32 CPU kernel needs beyond its prelude to round to, load and store sixteen-bit floats.
#ifndef OPTX_CPU_NARROW_H_
#define OPTX_CPU_NARROW_H_

namespace optx {

using Floats = Vector;
typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
typedef uint16_t Shorts __attribute__((vector_size(kVectorBytes / 2)));
OPTX_INLINE Bits BitsOf(Floats x) { return (Bits)x; }
OPTX_INLINE Floats FloatsOf(Bits x) { return (Floats)x; }

}  // namespace optx

#include "narrow.h"

namespace optx {

template <class Narrow>
OPTX_INLINE Vector Load(const Narrow* from, int lanes) {
  Shorts stored = {};
  if (lanes == kLanes) {
    __builtin_memcpy(&stored, from, sizeof stored);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) stored[lane] = lane < lanes ? from[lane].bits : 0;
  }
  return Narrow::Widen(__builtin_convertvector(stored, Bits));
}

template <class Narrow>
OPTX_INLINE void Store(Narrow* to, Vector x, int lanes) {
  const Shorts stored = __builtin_convertvector(Narrow::Narrow(x), Shorts);
  if (lanes == kLanes) {
    __builtin_memcpy(to, &stored, sizeof stored);
  } else {
    for (int lane = 0; lane < lanes; ++lane) to[lane].bits = stored[lane];
  }
}

namespace op {

template <int kDropped>
OPTX_INLINE Vector round(Vector x) { return DropBits<kDropped>(x, 1u << (kDropped - 1)); }

template <int kStream>
OPTX_INLINE Vector dither(Vector x, Vector seed, Vector step, Vector variable, int64_t position) {
#ifdef __AVX__
  const Bits lane_numbers = {0, 1, 2, 3, 4, 5, 6, 7};
#else
  const Bits lane_numbers = {0, 1, 2, 3};
#endif
  return Dither<kStream>(x, seed, step, variable, lane_numbers + static_cast<uint32_t>(position));
}

}  // namespace op
}  // namespace optx

#endif  // OPTX_CPU_NARROW_H_
