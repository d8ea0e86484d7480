// Follows tf_ops/hosts/xla.cc. A CPU has no stream and no scratch memory to give the handler for CUDA.
#include <mutex>
#include <optional>

namespace optx {
namespace {

struct HostScratch {
  std::optional<void*> Allocate(size_t bytes, size_t) {
    memory.resize(bytes / sizeof(long double) + 1);
    return memory.data();
  }

  std::vector<long double> memory;
};

ffi::Error RunEmulated(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  static std::mutex one_stream;  // XLA's CPU runtime would run independent calls at once.
  const std::lock_guard<std::mutex> in_order(one_stream);
  return RunOnCuda(reinterpret_cast<void*>(4321), HostScratch(), operands, results, attributes);
}

XLA_FFI_DEFINE_HANDLER(kEmulated, RunEmulated, ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace
}  // namespace optx

OPTX_EXPORT XLA_FFI_Error* emulated_pass(XLA_FFI_CallFrame* frame) { return optx::kEmulated(frame); }
