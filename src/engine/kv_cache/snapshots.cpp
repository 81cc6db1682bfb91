// Where the cache takes snapshots, and what each is worth.
#include <algorithm>

#include "engine/kv_cache/cache.h"

namespace sluice::engine {
namespace {

// A snapshot can cost a copy of the state and a step of its own, so it must save this many tokens.
constexpr int kMinSnapshotGain = 16;
// Most turns are never retried or forked.
constexpr double kRetryChance = 0.1;
// Many conversations, such as a request for a title, have no second turn.
constexpr double kSecondTurnChance = 0.5;
// With this many turns resumed at one place, it is a prefix that conversations share.
constexpr int kResumesOfSharedPrefix = 3;
// In a model with no full attention, a snapshot that saves this many tokens is half as good as any can be.
constexpr int kTypicalGain = 4096;

// Tokens saved for each byte held, where a full-attention block has 1. The tokens are those since `previous`,
// an earlier snapshot, and the bytes are their full-attention blocks and all that the two do not share.
double worth(const KvCacheSpec& spec, int previous, int position) {
  double own_bytes = 0;
  for (const BlockRef& ref : spec.snapshot_refs(position)) {
    if (ref.pool == spec.state_pool() || ref.index >= previous / kBlockTokens)
      own_bytes += static_cast<double>(spec.block_bytes(ref.pool));
  }
  double token_bytes = 0;
  for (const BlockRef& ref : spec.full_attention_refs(0))
    token_bytes += static_cast<double>(spec.block_bytes(ref.pool)) / kBlockTokens;
  const double gain = position - previous;
  return token_bytes > 0 ? gain / (gain + own_bytes / token_bytes) : gain / (gain + kTypicalGain);
}

// The node that ends at `position` on the sequence's path, or just off it. May be null.
Node* node_at(const SequenceBlocks& blocks, TokenSpan tokens, int position) {
  if (position / kBlockTokens >= std::ssize(blocks.path)) return nullptr;
  Node& parent = *blocks.path[position / kBlockTokens];
  return position == parent.end ? &parent : parent.child(tokens.subspan(parent.end, position - parent.end));
}

bool has_snapshot(const Node* node) { return node != nullptr && !node->snapshot.empty(); }

void want(std::map<int, SnapshotUse>& points, int position, SnapshotUse use) {
  SnapshotUse& wanted = points.try_emplace(position, use).first->second;
  wanted = std::max(wanted, use);
}

}  // namespace

void Cache::share_prefix(SequenceBlocks& blocks, TokenSpan tokens, int position) {
  if (blocks.is_loaded() && position <= blocks.position) {
    cache_prefix_at(blocks, tokens, position, SnapshotUse::kShared);
  } else {
    want(blocks.snapshot_points, position, SnapshotUse::kShared);
  }
}

// A point that is already computed renews the snapshot there, which the next turn may need.
void Cache::plan_snapshots(SequenceBlocks& blocks, const CacheRequest& request, const Match& match) {
  if (!blocks.is_cacheable) return;
  std::map<int, SnapshotUse>& points = blocks.snapshot_points;
  if (blocks.position > 0 && (match.stored || spec_.needs_snapshots()))
    want(points, blocks.position, SnapshotUse::kRetry);
  if (!spec_.needs_snapshots()) return;

  // The same prompt again can skip all but its last token.
  std::map<int, SnapshotUse> wanted{{request.prompt_length - 1, SnapshotUse::kNextTurn}};
  // The first of several hints is the end of the system prompt.
  for (const int hint : request.snapshot_hints) {
    const bool is_system = request.snapshot_hints.size() > 1 && hint == request.snapshot_hints.front();
    want(wanted, hint, is_system ? SnapshotUse::kShared : SnapshotUse::kNextTurn);
  }
  if (match.shared >= blocks.position + kMinSnapshotGain) want(wanted, match.shared, SnapshotUse::kShared);

  // A snapshot shortly before a point stands in for it.
  int previous = blocks.position;
  for (const auto& [position, use] : wanted) {
    if (position <= 0 || position >= std::ssize(request.tokens)) continue;
    int chosen = position;
    if (position > blocks.position) {
      chosen = previous = position < previous + kMinSnapshotGain ? previous : position;
    } else {
      for (int near = position; near > std::max(0, position - kMinSnapshotGain); --near) {
        if (!has_snapshot(node_at(blocks, request.tokens, near))) continue;
        chosen = near;
        break;
      }
    }
    if (chosen > 0) want(points, chosen, use);
  }
}

// A sequence that resumes where an earlier turn left off continues that conversation. It renews the snapshots
// that it still has a use for, and supersedes the turn's others.
void Cache::take_over(SequenceBlocks& blocks, TokenSpan tokens, Node* source) {
  if (source != nullptr) trie_.touch(*source);
  if (!spec_.needs_snapshots()) return;
  blocks.is_first_turn = source != nullptr ? source->is_shared : blocks.position == 0;
  uint64_t earlier_turn = 0;
  if (source != nullptr) {
    // A second sequence to resume there is a fork, whose sibling lives on, unless the first expected it.
    SnapshotUse& use = blocks.snapshot_points.at(source->end);
    if (++source->resumes == 1) earlier_turn = source->turn;
    if (use == SnapshotUse::kNextTurn) source->resumes = 0;
    if (source->resumes > 1) use = std::max(use, SnapshotUse::kNextTurn);
    if (source->resumes >= kResumesOfSharedPrefix) use = SnapshotUse::kShared;
  }
  for (const auto& [position, use] : blocks.snapshot_points) {
    if (position > blocks.position) break;
    if (Node* node = node_at(blocks, tokens, position); has_snapshot(node)) rate(blocks, *node, use);
  }
  trie_.supersede(earlier_turn);
}

void Cache::rate(SequenceBlocks& blocks, Node& node, SnapshotUse use) {
  if (node.snapshot.empty()) return trie_.touch(node);
  const bool is_shared = use == SnapshotUse::kShared || node.is_shared;
  const auto after = blocks.snapshots.lower_bound(node.end);
  double value = worth(spec_, after == blocks.snapshots.begin() ? 0 : *std::prev(after), node.end);
  if (use == SnapshotUse::kRetry && !is_shared) {
    value *= kRetryChance;
  } else {
    blocks.snapshots.insert(node.end);
  }
  if (blocks.is_first_turn && !is_shared) value *= kSecondTurnChance;
  node.is_shared = is_shared;
  trie_.rate(node, value, is_shared ? 0 : blocks.turn);
}

// Null if the sequence no longer has the state or window blocks of that position. A closing sequence hands
// over its state slot, which saves a copy.
Node* Cache::add_snapshot(SequenceBlocks& blocks, TokenSpan tail, int position, bool closing) {
  std::vector<BlockRef> refs = with_ids(blocks, spec_.snapshot_refs(position));
  if (std::ranges::count(refs, kNoId, &BlockRef::id) > 0) return nullptr;
  if (spec_.has_state() && position != blocks.position) return nullptr;
  std::optional<int> state;
  if (spec_.has_state() && !closing) {
    state = allocate(spec_.state_pool());
    if (!state) return nullptr;
    copy(spec_.state_pool(), blocks.state, *state);
    refs.front().id = *state;
  }
  const int index = position / kBlockTokens;
  Node* node = blocks.path[index];
  if (!tail.empty()) node = &trie_.insert(*node, tail, with_ids(blocks, spec_.full_attention_refs(index)));
  trie_.set_snapshot(*node, std::move(refs));
  if (state) pools_.unuse(spec_.state_pool(), *state);
  return node;
}

void Cache::cache_prefix_at(SequenceBlocks& blocks, TokenSpan tokens, int position, SnapshotUse use,
                            bool closing) {
  if (!blocks.is_cacheable || position == 0) return;
  const Node& parent = *blocks.path[position / kBlockTokens];
  const TokenSpan tail = tokens.subspan(parent.end, position - parent.end);
  Node* node = node_at(blocks, tokens, position);
  if (spec_.needs_snapshots()) {
    if (!has_snapshot(node)) node = nullptr;
  } else if (node == nullptr) {
    Node* longer = parent.nearest_child(tail);
    if (longer != nullptr && common_length(longer->tokens, tail) == std::ssize(tail)) node = longer;
  }
  if (node == nullptr) node = add_snapshot(blocks, tail, position, closing);
  if (node == nullptr) {
    if (transfer_) transfer_->renew_snapshot(keys_of(blocks.path), tokens.first(position));
    return;
  }
  rate(blocks, *node, use);
  if (!transfer_) return;
  transfer_->save_snapshot(*node, blocks.load.connector);
  transfer_->save_blocks(*node, blocks.load.connector);
}

}  // namespace sluice::engine
