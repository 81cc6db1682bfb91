#include "backends/cuda/rank_group.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <utility>

#include "backends/cuda/collective_gate.h"
#include "base/current_error.h"
#include "base/log.h"
#include "executor/sharded_cache.h"

namespace sluice::cuda {

void end_process(const std::string& reason) {
  log::error(reason + "; the GPU cannot be used again by this process, which ends");
  std::_Exit(EXIT_FAILURE);
}

RankGroup::RankGroup(Partition partition, const Limits& limits, const RunnerOptions& options)
    : processes_(options.parallelism.processes) {
  const int count = static_cast<int>(partition.programs.size());
  for (int rank = 0; rank < count; ++rank) {
    std::vector<DevicePtr> devices(partition.programs[rank]->devices.size());
    for (size_t stage = 0; stage < devices.size(); ++stage)
      devices[stage] = options.devices[partition.device_of(rank, stage)];
    ranks_.emplace_back(std::move(partition.programs[rank]), devices, part_limits(limits, count), options);
  }
  if (has_collectives()) connect();
}

RankGroup::RankGroup(const RankGroup& target, const Limits& limits, const RunnerOptions& options)
    : processes_(target.processes_) {
  for (const Rank& rank : target.ranks_) ranks_.emplace_back(rank, limits, options);
  if (has_collectives()) threads_.grow(static_cast<int>(ranks_.size()));
}

void RankGroup::connect() {
  threads_.grow(static_cast<int>(ranks_.size()));
  std::vector<Communicator::Id> ids(ranks_.front().gpus().size());
  for (Communicator::Id& id : ids) {
    if (processes_.index == 0) id = Communicator::new_id();
    if (processes_.count == 1) continue;
    // The other processes add zeros.
    std::vector<float> bytes(id.bytes.begin(), id.bytes.end());
    processes_.all_reduce(bytes);
    std::ranges::copy(bytes, id.bytes.begin());
  }
  const auto paused = pause_collectives();
  on_each_rank([&](Rank& rank) { rank.connect(ids); }, false);
}

void RankGroup::run(const std::function<const StepRows&()>& make_rows, int sequences, Address samples) {
  std::exception_ptr refusal;
  try {
    const StepRows& rows = make_rows();
    for (Rank& rank : ranks_) rank.prepare(rows, sequences);
  } catch (...) {
    refusal = std::current_exception();
  }
  std::array<float, 2> votes = {refusal ? 1.0F : 0.0F,
                                std::ranges::any_of(ranks_, &Rank::has_stale_graphs) ? 1.0F : 0.0F};
  if (processes_.count > 1) processes_.all_reduce(votes);
  const auto [refusals, stale] = votes;
  if (stale > 0) std::ranges::for_each(ranks_, &Rank::drop_graphs);
  if (refusals > 0) {
    if (refusal) std::rethrow_exception(refusal);
    throw std::runtime_error("another process could not start the step; see its log");
  }

  if (!has_collectives()) {
    if (ranks_.front().capture_is_due()) ranks_.front().capture();
    if (samples != 0) ranks_.front().copy_sampled_tokens(samples);
    return ranks_.front().run();
  }
  const auto held = begin_collectives();
  // Making a graph may allocate, so no rank launches its own before all have theirs.
  if (ranks_.front().capture_is_due()) on_each_rank(&Rank::capture, processes_.count > 1);
  on_each_rank(
      [](Rank& rank) {
        rank.run();
        rank.wait();
      },
      processes_.count > 1);
}

void RankGroup::wait() const { std::ranges::for_each(ranks_, &Rank::wait); }

void RankGroup::accept_drafts(const StepRows& rows, int sequences) {
  for (Rank& rank : ranks_) rank.accept_drafts(rows, sequences);
  wait();
}

void RankGroup::on_each_rank(const std::function<void(Rank&)>& work, bool has_timeout) {
  std::vector<std::future<void>> ends;
  for (Rank& rank : ranks_) {
    const auto done = std::make_shared<std::promise<void>>();
    ends.push_back(done->get_future());
    threads_.post([&work, &rank, done] {
      exempt_thread_from_pauses();
      try {
        work(rank);
      } catch (...) {
        end_process("rank " + std::to_string(rank.program().part.rank) + ": " + current_error());
      }
      done->set_value();
    });
  }
  const auto deadline =
      std::chrono::steady_clock::now() + std::chrono::duration<double>(processes_.timeout_seconds);
  for (const std::future<void>& end : ends) {
    if (has_timeout && end.wait_until(deadline) == std::future_status::timeout)
      end_process("a step has waited for the other processes for longer than --distributed-timeout-seconds");
    end.wait();
  }
}

}  // namespace sluice::cuda
