// Large zeroed allocations, in huge pages, that cost nothing until they are touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/thread_pool.h"

namespace sluice::cpu {

inline constexpr size_t kCacheLine = 64;

template <typename Integer>
constexpr Integer divide_up(Integer value, Integer unit) {
  return (value + unit - 1) / unit;
}

template <typename Integer>
constexpr Integer round_up(Integer value, Integer unit) {
  return divide_up(value, unit) * unit;
}

class Memory {
 public:
  Memory() = default;
  // Its pages are interleaved over `nodes`, for as long as those have room. Throws std::runtime_error when
  // the address space is refused.
  explicit Memory(size_t bytes, std::span<const ThreadPool::Node> nodes = {});

  uint8_t* data() const { return data_; }

 private:
  std::shared_ptr<void> mapping_;
  uint8_t* data_ = nullptr;
};

}  // namespace sluice::cpu
