// The CUDA kernels around the generated `Program`, which comes before this file. There are no atomics:
// every sum has a fixed order, so results repeat bit for bit.
#ifndef OPTX_CUDA_ENTRY_H_
#define OPTX_CUDA_ENTRY_H_

namespace optx {

constexpr int kColumnCount = Program::kSignature.column_count;
constexpr int kScalarCount = Program::kSignature.scalar_count;
constexpr int kUniformCount = Program::kSignature.uniform_count;
constexpr int kNormCount = Program::kSignature.norm_count;
constexpr uint64_t kPerRowColumns = Program::kSignature.per_row_columns;
constexpr uint64_t kHalfColumns = Program::kHalfColumns, kCodeColumns = Program::kCodeColumns;
constexpr uint64_t kScaleColumns = kCodeColumns << 1;
constexpr int kWholeUnit = kCodeColumns ? kCodesPerBlock : kLanes;
constexpr bool kWorksByRows = Program::kSignature.works_by_rows;

using Gradient = Program::Gradient;

// One operand of a batch.
struct Record {
  OPTX_INLINE uint64_t operator[](int field) const {
    return batch.words[index * (CudaBatch::kColumns + kColumnCount) + field];
  }
  OPTX_INLINE int64_t FirstBlock() const { return index == 0 ? 0 : Record{batch, index - 1}[CudaBatch::kBlockEnd]; }
  OPTX_INLINE char* Column(int c) const { return reinterpret_cast<char*>((*this)[CudaBatch::kColumns + c]); }
  OPTX_INLINE Element Mark(int64_t row) const { return reinterpret_cast<Element*>(Column(batch.mark_column))[row]; }

  template <class Team>
  OPTX_INLINE void Run(Team team, const Gradient* gradient, int64_t row, int64_t offset, int64_t count,
                       double* norms) const {
    void* columns[kColumnCount];
    const int64_t block = row * BlocksOf(count) + (offset - row * count) / kCodesPerBlock;
    OPTX_UNROLL for (int c = 0; c < kColumnCount; ++c) {
      const int bytes = (kCodeColumns | kScaleColumns) >> c & 1 ? 1 : kHalfColumns >> c & 1 ? 2 : sizeof(Element);
      columns[c] = Column(c) + (kPerRowColumns >> c & 1 ? row : kScaleColumns >> c & 1 ? block : offset) * bytes;
    }
    const double* uniforms = reinterpret_cast<const double*>(batch.uniforms) + (batch.first + index) * kUniformCount;
    Program::Run(team, gradient, columns, reinterpret_cast<const Element*>(uniforms), offset, 1, count, norms);
  }

  const CudaBatch& batch;
  int index;
};

OPTX_INLINE Record RecordOfThisBlock(const CudaBatch& batch) {
  int low = 0, high = batch.count - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (blockIdx.x < Record{batch, middle}[CudaBatch::kBlockEnd]) high = middle; else low = middle + 1;
  }
  return {batch, low};
}

// Gives every thread of the block the merge of all their partial norms.
OPTX_INLINE double MergeOverBlock(double order, double partial) {
  __shared__ double of_warps[kBlockThreads / kWarpThreads];
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    partial = MergeNorms(order, partial, __shfl_xor_sync(~0u, partial, distance));
  }
  __syncthreads();  // The previous norm has been read.
  if (threadIdx.x % kWarpThreads == 0) of_warps[threadIdx.x / kWarpThreads] = partial;
  __syncthreads();
  double total = 0;
  for (const double of_warp : of_warps) total = MergeNorms(order, total, of_warp);
  return total;
}

OPTX_INLINE void StorePartialNorms(const CudaBatch& batch, const double* norms) {
  OPTX_UNROLL for (int k = 0; k < kNormCount; ++k) {
    const double total = MergeOverBlock(Program::Order(k), norms[k]);
    if (threadIdx.x == 0) reinterpret_cast<double*>(batch.partial_norms)[int64_t{blockIdx.x} * kNormCount + k] = total;
  }
}

OPTX_INLINE int64_t LowerBound(const int64_t* sorted, int64_t count, int64_t value) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = (low + count) / 2;
    if (sorted[middle] < value) low = middle + 1; else count = middle;
  }
  return low;
}

// The row that a warp is to visit, or -1, and the row of the gradient that goes with it.
OPTX_INLINE int64_t FindRow(const Record& record, int64_t item, int64_t* gradient_row) {
  const int64_t rows = record[CudaBatch::kRows], listed = record[CudaBatch::kListed];
  const int64_t* const sorted = reinterpret_cast<const int64_t*>(record[CudaBatch::kSortedRows]);
  const Visit visit = record.batch.visit;
  *gradient_row = item;
  if (visit == Visit::kListed) {
    const bool starts_run = item < listed && (item == 0 || sorted[item - 1] != sorted[item]);
    return starts_run && sorted[item] < rows ? sorted[item] : -1;
  }
  if (item >= rows || (visit == Visit::kMarked && record.Mark(item) == 0)) return -1;
  if (visit == Visit::kPadded) {
    const int64_t found = LowerBound(sorted, listed, item);
    *gradient_row = found < listed && sorted[found] == item ? found : listed;
  }
  return item;
}

