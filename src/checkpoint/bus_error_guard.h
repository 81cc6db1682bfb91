// Keeps the process alive when a mapped file is truncated under it.
#pragma once

#include <cstddef>
#include <span>

namespace sluice::checkpoint {

// While it lives, a read of `mapping` that would raise SIGBUS gives zeros instead, and is noted. Any other
// SIGBUS goes to the handler that the process had before.
class BusErrorGuard {
 public:
  explicit BusErrorGuard(std::span<std::byte> mapping);
  BusErrorGuard(const BusErrorGuard&) = delete;
  BusErrorGuard& operator=(const BusErrorGuard&) = delete;
  ~BusErrorGuard();

  bool has_faulted() const;

  struct Slot;

 private:
  Slot& slot_;
};

}  // namespace sluice::checkpoint
