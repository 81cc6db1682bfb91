#include "emulator/machine/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "emulator/machine/program.h"

namespace sluice::emulator {
namespace {

// Allocations are further apart than a 32-bit index of 16-byte elements reaches, and no address is used
// twice.
constexpr uint64_t kGuardBytes = uint64_t{1} << 37;
// All that cuMemAlloc promises.
constexpr uint64_t kAlignment = 256;

}  // namespace

void poison(std::byte* data, size_t bytes) {
  std::fill_n(reinterpret_cast<uint32_t*>(data), bytes / 4, kPoison);
}

Allocation::Allocation(int device, uint64_t address, uint64_t bytes)
    : device_(device), address_(address), bytes_(bytes), pages_(round_up(bytes, kPageBytes) / kPageBytes) {
  void* mapped =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "the host cannot map {} bytes", bytes);
  data_ = static_cast<std::byte*>(mapped);
  if (device == kHost) {
    address_ = reinterpret_cast<uint64_t>(mapped);
    range(address_, bytes);
  }
}

Allocation::~Allocation() { munmap(data_, bytes_); }

void Allocation::make_resident(uint64_t page) {
  if (pages_[page] == Page::kPoisoned) poison(data_ + page * kPageBytes, kPageBytes);
  pages_[page] = Page::kResident;
}

std::byte* Allocation::range(uint64_t address, uint64_t bytes) {
  const uint64_t offset = address - address_;
  for (uint64_t page = offset / kPageBytes; page * kPageBytes < offset + bytes; ++page) make_resident(page);
  return data_ + offset;
}

void Allocation::zero(uint64_t address, uint64_t bytes) {
  const uint64_t end = address - address_ + bytes;
  for (uint64_t offset = address - address_; offset < end;) {
    const uint64_t part = std::min(end - offset, kPageBytes - offset % kPageBytes);
    Page& page = pages_[offset / kPageBytes];
    if (part == kPageBytes && page != Page::kResident) {
      page = Page::kZeroed;
    } else {
      std::memset(element(address_ + offset), 0, part);
    }
    offset += part;
  }
}

Allocation& Memory::allocate(int device, uint64_t bytes) {
  // Starting just below a multiple of 2^32 shows a lost carry in pointer arithmetic.
  const uint64_t address = next_address_ - kAlignment;
  next_address_ += round_up(bytes, kGuardBytes) + kGuardBytes;
  auto node = allocations_.extract(allocations_.try_emplace(address, device, address, bytes).first);
  node.key() = node.mapped().address();
  return allocations_.insert(std::move(node)).position->second;
}

void Memory::free_all(int device) {
  std::erase_if(allocations_, [&](const auto& entry) { return entry.second.device() == device; });
}

Allocation* Memory::find(uint64_t address) {
  auto after = allocations_.upper_bound(address);
  if (after == allocations_.begin()) return nullptr;
  Allocation& allocation = (--after)->second;
  return allocation.holds(address, 1) ? &allocation : nullptr;
}

Allocation& Memory::holding(uint64_t address, uint64_t bytes, CUresult code) {
  Allocation* allocation = find(address);
  if (allocation != nullptr && allocation->holds(address, bytes)) return *allocation;
  for (const auto& [start, near] : allocations_) {
    const uint64_t reach = near.device() == kHost ? 4096 : kGuardBytes / 2;
    if (address + reach < start || address >= start + near.bytes() + reach) continue;
    fail(code, "{} bytes at offset {} are outside an allocation of {} bytes", bytes,
         static_cast<int64_t>(address - start), near.bytes());
  }
  fail(code, "address {:#x} is in no allocation", address);
}

uint64_t Memory::footprint(uint64_t bytes) { return round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512); }

uint64_t Memory::used(int device) const {
  uint64_t total = 0;
  for (const auto& [address, allocation] : allocations_) {
    if (allocation.device() == device) total += footprint(allocation.bytes());
  }
  return total;
}

}  // namespace sluice::emulator
