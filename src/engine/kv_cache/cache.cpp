#include "engine/kv_cache/cache.h"

#include <stdexcept>
#include <utility>

#include "engine/kv_transfer/layout_id.h"

namespace sluice::engine {
namespace {

// After this many loads have failed, a sequence computes its prefix.
constexpr int kMaxFailedLoads = 3;

TokenSpan block_tokens(TokenSpan tokens, size_t index) {
  const TokenSpan rest = tokens.subspan(index * kBlockTokens);
  return rest.first(std::min<size_t>(rest.size(), kBlockTokens));
}

// The node with the latest snapshot among `parent` and its partial children that are prefixes of `wanted`.
Node* deepest_snapshot(Node& parent, TokenSpan wanted) {
  for (size_t length = std::min<size_t>(wanted.size(), kBlockTokens - 1); length > 0; --length) {
    if (Node* node = parent.child(wanted.first(length))) return node;
  }
  return parent.snapshot.empty() ? nullptr : &parent;
}

// The range of the block table that is allocated on admission: the whole prompt, or one sliding window.
std::pair<int, int> initial_blocks(const KvCacheSpec& spec, int group, int position, int length) {
  const int first = spec.first_block(group, position);
  return {first, std::min(blocks_for(length), first + spec.window_blocks(group, length))};
}

std::span<Node* const> whole_blocks(const Match& match) {
  return std::span(match.blocks).first(std::min<size_t>(match.blocks.size(), match.position / kBlockTokens));
}

// The cached blocks and state that a sequence starts from.
std::vector<BlockRef> sources_of(const Match& match) {
  std::vector<BlockRef> sources;
  const auto add = [&](const std::vector<BlockRef>& more) {
    sources.insert(sources.end(), more.begin(), more.end());
  };
  for (const Node* node : whole_blocks(match)) add(node->blocks);
  if (match.source != nullptr && match.position % kBlockTokens != 0) add(match.source->blocks);
  if (match.source != nullptr) add(match.source->snapshot);
  return sources;
}

}  // namespace

Cache::Cache(ModelRunner& runner, bool prefix_caching, const CacheStorage& storage,
             std::shared_ptr<CacheObserver> observer)
    : runner_(runner),
      spec_(runner.cache_layout(), runner.limits().max_context),
      prefix_caching_(prefix_caching && (spec_.groups() > 0 || spec_.has_state())),
      pools_(spec_, runner),
      trie_(spec_, pools_) {
  trie_.observe(std::move(observer), extend(Digest{}, std::string_view()));
  if (!prefix_caching_ || storage.connector == nullptr) return;
  const LayoutId layout = measure_layout_id(runner, spec_, pools_, storage.fingerprint);
  transfer_ = std::make_unique<KvTransfer>(*storage.connector, layout, spec_, pools_, runner, *storage.jobs);
}

Match Cache::match(const CacheRequest& request) const {
  const TokenSpan reusable = request.tokens.first(request.reusable);
  Match match{.root = extend(Digest{}, request.salt)};
  Node* const root = trie_.find_root(match.root);
  if (root == nullptr) return match;
  Node* node = root;
  while (node->end + kBlockTokens <= std::ssize(reusable)) {
    Node* next = node->child(block_tokens(reusable, match.blocks.size()));
    if (next == nullptr) break;
    match.blocks.push_back(node = next);
  }
  const TokenSpan tail = block_tokens(reusable, match.blocks.size());
  Node* nearest = node->nearest_child(tail);
  match.shared = node->end + (nearest == nullptr ? 0 : common_length(nearest->tokens, tail));
  if (match.shared < request.min_reused) return {.root = match.root};

  if (!spec_.needs_snapshots()) {
    match.position = match.shared;
    if (match.shared > node->end) match.source = nearest;
    return match;
  }
  for (; node != nullptr && match.source == nullptr; node = node->parent) {
    match.source = deepest_snapshot(*node, block_tokens(reusable, node->end / kBlockTokens));
  }
  if (match.source != nullptr) match.position = match.source->end;
  return match;
}

bool Cache::match_stored(const CacheRequest& request, Lookup& lookup, Match& match) {
  if (!transfer_ || match.position == request.reusable || lookup.failed_loads >= kMaxFailedLoads) return true;
  if (!lookup.search) {
    std::vector<Digest> path = keys_of(match.blocks);
    path.insert(path.begin(), match.root);
    lookup.search = transfer_->search(std::move(path), request.tokens.first(request.reusable), match.position,
                                      request.connector);
  }
  if (lookup.is_pending()) return false;
  if (lookup.search->position > match.position) {
    match.position = lookup.search->position;
    match.source = nullptr;
    match.stored = lookup.search;
  }
  return true;
}

bool Cache::has_room(const CacheRequest& request, const Match& match, int running,
                     std::span<const SequenceBlocks* const> leaving) const {
  const auto length = static_cast<int>(request.tokens.size());
  std::vector<int> needed(spec_.pools());
  for (int group = 0; group < spec_.groups(); ++group) {
    const auto [first, last] = initial_blocks(spec_, group, match.position, length);
    // A sliding window grows by a chunk while the prompt is computed. A lone sequence takes what there is.
    const int chunk = std::min(blocks_for(length) - last, blocks_for(runner_.limits().max_batch_tokens));
    needed[group] = last - first + (running > 0 ? running + chunk : 0);
  }
  needed[spec_.state_pool()] = spec_.has_state() ? 1 : 0;

  std::map<std::pair<int, int>, int> released;
  for (const SequenceBlocks* blocks : leaving) {
    for (const BlockRef& ref : held_by(*blocks))
      needed[ref.pool] -= ++released[{ref.pool, ref.id}] == pools_[ref].uses ? 1 : 0;
  }
  for (const BlockRef& ref : sources_of(match)) {
    const auto found = released.find({ref.pool, ref.id});
    if (pools_[ref].uses == (found == released.end() ? 0 : found->second)) ++needed[ref.pool];
    if (!must_copy(ref, match.position)) --needed[ref.pool];
  }
  return pools_.has_room(std::move(needed));
}

SequenceBlocks Cache::open(const CacheRequest& request, const Match& match) {
  SequenceBlocks blocks{.position = match.position,
                        .load = {.connector = request.connector},
                        .is_cacheable = prefix_caching_ && request.is_cacheable,
                        .turn = ++last_turn_};
  const std::span whole = whole_blocks(match);
  blocks.path.push_back(&trie_.root(match.root));
  blocks.path.insert(blocks.path.end(), whole.begin(), whole.end());
  trie_.pin(*blocks.path.back());
  for (const Node* node : whole) trie_.report(BlockEvent::kReused, *node);
  plan_snapshots(blocks, request, match);
  take_over(blocks, request.tokens, match.source);
  fill(blocks, sources_of(match), static_cast<int>(request.tokens.size()));
  if (match.stored) {
    for (Record record : match.stored->records) {
      if (spec_.is_full_attention(record.ref.pool) && record.ref.index < std::ssize(whole)) continue;
      record.ref.id = slot(blocks, record.ref);
      blocks.load.unread.push_back(record);
    }
  }
  if (blocks.is_loaded()) commit(blocks, request.tokens, blocks.position);
  return blocks;
}

bool Cache::load(SequenceBlocks& blocks, TokenSpan tokens, Lookup& lookup) {
  if (blocks.is_loaded()) return true;
  if (!transfer_->advance(blocks.load)) {
    ++lookup.failed_loads;
    return false;
  }
  if (blocks.is_loaded()) commit(blocks, tokens, blocks.position);
  return true;
}

// Recurrent state exists only at the end of a chunk.
int Cache::chunk_rows(const SequenceBlocks& blocks, int rows) const {
  if (!spec_.has_state() || blocks.snapshot_points.empty()) return rows;
  return std::min(rows, blocks.snapshot_points.begin()->first - blocks.position);
}

int Cache::grow(SequenceBlocks& blocks, int rows) {
  for (int index = blocks.position / kBlockTokens; index < blocks_for(blocks.position + rows); ++index) {
    const auto is_short = [&](const std::vector<int>& table) { return std::ssize(table) <= index; };
    if (std::ranges::none_of(blocks.tables, is_short)) continue;
    std::vector<int> needed(spec_.pools());
    std::ranges::transform(blocks.tables, needed.begin(), is_short);
    if (!pools_.has_room(needed)) return index * kBlockTokens - blocks.position;
    for (int group = 0; group < spec_.groups(); ++group) {
      if (needed[group] > 0) blocks.tables[group].push_back(allocate(group).value());
    }
  }
  return rows;
}

StepSequence Cache::step_sequence(const SequenceBlocks& blocks, int first_row, int rows) const {
  StepSequence sequence{first_row, rows, blocks.position, blocks.tables};
  for (int group = 0; group < spec_.groups(); ++group) {
    for (BlockId& block : sequence.block_tables[group]) {
      if (block != kNoId) block = pools_.address(group, block);
    }
  }
  if (spec_.has_state()) sequence.state_slot = pools_.address(spec_.state_pool(), blocks.state);
  return sequence;
}

void Cache::commit(SequenceBlocks& blocks, TokenSpan tokens, int position) {
  blocks.position = position;
  if (!blocks.is_cacheable) return;
  for (auto index = static_cast<int>(blocks.path.size()) - 1; index < position / kBlockTokens; ++index) {
    Node& parent = *blocks.path.back();
    Node* node = parent.child(block_tokens(tokens, index));
    if (node == nullptr) {
      node = &trie_.insert(parent, block_tokens(tokens, index),
                           with_ids(blocks, spec_.full_attention_refs(index)));
      if (transfer_) transfer_->save_blocks(*node, blocks.load.connector);
    }
    // Where another sequence computed the same block first, this one's copy is freed.
    for (const BlockRef& ref : node->blocks) {
      pools_.use(ref.pool, ref.id);
      pools_.unuse(ref.pool, std::exchange(slot(blocks, ref), ref.id));
    }
    trie_.pin(*node);
    trie_.unpin(parent);
    blocks.path.push_back(node);
  }
  std::map<int, SnapshotUse>& points = blocks.snapshot_points;
  for (; !points.empty() && points.begin()->first <= position; points.erase(points.begin()))
    cache_prefix_at(blocks, tokens, points.begin()->first, points.begin()->second);
}

void Cache::slide(SequenceBlocks& blocks) {
  for (int group = 0; group < spec_.groups(); ++group) {
    std::vector<int>& table = blocks.tables[group];
    for (int index = spec_.first_block(group, blocks.position) - 1; index >= 0 && table[index] != kNoId;
         --index) {
      pools_.unuse(group, std::exchange(table[index], kNoId));
    }
  }
}

bool Cache::save_state(SequenceBlocks& blocks) {
  if (!spec_.has_state()) return true;
  blocks.saved_state = allocate(spec_.state_pool()).value_or(kNoId);
  if (blocks.saved_state != kNoId) copy(spec_.state_pool(), blocks.state, blocks.saved_state);
  return blocks.saved_state != kNoId;
}

void Cache::end_saved_state(SequenceBlocks& blocks, bool restore) {
  if (blocks.saved_state == kNoId) return;
  if (restore) std::swap(blocks.state, blocks.saved_state);
  pools_.unuse(spec_.state_pool(), std::exchange(blocks.saved_state, kNoId));
}

void Cache::close(SequenceBlocks& blocks, TokenSpan tokens, bool cache_prefix) {
  end_saved_state(blocks, true);
  trie_.renew(blocks.turn);
  if (cache_prefix && blocks.is_loaded()) {
    cache_prefix_at(blocks, tokens, blocks.position, SnapshotUse::kNextTurn, true);
    // From the end, so that the start of the prefix is the last to leave the store.
    for (auto node = blocks.path.rbegin(); transfer_ && node != blocks.path.rend(); ++node)
      transfer_->save_blocks(**node, blocks.load.connector);
  }
  for (const BlockRef& ref : held_by(blocks)) pools_.unuse(ref.pool, ref.id);
  trie_.unpin(*blocks.path.back());
  blocks = {};
}

void Cache::reset(bool stored_too) {
  trie_.clear();
  if (transfer_ && stored_too) transfer_->clear();
}

void Cache::discard_all() {
  pools_.discard_all();
  if (transfer_) transfer_->cancel_writes();
  trie_.discard_all();
}

std::optional<int> Cache::allocate(int pool) {
  std::vector<int> needed(spec_.pools());
  needed[pool] = 1;
  if (!pools_.has_room(std::move(needed))) return std::nullopt;
  while (!pools_.has_free(pool)) {
    if (!trie_.evict(pool)) throw std::logic_error("the KV cache has idle blocks that it cannot evict");
  }
  return pools_.take(pool);
}

void Cache::copy(int pool, int from, int to) {
  copy_block(runner_, pool, pools_.address(pool, from), pools_.address(pool, to));
}

int& Cache::slot(SequenceBlocks& blocks, const BlockRef& ref) const {
  return ref.pool == spec_.state_pool() ? blocks.state : blocks.tables[ref.pool][ref.index];
}

std::vector<BlockRef> Cache::with_ids(SequenceBlocks& blocks, std::vector<BlockRef> refs) const {
  for (BlockRef& ref : refs) ref.id = slot(blocks, ref);
  return refs;
}

// Copy-on-write: a block or state that the sequence will write to cannot be shared.
bool Cache::must_copy(const BlockRef& ref, int position) const {
  return ref.pool == spec_.state_pool() || ref.index == position / kBlockTokens;
}

std::vector<BlockRef> Cache::held_by(const SequenceBlocks& blocks) const {
  std::vector<BlockRef> refs;
  for (int group = 0; group < spec_.groups(); ++group) {
    for (int index = 0; index < std::ssize(blocks.tables[group]); ++index) {
      if (const int id = blocks.tables[group][index]; id != kNoId) refs.push_back({group, index, id});
    }
  }
  for (const int id : {blocks.state, blocks.saved_state}) {
    if (id != kNoId) refs.push_back({spec_.state_pool(), 0, id});
  }
  return refs;
}

// Fills a new sequence's tables with the cached blocks, copies of those it will write to, and new blocks.
void Cache::fill(SequenceBlocks& blocks, const std::vector<BlockRef>& sources, int length) {
  // Before anything is allocated, which may evict the nodes that they came from.
  for (const BlockRef& ref : sources) pools_.use(ref.pool, ref.id);
  for (int group = 0; group < spec_.groups(); ++group) {
    blocks.tables.emplace_back(initial_blocks(spec_, group, blocks.position, length).second, kNoId);
  }
  for (const BlockRef& ref : sources) {
    if (!must_copy(ref, blocks.position)) slot(blocks, ref) = ref.id;
  }
  for (int group = 0; group < spec_.groups(); ++group) {
    for (int& id : std::span(blocks.tables[group]).subspan(spec_.first_block(group, blocks.position))) {
      if (id == kNoId) id = allocate(group).value();
    }
  }
  if (spec_.has_state()) blocks.state = allocate(spec_.state_pool()).value();
  for (const BlockRef& ref : sources) {
    if (!must_copy(ref, blocks.position)) continue;
    copy(ref.pool, ref.id, slot(blocks, ref));
    pools_.unuse(ref.pool, ref.id);
  }
}

}  // namespace sluice::engine
