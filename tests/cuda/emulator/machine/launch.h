// Runs a kernel to its end, on the calling thread.
#pragma once

#include "emulator/machine/memory.h"
#include "emulator/machine/program.h"

namespace sluice::emulator {

using Dim3 = std::array<uint32_t, 3>;

struct Launch {
  Dim3 grid;
  Dim3 block;
  uint32_t dynamic_shared_bytes;
  std::vector<std::byte> parameters;
  uint64_t depth = 0;  // for the counters
};

// Blocks run one after another, and a warp runs until it must wait. `seed` shuffles the order of both.
// A fault throws an Error that names the kernel, the block, the warp and the line of PTX.
void run_kernel(const Program& program, Launch launch, Memory& memory, int device, uint64_t seed);

}  // namespace sluice::emulator
