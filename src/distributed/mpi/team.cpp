#include "distributed/mpi/team.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "distributed/mpi/channel.h"
#include "distributed/mpi/sharding.h"
#include "distributed/mpi/share.h"
#include "executor/host_model_runner.h"

namespace sluice::mpi {
namespace {

// Whatever it is asked, it has every rank do to its own share.
class TeamProgram final : public HostModelRunner {
 public:
  TeamProgram(std::shared_ptr<Channel> channel, size_t graph, std::unique_ptr<ModelRunner> own,
              int vocab_size, CacheLayout layout, std::vector<CacheLayout> parts)
      : HostModelRunner(std::make_shared<ThreadPool>(1)),
        channel_(std::move(channel)),
        graph_(graph),
        own_(std::move(own)),
        vocab_size_(vocab_size),
        layout_(std::move(layout)),
        parts_(std::move(parts)) {}

  int vocab_size() const override { return vocab_size_; }
  const CacheLayout& cache_layout() const override { return layout_; }
  const Limits& limits() const override { return own_->limits(); }

  std::span<float> execute(const StepInput& batch) override {
    Message message(WorkerCommand::kRun, graph_);
    put_batch(batch, message);
    const auto held = channel_->order(message);
    const std::span<const float> own = own_->run(batch);

    const size_t rows = batch.logit_rows.size();
    logits_.resize(std::max(logits_.size(), rows * vocab_size_));
    place_logits(own, 0, rows);
    for (int peer = 1; peer < ranks(); ++peer) {
      received_.resize(rows * output_share(vocab_size_, peer, ranks()).count);
      channel_->link().exchange({}, std::array{Receive{peer, std::as_writable_bytes(std::span(received_))}});
      place_logits(received_, peer, rows);
    }
    return std::span(logits_).first(rows * vocab_size_);
  }

  void read_block(int group, BlockId page, std::span<std::byte> out) const override {
    read(group, page, out);
  }
  void write_block(int group, BlockId page, std::span<const std::byte> in) override {
    write(group, page, in);
  }
  void copy_block(int group, BlockId from, BlockId to) override { copy(group, from, to); }
  void read_state(StateSlot slot, std::span<std::byte> out) const override { read(kStatePool, slot, out); }
  void write_state(StateSlot slot, std::span<const std::byte> in) override { write(kStatePool, slot, in); }
  void copy_state(StateSlot from, StateSlot to) override { copy(kStatePool, from, to); }

 private:
  int ranks() const { return static_cast<int>(parts_.size()); }

  void place_logits(std::span<const float> share, int rank, size_t rows) {
    const auto [first, count] = output_share(vocab_size_, rank, ranks());
    for (size_t row = 0; row < rows; ++row)
      std::copy_n(&share[row * count], count, &logits_[row * vocab_size_ + first]);
  }

  // For each rank.
  template <typename Byte>
  std::vector<Transfer<Byte>> divided(int pool, std::span<Byte> block) const {
    if (block.size() != block_bytes(layout_, pool))
      throw std::length_error("no block of the cache has " + std::to_string(block.size()) + " bytes");
    std::vector<Transfer<Byte>> pieces;
    for (int rank = 0; rank < ranks(); ++rank) {
      pieces.push_back({rank, block.first(block_bytes(parts_[rank], pool))});
      block = block.subspan(pieces.back().bytes.size());
    }
    return pieces;
  }

  // These three do rank 0's part first, so that a bad number is refused before another rank hears of it.
  void read(int pool, int block, std::span<std::byte> out) const {
    const std::vector<Receive> pieces = divided(pool, out);
    mpi::read_block(*own_, pool, block, pieces.front().bytes);
    const auto held = channel_->order(Message(WorkerCommand::kRead, graph_, std::array{pool, block, 0}));
    channel_->link().exchange({}, std::span(pieces).subspan(1));
  }

  void write(int pool, int block, std::span<const std::byte> in) {
    const std::vector<Send> pieces = divided(pool, in);
    mpi::write_block(*own_, pool, block, pieces.front().bytes);
    const auto held = channel_->order(Message(WorkerCommand::kWrite, graph_, std::array{pool, block, 0}));
    channel_->link().exchange(std::span(pieces).subspan(1), {});
  }

  void copy(int pool, int from, int to) {
    mpi::copy_block(*own_, pool, from, to);
    const auto held = channel_->order(Message(WorkerCommand::kCopy, graph_, std::array{pool, from, to}));
  }

  std::shared_ptr<Channel> channel_;
  size_t graph_;
  std::unique_ptr<ModelRunner> own_;
  int vocab_size_;
  CacheLayout layout_;
  std::vector<CacheLayout> parts_;  // for each rank
  std::vector<float> received_;
  std::vector<float> logits_;
};

}  // namespace

TensorParallelGroup::TensorParallelGroup(std::unique_ptr<Communicator> link, const Setup& setup)
    : channel_(std::make_shared<Channel>(std::move(link))),
      setup_(setup),
      shards_(shard_all(setup, channel_->link(), channel_->reduction())),
      reports_{make_report(setup, shards_)} {
  const std::string own = identity(setup);
  for (int peer = 1; peer < channel_->link().ranks(); ++peer) {
    Message greeting = Message::receive(channel_->link(), peer);
    std::string other;
    greeting.take_list(other);
    if (other != own) {
      std::string message = "rank " + std::to_string(peer) + " has ";
      message.append(other).append(", but rank 0 has ").append(own);
      throw std::runtime_error(message + "; give all the same program, model, flags and SLUICE_CPU_ISA");
    }
    reports_.push_back(take_report(greeting));
  }
}

CacheLayout TensorParallelGroup::cache_layout(size_t graph) const {
  CacheLayout whole = reports_.front().shares[graph].layout;
  for (const RankReport& report : std::span(reports_).subspan(1)) {
    const CacheLayout& part = report.shares[graph].layout;
    whole.state_bytes += part.state_bytes;
    for (size_t group = 0; group < whole.groups.size(); ++group)
      whole.groups[group].block_bytes += part.groups.at(group).block_bytes;
  }
  return whole;
}

std::unique_ptr<ModelRunner> TensorParallelGroup::compile(size_t graph, const Limits& limits) const {
  Message message(WorkerCommand::kCompile, graph);
  put_limits(limits, message);
  const auto held = channel_->order(message);
  channel_->link().set_timeout(INFINITY);
  std::unique_ptr<ModelRunner> own = cpu::Backend(setup_.options).compile(shards_[graph], limits);
  channel_->hear_from_all();
  channel_->tell_all(Message());
  channel_->watch(setup_.timeout_seconds);

  std::vector<CacheLayout> parts;
  parts.reserve(reports_.size());
  for (const RankReport& report : reports_) parts.push_back(report.shares[graph].layout);
  return std::make_unique<TeamProgram>(channel_, graph, std::move(own),
                                       setup_.graphs[graph]->nodes().back().width, cache_layout(graph),
                                       std::move(parts));
}

}  // namespace sluice::mpi
