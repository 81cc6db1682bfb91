// Which waiting sequences the scheduler admits.
#include <algorithm>
#include <climits>

#include "engine/scheduler.h"

namespace sluice::engine {
namespace {

// Waiting for another sequence to compute a shared prefix costs a step, so it must save this many tokens.
constexpr int kMinSharedPrefixGain = 32;
// Each costs a walk of the trie. The rest of a long queue is tried in the next steps.
constexpr int kMaxRefusalsPerStep = 32;

}  // namespace

// A sequence that does not fit is passed over. Once only those that are behind it in the queue keep it out,
// no more are admitted, so it cannot starve.
void Scheduler::admit_waiting(bool admit_new) {
  int refusals = 0;
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    Sequence& sequence = *next->second;
    const bool was_refused = refusals > 0 && sequence.refused_at == releases_;
    const bool is_candidate = (admit_new || sequence.started) && !was_refused && is_ready(sequence);
    const Admission admission = is_candidate ? admit(sequence) : Admission::kNotReady;
    if (admission == Admission::kAdmitted) {
      running_.insert(waiting_.extract(next++));
    } else if (admission == Admission::kNotReady) {
      ++next;
    } else if (Sequence* victim = victim_for(sequence)) {
      preempt(*victim);
    } else {
      if (std::ssize(running_) >= limits_.max_sequences) return;
      if (refusals == 0 && fits_without(sequence, running_.upper_bound(rank(sequence)))) return;
      sequence.refused_at = releases_;
      if (++refusals == kMaxRefusalsPerStep) return;
      ++next;
    }
  }
}

bool Scheduler::is_ready(const Sequence& sequence) const {
  if (sequence.outcome || sequence.is_blocked() || sequence.lookup.is_pending()) return false;
  return (!sequence.encoding || sequence.encoding->is_done) && !is_following(sequence);
}

Scheduler::Admission Scheduler::admit(Sequence& sequence) {
  const auto running = static_cast<int>(running_.size());
  if (running >= limits_.max_sequences) return Admission::kNoRoom;
  const CacheRequest request = sequence.cache_request();
  if (follow_leader(sequence, cache_.match(request).position)) return Admission::kNotReady;
  Match match = cache_.match(request);
  const int in_memory = match.position;
  if (!cache_.match_stored(request, sequence.lookup, match) || !has_media(sequence, match.position))
    return Admission::kNotReady;
  // Keep a free block for each running sequence, or the next step might have to preempt this one.
  if (!cache_.has_room(request, match, running)) return Admission::kNoRoom;
  sequence.blocks = cache_.open(request, match);
  sequence.stored_tokens = match.position - in_memory;
  sequence.lookup.search.reset();
  return Admission::kAdmitted;
}

// Whether the input embeddings from `position` on have their values. If not, they are now being encoded.
bool Scheduler::has_media(Sequence& sequence, int position) {
  if (const std::shared_ptr<const Encoding> encoding = std::exchange(sequence.encoding, nullptr)) {
    if (encoding->error) {
      sequence.outcome = Outcome{Finish::kFailed, *encoding->error};
      failed_.push_back(&sequence);
      return false;
    }
    for (const auto& [index, values] : encoding->values) sequence.media.inputs_embeds[index].values = values;
  }
  sequence.encoding = encoder_.start(sequence.media, position);
  return !sequence.encoding;
}

// Whether a sequence that was refused would fit without the running ones from `first_leaving` on.
bool Scheduler::fits_without(Sequence& sequence, Queue::const_iterator first_leaving) {
  std::vector<const SequenceBlocks*> leaving;
  for (; first_leaving != running_.end(); ++first_leaving) leaving.push_back(&first_leaving->second->blocks);
  if (leaving.empty()) return false;
  const CacheRequest request = sequence.cache_request();
  Match match = cache_.match(request);
  cache_.match_stored(request, sequence.lookup, match);
  return cache_.has_room(request, match, static_cast<int>(running_.size() - leaving.size()), leaving);
}

// A sequence of lower priority gives way only if that can make enough room. May be null.
Sequence* Scheduler::victim_for(Sequence& sequence) {
  Sequence* victim = preemption_victim();
  if (victim == nullptr || victim->paused) return victim;
  return fits_without(sequence, running_.upper_bound({sequence.priority, INT64_MAX, 0})) ? victim : nullptr;
}

bool Scheduler::is_following(const Sequence& sequence) const {
  const Sequence* leader = find(sequence.leader);
  return leader != nullptr && running_.contains(rank(*leader)) && !leader->paused &&
         (leader->blocks.position < sequence.leader_length || !leader->blocks.is_loaded());
}

// Finds the running sequence with the longest common prefix (the leader), and has it take a snapshot at the
// end of that prefix. Returns true if this sequence should wait for the leader to get there.
bool Scheduler::follow_leader(Sequence& sequence, int cached) {
  if (!cache_.prefix_caching() || !sequence.is_cacheable()) return false;
  const TokenSpan reusable = TokenSpan(sequence.tokens).first(sequence.first_logit_position());
  Sequence* leader = nullptr;
  int longest = cached + kMinSharedPrefixGain - 1;
  for (const auto& [place, other] : running_) {
    if (other->cache_salt != sequence.cache_salt || !other->is_cacheable()) continue;
    const int shared = common_length(reusable, other->tokens);
    if (shared <= longest) continue;
    if (other->blocks.is_loaded() && shared <= other->blocks.position) {
      cache_.share_prefix(other->blocks, other->tokens, shared);
    } else if (!other->paused && other->priority <= sequence.priority) {
      leader = other.get();
      longest = shared;
    }
  }
  if (leader == nullptr) return false;
  cache_.share_prefix(leader->blocks, leader->tokens, longest);
  sequence.leader = leader->id;
  sequence.leader_length = longest;
  return true;
}

}  // namespace sluice::engine
