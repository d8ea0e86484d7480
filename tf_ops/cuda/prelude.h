// The vocabulary of generated CUDA kernels, which define `Element` and then include this file.
#ifndef OPTX_CUDA_PRELUDE_H_
#define OPTX_CUDA_PRELUDE_H_

#include "cuda/abi.h"

namespace optx {

constexpr int kVectorBytes = 16;
constexpr int kLanes = kVectorBytes / sizeof(Element);

struct alignas(kVectorBytes) Vector { Element lane[kLanes]; };
struct Mask { bool lane[kLanes]; };

#define OPTX_LANEWISE(Result, expression)                                     \
  {                                                                           \
    Result result;                                                            \
    OPTX_UNROLL for (int i = 0; i < kLanes; ++i) result.lane[i] = expression; \
    return result;                                                            \
  }
#define OPTX_OPERATOR(Result, Operand, symbol) \
  OPTX_INLINE Result operator symbol(Operand a, Operand b) OPTX_LANEWISE(Result, a.lane[i] symbol b.lane[i])

OPTX_OPERATOR(Vector, Vector, +)
OPTX_OPERATOR(Vector, Vector, -)
OPTX_OPERATOR(Vector, Vector, *)
OPTX_OPERATOR(Vector, Vector, /)
OPTX_OPERATOR(Mask, Vector, <)
OPTX_OPERATOR(Mask, Vector, <=)
OPTX_OPERATOR(Mask, Vector, ==)
OPTX_OPERATOR(Mask, Vector, !=)
OPTX_OPERATOR(Mask, Mask, |)
OPTX_INLINE Vector operator-(Vector x) OPTX_LANEWISE(Vector, -x.lane[i])
OPTX_INLINE Vector Broadcast(Element x) OPTX_LANEWISE(Vector, x)
OPTX_INLINE Vector FirstLanes(Vector x, int lanes) OPTX_LANEWISE(Vector, i < lanes ? x.lane[i] : 0)

// `lanes` is `kLanes`, at an aligned address, or 1. It is known when compiling, so unused lanes cost nothing.
OPTX_INLINE Vector Load(const Element* from, int lanes) {
  return lanes == kLanes ? *reinterpret_cast<const Vector*>(from) : Broadcast(*from);
}

OPTX_INLINE void Store(Element* to, Vector x, int lanes) {
  if (lanes == kLanes) {
    *reinterpret_cast<Vector*>(to) = x;
  } else {
    *to = x.lane[0];
  }
}

namespace op {
OPTX_INLINE Element Root(Element x) { return sizeof x == 4 ? OPTX_MATH(sqrtf)(x) : OPTX_MATH(sqrt)(double{x}); }
OPTX_INLINE Element Size(Element x) { return sizeof x == 4 ? OPTX_MATH(fabsf)(x) : OPTX_MATH(fabs)(double{x}); }
OPTX_INLINE Element Floor(Element x) { return sizeof x == 4 ? OPTX_MATH(floorf)(x) : OPTX_MATH(floor)(double{x}); }
OPTX_INLINE Vector floor(Vector x) OPTX_LANEWISE(Vector, Floor(x.lane[i]))
OPTX_INLINE Vector Select(Mask test, Vector a, Vector b) OPTX_LANEWISE(Vector, test.lane[i] ? a.lane[i] : b.lane[i])
OPTX_INLINE Vector Truth(Mask test) OPTX_LANEWISE(Vector, test.lane[i])
OPTX_INLINE Vector abs(Vector x) OPTX_LANEWISE(Vector, Size(x.lane[i]))
OPTX_INLINE Vector sqrt(Vector x) OPTX_LANEWISE(Vector, Root(x.lane[i]))
template <class Function>
OPTX_INLINE Vector EachLane(Vector x, Vector y, Function function) OPTX_LANEWISE(Vector, function(x.lane[i], y.lane[i]))
}  // namespace op

// One thread's sum of `x ** kPower`.
template <int kPower>
struct PowerSum {
  OPTX_INLINE void Add(Vector x) {
    OPTX_UNROLL for (int i = 0; i < kLanes; ++i) {
      double power = x.lane[i];
      OPTX_UNROLL for (int k = 1; k < kPower; ++k) power *= x.lane[i];
      total += power;
    }
  }

  double total = 0;
};

// One thread's partial norm (see core/kernel_abi.h).
template <class Program, int kIndex>
class Norm {
 public:
  OPTX_INLINE void Add(Vector x) {
    x = op::abs(x);
    if constexpr (SumsPowers(kOrder)) {
      partial_.Add(x);
    } else {
      OPTX_UNROLL for (int i = 0; i < kLanes; ++i) partial_.total = MergeNorms(kOrder, partial_.total, x.lane[i]);
    }
  }

  OPTX_INLINE void MergeInto(double* partial) const { *partial = MergeNorms(kOrder, *partial, partial_.total); }

 private:
  static constexpr double kOrder = Program::Order(kIndex);
  PowerSum<SumsPowers(kOrder) ? static_cast<int>(kOrder) : 1> partial_;
};

// The threads that share a range of elements, each taking `kLanesEach` at a time.
template <int kThreads, int kLanesEach>
struct Team {
  template <class Body>
  OPTX_INLINE void ForEachVector(int64_t count, Body body) const {
    for (int64_t i = threadIdx.x % kThreads * kLanesEach; i < count; i += kThreads * kLanesEach) body(i, kLanesEach);
  }

  OPTX_INLINE void ReadAhead(const void*, int64_t) const {}

  // These two are for programs that work by rows, whose team is a warp.

  OPTX_INLINE double Total(const PowerSum<1>& sum) const {
    double total = sum.total;
    for (int distance = kThreads / 2; distance > 0; distance /= 2) total += __shfl_xor_sync(~0u, total, distance);
    return total;
  }

  OPTX_INLINE void StoreForRow(Element* to, Vector x) const {
    __syncwarp();  // Every thread has read the old value.
    if (threadIdx.x % kThreads == 0) *to = x.lane[0];
  }
};

}  // namespace optx

#include "core/operations.h"

#endif  // OPTX_CUDA_PRELUDE_H_
