#include "llm/data_parallel/data_parallel_client.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <tuple>
#include <utility>

#include "llm/data_parallel/total_stats.h"
#include "sluice/error.h"

namespace sluice::llm {
namespace {

// A conversation leaves its prefix behind when its engine has this many more open sequences than another.
constexpr int kMaxImbalance = 8;
// A request's id is its engine's serial number, and then this many bits of the id that the engine gave it.
constexpr int kIdBits = 44;
constexpr size_t kMinIndexedBlocks = 1024;

engine::RequestId id_in_engine(engine::RequestId id) { return id & ((uint64_t{1} << kIdBits) - 1); }

}  // namespace

DataParallelClient::DataParallelClient(Loader loader, size_t cache_blocks)
    : loader_(std::move(loader)), cache_blocks_(std::max(cache_blocks, kMinIndexedBlocks)) {}

// An engine finishes its open sequences as it is destroyed, and their listeners may call any method.
DataParallelClient::~DataParallelClient() {
  reaper_.stop();
  std::vector<std::unique_ptr<Member>> members;
  {
    const std::lock_guard lock(mutex_);
    members.swap(members_);
    ranks_.clear();
  }
  for (const std::unique_ptr<Member>& member : members) member->engine.reset();
}

void DataParallelClient::add(const Placement& placement, std::unique_ptr<EngineClient> engine) {
  install(status().engines.size(), placement, std::move(engine));
}

void DataParallelClient::install(size_t rank, const Placement& placement,
                                 std::unique_ptr<EngineClient> engine) {
  const std::lock_guard lock(mutex_);
  if (is_paused_) engine->pause(engine::PauseMode::kKeep);  // it is idle, so this does not wait
  members_.push_back(std::make_unique<Member>(
      Member{++last_serial_, std::move(engine), PrefixIndex(cache_blocks_), {placement.name}}));
  if (rank == ranks_.size()) return ranks_.push_back(members_.back().get());
  retire(*std::exchange(ranks_[rank], members_.back().get()));
}

Placements DataParallelClient::scale(int size, double drain_seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(drain_seconds);
  Placements placed = loader_.place(size);
  std::unique_lock lock(mutex_);
  if (requested_size_) {
    throw RequestError("new_data_parallel_size",
                       "the server is still scaling to " + std::to_string(*requested_size_) + " engines",
                       ErrorKind::kOverloaded);
  }
  requested_size_ = size;
  const auto drain = [&] { destroyed_.wait_until(lock, deadline, [this] { return retiring_ == 0; }); };
  try {
    for (; ranks_.size() > placed.engines.size(); ranks_.pop_back()) retire(*ranks_.back());
    for (size_t rank = 0; rank < placed.engines.size(); ++rank) {
      const Placement& placement = placed.engines[rank];
      if (rank < ranks_.size() && ranks_[rank]->info.placement == placement.name) continue;
      drain();
      lock.unlock();
      install(rank, placement, loader_.load(placement));
      lock.lock();
    }
    drain();
  } catch (...) {
    if (!lock) lock.lock();
    requested_size_.reset();
    throw;
  }
  requested_size_.reset();
  return placed;
}

DataParallelClient::Status DataParallelClient::status() const {
  const std::lock_guard lock(mutex_);
  Status status{.requested_size = requested_size_};
  for (const Member* member : ranks_) status.engines.push_back(member->info);
  return status;
}

engine::RequestId DataParallelClient::submit(engine::Request request) {
  const PromptHashes prompt(request);
  std::unique_lock lock(mutex_);
  if (ranks_.empty()) throw std::runtime_error("the engines have stopped");
  Member& member =
      request.data_parallel_rank ? *ranks_[*request.data_parallel_rank % ranks_.size()] : choose(prompt);
  member.index.add(prompt);
  ++member.info.total_sequences;
  const std::shared_ptr<void> in_call = use(member, 0);
  std::shared_ptr<void> open = use(member, 1);
  lock.unlock();

  // The engine drops its listener when the sequence has ended.
  engine::Listener* const listener = request.listener.get();
  const auto both = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<engine::Listener>>>(
      std::move(open), std::move(request.listener));
  request.listener = std::shared_ptr<engine::Listener>(both, listener);
  return member.serial << kIdBits | member.engine->submit(std::move(request));
}

DataParallelClient::Member& DataParallelClient::choose(const PromptHashes& prompt) {
  const auto load = [](const Member* member) { return member->info.open_sequences; };
  const int lightest = load(std::ranges::min(ranks_, {}, load));
  Member* best = nullptr;
  std::tuple<int, int, uint64_t> least_cost;
  for (Member* member : ranks_) {
    if (load(member) >= lightest + kMaxImbalance) continue;
    const std::tuple cost(-member->index.continued_tokens(prompt), load(member), member->last_newcomer);
    if (best == nullptr || cost < least_cost) std::tie(best, least_cost) = std::pair(member, cost);
  }
  // Idle engines take turns, since a conversation that is alone now may later run beside the others.
  if (std::get<0>(least_cost) == 0) best->last_newcomer = ++newcomers_;
  return *best;
}

DataParallelClient::Member* DataParallelClient::owner_of(engine::RequestId id) const {
  const auto found = std::ranges::find(members_, id >> kIdBits, &Member::serial);
  return found == members_.end() ? nullptr : found->get();
}

// The member lives until the result is released, which takes the mutex.
std::shared_ptr<void> DataParallelClient::use(Member& member, int sequences) {
  ++member.uses;
  member.info.open_sequences += sequences;
  return {&member, [this, &member, sequences](void* /*same*/) {
            const std::lock_guard lock(mutex_);
            --member.uses;
            member.info.open_sequences -= sequences;
            end_if_drained(member);
          }};
}

void DataParallelClient::retire(Member& member) {
  member.is_retired = true;
  ++retiring_;
  end_if_drained(member);
}

void DataParallelClient::end_if_drained(Member& member) {
  if (member.is_retired && member.uses == 0) reaper_.post([this, &member] { destroy(&member); });
}

void DataParallelClient::destroy(const Member* member) {
  std::unique_lock lock(mutex_);
  const auto found = std::ranges::find(members_, member, &std::unique_ptr<Member>::get);
  std::unique_ptr<Member> gone = std::move(*found);
  members_.erase(found);
  engine::Stats last = gone->engine->stats();
  last.seconds_stalled = 0;
  add_stats(past_, last);
  lock.unlock();
  gone.reset();
  lock.lock();
  --retiring_;
  destroyed_.notify_all();
}

void DataParallelClient::cancel(engine::RequestId id) {
  const std::lock_guard lock(mutex_);
  if (const Member* member = owner_of(id)) member->engine->cancel(id_in_engine(id));
}

void DataParallelClient::resume(engine::RequestId id) {
  const std::lock_guard lock(mutex_);
  if (const Member* member = owner_of(id)) member->engine->resume(id_in_engine(id));
}

void DataParallelClient::on_each_at_once(const std::function<void(EngineClient&)>& action,
                                         bool forgets_prefixes) {
  std::vector<std::shared_ptr<void>> uses;
  std::vector<EngineClient*> engines;
  {
    const std::lock_guard lock(mutex_);
    uses.reserve(members_.size());
    for (const std::unique_ptr<Member>& member : members_) {
      if (member->is_retired && member->uses == 0) continue;  // about to be destroyed
      if (forgets_prefixes) member->index.clear();
      uses.push_back(use(*member, 0));
      engines.push_back(member->engine.get());
    }
  }
  std::vector<std::future<void>> calls;
  calls.reserve(engines.size());
  for (EngineClient* engine : engines)
    calls.push_back(std::async(std::launch::async, action, std::ref(*engine)));
  for (std::future<void>& call : calls) call.get();
}

void DataParallelClient::pause(engine::PauseMode mode) {
  {
    const std::lock_guard lock(mutex_);
    is_paused_ = true;
  }
  on_each_at_once([mode](EngineClient& engine) { engine.pause(mode); }, false);
  // A call of `unpause` may have got to an engine before this one did.
  const std::lock_guard lock(mutex_);
  if (is_paused_) return;
  for (const std::unique_ptr<Member>& member : members_) member->engine->unpause();
}

void DataParallelClient::unpause() {
  const std::lock_guard lock(mutex_);
  is_paused_ = false;
  for (const std::unique_ptr<Member>& member : members_) member->engine->unpause();
}

void DataParallelClient::reset_prefix_cache() { on_each_at_once(&EngineClient::reset_prefix_cache, true); }

void DataParallelClient::reset_prefix_cache_in_memory() {
  on_each_at_once(&EngineClient::reset_prefix_cache_in_memory, true);
}

engine::Stats DataParallelClient::stats() const {
  const std::lock_guard lock(mutex_);
  engine::Stats total = past_;
  total.paused = is_paused_;
  for (const std::unique_ptr<Member>& member : members_) {
    const engine::Stats one = member->engine->stats();
    add_stats(total, one);
    total.cache_usage += one.cache_usage / static_cast<double>(members_.size());
  }
  return total;
}

}  // namespace sluice::llm
