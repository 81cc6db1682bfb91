#include "backends/cpu/backend.h"

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "backends/cpu/cache_store.h"
#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/model_runner.h"
#include "backends/cpu/stages/adapt.h"
#include "backends/cpu/weights.h"
#include "base/cpu_count.h"

namespace sluice::cpu {
namespace {

const Kernels& kernels_named(const std::string& name) {
  for (const InstructionSet& set : known_instruction_sets()) {
    if (set.kernels != nullptr && set.name == name) return *set.kernels;
  }
  std::string choices;
  for (const std::string& choice : instruction_sets()) choices += (choices.empty() ? "" : ", ") + choice;
  throw std::runtime_error("this CPU has no instruction set named '" + name +
                           "'; set SLUICE_CPU_ISA to one of " + choices + ", or unset it");
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : known_instruction_sets()) {
    if (set.kernels != nullptr) names.emplace_back(set.name);
  }
  return names;
}

Backend::Backend(Options options) : options_(std::move(options)) {
  if (options_.threads <= 0) options_.threads = usable_cores();
  if (options_.instruction_set.empty()) {
    const char* chosen = std::getenv("SLUICE_CPU_ISA");
    options_.instruction_set = chosen != nullptr && *chosen != '\0' ? chosen : instruction_sets().front();
  }
  kernels_named(options_.instruction_set);
}

CacheLayout Backend::cache_layout(const Graph& graph) const {
  return CacheStore(graph, options_, kernels_named(options_.instruction_set)).layout();
}

size_t Backend::weight_bytes(const Graph& graph) const {
  return Weights(graph, options_, kernels_named(options_.instruction_set)).bytes();
}

std::unique_ptr<ModelRunner> Backend::compile(const Graph& graph, const Limits& limits) const {
  return make_model_runner(graph, limits, options_, kernels_named(options_.instruction_set));
}

std::shared_ptr<const Adapter> Backend::pack_adapter(const std::vector<LowRank>& sites) const {
  return packed_adapter(sites, kernels_named(options_.instruction_set));
}

}  // namespace sluice::cpu
