// The vocabulary of generated CPU kernels, which define `Element` and then include this file.
// Vectors are explicit, so speed does not hang on what an auto-vectoriser makes of a program.
#ifndef OPTX_KERNEL_PRELUDE_H_
#define OPTX_KERNEL_PRELUDE_H_

#include "kernel_abi.h"

#define OPTX_INLINE inline __attribute__((always_inline))

namespace optx {
namespace {

#ifdef __AVX__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kLanes = kVectorBytes / sizeof(Element);
constexpr int kDoubleLanes = kVectorBytes / sizeof(double);

typedef Element Vector __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
using Mask = decltype(Vector{} < Vector{});

OPTX_INLINE Vector Broadcast(Element x) { return x - Vector{}; }

OPTX_INLINE Vector Load(const Element* from, int lanes) {
  Vector x = {};
  if (lanes == kLanes) {
    __builtin_memcpy(&x, from, sizeof x);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = lane < lanes ? from[lane] : 0;
  }
  return x;
}

OPTX_INLINE void Store(Element* to, Vector x, int lanes) {
  if (lanes == kLanes) {
    __builtin_memcpy(to, &x, sizeof x);
  } else {
    for (int lane = 0; lane < lanes; ++lane) to[lane] = x[lane];
  }
}

OPTX_INLINE Vector FirstLanes(Vector x, int lanes) {
  for (int lane = lanes; lane < kLanes; ++lane) x[lane] = 0;
  return x;
}

// Calls `body(offset, lanes)` on whole vectors, then on what is left.
template <class Body>
OPTX_INLINE void ForEachVector(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, kLanes);
  if (offset < count) body(offset, static_cast<int>(count - offset) & (kLanes - 1));
}

// The operations of keras_optx/program.py, on a `Vector` or a `double`.
namespace op {

template <class Function>
OPTX_INLINE Vector EachLane(Vector x, Function function) {
  Vector result = {};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(x[lane]);
  return result;
}

OPTX_INLINE double Truth(bool condition) { return condition; }
OPTX_INLINE Vector Truth(Mask condition) { return condition ? Broadcast(1) : Vector{}; }

OPTX_INLINE double abs(double x) { return __builtin_fabs(x); }
OPTX_INLINE double sqrt(double x) { return __builtin_sqrt(x); }
OPTX_INLINE double expm1(double x) { return __builtin_expm1(x); }
OPTX_INLINE double log1p(double x) { return __builtin_log1p(x); }

OPTX_INLINE Vector abs(Vector x) { return (Vector)((Mask)x & ~(Mask)Broadcast(-0.0)); }
OPTX_INLINE Vector sqrt(Vector x) {
#ifdef __AVX__
  return [](auto lanes) {
    if constexpr (sizeof(lanes[0]) == 4) return __builtin_ia32_sqrtps256(lanes);
    else return __builtin_ia32_sqrtpd256(lanes);
  }(x);
#else
  return EachLane(x, [](Element e) { return sizeof e == 4 ? __builtin_sqrtf(e) : __builtin_sqrt(e); });
#endif
}
OPTX_INLINE Vector expm1(Vector x) { return EachLane(x, [](double e) { return expm1(e); }); }
OPTX_INLINE Vector log1p(Vector x) { return EachLane(x, [](double e) { return log1p(e); }); }

template <class T> OPTX_INLINE T add(T a, T b) { return a + b; }
template <class T> OPTX_INLINE T subtract(T a, T b) { return a - b; }
template <class T> OPTX_INLINE T multiply(T a, T b) { return a * b; }
template <class T> OPTX_INLINE T divide(T a, T b) { return a / b; }
template <class T> OPTX_INLINE T negative(T x) { return -x; }
template <class T> OPTX_INLINE T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> OPTX_INLINE T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> OPTX_INLINE T less(T a, T b) { return Truth(a < b); }
template <class T> OPTX_INLINE T less_equal(T a, T b) { return Truth(a <= b); }
template <class T> OPTX_INLINE T equal(T a, T b) { return Truth(a == b); }
template <class T> OPTX_INLINE T isfinite(T x) { return Truth(x - x == T{}); }
template <class T> OPTX_INLINE T where(T test, T a, T b) { return test != T{} ? a : b; }
template <class T> OPTX_INLINE T limit(T x, T bound) {
  return x > bound ? bound : (x < -bound ? -bound : x);
}

}  // namespace op

// Adds up `x ** kPower` in double, lane by lane, so that the order of additions is fixed.
template <int kPower>
class PowerSum {
 public:
  OPTX_INLINE void Add(Vector x) {
    low_ += Power(Widen<0>(x));
    if constexpr (kLanes > kDoubleLanes) high_ += Power(Widen<kLanes - kDoubleLanes>(x));
  }

