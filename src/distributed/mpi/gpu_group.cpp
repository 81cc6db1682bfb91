// Rank 0's backend when the processes have GPUs.
#include <fmt/core.h>

#include "distributed/mpi/rank.h"
#include "distributed/mpi/runner.h"
#include "executor/sharded_cache.h"

namespace sluice::mpi {
namespace {

std::vector<CacheLayout> layouts_of(const std::vector<MemoryProfile>& profiles) {
  std::vector<CacheLayout> layouts;
  layouts.reserve(profiles.size());
  for (const MemoryProfile& profile : profiles) layouts.push_back(profile.layout);
  return layouts;
}

class GpuGroup final : public Backend {
 public:
  explicit GpuGroup(TensorParallelConfig config)
      : config_(std::move(config)),
        channel_(std::make_shared<WorkerChannel>(join_world())),
        local_(gpu_backend(config_, channel_->communicator(), channel_->all_reducer())) {
    const std::string own = identity(config_, *local_);
    for (int peer = 1; peer < processes(); ++peer) receive_handshake(channel_->communicator(), peer, own);
  }

  std::string kernels() const override { return local_->kernels(); }
  std::string summary() const override {
    return fmt::format("on {} GPUs of {} processes", config_.gpus.size() * processes(), processes());
  }
  SchedulerHints hints() const override { return local_->hints(); }

  // The host's memory is rank 0's.
  MemoryProfile profile(const Graph& graph, const Limits& limits) const override {
    const std::vector<MemoryProfile> parts = profiles(graph, limits);
    MemoryProfile whole{.layout = joined_layout(layouts_of(parts)),
                        .available_bytes = parts.front().available_bytes / local_size(),
                        .working_bytes = parts.front().working_bytes,
                        .offloaded_bytes = parts.front().offloaded_bytes};
    for (int process = 0; const MemoryProfile& part : parts) {
      whole.weight_bytes += part.weight_bytes;
      for (DeviceMemory device : part.devices) {
        device.name = fmt::format("{} of process {}", device.name, process);
        device.cache_fraction *= cache_fraction(part.layout, whole.layout);
        whole.devices.push_back(std::move(device));
      }
      for (const std::string& note : part.notes)
        whole.notes.push_back(fmt::format("process {}: {}", process, note));
      ++process;
    }
    return whole;
  }

  std::unique_ptr<ModelRunner> compile(const Graph& graph, const Limits& limits) const override {
    const std::vector<CacheLayout> layouts = layouts_of(profiles(graph, limits));
    ShardedModel model{graph_index(config_, graph), nullptr, graph.nodes().back().width,
                       joined_layout(layouts),      layouts, limits};
    const Limits own = part_limits(limits, processes());
    channel_->compile(model.graph, own, config_.timeout_seconds,
                      [&] { model.local = local_->compile(graph, own); });
    return make_gpu_runner(std::move(model), channel_);
  }

 private:
  int processes() const { return channel_->communicator().ranks(); }

  std::vector<MemoryProfile> profiles(const Graph& graph, const Limits& limits) const {
    Message message(WorkerCommand::kProfile, graph_index(config_, graph));
    put_limits(limits, message);
    const auto held = channel_->command(message);
    std::vector<MemoryProfile> all = {local_->profile(graph, limits)};
    for (int peer = 1; peer < processes(); ++peer) {
      Message reply = Message::receive(channel_->communicator(), peer);
      all.push_back(take_profile(reply));
    }
    return all;
  }

  TensorParallelConfig config_;
  std::shared_ptr<WorkerChannel> channel_;
  std::unique_ptr<Backend> local_;
};

}  // namespace

std::unique_ptr<Backend> make_gpu_group(const TensorParallelConfig& config) {
  return std::make_unique<GpuGroup>(config);
}

}  // namespace sluice::mpi
