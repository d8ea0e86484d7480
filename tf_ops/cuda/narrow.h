// What a float32 CUDA kernel needs beyond its prelude to round to, load and store sixteen-bit floats.
#ifndef OPTX_CUDA_NARROW_H_
#define OPTX_CUDA_NARROW_H_

namespace optx {

using Floats = float;
using Bits = uint32_t;
OPTX_INLINE Bits BitsOf(float x) { return __float_as_uint(x); }
OPTX_INLINE float FloatsOf(Bits x) { return __uint_as_float(x); }
OPTX_INLINE Bits OnesUnlessNan(float x) { return x == x ? ~0u : 0; }

}  // namespace optx

#include "core/narrow.h"

namespace optx {

struct alignas(kVectorBytes / 2) Shorts { uint16_t lane[kLanes]; };

template <class Narrow>
OPTX_INLINE Vector Widened(Shorts stored) OPTX_LANEWISE(Vector, Narrow::Widen(stored.lane[i]))

template <class Narrow>
OPTX_INLINE Shorts Narrowed(Vector x) OPTX_LANEWISE(Shorts, Narrow::Narrow(x.lane[i]))

template <class Narrow>
OPTX_INLINE Vector Load(const Narrow* from, int lanes) {
  return lanes == kLanes ? Widened<Narrow>(*reinterpret_cast<const Shorts*>(from)) : Broadcast(Narrow::Widen(from->bits));
}

template <class Narrow>
OPTX_INLINE void Store(Narrow* to, Vector x, int lanes) {
  if (lanes == kLanes) {
    *reinterpret_cast<Shorts*>(to) = Narrowed<Narrow>(x);
  } else {
    to->bits = Narrow::Narrow(x.lane[0]);
  }
}

namespace op {

template <int kDropped>
OPTX_INLINE Vector round(Vector x) OPTX_LANEWISE(Vector, Round<kDropped>(x.lane[i]))

template <int kStream>
OPTX_INLINE Vector dither(Vector x, Vector seed, Vector step, Vector variable, int64_t position) OPTX_LANEWISE(
    Vector, Dither<kStream>(x.lane[i], Random<kStream>(seed.lane[0], step.lane[0], variable.lane[0], position, i)))

}  // namespace op
}  // namespace optx

#endif  // OPTX_CUDA_NARROW_H_
