// Exports the generated `Program`, which comes before this file, as a `Kernel`.
#ifndef OPTX_CPU_ENTRY_H_
#define OPTX_CPU_ENTRY_H_

namespace optx {
namespace {

void Prepare(const double* scalars, void* uniforms) { Program::Prepare(scalars, static_cast<Element*>(uniforms)); }

void Run(const void* gradient, void* const* columns, const void* uniforms, int64_t position, int64_t rows,
         int64_t width, double* norms) {
  Program::Run(Team{}, static_cast<const Program::Gradient*>(gradient), columns, static_cast<const Element*>(uniforms),
               position, rows, width, norms);
}

void SumRows(const void* values, const int64_t* positions, int64_t count, int64_t width, void* sum) {
  const Element* const rows = static_cast<const Element*>(values);
  Element* const total = static_cast<Element*>(sum);
  __builtin_memcpy(total, rows + positions[0] * width, width * sizeof(Element));
  for (int64_t i = 1; i < count; ++i) {
    const Element* const row = rows + positions[i] * width;
    Team{}.ForEachVector(width, [&](int64_t offset, int lanes) OPTX_INLINE_LAMBDA {
      Store(total + offset, Load(total + offset, lanes) + Load(row + offset, lanes), lanes);
    });
  }
}

}  // namespace
}  // namespace optx

OPTX_EXPORT const optx::Kernel optx_kernel = {optx::Program::kSignature, optx::Program::Order, optx::Prepare,
                                              optx::Run, optx::SumRows};

#endif  // OPTX_CPU_ENTRY_H_
