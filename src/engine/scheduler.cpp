#include "engine/scheduler.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace sluice::engine {
namespace {

// Prefill advances by this much however slow the step.
constexpr int kMinPrefillRows = 4;
constexpr int kMaxBurstPrompt = 1024;
// Logits are large: this bounds the memory that prompt_logprobs touches.
constexpr int kMaxScoredRows = 64;

bool is_runnable(const Sequence& sequence) { return !sequence.is_blocked() && sequence.blocks.is_loaded(); }

// Whether a prefill chunk is limited by the latency target. It is not for a short prompt that arrived in one
// burst with all the decoding sequences: small chunks would delay the whole burst, most of all in MoE models.
bool is_time_limited(std::span<Sequence* const> decodes, const Sequence& sequence) {
  if (decodes.empty() || sequence.is_decoding()) return false;
  const int size = sequence.length() - (sequence.started ? sequence.cached_tokens : sequence.blocks.position);
  return size > kMaxBurstPrompt || !std::ranges::all_of(decodes, [&](const Sequence* stream) {
           return stream->arrived_with(sequence);
         });
}

}  // namespace

Scheduler::Scheduler(Cache& cache, MediaEncoder& encoder, const PrefillBudget& prefill_budget,
                     const Limits& limits)
    : cache_(cache), encoder_(encoder), prefill_budget_(prefill_budget), limits_(limits) {}

// Fair queueing: a batch has one sequence in each round, so whatever comes later waits for one of them and
// not for all. Single requests keep their order of arrival.
int64_t Scheduler::current_round(int priority) const {
  int64_t round = last_round_;
  for (const Queue* queue : {&running_, &waiting_}) {
    const auto next = std::find_if(queue->lower_bound({priority, 0, 0}), queue->end(),
                                   [](const auto& entry) { return !entry.second->started; });
    if (next != queue->end() && next->second->priority == priority)
      round = std::min(round, next->second->round);
  }
  return round;
}

void Scheduler::add(std::unique_ptr<Sequence> sequence) {
  sequence->round = current_round(sequence->priority) + 1 + sequence->batch_index;
  last_round_ = std::max(last_round_, sequence->round);
  const Rank place = rank(*sequence);
  by_id_[sequence->id] = sequence.get();
  waiting_[place] = std::move(sequence);
}

