// What a framework hands to a pass, on any device. The caller has checked every size.
#ifndef OPTX_CORE_OPERAND_H_
#define OPTX_CORE_OPERAND_H_

#include <cstdint>
#include <vector>

#include "core/kernel_abi.h"
#include "core/row_order.h"

namespace optx {

// One variable's share of a pass.
struct Operand {
  int64_t rows = 0;
  int64_t width = 0;
  char* const* columns = nullptr;
  const char* gradient = nullptr;
  RowOrder order;
};

// One number for all operands, or a vector with an entry for each.
struct Scalar {
  const double* values;
  bool is_vector;
};

struct Job {
  const Kernel* kernel = nullptr;
  Visit visit = Visit::kDense;
  int mark_column = 0;
  int first = 0;  // The entry of a vector of scalars that belongs to operand 0.
  std::vector<Operand> operands;
  std::vector<Scalar> scalars;

  bool sparse() const { return visit == Visit::kListed || visit == Visit::kPadded; }
  bool flat() const { return visit == Visit::kDense && !kernel->works_by_rows; }

  // How many numbers a column holds, for an operand that has not been added yet.
  int64_t Length(int column, const Operand& operand) const {
    if (flat()) return kernel->RowLength(column, operand.rows * operand.width);
    return operand.rows * kernel->RowLength(column, operand.width);
  }

  // Where rows do not matter, each element is one, so that any tensor can be split evenly.
  void Add(Operand operand) {
    if (flat()) {
      operand.rows *= operand.width;
      operand.width = 1;
    }
    operands.push_back(operand);
  }
};

}  // namespace optx

#endif  // OPTX_CORE_OPERAND_H_
