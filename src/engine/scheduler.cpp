#include "engine/scheduler.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <tuple>

namespace sluice::engine {
namespace {

// A checkpoint can cost a copy of the state and a step of its own, so it must save this many tokens.
constexpr int kMinCheckpointGain = 16;
// Waiting for another sequence costs a step too.
constexpr int kMinFollowingGain = 32;
// Prefill advances by this much however slow the step.
constexpr int kMinPrefillRows = 4;
constexpr int kMaxBurstPrompt = 1024;
// Logits are large: this bounds the memory that prompt_logprobs touches.
constexpr int kMaxScoredRows = 64;
constexpr std::chrono::milliseconds kLoadSlice{50};

bool is_loaded(const Sequence& sequence) { return sequence.lease.unloaded.empty(); }
bool is_runnable(const Sequence& sequence) { return !sequence.paused && is_loaded(sequence); }

// Whether a prefill is cut by time. Short prompts that came in one burst with all the streams are not: small
// chunks would delay the whole burst, most of all where they leave each expert one token.
bool must_spare(std::span<Sequence* const> streams, const Sequence& sequence) {
  if (streams.empty() || sequence.is_streaming()) return false;
  const int size = sequence.length() - (sequence.started ? sequence.cached_tokens : sequence.lease.position);
  return size > kMaxBurstPrompt || !std::ranges::all_of(streams, [&](const Sequence* stream) {
           return stream->arrived_with(sequence);
         });
}

}  // namespace

Scheduler::Scheduler(Cache& cache, const Pacer& pacer, const Limits& limits)
    : cache_(cache), pacer_(pacer), limits_(limits) {}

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

std::unique_ptr<Sequence> Scheduler::remove(Sequence& sequence, bool remember) {
  by_id_.erase(sequence.id);
  if (auto entry = waiting_.extract(rank(sequence))) return std::move(entry.mapped());
  cache_.close(sequence.lease, sequence.tokens, remember);
  return std::move(running_.extract(rank(sequence)).mapped());
}

std::vector<Run> Scheduler::plan(bool admit_new) {
  do {
    admit_waiting(admit_new);
  } while (!load_from_disk());
  secure_next_rows();

  return share_step(order_runnable());
}

std::vector<Run> Scheduler::share_step(const std::vector<Sequence*>& order) {
  const std::span streams(order.begin(), std::ranges::find_if_not(order, &Sequence::is_streaming));
  std::vector<Run> runs;
  int rows_left = limits_.max_batch_tokens - static_cast<int>(streams.size());
  int logits_left = limits_.max_logit_rows;
  double seconds_left = pacer_.needs_decode_alone() ? 0 : pacer_.allowance();
  int least_rows = pacer_.needs_decode_alone() ? 0 : kMinPrefillRows;
  for (Sequence* sequence : order) {
    const int position = sequence->lease.position;
    const double row_seconds = sequence->is_streaming() ? 0 : pacer_.row_seconds(position);
    if (sequence->is_streaming()) ++rows_left;  // the one that was set aside for it
    const int without_logits = std::max(0, sequence->first_logit_position() - position);
    const int with_logits = sequence->outputs.count > 0
                                ? logits_left
                                : std::min(logits_left, std::max(kMaxScoredRows, sequence->least_rows()));
    int rows = std::min({sequence->uncomputed(), rows_left, without_logits + with_logits});
    // Recurrent state can be had only where a run ends.
    if (cache_.geometry().has_state() && !sequence->marks.empty())
      rows = std::min(rows, std::max(*sequence->marks.begin() - position, sequence->least_rows()));
    if (must_spare(streams, *sequence)) {
      const auto affordable = static_cast<int>(std::clamp<double>(seconds_left / row_seconds, 0, rows));
      const int share = std::max(least_rows, affordable);
      rows = std::min(rows, share > 0 ? std::max(share, sequence->least_rows()) : 0);
    }
    if (rows < sequence->least_rows()) continue;
    rows = sequence->whole_rows(cache_.grow(sequence->lease, sequence->whole_rows(rows)));
    rows_left -= rows;
    logits_left -= std::max(0, rows - without_logits);
    seconds_left -= rows * row_seconds;
    if (!sequence->is_streaming()) least_rows -= rows;
    start(*sequence);
    runs.push_back({sequence, rows});
  }
  return runs;
}

void Scheduler::advance(Sequence& sequence, int position) {
  cache_.commit(sequence.lease, sequence.tokens, position);
  for (auto mark = sequence.marks.begin(); mark != sequence.marks.end() && *mark <= position;) {
    cache_.checkpoint(sequence.lease, sequence.tokens, *mark);
    mark = sequence.marks.erase(mark);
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
  std::vector<const Lease*> leases;
  leases.reserve(running_.size());
  for (const auto& [place, sequence] : running_) leases.push_back(&sequence->lease);
  cache_.audit(leases);
}

void Scheduler::admit_waiting(bool admit_new) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    Sequence& sequence = *next->second;
    if (sequence.paused || (!admit_new && !sequence.started) || is_following(sequence)) {
      ++next;
      continue;
    }
    const Admission admission = admit(sequence);
    if (admission == Admission::kNoRoom) {
      Sequence* victim = weakest();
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
  // A page to spare for each running sequence, or the next step might undo this.
  std::optional<Lease> lease = cache_.open(match, reusable, sequence.length(), running);
  if (!lease) return Admission::kNoRoom;
  sequence.lease = std::move(*lease);
  place_marks(sequence, match.shared);
  if (is_loaded(sequence)) advance(sequence, sequence.lease.position);
  return Admission::kAdmitted;
}

bool Scheduler::is_following(const Sequence& sequence) const {
  const Sequence* leader = find(sequence.leader);
  return leader != nullptr && running_.contains(rank(*leader)) && !leader->paused &&
         (leader->lease.position < sequence.leader_length || !is_loaded(*leader));
}

// Finds the running sequence that shares the most with this one, and has it leave a checkpoint where they
// part. Returns whether that is still to come.
bool Scheduler::follow_leader(Sequence& sequence, TokenSpan reusable, int cached) {
  if (!cache_.prefix_caching()) return false;
  Sequence* leader = nullptr;
  int longest = cached + kMinFollowingGain - 1;
  for (const auto& [place, other] : running_) {
    if (other->cache_salt != sequence.cache_salt) continue;
    const int shared = common_length(reusable, other->tokens);
    if (shared <= longest) continue;
    if (is_loaded(*other) && shared <= other->lease.position) {
      cache_.checkpoint(other->lease, other->tokens, shared);
    } else if (!other->paused && other->priority <= sequence.priority) {
      leader = other.get();
      longest = shared;
    }
  }
  if (leader == nullptr) return false;
  leader->marks.insert(longest);
  sequence.leader = leader->id;
  sequence.leader_length = longest;
  return true;
}

void Scheduler::place_marks(Sequence& sequence, int divergence) {
  sequence.marks.clear();
  if (!cache_.prefix_caching() || !cache_.geometry().needs_checkpoints()) return;
  // The same prompt again can skip all but its last token.
  std::set<int> wanted{divergence, sequence.prompt_length - 1};
  wanted.insert(sequence.checkpoint_hints.begin(), sequence.checkpoint_hints.end());
  int previous = sequence.lease.position;
  for (const int position : wanted) {
    if (position <= 0 || position >= sequence.length()) continue;
    // A mark that is behind the sequence renews the checkpoint there, which the next turn may need.
    if (position > sequence.lease.position && position < previous + kMinCheckpointGain) continue;
    sequence.marks.insert(position);
    previous = std::max(previous, position);
  }
}

void Scheduler::requeue(Sequence& sequence) {
  cache_.close(sequence.lease, sequence.tokens, true);
  waiting_.insert(running_.extract(rank(sequence)));
}

// The first to lose its place: one whose client is not reading, or else the last in rank.
Sequence* Scheduler::weakest() const {
  if (running_.empty()) return nullptr;
  const auto paused = std::find_if(running_.rbegin(), running_.rend(),
                                   [](const auto& entry) { return entry.second->paused; });
  return (paused == running_.rend() ? running_.rbegin() : paused)->second.get();
}

void Scheduler::preempt(Sequence& sequence) {
  if (sequence.started) ++preemptions_;
  requeue(sequence);
}

// False if a record was damaged. It is then gone, and its sequence waits to settle for a shorter prefix.
bool Scheduler::load_from_disk() {
  using Clock = std::chrono::steady_clock;
  const bool has_streams = std::ranges::any_of(
      running_, [](const auto& entry) { return is_runnable(*entry.second) && entry.second->is_streaming(); });
  const Clock::time_point deadline = has_streams ? Clock::now() + kLoadSlice : Clock::time_point::max();
  for (const auto& [place, sequence] : running_) {
    while (!is_loaded(*sequence) && Clock::now() < deadline) {
      if (!cache_.load_next(sequence->lease, sequence->tokens)) {
        requeue(*sequence);
        return false;
      }
      if (is_loaded(*sequence)) advance(*sequence, sequence->lease.position);
    }
  }
  return true;
}

// Afterwards every runnable sequence has room for its next run. The first in rank always gets it.
void Scheduler::secure_next_rows() {
  for (const auto& [place, sequence] : running_) cache_.slide(sequence->lease);
  const auto is_stuck = [&](const auto& entry) {
    const int rows = entry.second->least_rows();
    return is_runnable(*entry.second) && cache_.grow(entry.second->lease, rows) < rows;
  };
  while (std::ranges::any_of(running_, is_stuck)) preempt(*weakest());
}

// Prompts take turns by arrival and by length, so that a short one does not wait minutes behind a long one,
// and a long one is never starved.
std::vector<Sequence*> Scheduler::order_runnable() {
  std::vector<Sequence*> order;
  for (const auto& [place, sequence] : running_) {
    if (is_runnable(*sequence)) order.push_back(sequence.get());
  }
  shortest_first_ = !shortest_first_;
  std::ranges::sort(order, {}, [&](const Sequence* sequence) {
    // Prompts of about the same length keep their order.
    const int size = shortest_first_ ? std::bit_width(static_cast<unsigned>(sequence->uncomputed())) / 2 : 0;
    return std::tuple(!sequence->is_streaming(), sequence->priority, size, sequence->id);
  });
  return order;
}

void Scheduler::start(Sequence& sequence) {
  if (sequence.started) return;
  sequence.started = true;
  sequence.cached_tokens = sequence.lease.position;
  if (cache_.prefix_caching()) queried_tokens_ += sequence.prompt_length;
  hit_tokens_ += sequence.cached_tokens;
  sequence.listener->on_start();
}

}  // namespace sluice::engine
