#include "backends/cpu/memory.h"

#include <sys/mman.h>

#include <stdexcept>
#include <string>

namespace sluice::cpu {

Memory::Memory(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t length = bytes + kHugePage;
  void* start =
      mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw std::runtime_error("the system refused " + std::to_string(length >> 20) +
                             " MiB of memory; lower --max-model-len, use --quantization, or raise the limit");
  }
  mapping_ = {start, [length](void* mapping) { munmap(mapping, length); }};
  const auto address = reinterpret_cast<size_t>(start);
  data_ = static_cast<uint8_t*>(start) + (round_up(address, kHugePage) - address);
  madvise(data_, bytes, MADV_HUGEPAGE);
}

}  // namespace sluice::cpu