Sequence* Scheduler::find(RequestId id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

std::vector<Sequence*> Scheduler::sequences() const {
  std::vector<Sequence*> all;
  for (const Queue* queue : {&running_, &waiting_}) {
    for (const auto& [place, sequence] : *queue) all.push_back(sequence.get());
  }
  return all;
}

std::unique_ptr<Sequence> Scheduler::remove(Sequence& sequence, bool cache_prefix) {
  const bool is_running = running_.contains(rank(sequence));
  if (is_running) {
    cache_.close(sequence.blocks, sequence.tokens, cache_prefix);
    ++releases_;
  }
  sequence.lookup = {};
  sequence.encoding.reset();
  by_id_.erase(sequence.id);
  return std::move((is_running ? running_ : waiting_).extract(rank(sequence)).mapped());
}

std::vector<std::unique_ptr<Sequence>> Scheduler::take_all() {
  std::vector<std::unique_ptr<Sequence>> all;
  for (Queue* queue : {&running_, &waiting_}) {
    for (auto& [place, sequence] : std::exchange(*queue, {})) all.push_back(std::move(sequence));
  }
  by_id_.clear();
  failed_.clear();
  return all;
}

std::vector<ScheduledSequence> Scheduler::schedule(bool admit_new, Drafter* drafter) {
  do {
    admit_waiting(admit_new);
  } while (!load_prefixes());
  preempt_until_all_fit();

  return allot_token_budget(order_runnable(drafter));
}

std::vector<ScheduledSequence> Scheduler::allot_token_budget(const std::vector<Sequence*>& order) {
  const std::span decodes(order.begin(), std::ranges::find_if_not(order, &Sequence::is_decoding));
  std::vector<ScheduledSequence> batch;
  int rows_left = limits_.max_batch_tokens - static_cast<int>(decodes.size());
  int logits_left = limits_.max_logit_rows;
  double seconds_left = prefill_budget_.needs_decode_alone() ? 0 : prefill_budget_.allowance();
  int min_rows = prefill_budget_.needs_decode_alone() ? 0 : kMinPrefillRows;
  for (Sequence* sequence : order) {
    const int position = sequence->blocks.position;
    const double row_seconds = sequence->is_decoding() ? 0 : prefill_budget_.row_seconds(position);
    if (sequence->is_decoding()) ++rows_left;  // the one that was set aside for it
    const int without_logits = std::max(0, sequence->first_logit_position() - position);
    const int with_logits = sequence->is_pooling()
                                ? logits_left
                                : std::min(logits_left, std::max(kMaxScoredRows, sequence->min_rows()));
    int rows = std::min({sequence->uncomputed(), rows_left, without_logits + with_logits});
    rows = std::min(rows, std::max(cache_.chunk_rows(sequence->blocks, rows), sequence->min_rows()));
    if (is_time_limited(decodes, *sequence)) {
      const auto affordable = static_cast<int>(std::clamp<double>(seconds_left / row_seconds, 0, rows));
      const int share = std::max(min_rows, affordable);
      rows = std::min(rows, share > 0 ? std::max(share, sequence->min_rows()) : 0);
    }
    if (rows < sequence->min_rows()) continue;
    rows = sequence->unsplit_rows(cache_.grow(sequence->blocks, sequence->unsplit_rows(rows)));
    rows_left -= rows;
    logits_left -= std::max(0, rows - without_logits);
    seconds_left -= rows * row_seconds;
    if (!sequence->is_decoding()) min_rows -= rows;
    batch.push_back({sequence, rows, start(*sequence)});
  }
  return batch;
}

bool Scheduler::is_drained() const {
  return running_.empty() &&
         std::ranges::none_of(waiting_, [](const auto& entry) { return entry.second->started; });
}

void Scheduler::report(Stats& stats) const {
  stats.running = static_cast<int>(
      std::ranges::count_if(running_, [](const auto& entry) { return entry.second->started; }));
  stats.waiting = static_cast<int>(by_id_.size()) - stats.running;
  for (const auto& [place, sequence] : waiting_)
    stats.deferred += sequence->is_blocked() || is_following(*sequence);
  stats.loading = static_cast<int>(std::ranges::count_if(running_, [](const auto& entry) {
    return !entry.second->started && !entry.second->blocks.is_loaded();
  }));
  stats.deferred += stats.loading;
  for (const auto& [place, sequence] : running_)
    stats.prefill_tokens_pending += std::max(0, sequence->prompt_length - sequence->blocks.position);
  stats.cache_usage = cache_.usage();
  stats.prefix_cache_queries = queried_tokens_;
  stats.prefix_cache_hits = hit_tokens_;
  stats.external_queries = external_queries_;
  stats.external_hits = external_hits_;
  stats.preemptions = preemptions_;
}

void Scheduler::audit() const {
  std::vector<const SequenceBlocks*> held;
  held.reserve(running_.size());
  for (const auto& [place, sequence] : running_) held.push_back(&sequence->blocks);
  cache_.audit(held);
}

void Scheduler::requeue(Sequence& sequence) {
  cache_.close(sequence.blocks, sequence.tokens, true);
  ++releases_;
  waiting_.insert(running_.extract(rank(sequence)));
}

// A sequence whose client is not reading, or else the latest of the lowest priority.
Sequence* Scheduler::preemption_victim() const {
  if (running_.empty()) return nullptr;
  const auto paused = std::find_if(running_.rbegin(), running_.rend(),
                                   [](const auto& entry) { return entry.second->paused; });
  return (paused == running_.rend() ? running_.rbegin() : paused)->second.get();
}

void Scheduler::preempt(Sequence& sequence) {
  if (sequence.started) ++preemptions_;
  if (sequence.started) ++sequence.preemptions;
  requeue(sequence);
}

// False if a record could not be had. Its sequence is then requeued, to match again.
bool Scheduler::load_prefixes() {
  for (const auto& [place, sequence] : running_) {
    if (cache_.load(sequence->blocks, sequence->tokens, sequence->lookup)) continue;
    requeue(*sequence);
    return false;
  }
  return true;
}

// Afterwards every runnable sequence has blocks for its next chunk. The first in priority is never preempted.
void Scheduler::preempt_until_all_fit() {
  for (const auto& [place, sequence] : running_) cache_.slide(sequence->blocks);
  const auto is_stuck = [&](const auto& entry) {
    const int rows = entry.second->min_rows();
    return is_runnable(*entry.second) && cache_.grow(entry.second->blocks, rows) < rows;
  };
  while (std::ranges::any_of(running_, is_stuck)) preempt(*preemption_victim());
}

// Prefills are ordered by arrival in one step and by length in the next, so that a short one does not wait
// minutes behind a long one, and a long one is never starved.
std::vector<Sequence*> Scheduler::order_runnable(Drafter* drafter) {
  std::vector<Sequence*> order;
  for (const auto& [place, sequence] : running_) {
    const bool is_prepared = sequence->started || drafter == nullptr || drafter->prepare(*sequence);
    if (is_prepared && is_runnable(*sequence)) order.push_back(sequence.get());
  }
  shortest_first_ = !shortest_first_;
  std::ranges::sort(order, {}, [&](const Sequence* sequence) {
    // Prompts of about the same length keep their order.
    const int size = shortest_first_ ? std::bit_width(static_cast<unsigned>(sequence->uncomputed())) / 2 : 0;
    return std::tuple(!sequence->is_decoding(), sequence->priority, size, rank(*sequence));
  });
  return order;
}

// False if it had started already.
bool Scheduler::start(Sequence& sequence) {
  if (sequence.started) return false;
  sequence.started = true;
  sequence.cached_tokens = sequence.blocks.position;
  if (sequence.blocks.is_cacheable) queried_tokens_ += sequence.prompt_length;
  hit_tokens_ += sequence.cached_tokens;
  if (cache_.has_connector()) {
    const int stored = std::min(sequence.stored_tokens, sequence.cached_tokens);
    external_queries_ += sequence.prompt_length - sequence.cached_tokens + stored;
    external_hits_ += stored;
  }
  return true;
}

}  // namespace sluice::engine