extern "C" __global__ void optx_prepare(const CudaScalars arguments) {
  const int64_t operand = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (operand >= arguments.count) return;
  double scalars[kScalarCount + 1];
  OPTX_UNROLL for (int s = 0; s < kScalarCount; ++s) {
    scalars[s] = reinterpret_cast<const double*>(arguments.addresses[s])[arguments.is_vector[s] ? arguments.first + operand : 0];
  }
  Program::Prepare(scalars, reinterpret_cast<Element*>(reinterpret_cast<double*>(arguments.uniforms) + operand * kUniformCount));
}

// A block to a stretch of elements. `kRows` holds their number.
extern "C" __global__ void __launch_bounds__(kBlockThreads) optx_flat(const CudaBatch batch) {
  if constexpr (!kWorksByRows) {
    const Record record = RecordOfThisBlock(batch);
    const int64_t start = (blockIdx.x - record.FirstBlock()) * kBlockElements;
    const int64_t left = record[CudaBatch::kRows] - start, count = left < kBlockElements ? left : kBlockElements;
    uint64_t address_bits = record[CudaBatch::kGradient];
    OPTX_UNROLL for (int c = 0; c < kColumnCount; ++c) address_bits |= record[CudaBatch::kColumns + c];
    const int64_t whole = address_bits % kVectorBytes == 0 ? count / kWholeUnit * kWholeUnit : 0;
    const Gradient* const gradient = reinterpret_cast<const Gradient*>(record[CudaBatch::kGradient]) + start;
    double norms[kNormCount + 1] = {};
    record.Run(Team<kBlockThreads, kLanes>{}, gradient, 0, start, whole, norms);
    if (whole < count) record.Run(Team<kBlockThreads, 1>{}, gradient + whole, 0, start + whole, count - whole, norms);
    StorePartialNorms(batch, norms);
  }
}

// A warp to a row. Rows that are out of range are dropped.
extern "C" __global__ void __launch_bounds__(kBlockThreads) optx_rows(const CudaBatch batch) {
  const Record record = RecordOfThisBlock(batch);
  const int64_t item = (blockIdx.x - record.FirstBlock()) * kBlockRows + threadIdx.x / kWarpThreads;
  const int64_t width = record[CudaBatch::kWidth];
  int64_t gradient_row;
  double norms[kNormCount + 1] = {};
  if (const int64_t row = FindRow(record, item, &gradient_row); row >= 0) {
    const Gradient* const gradient = reinterpret_cast<const Gradient*>(record[CudaBatch::kGradient]);
    record.Run(Team<kWarpThreads, 1>{}, gradient + gradient_row * width, row, row * width, width, norms);
  }
  StorePartialNorms(batch, norms);
}

// A block to an operand.
extern "C" __global__ void __launch_bounds__(kBlockThreads) optx_finish(const CudaBatch batch) {
  const Record record = {batch, static_cast<int>(blockIdx.x)};
  const double* const partials = reinterpret_cast<const double*>(batch.partial_norms);
  const int64_t end = record[CudaBatch::kBlockEnd];
  OPTX_UNROLL for (int k = 0; k < kNormCount; ++k) {
    double total = 0;
    for (int64_t block = record.FirstBlock() + threadIdx.x; block < end; block += kBlockThreads) {
      total = MergeNorms(Program::Order(k), total, partials[block * kNormCount + k]);
    }
    total = FinishNorm(Program::Order(k), MergeOverBlock(Program::Order(k), total));
    if (threadIdx.x == 0) reinterpret_cast<double*>(batch.norms)[int64_t{k} * batch.total + batch.first + record.index] = total;
  }
}

// A thread to an element. An entry that starts a run or a tile adds up what follows it in both, so no
// thread adds more than `kSumFanIn` numbers, however frequent a row is. It reads no entry that is written.
extern "C" __global__ void optx_sum(const CudaSum sum) {
  const int64_t element = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  const int64_t entry = element / sum.width, column = element % sum.width, tile = sum.stride * kSumFanIn;
  Element* const sums = reinterpret_cast<Element*>(sum.sums) + column;
  if (entry == sum.count) sums[entry * sum.width] = 0;
  const int64_t* const rows = reinterpret_cast<const int64_t*>(sum.sorted_rows);
  if (entry >= sum.count || (entry % tile != 0 && rows[entry - 1] == rows[entry])) return;
  const auto term = [&](int64_t i) -> Element {
    if (sum.stride > 1) return sums[i * sum.width];
    const int64_t position = reinterpret_cast<const int64_t*>(sum.positions)[i];
    return position >= 0 && position < sum.count ? reinterpret_cast<const Element*>(sum.values)[position * sum.width + column] : 0;
  };
  Element total = term(entry);
  for (int64_t i = (entry / sum.stride + 1) * sum.stride; i % tile != 0 && i < sum.count && rows[i] == rows[entry]; i += sum.stride) {
    total += term(i);
  }
  sums[entry * sum.width] = total;
}

}  // namespace optx

#endif  // OPTX_CUDA_ENTRY_H_
