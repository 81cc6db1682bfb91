// The state on which ops work.
#pragma once

#include <bit>
#include <span>
#include <type_traits>

#include "emulator/machine/memory.h"
#include "emulator/machine/program.h"
#include "emulator/machine/races.h"

namespace sluice::emulator {

class Counters;

template <typename T>
using Lanes = std::array<T, kLanes>;

// How a register holds a T.
template <typename T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <typename T>
T from_bits(Bits<T> bits) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<T>(bits);
  } else {
    return static_cast<T>(bits);
  }
}

template <typename T>
Bits<T> to_bits(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::bit_cast<Bits<T>>(value);
  } else {
    return static_cast<Bits<T>>(value);
  }
}

// What the warps of a running block share.
struct BlockMemory {
  Memory& global;
  int device;
  std::span<std::byte> parameters;
  Counters* counters;  // null unless they were asked for
  std::vector<std::byte> shared;
  // The allocations that ops last used, by their line in the PTX. An op seldom changes its allocation.
  std::array<Allocation*, 256> recent{};
  RaceDetector races;
};

struct Warp {
  struct alignas(64) Register {
    Lanes<uint32_t> lanes;
  };

  // One thread's `cp.async` that has not been waited for.
  struct Copy {
    std::byte* target;
    const std::byte* source;
    uint32_t group;
    uint8_t lane;
    uint8_t bytes;
    uint8_t source_bytes;  // the rest is filled with zeros
  };

  BlockMemory* block = nullptr;
  std::vector<Register> registers;
  std::vector<std::byte> local;  // one thread's after another's
  Mask alive = 0;
  std::vector<Copy> copies;
  Lanes<uint32_t> committed_groups{};

  template <typename T = uint32_t>
  Bits<T>* lanes(Slot slot) {
    return reinterpret_cast<Bits<T>*>(&registers[slot]);
  }

  template <typename T>
  void write(Slot slot, const Lanes<T>& values, Mask active) {
    if (active == kAllLanes) {
      *reinterpret_cast<Lanes<T>*>(&registers[slot]) = values;
    } else {
      write_some(slot, values, active);
    }
  }

  template <typename T>
  void broadcast(Slot slot, T value, Mask active) {
    Lanes<T> values;
    values.fill(value);
    write(slot, values, active);
  }

  Mask true_lanes(Slot predicate) {
    const uint32_t* values = lanes(predicate);
    Mask mask = 0;
    for (int lane = 0; lane < kLanes; ++lane) mask |= (values[lane] & 1) << lane;
    return mask;
  }

 private:
  template <typename T>
  [[gnu::noinline]] void write_some(Slot slot, const Lanes<T>& values, Mask active) {
    T* __restrict target = lanes<T>(slot);
    for (int lane = 0; lane < kLanes; ++lane) {
      const T chosen = -static_cast<T>(active >> lane & 1);
      target[lane] = (values[lane] & chosen) | (target[lane] & ~chosen);
    }
  }
};

}  // namespace sluice::emulator
