// How the pass op runs a job on each of TensorFlow's devices.
#ifndef OPTX_HOSTS_TENSORFLOW_DEVICES_H_
#define OPTX_HOSTS_TENSORFLOW_DEVICES_H_

#include <cstring>
#include <functional>
#include <memory>
#include <shared_mutex>
#include <string>
#include <vector>

#include "cpu/huge_pages.h"
#include "cpu/pass.h"
#include "cuda/pass.h"
#include "hosts/kernel_registry.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/denormal.h"
#include "tensorflow/core/platform/threadpool.h"
#include "xla/stream_executor/stream.h"

namespace optx {

class OnCpu {
 public:
  explicit OnCpu(tensorflow::OpKernelContext* context) : context_(context) {}

  static bool Accepts(const Operand& operand) { return operand.order.IsValid(operand.rows); }
  static void Copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
  static void WillWriteInPlace(void* buffer, size_t bytes) { PreferHugePages(buffer, bytes); }

  absl::Status Run(const Job& job, const std::string&, double* norms) const {
    CpuPass pass(job);
    const auto& threads = *context_->device()->tensorflow_cpu_worker_threads();
    const int workers = pass.Start(threads.num_threads);
    const auto crew = std::make_shared<Crew>();
    std::vector<std::function<void()>> helpers;
    for (int worker = 1; worker < workers; ++worker) {
      helpers.emplace_back([crew, &pass, worker] {
        const std::shared_lock<std::shared_mutex> working(crew->mutex);
        if (!crew->is_done) Work(&pass, worker);
      });
    }
    for (auto& helper : helpers) threads.workers->Schedule(std::move(helper));
    Work(&pass, 0);
    {
      const std::unique_lock<std::shared_mutex> all_have_stopped(crew->mutex);
      crew->is_done = true;
    }
    pass.CollectNorms(norms);
    return absl::OkStatus();
  }

 private:
  // The caller holds the variables' locks, so it waits only for helpers that have started. The pool may be busy,
  // or in a forked process have no threads at all.
  struct Crew {
    std::shared_mutex mutex;
    bool is_done = false;
  };

  static void Work(CpuPass* pass, int worker) {
    // TensorFlow's threads flush denormals but the caller's may not, and all must round alike.
    const tensorflow::port::ScopedFlushDenormal flush;
    pass->Work(worker);
  }

  tensorflow::OpKernelContext* const context_;
};

class OnGpu {
 public:
  explicit OnGpu(tensorflow::OpKernelContext* context) : context_(context), stream_(StreamOf(context), 0) {}

  // The order is on the device, where the kernels check each entry before they use it.
  static bool Accepts(const Operand&) { return true; }
  void Copy(void* to, const void* from, size_t bytes) const { stream_.Copy(to, from, bytes); }
  static void WillWriteInPlace(void*, size_t) {}

  absl::Status Run(const Job& job, const std::string& program, double* norms) const {
    const CudaFunctions* functions = CudaModules::Global().Find(job.kernel, stream_);
    if (!functions) {
      const std::string error = KernelRegistry::Global().Resolve(program, stream_.Architecture());
      functions = CudaModules::Global().Find(job.kernel, stream_);
      if (!functions) return absl::FailedPreconditionError(error);
    }
    const CudaPass pass(job);
    // TensorFlow reuses freed memory in stream order, so this need not outlive the launch.
    tensorflow::Tensor workspace;
    TF_RETURN_IF_ERROR(context_->allocate_temp(tensorflow::DT_INT8, {pass.workspace_bytes()}, &workspace));
    pass.Launch(*functions, stream_, workspace.data(), norms);
    return absl::OkStatus();
  }

 private:
  static void* StreamOf(tensorflow::OpKernelContext* context) {
    const tensorflow::DeviceContext* const device = context->op_device_context();
    void* const stream = device && device->stream() ? device->stream()->platform_specific_handle().stream : nullptr;
    if (!stream) throw CudaError("TensorFlow gave the op no CUDA stream.");
    return stream;
  }

  tensorflow::OpKernelContext* const context_;
  const CudaStream stream_;
};

}  // namespace optx

#endif  // OPTX_HOSTS_TENSORFLOW_DEVICES_H_
