// Finds races between the blocks of a launch, which running them one at a time would otherwise hide.
#pragma once

#include <array>
#include <cstdint>
#include <unordered_map>
#include <vector>

namespace sluice::emulator {

// A block may use bytes that an earlier one wrote only if that one then ran a fence and an atomic, and this
// one has run an atomic. A read that comes before the write is not recorded, but another order of the blocks
// shows it.
class RaceDetector {
 public:
  void begin_block();
  void fence() { has_fenced_ = true; }
  void atomic();

  // For an aligned access of global memory.
  void load(uint64_t address, int bytes) {
    if (uint16_t* writers = writers_of(address, false)) check(writers, bytes);
  }
  void store(uint64_t address, int bytes);

 private:
  static constexpr uint64_t kPageBytes = 4096;

  // Null if no block has written in that page, unless `create` is set.
  uint16_t* writers_of(uint64_t address, bool create) {
    const uint64_t page = address / kPageBytes;
    Recent& recent = recent_[page % recent_.size()];
    if (recent.page != page || (create && recent.writers == nullptr)) recent = {page, find(page, create)};
    return recent.writers != nullptr ? recent.writers + address % kPageBytes : nullptr;
  }
  uint16_t* find(uint64_t page, bool create);
  void check(const uint16_t* writers, int bytes) const;

  struct Recent {
    uint64_t page = 0;
    uint16_t* writers = nullptr;
  };

  // For each byte, the block that wrote it last. Blocks are numbered from 1 in the order that they run.
  std::unordered_map<uint64_t, std::array<uint16_t, kPageBytes>> pages_;
  std::array<Recent, 61> recent_;
  std::vector<bool> has_published_ = {true};
  uint16_t block_ = 0;
  bool has_fenced_ = false;
  bool has_acquired_ = false;
};

}  // namespace sluice::emulator
