#include "backends/cpu/backend.h"

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "backends/cpu/instruction_sets.h"
#include "backends/cpu/model_runner.h"
#include "backends/cpu/stages/lora.h"
#include "base/available_memory.h"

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

std::string default_instruction_set() {
  const char* chosen = std::getenv("SLUICE_CPU_ISA");
  return chosen != nullptr && *chosen != 0 ? chosen : instruction_sets().front();
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : known_instruction_sets()) {
    if (set.kernels != nullptr) names.emplace_back(set.name);
  }
  return names;
}

CpuBackend::CpuBackend(const Precision& precision, std::shared_ptr<ThreadPool> pool,
                       std::string instruction_set)
    : precision_(precision),
      pool_(std::move(pool)),
      instruction_set_(instruction_set.empty() ? default_instruction_set() : std::move(instruction_set)),
      kernels_(kernels_named(instruction_set_)) {}

std::string CpuBackend::summary() const { return pool_->summary() + ", " + instruction_set_ + " kernels"; }

SchedulerHints CpuBackend::hints() const {
  return {.step_tokens = 512,
          .max_step_tokens = 4096,
          .max_pause_seconds = 0.35,
          .memory_bound_rows = 32,
          .is_batch_invariant = true};
}

MemoryProfile CpuBackend::profile(const Graph& graph, const Limits& limits) const {
  MemoryProfile profile = profile_model_runner(graph, limits, precision_, kernels_, *pool_);
  profile.available_bytes = available_memory();
  return profile;
}

std::unique_ptr<ModelRunner> CpuBackend::compile(const Graph& graph, const Limits& limits) const {
  return make_model_runner(graph, limits, precision_, kernels_, pool_, weight_cache_.get());
}

bool CpuBackend::use_weight_cache(const std::shared_ptr<WeightCache>& cache) {
  weight_cache_ = cache;
  return true;
}

std::shared_ptr<const Adapter> CpuBackend::pack_adapter(const std::vector<LowRank>& sites) const {
  return packed_adapter(sites, kernels_);
}

}  // namespace sluice::cpu
