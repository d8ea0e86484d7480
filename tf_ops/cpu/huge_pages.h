// Asks Linux to back large buffers with huge pages, as NumPy does for its own. With small pages, most
// of the time of an update to scattered rows goes in walking page tables.
#ifndef OPTX_CPU_HUGE_PAGES_H_
#define OPTX_CPU_HUGE_PAGES_H_

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <fstream>
#include <string>

namespace optx {

// Whether the machine's administrator leaves it to programs to ask.
inline bool HugePagesAreOnRequest() {
  static const bool on_request = [] {
    std::string setting;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), setting);
    return setting.find("[madvise]") != std::string::npos;
  }();
  return on_request;
}

// Only a hint: the content does not change, and failure costs nothing but the speed.
inline void PreferHugePages(void* buffer, size_t bytes) {
  constexpr uintptr_t kHugePage = 1 << 21;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE, which headers before Linux 6.1 lack.
  constexpr size_t kRemembered = 4093;
  static std::atomic<uintptr_t> advised[kRemembered];

  const uintptr_t start = reinterpret_cast<uintptr_t>(buffer);
  if (bytes < 2 * kHugePage || !HugePagesAreOnRequest()) return;
  if (advised[start % kRemembered].exchange(start) == start) return;
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
  madvise(reinterpret_cast<void*>(first), last - first, kCollapse);
}

}  // namespace optx

#endif  // OPTX_CPU_HUGE_PAGES_H_
