#include "engine/kv_cache/cache.h"

#include <utility>

#include "engine/kv_transfer/record_file.h"

namespace sluice::engine {
namespace {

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

}  // namespace

StepSequence SequenceBlocks::step_sequence(int first_row, int rows) const {
  return {first_row, rows, position, tables, std::max(state, 0)};
}

Cache::Cache(ModelRunner& runner, bool prefix_caching, const DiskCacheOptions& disk,
             std::shared_ptr<CacheObserver> observer)
    : runner_(runner),
      spec_(runner.cache_layout(), runner.limits().max_context),
      prefix_caching_(prefix_caching && (spec_.groups() > 0 || spec_.has_state())),
      trie_(spec_, pools_) {
  for (const int count : runner.limits().blocks) pools_.emplace_back(count);
  pools_.emplace_back(spec_.has_state() ? runner.limits().state_slots : 0);

  std::vector<uint64_t> shape{kBlockTokens, runner.cache_layout().state_bytes};
  for (const CacheLayout::KvGroup& group : runner.cache_layout().groups) {
    shape.insert(shape.end(), {static_cast<uint64_t>(group.window), group.block_bytes});
  }
  model_key_ = extend(extend(extend(Digest{}, kRecordMagic), shape), disk.fingerprint);
  trie_.observe(std::move(observer), extend(model_key_, std::string_view()));
  if (prefix_caching_ && !disk.directory.empty()) {
    disk_ = std::make_unique<DiskCache>(disk, spec_, pools_, runner);
  }
}

double Cache::usage() const {
  double used = 0;
  double total = 0;
  for (int pool = 0; pool < spec_.pools(); ++pool) {
    const auto bytes = static_cast<double>(spec_.block_bytes(pool));
    used += bytes * pools_[pool].in_use();
    total += bytes * pools_[pool].size();
  }
  return total > 0 ? used / total : 0;
}

Match Cache::match(std::string_view salt, TokenSpan reusable) const {
  Match match{.root = extend(model_key_, salt)};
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

std::optional<SequenceBlocks> Cache::open(const Match& match, TokenSpan reusable, int length, int spare) {
  const auto matched_blocks = static_cast<int>(match.blocks.size());
  const int stored = disk_ ? disk_->find(match.root, reusable, matched_blocks, match.position) : 0;
  SequenceBlocks blocks{.position = std::max(stored, match.position)};
  const std::span whole =
      std::span(match.blocks).first(std::min(matched_blocks, blocks.position / kBlockTokens));

  std::vector<BlockRef> sources;
  const auto add = [&](const std::vector<BlockRef>& more) {
    sources.insert(sources.end(), more.begin(), more.end());
  };
  for (const Node* node : whole) add(node->blocks);
  Node* const source = stored > 0 ? nullptr : match.source;
  if (source != nullptr && blocks.position % kBlockTokens != 0) add(source->blocks);
  if (source != nullptr) add(source->snapshot);
  if (!has_room(sources, blocks.position, length, spare)) return std::nullopt;

  blocks.path.push_back(&trie_.root(match.root));
  blocks.path.insert(blocks.path.end(), whole.begin(), whole.end());
  trie_.pin(*blocks.path.back());
  if (source != nullptr) trie_.touch(*source);
  fill(blocks, sources, length);
  if (stored > 0) {
    blocks.unloaded = disk_->records(match.root, reusable.first(stored), static_cast<int>(whole.size()));
    for (Record& record : blocks.unloaded) record.ref.id = slot(blocks, record.ref);
  }
  return blocks;
}

bool Cache::load_next(SequenceBlocks& blocks, TokenSpan tokens) {
  if (!disk_->load(blocks.unloaded.back())) {
    // Corruption seldom stops at one file. The other blocks are about to be recomputed, and will be written
    // again.
    for (const Record& record : blocks.unloaded) disk_->discard(record);
    return false;
  }
  blocks.unloaded.pop_back();
  if (blocks.unloaded.empty()) {
    commit(blocks, tokens, blocks.position);
    snapshot(blocks, tokens, blocks.position);
  }
  return true;
}

int Cache::grow(SequenceBlocks& blocks, int rows) {
  int count = blocks_for(blocks.position + rows);
  for (int group = 0; group < spec_.groups(); ++group) {
    count = std::min(count, static_cast<int>(blocks.tables[group].size()) + pools_[group].available());
  }
  for (int group = 0; group < spec_.groups(); ++group) {
    while (std::ssize(blocks.tables[group]) < count) blocks.tables[group].push_back(allocate(group).value());
  }
  return std::min(rows, count * kBlockTokens - blocks.position);
}

void Cache::commit(SequenceBlocks& blocks, TokenSpan tokens, int position) {
  blocks.position = position;
  if (!prefix_caching_) return;
  for (auto index = static_cast<int>(blocks.path.size()) - 1; index < position / kBlockTokens; ++index) {
    Node& parent = *blocks.path.back();
    Node* node = parent.child(block_tokens(tokens, index));
    if (node == nullptr) {
      node = &trie_.insert(parent, block_tokens(tokens, index),
                           with_ids(blocks, spec_.full_attention_refs(index)));
      if (disk_) disk_->save_blocks(*node);
    }
    // Where another sequence computed the same block first, this one's copy is freed.
    for (const BlockRef& ref : node->blocks) {
      pools_[ref.pool].use(ref.id);
      pools_[ref.pool].unuse(std::exchange(slot(blocks, ref), ref.id));
    }
    trie_.pin(*node);
    trie_.unpin(parent);
    blocks.path.push_back(node);
  }
}

void Cache::snapshot(SequenceBlocks& blocks, TokenSpan tokens, int position) {
  cache_prefix_at(blocks, tokens, position, false);
}

void Cache::slide(SequenceBlocks& blocks) {
  for (int group = 0; group < spec_.groups(); ++group) {
    std::vector<BlockId>& table = blocks.tables[group];
    for (int index = spec_.first_block(group, blocks.position) - 1; index >= 0 && table[index] != kNoId;
         --index) {
      pools_[group].unuse(std::exchange(table[index], kNoId));
    }
  }
}

bool Cache::save_state(SequenceBlocks& blocks) {
  if (!spec_.has_state()) return true;
  blocks.saved_state = allocate(spec_.state_pool()).value_or(kNoId);
  if (blocks.saved_state != kNoId) runner_.copy_state(blocks.state, blocks.saved_state);
  return blocks.saved_state != kNoId;
}

void Cache::end_saved_state(SequenceBlocks& blocks, bool restore) {
  if (blocks.saved_state == kNoId) return;
  if (restore) std::swap(blocks.state, blocks.saved_state);
  pools_[spec_.state_pool()].unuse(std::exchange(blocks.saved_state, kNoId));
}

void Cache::close(SequenceBlocks& blocks, TokenSpan tokens, bool cache_prefix) {
  end_saved_state(blocks, true);
  if (cache_prefix && blocks.unloaded.empty()) {
    cache_prefix_at(blocks, tokens, blocks.position, true);
    // From the end, so that the start of the prefix is the last to leave the disk.
    for (auto node = blocks.path.rbegin(); disk_ && node != blocks.path.rend(); ++node)
      disk_->save_blocks(**node);
  }
  for (int group = 0; group < spec_.groups(); ++group) {
    for (const BlockId id : blocks.tables[group]) {
      if (id != kNoId) pools_[group].unuse(id);
    }
  }
  if (blocks.state != kNoId) pools_[spec_.state_pool()].unuse(blocks.state);
  trie_.unpin(*blocks.path.back());
  blocks = {};
}

void Cache::reset() {
  trie_.clear();
  if (disk_) disk_->clear();
}

void Cache::discard_all() {
  for (Pool& pool : pools_) pool = Pool(pool.size());
  if (disk_) disk_->cancel_writes();
  trie_.discard_all();
}

std::optional<int> Cache::allocate(int pool) {
  if (pools_[pool].available() == 0) return std::nullopt;
  while (pools_[pool].free_count() == 0 && trie_.evict(pool)) {
  }
  return pools_[pool].take();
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

bool Cache::has_room(const std::vector<BlockRef>& sources, int position, int length, int spare) const {
  std::vector<int> needed(spec_.pools());
  for (int group = 0; group < spec_.groups(); ++group) {
    const auto [first, last] = initial_blocks(spec_, group, position, length);
    needed[group] = last - first + spare;
  }
  needed[spec_.state_pool()] = spec_.has_state() ? 1 : 0;
  for (const BlockRef& ref : sources) {
    if (pools_[ref.pool][ref.id].uses == 0) ++needed[ref.pool];
    if (!must_copy(ref, position)) --needed[ref.pool];
  }
  return std::ranges::equal(needed, pools_,
                            [](int count, const Pool& pool) { return count <= pool.available(); });
}

// Fills a new sequence's tables with the cached blocks, copies of those it will write to, and new blocks.
void Cache::fill(SequenceBlocks& blocks, const std::vector<BlockRef>& sources, int length) {
  // Before anything is allocated, which may evict the nodes that they came from.
  for (const BlockRef& ref : sources) pools_[ref.pool].use(ref.id);
  for (int group = 0; group < spec_.groups(); ++group) {
    blocks.tables.emplace_back(initial_blocks(spec_, group, blocks.position, length).second, kNoId);
  }
  for (const BlockRef& ref : sources) {
    if (!must_copy(ref, blocks.position)) slot(blocks, ref) = ref.id;
  }
  for (int group = 0; group < spec_.groups(); ++group) {
    for (BlockId& id : std::span(blocks.tables[group]).subspan(spec_.first_block(group, blocks.position))) {
      if (id == kNoId) id = allocate(group).value();
    }
  }
  if (spec_.has_state()) blocks.state = allocate(spec_.state_pool()).value();
  for (const BlockRef& ref : sources) {
    if (!must_copy(ref, blocks.position)) continue;
    if (ref.pool == spec_.state_pool()) {
      runner_.copy_state(ref.id, blocks.state);
    } else {
      runner_.copy_block(ref.pool, ref.id, slot(blocks, ref));
    }
    pools_[ref.pool].unuse(ref.id);
  }
}

// Null if the sequence no longer has the state or window blocks of that position. A closing sequence hands
// over its state slot, which saves a copy.
Node* Cache::add_snapshot(SequenceBlocks& blocks, TokenSpan tail, int position, bool closing) {
  std::vector<BlockRef> refs = with_ids(blocks, spec_.snapshot_refs(position));
  if (std::ranges::count(refs, kNoId, &BlockRef::id) > 0) return nullptr;
  if (spec_.has_state() && position != blocks.position) return nullptr;
  std::optional<StateSlot> copy;
  if (spec_.has_state() && !closing) {
    copy = allocate(spec_.state_pool());
    if (!copy) return nullptr;
    runner_.copy_state(blocks.state, *copy);
    refs.front().id = *copy;
  }
  const int index = position / kBlockTokens;
  Node* node = blocks.path[index];
  if (!tail.empty()) node = &trie_.insert(*node, tail, with_ids(blocks, spec_.full_attention_refs(index)));
  trie_.set_snapshot(*node, std::move(refs));
  if (copy) pools_[spec_.state_pool()].unuse(*copy);
  return node;
}

void Cache::cache_prefix_at(SequenceBlocks& blocks, TokenSpan tokens, int position, bool closing) {
  if (!prefix_caching_ || position == 0) return;
  Node& parent = *blocks.path[position / kBlockTokens];
  const TokenSpan tail = tokens.subspan(parent.end, position - parent.end);
  Node* node = tail.empty() ? &parent : parent.child(tail);
  if (spec_.needs_snapshots()) {
    if (node != nullptr && node->snapshot.empty()) node = nullptr;
  } else if (node == nullptr) {
    Node* longer = parent.nearest_child(tail);
    if (longer != nullptr && common_length(longer->tokens, tail) == std::ssize(tail)) node = longer;
  }
  if (node == nullptr) node = add_snapshot(blocks, tail, position, closing);
  if (node == nullptr) {
    if (disk_) disk_->renew_snapshot(blocks.path.front()->key, tokens.first(position));
    return;
  }
  trie_.touch(*node);
  if (!disk_) return;
  disk_->save_snapshot(*node);
  disk_->save_blocks(*node);
}

}  // namespace sluice::engine
