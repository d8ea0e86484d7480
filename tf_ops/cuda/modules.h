// Each program's CUDA code: an image for each architecture, loaded once into each context.
#ifndef OPTX_CUDA_MODULES_H_
#define OPTX_CUDA_MODULES_H_

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "core/kernel_abi.h"
#include "cuda/driver.h"

namespace optx {

// The kernels of cuda/entry.h.
struct CudaFunctions {
  void *prepare, *flat, *rows, *finish, *sum;
};

class CudaModules {
 public:
  static CudaModules& Global() {
    static CudaModules* const modules = new CudaModules;
    return *modules;
  }

  void AddImage(const Kernel* kernel, int architecture, std::string image) {
    const std::lock_guard<std::mutex> lock(mutex_);
    images_.try_emplace({kernel, architecture}, std::move(image));
  }

  // Null if there is no image for the stream's device.
  const CudaFunctions* Find(const Kernel* kernel, const CudaStream& stream) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (const auto found = loaded_.find({kernel, stream.context()}); found != loaded_.end()) return &found->second;
    const auto image = images_.find({kernel, stream.Architecture()});
    if (image == images_.end()) return nullptr;
    void* module = nullptr;
    Driver::Get().load_module(&module, image->second.c_str());
    const auto find = [module](const char* name) {
      void* function = nullptr;
      Driver::Get().module_function(&function, module, name);
      return function;
    };
    const CudaFunctions functions = {find("optx_prepare"), find("optx_flat"), find("optx_rows"), find("optx_finish"),
                                     find("optx_sum")};
    return &(loaded_[{kernel, stream.context()}] = functions);
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<const Kernel*, int>, std::string> images_;
  std::map<std::pair<const Kernel*, void*>, CudaFunctions> loaded_;
};

}  // namespace optx

#endif  // OPTX_CUDA_MODULES_H_
