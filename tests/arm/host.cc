// Runs one generated kernel, which is included before this file, on a pass that it reads from its input.
// Input: rows and width, the scalars, and then the gradient and each column, after its size in bytes.
// Output: the norms, and each column.
#include <cstdio>
#include <vector>

#include "cpu/threads.h"

namespace {

template <class T>
std::vector<T> Read(size_t count) {
  std::vector<T> values(count);
  values.resize(std::fread(values.data(), sizeof(T), count, stdin));
  return values;
}

std::vector<char> ReadSized() { return Read<char>(Read<int64_t>(1).at(0)); }

}  // namespace

int main() {
  const optx::Kernel& kernel = optx_kernel;
  const auto shape = Read<int64_t>(2);
  const auto scalars = Read<double>(kernel.scalar_count);
  const auto gradient = ReadSized();
  std::vector<std::vector<char>> columns(kernel.column_count);
  std::vector<void*> addresses;
  for (auto& column : columns) addresses.push_back((column = ReadSized()).data());

  std::vector<double> uniforms(kernel.uniform_count + 1), norms(kernel.norm_count);
  {
    [[maybe_unused]] const optx::FlushDenormals flush;
    kernel.prepare(scalars.data(), uniforms.data());
    kernel.run(gradient.data(), addresses.data(), uniforms.data(), 0, shape.at(0), shape.at(1), norms.data());
  }
  std::fwrite(norms.data(), sizeof(double), norms.size(), stdout);
  for (const auto& column : columns) std::fwrite(column.data(), 1, column.size(), stdout);
}
