// Which kernels this CPU can run.
#pragma once

#include <string_view>
#include <vector>

#include "backends/cpu/kernels.h"

namespace sluice::cpu {

struct InstructionSet {
  std::string_view name;
  const Kernels* kernels;  // null when this build or this CPU lacks it
};

// Every set that sluice knows, best first.
std::vector<InstructionSet> known_instruction_sets();

}  // namespace sluice::cpu
