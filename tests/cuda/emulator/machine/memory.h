// The memory that kernels reach by global addresses: the cards' own, and the host's page-locked memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include "emulator/error.h"

namespace sluice::emulator {

// What unwritten memory and registers hold: NaN in every float format, and an index past any array.
inline constexpr uint32_t kPoison = 0x7FFF7FFF;

// `bytes` is a multiple of 4.
void poison(std::byte* data, size_t bytes);

// The owner of page-locked memory, which every card reaches.
inline constexpr int kHost = -1;

class Allocation {
 public:
  // A card's memory has an address that the host cannot dereference. The host's has its own address.
  Allocation(int device, uint64_t address, uint64_t bytes);
  ~Allocation();
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  int device() const { return device_; }
  uint64_t address() const { return address_; }
  uint64_t bytes() const { return bytes_; }

  bool holds(uint64_t address, uint64_t bytes) const {
    return address - address_ < bytes_ && bytes <= bytes_ - (address - address_);
  }

  // For an aligned access of one thread, which stays within a page.
  std::byte* element(uint64_t address) {
    const uint64_t offset = address - address_;
    if (pages_[offset / kPageBytes] != Page::kResident) make_resident(offset / kPageBytes);
    return data_ + offset;
  }

  std::byte* range(uint64_t address, uint64_t bytes);
  void zero(uint64_t address, uint64_t bytes);

 private:
  // A page gets its contents when it is first used, so that an unused KV cache takes no RAM.
  enum class Page : uint8_t { kPoisoned, kZeroed, kResident };
  static constexpr uint64_t kPageBytes = 4096;

  void make_resident(uint64_t page);

  int device_;
  uint64_t address_;
  uint64_t bytes_;
  std::byte* data_;
  std::vector<Page> pages_;
};

class Memory {
 public:
  Allocation& allocate(int device, uint64_t bytes);
  void free(uint64_t address) { allocations_.erase(address); }
  void free_all(int device);

  // Null if `address` is in no allocation.
  Allocation* find(uint64_t address);

  // The allocation that holds the whole range. Otherwise this fails with `code`, and names the nearest one.
  Allocation& holding(uint64_t address, uint64_t bytes, CUresult code);

  // Cards hand out memory in larger units than are asked for.
  static uint64_t footprint(uint64_t bytes);
  uint64_t used(int device) const;

 private:
  std::map<uint64_t, Allocation> allocations_;
  uint64_t next_address_ = uint64_t{1} << 60;
};

}  // namespace sluice::emulator
