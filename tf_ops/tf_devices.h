// How the pass op runs a job on each of TensorFlow's devices.
#ifndef OPTX_TF_DEVICES_H_
#define OPTX_TF_DEVICES_H_

#include <cstring>
#include <string>

#include "cpu_pass.h"
#include "cuda_pass.h"
#include "huge_pages.h"
#include "kernel_registry.h"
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
    const auto work = [&pass](int64_t worker, int64_t) {
      // TensorFlow's threads flush denormals but the caller's may not, and all must round alike.
      const tensorflow::port::ScopedFlushDenormal flush;
      pass.Work(worker);
    };
    const auto& threads = *context_->device()->tensorflow_cpu_worker_threads();
    if (const int workers = pass.Start(threads.num_threads); workers == 1) {
      work(0, 1);
    } else {
      threads.workers->ParallelFor(workers, tensorflow::thread::ThreadPool::SchedulingParams::Fixed(1), work);
    }
    pass.CollectNorms(norms);
    return absl::OkStatus();
  }

 private:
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

#endif  // OPTX_TF_DEVICES_H_