  OPTX_INLINE double Total() const {
    double total = 0;
    const Doubles sum = low_ + high_;
    for (int lane = 0; lane < kDoubleLanes; ++lane) total += sum[lane];
    return total;
  }

 private:
  template <int kFirst>
  static OPTX_INLINE Doubles Widen(Vector x) {
#ifdef __AVX__
    return Doubles{x[kFirst], x[kFirst + 1], x[kFirst + 2], x[kFirst + 3]};
#else
    return Doubles{x[kFirst], x[kFirst + 1]};
#endif
  }

  static OPTX_INLINE Doubles Power(Doubles base) {
    Doubles power = base;
    for (int i = 1; i < kPower; ++i) power *= base;
    return power;
  }

  Doubles low_ = {}, high_ = {};
};

// The partial norm (see kernel_abi.h) of all that is added, for the order `kOrders[kIndex]`.
template <const double* kOrders, int kIndex>
class Norm {
 public:
  OPTX_INLINE void Add(Vector x) {
    if constexpr (SumsPowers(kOrder)) {
      powers_.Add(kPower % 2 ? op::abs(x) : x);
    } else if constexpr (kOrder == __builtin_inf()) {
      // Without their sign, floats order as their bits do, and NaN comes last.
      const Mask bits = (Mask)op::abs(x);
      largest_ = bits > largest_ ? bits : largest_;
    } else {
      MergeLanes(op::abs(x), &running_);
    }
  }

  OPTX_INLINE void MergeInto(double* partial) const {
    if constexpr (kOrder == __builtin_inf()) {
      MergeLanes((Vector)largest_, partial);
    } else {
      *partial = MergeNorms(kOrder, *partial, SumsPowers(kOrder) ? powers_.Total() : running_);
    }
  }

 private:
  static constexpr double kOrder = kOrders[kIndex];
  static constexpr int kPower = SumsPowers(kOrder) ? static_cast<int>(kOrder) : 1;

  static OPTX_INLINE void MergeLanes(Vector x, double* partial) {
    for (int lane = 0; lane < kLanes; ++lane) *partial = MergeNorms(kOrder, *partial, x[lane]);
  }

  PowerSum<kPower> powers_;
  Mask largest_ = {};
  double running_ = 0;
};

void SumRows(const void* values, const int64_t* positions, int64_t count, int64_t width, void* sum) {
  const Element* const rows = static_cast<const Element*>(values);
  Element* const total = static_cast<Element*>(sum);
  __builtin_memcpy(total, rows + positions[0] * width, width * sizeof(Element));
  for (int64_t i = 1; i < count; ++i) {
    const Element* const row = rows + positions[i] * width;
    ForEachVector(width, [&](int64_t offset, int lanes) __attribute__((always_inline)) {
      Store(total + offset, Load(total + offset, lanes) + Load(row + offset, lanes), lanes);
    });
  }
}

}  // namespace
}  // namespace optx

#endif  // OPTX_KERNEL_PRELUDE_H_
