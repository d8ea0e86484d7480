// What a generated kernel offers to the code that runs it.
#ifndef OPTX_CORE_KERNEL_ABI_H_
#define OPTX_CORE_KERNEL_ABI_H_

#include "core/portability.h"

namespace optx {

// As in keras_optx/ir/program.py.
constexpr int kMaxColumns = 64;
constexpr int kMaxScalars = 256;
constexpr int kMaxNorms = 64;

// Which rows a pass visits, and where their gradient is.
enum class Visit {
  kDense,   // All; the gradient, if any, is dense.
  kListed,  // Those that a sparse gradient lists.
  kPadded,  // All; rows that a sparse gradient does not list get zeros.
  kMarked,  // Those whose entry in a per-row column is not zero; there is no gradient.
};

// How numbers are kept in memory. Arithmetic is in one of the first two. core/codes.h describes the last three.
enum class Type : char { kFloat32, kFloat64, kFloat16, kBfloat16, kSigned8, kUnsigned8, kScales8 };

constexpr int kCodesPerBlock = 64;
OPTX_INLINE int64_t BlocksOf(int64_t codes) { return (codes + kCodesPerBlock - 1) / kCodesPerBlock; }

constexpr int BytesOf(Type type) {
  return type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : type >= Type::kSigned8 ? 1 : 2;
}

struct Signature {
  int element_bytes;  // Of the arithmetic, of sparse gradients and of per-row columns.
  bool reads_gradient;
  bool works_by_rows;
  int column_count;
  uint64_t per_row_columns;  // Bit i stands for column i.
  uint64_t written_columns;
  int scalar_count;
  int uniform_count;
  int norm_count;
  Type gradient_type;
  Type column_types[kMaxColumns];

  int bytes(int column) const { return BytesOf(column_types[column]); }
  bool per_row(int column) const { return per_row_columns >> column & 1; }
  bool writes(int column) const { return written_columns >> column & 1; }
  bool holds_scales(int column) const { return column_types[column] == Type::kScales8; }
  int64_t RowLength(int column, int64_t width) const {
    return per_row(column) ? 1 : holds_scales(column) ? BlocksOf(width) : width;
  }

  // Why the program cannot make that visit, or null.
  const char* Refusal(Visit visit, int mark_column) const {
    const bool is_sparse = visit == Visit::kListed || visit == Visit::kPadded;
    if (is_sparse && !(reads_gradient && BytesOf(gradient_type) == element_bytes)) {
      return "A sparse visit needs a program that reads the gradient, at full precision.";
    }
    const bool has_marks = mark_column >= 0 && mark_column < column_count && per_row(mark_column);
    if (visit == Visit::kMarked && (!has_marks || reads_gradient)) {
      return "A marked visit needs a per-row `mark_column`, and a program that reads no gradient.";
    }
    return nullptr;
  }
};

// A program compiled for the CPU. Its address also identifies the program's CUDA code.
struct Kernel : Signature {
  double (*norm_order)(int norm);
  // Computes what one tensor's elements share, in double, and rounds it to the element type.
  void (*prepare)(const double* scalars, void* uniforms);
  // Runs the program on adjacent rows, from element `position` on, and merges what it measures into `norms`.
  void (*run)(const void* gradient, void* const* columns, const void* uniforms, int64_t position, int64_t rows,
              int64_t width, double* norms);
  // Adds up the rows of `values` at `positions`, in that order.
  void (*sum_rows)(const void* values, const int64_t* positions, int64_t count, int64_t width,
                   void* sum);
};

// Stands for the order infinity, which NVRTC cannot spell in a constant.
constexpr double kLargest = 0x1.fffffffffffffp+1023;

// A partial norm is a sum of powers where no float32 input can overflow a double, and the norm
// itself otherwise. Zero is the partial norm of nothing.
constexpr bool SumsPowers(double order) { return order <= 6 && order == static_cast<int>(order); }

OPTX_INLINE double MergeNorms(double order, double a, double b) {
  if (SumsPowers(order) || a != a || b != b) return a + b;
  const double large = a > b ? a : b, small = a > b ? b : a;
  if (order == kLargest || small == 0 || large > kLargest) return large;
  return large * OPTX_MATH(pow)(1 + OPTX_MATH(pow)(small / large, order), 1 / order);
}

OPTX_INLINE double FinishNorm(double order, double partial) {
  if (order == 2) return OPTX_MATH(sqrt)(partial);
  return SumsPowers(order) ? OPTX_MATH(pow)(partial, 1 / order) : partial;
}

}  // namespace optx

#endif  // OPTX_CORE_KERNEL_ABI_H_
