// Runs a graph on this machine's CPU.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "base/thread_pool.h"
#include "executor/backend.h"

namespace sluice::cpu {

struct Kernels;

// The instruction sets that this build has and this CPU runs, best first.
std::vector<std::string> instruction_sets();

// Unless Precision::float32 is set, activations are rounded to int8 for quantized weights, to bf16 for bf16
// weights on a CPU with bf16 instructions, and on x86 to int16 in attention. An fp8 cache is E4M3.
class CpuBackend final : public Backend {
 public:
  // An empty `instruction_set` takes SLUICE_CPU_ISA from the environment, or else the best. Throws
  // std::runtime_error for one that is not among instruction_sets().
  CpuBackend(const Precision& precision, std::shared_ptr<ThreadPool> pool, std::string instruction_set = {});

  std::string kernels() const override { return instruction_set_; }
  std::string summary() const override;
  SchedulerHints hints() const override;
  MemoryProfile profile(const Graph& graph, const Limits& limits) const override;
  // Packs the weights, on all threads.
  std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits) const override;
  bool use_weight_cache(const std::shared_ptr<WeightCache>& cache) override;
  std::shared_ptr<const Adapter> pack_adapter(const std::vector<LowRank>& sites) const override;

 private:
  Precision precision_;
  std::shared_ptr<ThreadPool> pool_;
  std::shared_ptr<WeightCache> weight_cache_;
  std::string instruction_set_;
  const Kernels& kernels_;
};

}  // namespace sluice::cpu
