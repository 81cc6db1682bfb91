#include "engine/scheduler.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <tuple>
#include <utility>

namespace sluice::engine {
namespace {

// A snapshot can cost a copy of the state and a step of its own, so it must save this many tokens.
constexpr int kMinSnapshotGain = 16;
// Waiting for another sequence to compute a shared prefix costs a step too.
constexpr int kMinSharedPrefixGain = 32;
// Prefill advances by this much however slow the step.
constexpr int kMinPrefillRows = 4;
constexpr int kMaxBurstPrompt = 1024;
// Logits are large: this bounds the memory that prompt_logprobs touches.
constexpr int kMaxScoredRows = 64;
constexpr std::chrono::milliseconds kLoadSlice{50};

bool is_loaded(const Sequence& sequence) { return sequence.blocks.unloaded.empty(); }
bool is_runnable(const Sequence& sequence) { return !sequence.is_blocked() && is_loaded(sequence); }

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

Scheduler::Scheduler(Cache& cache, const PrefillBudget& prefill_budget, const Limits& limits)
    : cache_(cache), prefill_budget_(prefill_budget), limits_(limits) {}

void Scheduler::add(std::unique_ptr<Sequence> sequence) {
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
  if (is_running) cache_.close(sequence.blocks, sequence.tokens, cache_prefix);
  by_id_.erase(sequence.id);
  return std::move((is_running ? running_ : waiting_).extract(rank(sequence)).mapped());
}

std::vector<std::unique_ptr<Sequence>> Scheduler::take_all() {
  std::vector<std::unique_ptr<Sequence>> all;
  for (Queue* queue : {&running_, &waiting_}) {
    for (auto& [place, sequence] : std::exchange(*queue, {})) all.push_back(std::move(sequence));
  }
  by_id_.clear();
  return all;
}

std::vector<ScheduledSequence> Scheduler::schedule(bool admit_new) {
  do {
    admit_waiting(admit_new);
  } while (!load_from_disk());
  preempt_until_all_fit();

  return allot_token_budget(order_runnable());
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
    // Recurrent state exists only at the end of a chunk, so a chunk ends at each snapshot point.
    if (cache_.spec().has_state() && !sequence->snapshot_points.empty())
      rows = std::min(rows, std::max(*sequence->snapshot_points.begin() - position, sequence->min_rows()));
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

void Scheduler::advance(Sequence& sequence, int position) {
  cache_.commit(sequence.blocks, sequence.tokens, position);
  for (auto point = sequence.snapshot_points.begin();
       point != sequence.snapshot_points.end() && *point <= position;) {
    cache_.snapshot(sequence.blocks, sequence.tokens, *point);
    point = sequence.snapshot_points.erase(point);
  }
}

bool Scheduler::is_drained() const {
  return running_.empty() &&
         std::ranges::none_of(waiting_, [](const auto& entry) { return entry.second->started; });
}

void Scheduler::report(Stats& stats) const {
  stats.running = static_cast<int>(
      std::ranges::count_if(running_, [](const auto& entry) { return entry.second->started; }));
  stats.waiting = static_cast<int>(by_id_.size()) - stats.running;
  stats.cache_usage = cache_.usage();
  stats.prefix_cache_queries = queried_tokens_;
  stats.prefix_cache_hits = hit_tokens_;
  stats.preemptions = preemptions_;
}

void Scheduler::audit() const {
  std::vector<const SequenceBlocks*> held;
  held.reserve(running_.size());
  for (const auto& [place, sequence] : running_) held.push_back(&sequence->blocks);
  cache_.audit(held);
}

void Scheduler::admit_waiting(bool admit_new) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    Sequence& sequence = *next->second;
    if (sequence.is_blocked() || (!admit_new && !sequence.started) || is_following(sequence)) {
      ++next;
      continue;
    }
    const Admission admission = admit(sequence);
    if (admission == Admission::kNoRoom) {
      Sequence* victim = preemption_victim();
      if (victim == nullptr || (!victim->paused && victim->priority <= sequence.priority)) return;
      preempt(*victim);
    } else if (admission == Admission::kAdmitted) {
      running_.insert(waiting_.extract(next++));
    } else {
      ++next;
    }
  }
}

Scheduler::Admission Scheduler::admit(Sequence& sequence) {
  const auto running = static_cast<int>(running_.size());
  if (running >= limits_.max_sequences) return Admission::kNoRoom;
  const TokenSpan reusable = TokenSpan(sequence.tokens).first(sequence.first_logit_position());
  if (follow_leader(sequence, reusable, cache_.match(sequence.cache_salt, reusable).position)) {
    return Admission::kFollowing;
  }
  const Match match = cache_.match(sequence.cache_salt, reusable);
  // Keep a free block for each running sequence, or the next step might have to preempt this one.
  std::optional<SequenceBlocks> blocks = cache_.open(match, reusable, sequence.length(), running);
  if (!blocks) return Admission::kNoRoom;
  sequence.blocks = std::move(*blocks);
  place_snapshot_points(sequence, match.shared);
  if (is_loaded(sequence)) advance(sequence, sequence.blocks.position);
  return Admission::kAdmitted;
}

bool Scheduler::is_following(const Sequence& sequence) const {
  const Sequence* leader = find(sequence.leader);
  return leader != nullptr && running_.contains(rank(*leader)) && !leader->paused &&
         (leader->blocks.position < sequence.leader_length || !is_loaded(*leader));
}

// Finds the running sequence with the longest common prefix (the leader), and has it take a snapshot at the
// end of that prefix. Returns true if this sequence should wait for the leader to get there.
bool Scheduler::follow_leader(Sequence& sequence, TokenSpan reusable, int cached) {
  if (!cache_.prefix_caching()) return false;
  Sequence* leader = nullptr;
  int longest = cached + kMinSharedPrefixGain - 1;
  for (const auto& [place, other] : running_) {
    if (other->cache_salt != sequence.cache_salt) continue;
    const int shared = common_length(reusable, other->tokens);
    if (shared <= longest) continue;
    if (is_loaded(*other) && shared <= other->blocks.position) {
      cache_.snapshot(other->blocks, other->tokens, shared);
    } else if (!other->paused && other->priority <= sequence.priority) {
      leader = other.get();
      longest = shared;
    }
  }
  if (leader == nullptr) return false;
  leader->snapshot_points.insert(longest);
  sequence.leader = leader->id;
  sequence.leader_length = longest;
  return true;
}

void Scheduler::place_snapshot_points(Sequence& sequence, int divergence) {
  sequence.snapshot_points.clear();
  if (!cache_.prefix_caching() || !cache_.spec().needs_snapshots()) return;
  // The same prompt again can skip all but its last token.
  std::set<int> wanted{divergence, sequence.prompt_length - 1};
  wanted.insert(sequence.snapshot_hints.begin(), sequence.snapshot_hints.end());
  int previous = sequence.blocks.position;
  for (const int position : wanted) {
    if (position <= 0 || position >= sequence.length()) continue;
    // A point that is already computed refreshes the snapshot there, which the next turn may need.
    if (position > sequence.blocks.position && position < previous + kMinSnapshotGain) continue;
    sequence.snapshot_points.insert(position);
    previous = std::max(previous, position);
  }
}

void Scheduler::requeue(Sequence& sequence) {
  cache_.close(sequence.blocks, sequence.tokens, true);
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
  requeue(sequence);
}

// False if a record was damaged. It is then deleted, and its sequence is requeued to match a shorter prefix.
bool Scheduler::load_from_disk() {
  using Clock = std::chrono::steady_clock;
  const bool has_decodes = std::ranges::any_of(
      running_, [](const auto& entry) { return is_runnable(*entry.second) && entry.second->is_decoding(); });
  const Clock::time_point deadline = has_decodes ? Clock::now() + kLoadSlice : Clock::time_point::max();
  for (const auto& [place, sequence] : running_) {
    while (!is_loaded(*sequence) && Clock::now() < deadline) {
      if (!cache_.load_next(sequence->blocks, sequence->tokens)) {
        requeue(*sequence);
        return false;
      }
      if (is_loaded(*sequence)) advance(*sequence, sequence->blocks.position);
    }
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
std::vector<Sequence*> Scheduler::order_runnable() {
  std::vector<Sequence*> order;
  for (const auto& [place, sequence] : running_) {
    if (is_runnable(*sequence)) order.push_back(sequence.get());
  }
  shortest_first_ = !shortest_first_;
  std::ranges::sort(order, {}, [&](const Sequence* sequence) {
    // Prompts of about the same length keep their order.
    const int size = shortest_first_ ? std::bit_width(static_cast<unsigned>(sequence->uncomputed())) / 2 : 0;
    return std::tuple(!sequence->is_decoding(), sequence->priority, size, sequence->id);
  });
  return order;
}

// False if it had started already.
bool Scheduler::start(Sequence& sequence) {
  if (sequence.started) return false;
  sequence.started = true;
  sequence.cached_tokens = sequence.blocks.position;
  if (cache_.prefix_caching()) queried_tokens_ += sequence.prompt_length;
  hit_tokens_ += sequence.cached_tokens;
  return true;
}

}  // namespace sluice::engine
