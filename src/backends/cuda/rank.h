// One Program on its devices: a whole model, or one tensor-parallel rank's shard of it.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "backends/cuda/model_runner.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/program.h"

namespace sluice::cuda {

// A step is `prepare`, then `capture` if that is due, then `run`. Only the last two have collectives, and
// they allocate nothing, so all that can be refused is refused before any rank waits for another.
class Rank {
 public:
  struct Gpu {
    Stream stream;
    DeviceBuffer weights;
    DeviceBuffer activations;
    DeviceBuffer cache;
    PinnedBuffer pinned;
    Staging lists;
    std::vector<size_t> list_offsets;  // of each microbatch
    Addresses memory;
    std::optional<Communicator> communicator;
  };

  // Loads the weights. `devices` are the program's.
  Rank(std::unique_ptr<Program> program, const std::vector<DevicePtr>& devices, const Limits& limits,
       const RunnerOptions& options);

  // Runs the draft head of `target`, on its streams, weights, cache and communicators.
  Rank(const Rank& target, const Limits& limits, const RunnerOptions& options);

  const Program& program() const { return *program_; }
  const std::vector<Gpu>& gpus() const { return gpus_; }

  // Joins the other ranks, with an id for each device.
  void connect(std::span<const Communicator::Id> ids);

  // Whether a step is one stream's work, in which the host has no part.
  bool is_one_stream() const;

  // Sends the step's lists. `rows` is not needed afterwards.
  void prepare(const StepRows& rows, int sequences);
  // The lists have moved. Ranks capture together, so then all must drop their graphs.
  bool has_stale_graphs() const { return has_stale_graphs_; }
  void drop_graphs();
  bool capture_is_due() const;
  void capture();
  // Between `prepare` and `run`, on a rank of one device: fills in StepInput::sampled_tokens.
  void copy_sampled_tokens(Address results);
  void run();
  void wait() const;
  // Launches the recurrent ops on the rows of DraftRows::take. It has no collective, and does not wait.
  void accept_drafts(const StepRows& rows, int sequences);

 private:
  // A graph for each run of kernels on one device, by the index of its first stage.
  using StepGraphs = std::map<size_t, GraphPtr>;

  std::pair<int, bool> graph_key() const { return {graph_rows_, has_drafts_}; }
  void load_kernels() const;
  void upload_lists(size_t device, std::span<const StepRows> microbatches);
  void use_lists_of(size_t microbatch);
  // The stages from `first` that can be one graph.
  std::span<const Stage> launches_from(size_t first) const;
  void run_stages(const StepBounds& bounds, const StepGraphs* graphs);
  void launch(std::span<const Stage> stages, const StepBounds& bounds) const;
  void transfer(const Stage& stage, const StepBounds& bounds) const;
  void run_host_experts(const Stage& stage, const StepBounds& bounds);

  std::shared_ptr<Program> program_;
  std::function<void(const Kernel&)> on_launch_;
  int max_graph_rows_;
  std::vector<Gpu> gpus_;
  HostExperts host_experts_;
  // By graph_key. It follows `gpus_`, since NCCL wants graphs to end before their communicators.
  std::map<std::pair<int, bool>, StepGraphs> graphs_;
  bool has_stale_graphs_ = false;
  std::vector<StepBounds> microbatches_;
  int graph_rows_ = 0;  // 0 if the step is not one for a graph
  int logit_rows_ = 0;
  bool has_drafts_ = false;
};

}  // namespace sluice::cuda
