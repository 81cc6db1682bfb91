#include "backends/cpu/memory.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <stdexcept>
#include <string>

namespace sluice::cpu {
namespace {

// A container may forbid it. Pages then go to the node of the thread that first writes them.
void interleave(uint8_t* data, size_t bytes, std::span<const ThreadPool::Node> nodes) {
  constexpr int kMaxNodes = 1024;
  std::array<uint64_t, kMaxNodes / 64> mask{};
  for (const ThreadPool::Node& node : nodes) {
    if (node.id == kAnyNode) return;
    mask.at(node.id / 64) |= uint64_t{1} << node.id % 64;
  }
  if (!nodes.empty())
    syscall(SYS_mbind, data, bytes, long{MPOL_INTERLEAVE}, mask.data(), long{kMaxNodes + 1}, long{0});
}

}  // namespace

Memory::Memory(size_t bytes, std::span<const ThreadPool::Node> nodes) {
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
  interleave(data_, bytes, nodes);
}

}  // namespace sluice::cpu
