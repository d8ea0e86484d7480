// What a CUDA kernel needs beyond cuda/narrow.h to read and write one byte a number.
#ifndef OPTX_CUDA_CODES_H_
#define OPTX_CUDA_CODES_H_

#include "core/codes.h"

namespace optx {

struct alignas(kLanes) Bytes { uint8_t lane[kLanes]; };

// Half a warp takes a block in one round of whole vectors; a whole warp takes it in two rounds of single lanes.
template <int kLanesEach>
struct Block {
  static constexpr int kRounds = kLanesEach == 1 ? 2 : 1, kThreads = kCodesPerBlock / kLanesEach / kRounds;

  template <class Body>
  OPTX_INLINE void ForEachVector(Body body) const {
    OPTX_UNROLL for (int k = 0; k < kRounds; ++k) {
      const int64_t i = number * kCodesPerBlock + (k * kThreads + threadIdx.x % kThreads) * kLanesEach;
      if (i < end) body(i, kLanesEach, k);
    }
  }

  OPTX_INLINE bool Exists() const { return number * kCodesPerBlock < end; }
  OPTX_INLINE Bits Unit(const Scales8* scales) const { return Exists() ? Bits{scales[number].bits} << 23 : 0; }

  int64_t number, end;
};

// A warp stays together, since it shuffles. So half of it may be given a block past the end.
template <int kThreads, int kLanesEach, class Body>
OPTX_INLINE void ForEachBlock(Team<kThreads, kLanesEach>, int64_t count, Body body) {
  constexpr int kEach = Block<kLanesEach>::kThreads;
  const int thread = threadIdx.x % kThreads, in_warp = thread % kWarpThreads;
  for (int64_t first = (thread - in_warp) / kEach; first * kCodesPerBlock < count; first += kThreads / kEach) {
    body(Block<kLanesEach>{first + in_warp / kEach, count});
  }
}

template <class Code>
OPTX_INLINE Vector Load(const Code* from, Bits unit, int lanes) {
  if (lanes != kLanes) return Broadcast(Code::Decode(from->bits, unit));
  const Bytes codes = *reinterpret_cast<const Bytes*>(from);
  OPTX_LANEWISE(Vector, Code::Decode(codes.lane[i], unit))
}

// One thread's part of a block's new values, which wait here until the largest is known.
template <class Code>
class Staged {
 public:
  OPTX_INLINE void Put(int k, Vector x, int lanes) {
    values_[k] = x;
    OPTX_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i < lanes) largest_ = Code::Larger(largest_, Code::SizeOf(x.lane[i]));
    }
  }

  // `codes`, `scales` and `position` are those of the start of the row.
  template <int kStream, class Block>
  OPTX_INLINE void Store(Block block, Code* codes, Scales8* scales, int64_t position, Vector seed, Vector step,
                         Vector variable, Vector stays) {
    if (stays.lane[0] != 0) return;
    for (int distance = Block::kThreads / 2; distance > 0; distance /= 2) {
      largest_ = Code::Larger(largest_, __shfl_xor_sync(~0u, largest_, distance));
    }
    const int64_t first = block.number * kCodesPerBlock;
    const Bits unit = Code::UnitFor(largest_);
    const Bits hash = Random<kStream>(seed.lane[0], step.lane[0], variable.lane[0], position + first, 0);
    __syncwarp();  // Every thread has read the old scale.
    if (block.Exists() && threadIdx.x % Block::kThreads == 0) scales[block.number].bits = unit >> 23;
    block.ForEachVector([&](int64_t i, int lanes, int k) {
      const Bytes encoded = Encoded<kStream>(values_[k], unit, hash, i - first);
      if (lanes == kLanes) {
        *reinterpret_cast<Bytes*>(codes + i) = encoded;
      } else {
        codes[i].bits = encoded.lane[0];
      }
    });
  }

 private:
  template <int kStream>
  static OPTX_INLINE Bytes Encoded(Vector x, Bits unit, Bits hash, Bits place)
      OPTX_LANEWISE(Bytes, Code::template Encode<kStream>(x.lane[i], Code::SizeOf(x.lane[i]), unit, hash, place + i))

  Vector values_[2] = {};
  Bits largest_ = 0;
};

}  // namespace optx

#endif  // OPTX_CUDA_CODES_H_
