// A kernel, decoded for the interpreter. One PTX instruction becomes one op or a few.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>
#include <vector>

namespace sluice::emulator {

inline constexpr int kLanes = 32;

using Mask = uint32_t;  // a bit for each lane of a warp
inline constexpr Mask kAllLanes = ~Mask{0};

template <typename Body>
void for_each_lane(Mask lanes, const Body& body) {
  for (; lanes != 0; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

// An index into a warp's registers. A slot holds 32 bits for each lane, and a 64-bit register takes two. The
// bits above a narrower value are arbitrary, and a predicate is 0 or 1. Constants have slots too.
using Slot = uint16_t;
inline constexpr Slot kNoSlot = 0;

// Constant memory is a part of global memory here.
enum class Space : uint8_t { kGeneric, kGlobal, kShared, kLocal, kParameter };

// The generic address of address 0 in a space.
constexpr uint64_t window_of(Space space) {
  return space <= Space::kGlobal ? 0 : uint64_t{1} << 62 | uint64_t{static_cast<uint8_t>(space)} << 32;
}

// The address of a block's first shared byte. As on Hopper it is not 0, which catches a null pointer.
inline constexpr uint32_t kSharedBase = 1024;

enum class Control : uint8_t {
  kNone,
  kLabel,   // lanes that took different branches may meet here
  kBranch,  // to the op numbered `immediate`
  kExit,
  kConverge,  // waits until the lanes in the mask operands[0], or else all, are at this op
  kSyncWarp,  // the same, but they may be at any kSyncWarp
  kBarrier,   // operands: the barrier, its thread count, a predicate, and how many threads' predicate is true
  kArrive,    // the same, without waiting
};

struct Warp;
struct Op;
using Handler = void (*)(Warp& warp, const Op& op, Mask active);

struct Op {
  Handler run = nullptr;  // null for control ops
  int64_t immediate = 0;
  int line = 0;
  Control control = Control::kNone;
  Space space = Space::kGeneric;
  uint8_t count = 0;  // of a vector's elements
  bool guard_negated = false;
  Slot guard = kNoSlot;
  std::array<Slot, 14> operands{};
};

// The three registers of a vector are in the order x, y, z.
enum class Special : uint8_t {
  kThreadIndex = 0,
  kBlockSize = 3,
  kBlockIndex = 6,
  kGridSize = 9,
  kLane = 12,
  kWarp,
  kLanesBelow,
  kLanesUpTo,
  kThisLane,
  kLanesFrom,
  kLanesAbove,
  kDynamicSharedBytes,
  kDynamicSharedBase,
};

struct Program {
  struct Constant {
    Slot slot;
    bool wide;
    uint64_t value;
  };
  struct SpecialRegister {
    Slot slot;
    Special which;
  };

  std::string_view name;
  std::vector<Op> ops;
  // Of a warp's diverged lanes, those at the op of lowest rank run first, so that they catch up with the
  // rest.
  std::vector<uint32_t> ranks;
  std::vector<Constant> constants;
  std::vector<SpecialRegister> specials;
  int slots = 0;
  uint32_t local_bytes = 0;   // for each thread
  uint32_t shared_bytes = 0;  // static, and padded to where dynamic shared memory starts
};

constexpr uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace sluice::emulator
