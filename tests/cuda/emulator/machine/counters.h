// What a launch would ask of a card's memory system. docs/cuda-emulator.md describes the figures.
#pragma once

#include <bitset>
#include <map>
#include <string>
#include <unordered_map>

#include "emulator/machine/program.h"

namespace sluice::emulator {

using Addresses = std::array<uint64_t, kLanes>;

enum class Access { kLoad, kStore, kAtomic };

class Counters {
 public:
  // One warp's access of `bytes` for each active lane, by the instruction on this line of the PTX.
  void count_shared(int line, Access access, const Addresses& addresses, Mask active, int bytes);
  void count_global(int line, Access access, const Addresses& addresses, Mask active, int bytes);
  void count_mma() { ++mma_; }

  // The members of a JSON object, without its braces.
  std::string json() const;

 private:
  struct Site {
    uint64_t requests = 0;
    uint64_t ideal = 0;  // wavefronts if shared, and bytes if global
    uint64_t actual = 0;
  };
  using Sites = std::map<int, Site>;  // by line

  static constexpr int kSectorsPerPage = 4096;

  std::array<Sites, 2> shared_;  // of loads, and of the rest
  std::array<Sites, 2> global_;
  std::unordered_map<uint64_t, std::bitset<kSectorsPerPage>> sectors_read_;
  uint64_t mma_ = 0;
};

}  // namespace sluice::emulator
