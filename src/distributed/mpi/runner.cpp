#include "distributed/mpi/runner.h"

#include <algorithm>
#include <array>
#include <stdexcept>

#include "distributed/mpi/rank.h"
#include "graph/sharding.h"

namespace sluice::mpi {
namespace {

// The cache of a runner whose blocks are in parts on all ranks.
template <typename Runner>
class ShardedRunner : public Runner {
 public:
  template <typename... Arguments>
  ShardedRunner(ShardedModel model, std::shared_ptr<WorkerChannel> channel, Arguments... arguments)
      : Runner(std::move(arguments)...), channel_(std::move(channel)), model_(std::move(model)) {}

  int vocab_size() const override { return model_.vocab_size; }
  const CacheLayout& cache_layout() const override { return model_.layout; }
  const Limits& limits() const override { return model_.limits; }

  void read_block(int group, BlockId block, std::span<std::byte> out) const override {
    read(group, block, out);
  }
  void write_block(int group, BlockId block, std::span<const std::byte> in) override {
    write(group, block, in);
  }
  void copy_block(int group, BlockId from, BlockId to) override { copy(group, from, to); }
  void read_state(StateSlot slot, std::span<std::byte> out) const override { read(kStatePool, slot, out); }
  void write_state(StateSlot slot, std::span<const std::byte> in) override { write(kStatePool, slot, in); }
  void copy_state(StateSlot from, StateSlot to) override { copy(kStatePool, from, to); }

 protected:
  int ranks() const { return static_cast<int>(model_.rank_layouts.size()); }

  std::unique_lock<std::mutex> send_step(const StepInput& batch) {
    Message message(WorkerCommand::kForward, model_.graph);
    put_step_input(batch, message);
    return channel_->command(message);
  }

  std::shared_ptr<WorkerChannel> channel_;
  ShardedModel model_;

 private:
  template <typename Byte>
  std::vector<Transfer<Byte>> split_by_rank(int pool, std::span<Byte> block) const {
    if (block.size() != block_bytes(model_.layout, pool))
      throw std::length_error("no block of the cache has " + std::to_string(block.size()) + " bytes");
    std::vector<Transfer<Byte>> shards;
    for (int rank = 0; rank < ranks(); ++rank) {
      shards.push_back({rank, block.first(block_bytes(model_.rank_layouts[rank], pool))});
      block = block.subspan(shards.back().bytes.size());
    }
    return shards;
  }

  // These three do rank 0's shard first, so that a bad id is refused before a worker gets it.
  void read(int pool, int block, std::span<std::byte> out) const {
    const std::vector<Receive> shards = split_by_rank(pool, out);
    mpi::read_block(*model_.local, pool, block, shards.front().bytes);
    const auto held =
        channel_->command(Message(WorkerCommand::kRead, model_.graph, std::array{pool, block, 0}));
    channel_->communicator().exchange({}, std::span(shards).subspan(1));
  }

  void write(int pool, int block, std::span<const std::byte> in) {
    const std::vector<Send> shards = split_by_rank(pool, in);
    mpi::write_block(*model_.local, pool, block, shards.front().bytes);
    const auto held =
        channel_->command(Message(WorkerCommand::kWrite, model_.graph, std::array{pool, block, 0}));
    channel_->communicator().exchange(std::span(shards).subspan(1), {});
  }

  void copy(int pool, int from, int to) {
    mpi::copy_block(*model_.local, pool, from, to);
    const auto held =
        channel_->command(Message(WorkerCommand::kCopy, model_.graph, std::array{pool, from, to}));
  }
};

class CpuRunner final : public ShardedRunner<HostModelRunner> {
 public:
  using ShardedRunner::ShardedRunner;

 private:
  std::span<float> execute(const StepInput& batch) override {
    const auto held = send_step(batch);
    local_step_ = model_.local->forward(batch);

    const size_t rows = batch.logit_rows.size();
    logits_.resize(std::max(logits_.size(), rows * vocab_size()));
    gather_logits(model_.local->read_output(local_step_, kMainOutput), 0, rows);
    for (int peer = 1; peer < ranks(); ++peer) {
      received_.resize(rows * output_shard(vocab_size(), peer, ranks()).count);
      channel_->communicator().exchange(
          {}, std::array{Receive{peer, std::as_writable_bytes(std::span(received_))}});
      gather_logits(received_, peer, rows);
    }
    return std::span(logits_).first(rows * vocab_size());
  }

  // Named outputs are replicated, so rank 0 has all of each.
  std::span<const float> extra_output(std::string_view name) override {
    return model_.local->read_output(local_step_, name);
  }

  void gather_logits(std::span<const float> shard, int rank, size_t rows) {
    const auto [first, count] = output_shard(vocab_size(), rank, ranks());
    for (size_t row = 0; row < rows; ++row)
      std::copy_n(&shard[row * count], count, &logits_[row * vocab_size() + first]);
  }

  StepId local_step_ = 0;
  std::vector<float> received_;
  std::vector<float> logits_;
};

class GpuRunner final : public ShardedRunner<ModelRunner> {
 public:
  using ShardedRunner::ShardedRunner;

  StepId forward(StepInput input) override {
    const auto held = send_step(input);
    return model_.local->forward(std::move(input));
  }
  std::future<StepOutput> sample(StepId step, std::span<const SampleRow> rows) override {
    return model_.local->sample(step, rows);
  }
  std::span<const float> read_output(StepId step, std::string_view name) override {
    return model_.local->read_output(step, name);
  }
  StepId retain(StepId step, int row) override { return model_.local->retain(step, row); }
  void release(StepId retained) noexcept override { model_.local->release(retained); }
};

}  // namespace

std::unique_ptr<ModelRunner> make_sharded_runner(ShardedModel model, std::shared_ptr<WorkerChannel> channel,
                                                 std::shared_ptr<ThreadPool> pool) {
  return std::make_unique<CpuRunner>(std::move(model), std::move(channel), std::move(pool));
}

std::unique_ptr<ModelRunner> make_gpu_runner(ShardedModel model, std::shared_ptr<WorkerChannel> channel) {
  return std::make_unique<GpuRunner>(std::move(model), std::move(channel));
}

}  // namespace sluice::mpi
