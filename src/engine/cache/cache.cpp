#include "engine/cache/cache.h"

#include <utility>

#include "engine/cache/record_file.h"

namespace sluice::engine {
namespace {

TokenSpan page_tokens(TokenSpan tokens, size_t page) {
  const TokenSpan rest = tokens.subspan(page * kPageTokens);
  return rest.first(std::min<size_t>(rest.size(), kPageTokens));
}

// The node below or at `parent` with the deepest checkpoint on the way of `wanted`, short of a whole page.
Node* deepest_checkpoint(Node& parent, TokenSpan wanted) {
  for (size_t length = std::min<size_t>(wanted.size(), kPageTokens - 1); length > 0; --length) {
    if (Node* node = parent.child(wanted.first(length))) return node;
  }
  return parent.checkpoint.empty() ? nullptr : &parent;
}

// The pages that a new lease has from the start: its whole prompt's, or a window's worth.
std::pair<int, int> opening_pages(const Geometry& geometry, int group, int position, int length) {
  const int first = geometry.first_page(group, position);
  return {first, std::min(pages_for(length), first + geometry.span(group, length))};
}

}  // namespace

BatchSequence Lease::batch_sequence(int first_row, int rows) const {
  return {first_row, rows, position, {tables.begin(), tables.end()}, std::max(state, 0)};
}

Cache::Cache(Program& program, bool prefix_caching, const DiskCacheOptions& disk,
             std::shared_ptr<CacheObserver> observer)
    : program_(program),
      geometry_(program.cache_layout(), program.limits().max_context),
      prefix_caching_(prefix_caching && (geometry_.groups() > 0 || geometry_.has_state())),
      trie_(geometry_, pools_) {
  for (const int pages : program.limits().pages) pools_.emplace_back(pages);
  pools_.emplace_back(geometry_.has_state() ? program.limits().state_slots : 0);

  std::vector<uint64_t> shape{kPageTokens, program.cache_layout().state_bytes};
  for (const CacheLayout::PageGroup& group : program.cache_layout().groups) {
    shape.insert(shape.end(), {static_cast<uint64_t>(group.window), group.page_bytes});
  }
  model_key_ = extend(extend(extend(Digest{}, kRecordMagic), shape), disk.fingerprint);
  trie_.observe(std::move(observer), extend(model_key_, std::string_view()));
  if (prefix_caching_ && !disk.directory.empty()) {
    disk_ = std::make_unique<DiskCache>(disk, geometry_, pools_, program);
  }
}

double Cache::usage() const {
  double used = 0;
  double total = 0;
  for (int pool = 0; pool < geometry_.pools(); ++pool) {
    const auto bytes = static_cast<double>(geometry_.block_bytes(pool));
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
  while (node->end + kPageTokens <= std::ssize(reusable)) {
    Node* next = node->child(page_tokens(reusable, match.pages.size()));
    if (next == nullptr) break;
    match.pages.push_back(node = next);
  }
  const TokenSpan tail = page_tokens(reusable, match.pages.size());
  Node* nearest = node->nearest_child(tail);
  match.shared = node->end + (nearest == nullptr ? 0 : common_length(nearest->tokens, tail));

  if (!geometry_.needs_checkpoints()) {
    match.position = match.shared;
    if (match.shared > node->end) match.source = nearest;
    return match;
  }
  for (; node != nullptr && match.source == nullptr; node = node->parent) {
    match.source = deepest_checkpoint(*node, page_tokens(reusable, node->end / kPageTokens));
  }
  if (match.source != nullptr) match.position = match.source->end;
  return match;
}

std::optional<Lease> Cache::open(const Match& match, TokenSpan reusable, int length, int spare) {
  const auto matched_pages = static_cast<int>(match.pages.size());
  const int stored = disk_ ? disk_->find(match.root, reusable, matched_pages, match.position) : 0;
  Lease lease{.position = std::max(stored, match.position)};
  const std::span whole = std::span(match.pages).first(std::min(matched_pages, lease.position / kPageTokens));

  std::vector<Block> sources;
  const auto add = [&](const std::vector<Block>& more) {
    sources.insert(sources.end(), more.begin(), more.end());
  };
  for (const Node* node : whole) add(node->pages);
  Node* const source = stored > 0 ? nullptr : match.source;
  if (source != nullptr && lease.position % kPageTokens != 0) add(source->pages);
  if (source != nullptr) add(source->checkpoint);
  if (!has_room(sources, lease.position, length, spare)) return std::nullopt;

  lease.path.push_back(&trie_.root(match.root));
  lease.path.insert(lease.path.end(), whole.begin(), whole.end());
  trie_.pin(*lease.path.back());
  if (source != nullptr) trie_.touch(*source);
  fill(lease, sources, length);
  if (stored > 0) {
    lease.unloaded = disk_->records(match.root, reusable.first(stored), static_cast<int>(whole.size()));
    for (Record& record : lease.unloaded) record.block.id = slot(lease, record.block);
  }
  return lease;
}

bool Cache::load_next(Lease& lease, TokenSpan tokens) {
  if (!disk_->load(lease.unloaded.back())) {
    // Damage seldom stops at one file. What follows is about to be computed, and will be written afresh.
    for (const Record& record : lease.unloaded) disk_->discard(record);
    return false;
  }
  lease.unloaded.pop_back();
  if (lease.unloaded.empty()) {
    commit(lease, tokens, lease.position);
    checkpoint(lease, tokens, lease.position);
  }
  return true;
}

int Cache::grow(Lease& lease, int rows) {
  int pages = pages_for(lease.position + rows);
  for (int group = 0; group < geometry_.groups(); ++group) {
    pages = std::min(pages, static_cast<int>(lease.tables[group].size()) + pools_[group].available());
  }
  for (int group = 0; group < geometry_.groups(); ++group) {
    while (std::ssize(lease.tables[group]) < pages) lease.tables[group].push_back(allocate(group).value());
  }
  return std::min(rows, pages * kPageTokens - lease.position);
}

void Cache::commit(Lease& lease, TokenSpan tokens, int position) {
  lease.position = position;
  if (!prefix_caching_) return;
  for (auto page = static_cast<int>(lease.path.size()) - 1; page < position / kPageTokens; ++page) {
    Node& parent = *lease.path.back();
    Node* node = parent.child(page_tokens(tokens, page));
    if (node == nullptr) {
      node = &trie_.insert(parent, page_tokens(tokens, page), with_ids(lease, geometry_.page_blocks(page)));
      if (disk_) disk_->save_pages(*node);
    }
    // Where another sequence computed the same page first, this one's copy falls free.
    for (const Block& block : node->pages) {
      pools_[block.pool].use(block.id);
      pools_[block.pool].unuse(std::exchange(slot(lease, block), block.id));
    }
    trie_.pin(*node);
    trie_.unpin(parent);
    lease.path.push_back(node);
  }
}

void Cache::checkpoint(Lease& lease, TokenSpan tokens, int position) {
  remember_at(lease, tokens, position, false);
}

void Cache::slide(Lease& lease) {
  for (int group = 0; group < geometry_.groups(); ++group) {
    std::vector<PageId>& table = lease.tables[group];
    for (int page = geometry_.first_page(group, lease.position) - 1; page >= 0 && table[page] != kNoId;
         --page) {
      pools_[group].unuse(std::exchange(table[page], kNoId));
    }
  }
}

bool Cache::save_state(Lease& lease) {
  if (!geometry_.has_state()) return true;
  lease.saved_state = allocate(geometry_.state_pool()).value_or(kNoId);
  if (lease.saved_state != kNoId) program_.copy_state(lease.state, lease.saved_state);
  return lease.saved_state != kNoId;
}

void Cache::end_saved_state(Lease& lease, bool restore) {
  if (lease.saved_state == kNoId) return;
  if (restore) std::swap(lease.state, lease.saved_state);
  pools_[geometry_.state_pool()].unuse(std::exchange(lease.saved_state, kNoId));
}

void Cache::close(Lease& lease, TokenSpan tokens, bool remember) {
  end_saved_state(lease, true);
  if (remember && lease.unloaded.empty()) {
    remember_at(lease, tokens, lease.position, true);
    // From the end, so that the start of the prefix is the last to leave the disk.
    for (auto node = lease.path.rbegin(); disk_ && node != lease.path.rend(); ++node)
      disk_->save_pages(**node);
  }
  for (int group = 0; group < geometry_.groups(); ++group) {
    for (const PageId page : lease.tables[group]) {
      if (page != kNoId) pools_[group].unuse(page);
    }
  }
  if (lease.state != kNoId) pools_[geometry_.state_pool()].unuse(lease.state);
  trie_.unpin(*lease.path.back());
  lease = {};
}

void Cache::reset() {
  trie_.clear();
  if (disk_) disk_->clear();
}

std::optional<int> Cache::allocate(int pool) {
  if (pools_[pool].available() == 0) return std::nullopt;
  while (pools_[pool].free_count() == 0 && trie_.evict(pool)) {
  }
  return pools_[pool].take();
}

int& Cache::slot(Lease& lease, const Block& block) const {
  return block.pool == geometry_.state_pool() ? lease.state : lease.tables[block.pool][block.page];
}

std::vector<Block> Cache::with_ids(Lease& lease, std::vector<Block> blocks) const {
  for (Block& block : blocks) block.id = slot(lease, block);
  return blocks;
}

// What a sequence will write to cannot be shared.
bool Cache::must_copy(const Block& block, int position) const {
  return block.pool == geometry_.state_pool() || block.page == position / kPageTokens;
}

bool Cache::has_room(const std::vector<Block>& sources, int position, int length, int spare) const {
  std::vector<int> needed(geometry_.pools());
  for (int group = 0; group < geometry_.groups(); ++group) {
    const auto [first, last] = opening_pages(geometry_, group, position, length);
    needed[group] = last - first + spare;
  }
  needed[geometry_.state_pool()] = geometry_.has_state() ? 1 : 0;
  for (const Block& block : sources) {
    if (pools_[block.pool][block.id].uses == 0) ++needed[block.pool];
    if (!must_copy(block, position)) --needed[block.pool];
  }
  return std::ranges::equal(needed, pools_,
                            [](int count, const Pool& pool) { return count <= pool.available(); });
}

// Gives a new lease its blocks: the sources themselves, copies of them, and fresh ones for the rest.
void Cache::fill(Lease& lease, const std::vector<Block>& sources, int length) {
  // Before anything is allocated, which may evict the nodes that they came from.
  for (const Block& block : sources) pools_[block.pool].use(block.id);
  for (int group = 0; group < geometry_.groups(); ++group) {
    lease.tables.emplace_back(opening_pages(geometry_, group, lease.position, length).second, kNoId);
  }
  for (const Block& block : sources) {
    if (!must_copy(block, lease.position)) slot(lease, block) = block.id;
  }
  for (int group = 0; group < geometry_.groups(); ++group) {
    for (PageId& page : std::span(lease.tables[group]).subspan(geometry_.first_page(group, lease.position))) {
      if (page == kNoId) page = allocate(group).value();
    }
  }
  if (geometry_.has_state()) lease.state = allocate(geometry_.state_pool()).value();
  for (const Block& block : sources) {
    if (!must_copy(block, lease.position)) continue;
    if (block.pool == geometry_.state_pool()) {
      program_.copy_state(block.id, lease.state);
    } else {
      program_.copy_page(block.pool, block.id, slot(lease, block));
    }
    pools_[block.pool].unuse(block.id);
  }
}

// Null if the lease no longer holds what it takes. A lease that is closing gives its state away.
Node* Cache::add_checkpoint(Lease& lease, TokenSpan tail, int position, bool closing) {
  std::vector<Block> blocks = with_ids(lease, geometry_.checkpoint_blocks(position));
  if (std::ranges::count(blocks, kNoId, &Block::id) > 0) return nullptr;
  if (geometry_.has_state() && position != lease.position) return nullptr;
  std::optional<StateSlot> copy;
  if (geometry_.has_state() && !closing) {
    copy = allocate(geometry_.state_pool());
    if (!copy) return nullptr;
    program_.copy_state(lease.state, *copy);
    blocks.front().id = *copy;
  }
  const int page = position / kPageTokens;
  Node* node = lease.path[page];
  if (!tail.empty()) node = &trie_.insert(*node, tail, with_ids(lease, geometry_.page_blocks(page)));
  trie_.set_checkpoint(*node, std::move(blocks));
  if (copy) pools_[geometry_.state_pool()].unuse(*copy);
  return node;
}

void Cache::remember_at(Lease& lease, TokenSpan tokens, int position, bool closing) {
  if (!prefix_caching_ || position == 0) return;
  Node& parent = *lease.path[position / kPageTokens];
  const TokenSpan tail = tokens.subspan(parent.end, position - parent.end);
  Node* node = tail.empty() ? &parent : parent.child(tail);
  if (geometry_.needs_checkpoints()) {
    if (node != nullptr && node->checkpoint.empty()) node = nullptr;
  } else if (node == nullptr) {
    Node* longer = parent.nearest_child(tail);
    if (longer != nullptr && common_length(longer->tokens, tail) == std::ssize(tail)) node = longer;
  }
  if (node == nullptr) node = add_checkpoint(lease, tail, position, closing);
  if (node == nullptr) {
    if (disk_) disk_->renew_checkpoint(lease.path.front()->key, tokens.first(position));
    return;
  }
  trie_.touch(*node);
  if (!disk_) return;
  disk_->save_checkpoint(*node);
  disk_->save_pages(*node);
}

}  // namespace sluice::engine
