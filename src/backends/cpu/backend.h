// Runs a graph on this machine's CPU.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "executor/model_runner.h"
#include "graph/graph.h"

namespace sluice::cpu {

struct Options {
  int threads = 0;  // 0 takes what the affinity mask and the cgroup's quota allow
  // Multiply in f32 throughout. Otherwise activations are rounded to int8 where they meet quantized weights,
  // to bf16 where they meet bf16 weights on a CPU with bf16 instructions, and on x86 to int16 in attention.
  bool float32 = false;
  int quantization_bits = 0;    // 8 or 4 quantizes 16- and 32-bit projections at load
  bool fp8_cache = false;       // keys and values as E4M3 rather than in 16 bits
  std::string instruction_set;  // empty takes SLUICE_CPU_ISA from the environment, or else the best
};

// The instruction sets that this build has and this CPU runs, best first.
std::vector<std::string> instruction_sets();

class Backend {
 public:
  // Throws std::runtime_error for an instruction set that is not among instruction_sets().
  explicit Backend(Options options);

  const Options& options() const { return options_; }  // with the defaults filled in

  // Both are known before any weight is read, so that too little memory can be refused at once.
  CacheLayout cache_layout(const Graph& graph) const;
  size_t weight_bytes(const Graph& graph) const;

  // Packs the weights, on all threads. The program does not refer to the graph or the backend.
  std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits) const;

  // For programs of this backend. `sites` is indexed by op::Lora::site. Any thread may call it.
  std::shared_ptr<const Adapter> pack_adapter(const std::vector<LowRank>& sites) const;

 private:
  Options options_;
};

}  // namespace sluice::cpu
