// Finds the machine code for a program's text.
#ifndef OPTX_KERNEL_REGISTRY_H_
#define OPTX_KERNEL_REGISTRY_H_

#include <mutex>
#include <string>
#include <unordered_map>

#include "kernel_abi.h"

namespace optx {

class KernelRegistry {
 public:
  // Validates and compiles a program, and calls `Add`; or writes why not to `error`.
  using Resolver = void (*)(const char* text, int64_t size, char* error, int64_t error_capacity);

  static KernelRegistry& Global() {
    static KernelRegistry* const registry = new KernelRegistry;
    return *registry;
  }

  void Add(std::string text, const Kernel* kernel) {
    const std::lock_guard<std::mutex> lock(mutex_);
    kernels_.emplace(std::move(text), kernel);
  }

  void SetResolver(Resolver resolver) {
    const std::lock_guard<std::mutex> lock(mutex_);
    resolver_ = resolver;
  }

  // A process that traced the step has the kernel already. Any other asks the resolver.
  const Kernel* Find(const std::string& text, std::string* error) {
    Resolver resolver = nullptr;
    if (const Kernel* kernel = Lookup(text, &resolver)) return kernel;
    char message[2048] = "No kernel for this program: call keras_optx.load_ops() first.";
    if (resolver) resolver(text.data(), text.size(), message, sizeof message - 1);
    *error = message;
    return Lookup(text, &resolver);
  }

 private:
  const Kernel* Lookup(const std::string& text, Resolver* resolver) {
    const std::lock_guard<std::mutex> lock(mutex_);
    *resolver = resolver_;
    const auto found = kernels_.find(text);
    return found == kernels_.end() ? nullptr : found->second;
  }

  std::mutex mutex_;
  std::unordered_map<std::string, const Kernel*> kernels_;
  Resolver resolver_ = nullptr;
};

}  // namespace optx

#endif  // OPTX_KERNEL_REGISTRY_H_
