// What a CPU kernel needs beyond cpu/narrow.h to read and write one byte a number.
#ifndef OPTX_CPU_CODES_H_
#define OPTX_CPU_CODES_H_

#include "core/codes.h"

namespace optx {

constexpr int kVectorsPerBlock = kCodesPerBlock / kLanes;

// Lane i gets lane `from[i]`.
OPTX_INLINE Bits Shuffled(Bits x, Bits from) {
#ifdef __clang__
  Bits result = {};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = x[from[lane]];
  return result;
#else
  return __builtin_shuffle(x, from);
#endif
}

// Compilers widen and narrow by two steps at a time, or lane by lane.
OPTX_INLINE Bits LoadBytes(const uint8_t* from, int lanes) {
  Bits wide = {};
#ifdef __AVX2__
  if (lanes == kLanes) {
    asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const uint8_t(*)[kLanes]>(from)));
    return wide;
  }
#endif
  for (int lane = 0; lane < kLanes; ++lane) wide[lane] = lane < lanes ? from[lane] : 0;
  return wide;
}

OPTX_INLINE void StoreBytes(uint8_t* to, Bits wide, int lanes) {
  if (lanes == kLanes) {
#ifdef OPTX_AVX512
    asm("vpmovdb %1, %0" : "=m"(*reinterpret_cast<uint8_t(*)[kLanes]>(to)) : "v"(wide));
    return;
#elif defined(__AVX2__)
    const Bytes low_bytes = {0, 4, 8, 12, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, 0, 4, 8, 12};
    const Bits halves = (Bits)__builtin_ia32_pshufb256((Bytes)wide, low_bytes);
    const Bits packed = Shuffled(halves, Bits{0, 4});
    __builtin_memcpy(to, &packed, kLanes);
    return;
#endif
  }
  for (int lane = 0; lane < lanes; ++lane) to[lane] = wide[lane];
}

// In every lane.
template <int kDistance = kLanes / 2>
OPTX_INLINE Bits LargestLane(Bits x) {
  x = Signed8::Larger(x, Shuffled(x, LaneNumbers() ^ kDistance));
  if constexpr (kDistance > 1) x = LargestLane<kDistance / 2>(x);
  return x;
}

template <bool kIsFull>
struct Block {
  // Calls `body(offset, lanes, k)` on its k-th vector.
  template <class Body>
  OPTX_INLINE void ForEachVector(Body body) const {
    if constexpr (kIsFull) {
      _Pragma("GCC unroll 8") for (int k = 0; k < kVectorsPerBlock; ++k) body(first + k * kLanes, kLanes, k);
    } else {
      Team{}.ForEachVector(count, [&](int64_t i, int lanes) OPTX_INLINE_LAMBDA { body(first + i, lanes, i / kLanes); });
    }
  }

  OPTX_INLINE Bits Unit(const Scales8* scales) const { return Bits{} + (uint32_t{scales[number].bits} << 23); }

  int64_t number, first;
  int count;
};

template <class Body>
OPTX_INLINE void ForEachBlock(Team, int64_t count, Body body) {
  int64_t number = 0, first = 0;
  for (; first + kCodesPerBlock <= count; ++number, first += kCodesPerBlock) body(Block<true>{number, first, kCodesPerBlock});
  if (first < count) body(Block<false>{number, first, static_cast<int>(count - first) & (kCodesPerBlock - 1)});
}

template <class Code>
OPTX_INLINE Vector Load(const Code* from, Bits unit, int lanes) { return Code::Decode(LoadBytes(&from->bits, lanes), unit); }

// A block's new values, which wait here until the largest is known.
template <class Code>
class Staged {
 public:
  OPTX_INLINE void Put(int k, Vector x, int lanes) {
    values_[k] = x;
    sizes_[k] = Code::SizeOf(FirstLanes(x, lanes));
    largest_ = Code::Larger(largest_, sizes_[k]);
  }

  // `codes`, `scales` and `position` are those of the start of the row.
  template <int kStream, class Block>
  OPTX_INLINE void Store(Block block, Code* codes, Scales8* scales, int64_t position, Vector seed, Vector step,
                         Vector variable, Vector stays) const {
    if (stays[0] != 0) return;
    const Bits unit = Code::UnitFor(LargestLane(largest_));
    const Bits hash = Random<kStream>(seed, step, variable, position + block.first, Bits{});
    scales[block.number].bits = unit[0] >> 23;
    block.ForEachVector([&](int64_t i, int lanes, int k) OPTX_INLINE_LAMBDA {
      const Bits place = LaneNumbers() + k * kLanes;
      StoreBytes(&codes[i].bits, Code::template Encode<kStream>(values_[k], sizes_[k], unit, hash, place), lanes);
    });
  }

 private:
  Vector values_[kVectorsPerBlock];
  Bits sizes_[kVectorsPerBlock], largest_ = {};
};

}  // namespace optx

#endif  // OPTX_CPU_CODES_H_
