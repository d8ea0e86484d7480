// The passes behind a plain C interface, for frameworks whose memory Python can point at.
// keras_optx/native/host_library.py mirrors these declarations. The caller has checked every size.
#include <atomic>
#include <cstdio>
#include <exception>
#include <thread>
#include <vector>

#include "cpu/huge_pages.h"
#include "cpu/threads.h"
#include "cuda/pass.h"

namespace optx {

using OpenMpParallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

struct Call {
  const Kernel* kernel;
  int64_t visit, mark_column, first, count;
  const int64_t* sizes;      // [operand]: rows, width, listed rows.
  char* const* columns;      // [operand][column]
  char* const* gradients;    // [operand], or null.
  int64_t* const* orders;    // [operand], or null. Each is [2][listed rows].
  double* const* scalars;    // [scalar]
  const int64_t* is_vector;  // [scalar]
  double* norms;
  char error[512];
};

namespace {

Job JobOf(const Call& call) {
  Job job{call.kernel, static_cast<Visit>(call.visit), static_cast<int>(call.mark_column), static_cast<int>(call.first), {}, {}};
  for (int64_t i = 0; i < call.count; ++i) {
    const int64_t* const size = call.sizes + 3 * i;
    const RowOrder order = call.orders ? RowOrder{call.orders[i], call.orders[i] + size[2], size[2]} : RowOrder{};
    job.Add({size[0], size[1], call.columns + i * call.kernel->column_count, call.gradients ? call.gradients[i] : nullptr, order});
  }
  for (int s = 0; s < call.kernel->scalar_count; ++s) job.scalars.push_back({call.scalars[s], call.is_vector[s] != 0});
  return job;
}

// Nothing may unwind into Python. Returns -1 if `action` throws.
template <class Action>
int64_t Reporting(Call* call, Action action) {
  try {
    return action();
  } catch (const std::exception& error) {
    std::snprintf(call->error, sizeof call->error, "%s", error.what());
    return -1;
  }
}

struct Crew {
  static void Join(void* data) {
    Crew& crew = *static_cast<Crew*>(data);
    [[maybe_unused]] const FlushDenormals flush;
    crew.pass.Work(crew.joined++);
  }

  CpuPass& pass;
  std::atomic<int> joined{0};
};

void RunOnOwnThreads(Crew* crew, int workers) {
  std::vector<std::thread> threads;
  try {
    for (int i = 1; i < workers; ++i) threads.emplace_back(Crew::Join, crew);
  } catch (const std::exception&) {
    // Those that did start take all the tasks.
  }
  Crew::Join(crew);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

// Returns the position of an index that is out of range, or -1; or -2 if memory ran out.
OPTX_EXPORT int64_t optx_order_rows(const int64_t* indices, int64_t count, int64_t table_rows, int64_t* order) {
  try {
    const int64_t bad = FindBadIndex(indices, count, table_rows);
    if (bad < 0) SortRows(indices, count, table_rows, order, order + count);
    return bad;
  } catch (const std::bad_alloc&) {
    return -2;
  }
}

// `parallel` is the framework's own `GOMP_parallel`, if it has one: its threads spin for a while after
// each of its operations, and would fight ours for the cores.
OPTX_EXPORT int64_t optx_run_on_cpu(Call* call, int threads, OpenMpParallel parallel) {
  return Reporting(call, [&] {
    const Job job = JobOf(*call);
    for (const Operand& operand : job.operands) {
      for (int c = 0; c < job.kernel->column_count; ++c) {
        if (job.kernel->writes(c) && !job.kernel->per_row(c) && !job.kernel->holds_scales(c)) {
          PreferHugePages(operand.columns[c], operand.rows * operand.width * job.kernel->bytes(c));
        }
      }
    }
    CpuPass pass(job);
    Crew crew{pass};
    const int workers = pass.Start(threads);
    if (parallel && workers > 1) {
      parallel(Crew::Join, &crew, workers, 0);
    } else {
      RunOnOwnThreads(&crew, workers);
    }
    pass.CollectNorms(call->norms);
    return 0;
  });
}

OPTX_EXPORT void optx_add_cuda_image(const Kernel* kernel, int architecture, const char* image, int64_t size) {
  CudaModules::Global().AddImage(kernel, architecture, std::string(image, size));
}

// Returns the bytes of workspace that the pass needs. It is launched only if there are as many.
OPTX_EXPORT int64_t optx_run_on_cuda(Call* call, void* stream_handle, int device_index, void* workspace, int64_t bytes) {
  return Reporting(call, [&] {
    const Job job = JobOf(*call);
    const CudaPass pass(job);
    if (pass.workspace_bytes() <= bytes) {
      const CudaStream stream(stream_handle, device_index);
      const CudaFunctions* const functions = CudaModules::Global().Find(job.kernel, stream);
      if (!functions) throw CudaError("No kernel was compiled for sm_" + std::to_string(stream.Architecture()));
      pass.Launch(*functions, stream, workspace, call->norms);
    }
    return pass.workspace_bytes();
  });
}

}  // namespace optx
