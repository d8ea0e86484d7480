// Runs a kernel over many tensors on many threads. Knows no framework and no optimizer.
#ifndef OPTX_CPU_PASS_H_
#define OPTX_CPU_PASS_H_

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

#include "core/operand.h"

namespace optx {

class CpuPass {
 public:
  explicit CpuPass(const Job& job)
      : kernel_(*job.kernel), visit_(job.visit), mark_column_(job.mark_column), is_flat_(job.flat()),
        operands_(job.operands), uniforms_(operands_.size() * kernel_.uniform_count) {
    double scalars[kMaxScalars];
    for (size_t i = 0; i < operands_.size(); ++i) {
      for (size_t s = 0; s < job.scalars.size(); ++s) {
        scalars[s] = job.scalars[s].values[job.scalars[s].is_vector ? job.first + i : 0];
      }
      kernel_.prepare(scalars, uniforms_.data() + i * kernel_.uniform_count);
      if (operands_[i].rows > 0 && operands_[i].width > 0) AddTasks(i);
    }
  }

  // Allocates all that `Work` needs, and returns how many workers are worth starting.
  int Start(int available_threads) {
    const int workers = std::clamp<int64_t>(elements_ / kElementsPerWorker, 1, std::max(available_threads, 1));
    partial_norms_.assign(tasks_.size() * kernel_.norm_count, 0);
    scratch_.assign(workers, std::vector<double>((scratch_bytes_ + kCacheLine) / sizeof(double)));
    return workers;
  }

  // Takes tasks until none is left. Tasks do not depend on the number of workers, nor do results.
  void Work(int worker) {
    char* const scratch = reinterpret_cast<char*>(scratch_[worker].data());
    for (size_t index; (index = next_task_.fetch_add(1)) < tasks_.size();) {
      const Task& task = tasks_[index];
      double norms[kMaxNorms] = {};
      switch (visit_) {
        case Visit::kDense: RunDense(task, norms); break;
        case Visit::kListed: RunListed(task, scratch, norms); break;
        case Visit::kPadded: RunPadded(task, scratch, norms); break;
        case Visit::kMarked: RunMarked(task, norms); break;
      }
      std::copy_n(norms, kernel_.norm_count, partial_norms_.begin() + index * kernel_.norm_count);
    }
  }

  // Fills `norms[norm][operand]`.
  void CollectNorms(double* norms) const {
    for (int norm = 0; norm < kernel_.norm_count; ++norm, norms += operands_.size()) {
      const double order = kernel_.norm_order(norm);
      std::fill_n(norms, operands_.size(), 0);
      for (size_t index = 0; index < tasks_.size(); ++index) {
        double& total = norms[tasks_[index].operand];
        total = MergeNorms(order, total, partial_norms_[index * kernel_.norm_count + norm]);
      }
      for (size_t i = 0; i < operands_.size(); ++i) norms[i] = FinishNorm(order, norms[i]);
    }
  }

 private:
  static constexpr int64_t kElementsPerTask = 1 << 16;
  static constexpr int64_t kElementsPerWorker = 1 << 15;
  static constexpr int64_t kPaddedBlockElements = 1 << 12;
  static constexpr int64_t kCacheLine = 64;
  static constexpr int64_t kPrefetchBytes = 512;
  static constexpr int64_t kPrefetchDistance = 16;

  // A range of rows or, for `kListed`, of entries in the row order.
  struct Task {
    size_t operand;
    int64_t begin, end;
  };

  void AddTasks(size_t index) {
    const Operand& operand = operands_[index];
    const bool listed = visit_ == Visit::kListed;
    const int64_t count = listed ? operand.order.count : operand.rows;
    const int64_t stride = std::max<int64_t>(kElementsPerTask / operand.width, 1);
    for (int64_t begin = 0, end; begin < count; begin = end) {
      end = std::min(begin + stride, count);
      if (listed) end = operand.order.EndOfRun(end - 1);
      tasks_.push_back({index, begin, end});
    }
    elements_ += count * operand.width;
    if (listed || visit_ == Visit::kPadded) {
      scratch_bytes_ = std::max(scratch_bytes_, PaddedBlockRows(operand) * RowBytes(operand));
    }
  }

  int64_t RowBytes(const Operand& operand) const { return operand.width * BytesOf(kernel_.gradient_type); }

  int64_t RowBytes(const Operand& operand, int column) const {
    return kernel_.bytes(column) * kernel_.RowLength(column, operand.width);
  }

  static int64_t PaddedBlockRows(const Operand& operand) {
    return std::max<int64_t>(kPaddedBlockElements / operand.width, 1);
  }

  char* RowOf(const Operand& operand, int column, int64_t row) const {
    if (is_flat_ && kernel_.holds_scales(column)) return operand.columns[column] + row / kCodesPerBlock;
    return operand.columns[column] + row * RowBytes(operand, column);
  }

  void RunRows(const Task& task, int64_t first, int64_t rows, const void* gradient, double* norms) const {
    const Operand& operand = operands_[task.operand];
    void* columns[kMaxColumns];
    for (int c = 0; c < kernel_.column_count; ++c) columns[c] = RowOf(operand, c, first);
    const double* uniforms = uniforms_.data() + task.operand * kernel_.uniform_count;
    kernel_.run(gradient, columns, uniforms, first * operand.width, rows, operand.width, norms);
  }

  void RunDense(const Task& task, double* norms) const {
    const Operand& operand = operands_[task.operand];
    const char* gradient = operand.gradient ? operand.gradient + task.begin * RowBytes(operand) : nullptr;
    RunRows(task, task.begin, task.end - task.begin, gradient, norms);
  }

  // Inlined by force: GCC may drop a call to a function that only prefetches.
  __attribute__((always_inline)) static void Prefetch(const char* start, int64_t bytes) {
    for (int64_t i = 0; i < std::min(bytes, kPrefetchBytes); i += kCacheLine) {
      __builtin_prefetch(start + i, /*rw=*/0, /*locality=*/1);
    }
  }

  void RunListed(const Task& task, char* scratch, double* norms) const {
    const Operand& operand = operands_[task.operand];
    const RowOrder& order = operand.order;
    const int64_t row_bytes = RowBytes(operand);
    int64_t fetched = task.begin;
    for (int64_t begin = task.begin, end; begin < task.end; begin = end) {
      end = order.EndOfRun(begin);
      // Rows lie far apart, so the time goes in waiting for them unless several are on their way.
      for (; fetched < std::min(end + kPrefetchDistance, task.end); ++fetched) {
        Prefetch(operand.gradient + order.positions[fetched] * row_bytes, row_bytes);
        if (fetched > task.begin && order.rows[fetched] == order.rows[fetched - 1]) continue;
        for (int c = 0; c < kernel_.column_count; ++c) {
          if (kernel_.writes(c)) Prefetch(RowOf(operand, c, order.rows[fetched]), RowBytes(operand, c));
        }
      }
      const char* gradient = operand.gradient + order.positions[begin] * row_bytes;
      if (end - begin > 1) {
        kernel_.sum_rows(operand.gradient, order.positions + begin, end - begin, operand.width, scratch);
        gradient = scratch;
      }
      RunRows(task, order.rows[begin], 1, gradient, norms);
    }
  }

  // `scratch` holds zeros on entry and on exit, and in between the gradient of one block of rows.
  void RunPadded(const Task& task, char* scratch, double* norms) const {
    const Operand& operand = operands_[task.operand];
    const RowOrder& order = operand.order;
    const int64_t row_bytes = RowBytes(operand), block = PaddedBlockRows(operand);
    int64_t next = std::lower_bound(order.rows, order.rows + order.count, task.begin) - order.rows;
    for (int64_t first = task.begin; first < task.end; first += block) {
      const int64_t last = std::min(first + block, task.end), first_entry = next;
      while (next < order.count && order.rows[next] < last) {
        const int64_t end = order.EndOfRun(next);
        kernel_.sum_rows(operand.gradient, order.positions + next, end - next, operand.width,
                         scratch + (order.rows[next] - first) * row_bytes);
        next = end;
      }
      RunRows(task, first, last - first, scratch, norms);
      for (int64_t i = first_entry; i < next; i = order.EndOfRun(i)) {
        std::memset(scratch + (order.rows[i] - first) * row_bytes, 0, row_bytes);
      }
    }
  }

  void RunMarked(const Task& task, double* norms) const {
    const void* marks = operands_[task.operand].columns[mark_column_];
    const auto marked = [&](int64_t row) {
      return kernel_.element_bytes == 4 ? static_cast<const float*>(marks)[row] != 0
                                        : static_cast<const double*>(marks)[row] != 0;
    };
    for (int64_t row = task.begin; row < task.end; ++row) {
      const int64_t first = row;
      while (row < task.end && marked(row)) ++row;
      if (row > first) RunRows(task, first, row - first, nullptr, norms);
    }
  }

  const Kernel& kernel_;
  const Visit visit_;
  const int mark_column_;
  const bool is_flat_;
  const std::vector<Operand>& operands_;
  std::vector<double> uniforms_;  // Room for either element type.
  std::vector<Task> tasks_;
  std::vector<double> partial_norms_;
  std::vector<std::vector<double>> scratch_;
  int64_t elements_ = 0;
  int64_t scratch_bytes_ = 0;
  std::atomic<size_t> next_task_{0};
};

}  // namespace optx

#endif  // OPTX_CPU_PASS_H_
