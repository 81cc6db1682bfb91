#include "engine/cache/disk_cache.h"

#include "engine/cache/record_file.h"

namespace sluice::engine {
namespace {

// Negative, so that it cannot be mistaken for one more token.
Digest block_key(const Digest& prefix, int pool) { return extend(prefix, std::array{-1 - pool}); }

// The keys of a token sequence's prefixes, as the trie's nodes have them.
class PrefixKeys {
 public:
  PrefixKeys(const Digest& root, TokenSpan tokens) : tokens_(tokens), whole_{root} {}

  // Of a block in the prefix of `end` tokens.
  Digest of(const Block& block, int end) {
    return block_key(prefix(std::min(end, (block.page + 1) * kPageTokens)), block.pool);
  }

 private:
  Digest prefix(int end) {
    const size_t pages = end / kPageTokens;
    while (whole_.size() <= pages) {
      whole_.push_back(
          extend(whole_.back(), tokens_.subspan((whole_.size() - 1) * kPageTokens, kPageTokens)));
    }
    if (end % kPageTokens == 0) return whole_[pages];
    return extend(whole_[pages], tokens_.subspan(pages * kPageTokens, end % kPageTokens));
  }

  TokenSpan tokens_;
  std::vector<Digest> whole_;
};

}  // namespace

DiskCache::DiskCache(const DiskCacheOptions& options, const Geometry& geometry,
                     const std::vector<Pool>& pools, Program& program)
    : geometry_(geometry), pools_(pools), program_(program), max_bytes_(options.max_bytes), store_(options) {}

DiskCache::~DiskCache() { flush(); }

int DiskCache::find(const Digest& root, TokenSpan tokens, int pages_in_memory, int beyond) const {
  PrefixKeys keys(root, tokens);
  const auto are_stored = [&](const std::vector<Block>& blocks, int end) {
    // From the back: a window's last page is the likeliest to be absent.
    return std::all_of(blocks.rbegin(), blocks.rend(),
                       [&](const Block& block) { return store_.contains(keys.of(block, end)); });
  };
  const int length = static_cast<int>(tokens.size());
  int pages = pages_in_memory;
  while (pages < length / kPageTokens && are_stored(geometry_.page_blocks(pages), length)) ++pages;
  for (int end = std::min(length, (pages + 1) * kPageTokens - 1); end > beyond; --end) {
    if (end % kPageTokens != 0 && !are_stored(geometry_.page_blocks(end / kPageTokens), end)) continue;
    if (are_stored(geometry_.checkpoint_blocks(end), end)) return end;
  }
  return 0;
}

std::vector<Record> DiskCache::records(const Digest& root, TokenSpan tokens, int pages_in_memory) const {
  PrefixKeys keys(root, tokens);
  const int end = static_cast<int>(tokens.size());
  std::vector<Record> wanted;
  for (const Block& block : geometry_.checkpoint_blocks(end)) wanted.push_back({keys.of(block, end), block});
  for (int page = pages_for(end) - 1; page >= pages_in_memory; --page) {
    for (const Block& block : geometry_.page_blocks(page)) wanted.push_back({keys.of(block, end), block});
  }
  return wanted;
}

bool DiskCache::load(const Record& record) {
  const Block& block = record.block;
  buffer_.resize(geometry_.block_bytes(block.pool));
  if (!store_.get(record.key, buffer_)) return false;
  if (block.pool == geometry_.state_pool()) {
    program_.write_state(block.id, buffer_);
  } else {
    program_.write_page(block.pool, block.id, buffer_);
  }
  return true;
}

void DiskCache::renew_checkpoint(const Digest& root, TokenSpan tokens) {
  for (const Record& record : records(root, tokens, static_cast<int>(tokens.size()) / kPageTokens))
    store_.touch(record.key);
}

void DiskCache::save_pages(const Node& node) {
  if (!fits({}, node.end)) return;
  for (const Block& block : node.pages) note(node.key, block);
}

void DiskCache::save_checkpoint(const Node& node) {
  if (!fits(node.checkpoint, node.end)) return;
  for (const Block& block : node.checkpoint) {
    const Node* holder = &node;
    while (pages_for(holder->end) - 1 > block.page) holder = holder->parent;
    note(holder->key, block);
  }
}

bool DiskCache::pump() {
  for (; !notes_.empty() && !store_.is_backed_up(); notes_.pop_front()) {
    const auto& [key, block] = notes_.front().record;
    if (store_.touch(key) || pools_[block.pool][block.id].generation != notes_.front().generation) continue;
    std::vector<std::byte> payload(geometry_.block_bytes(block.pool));
    if (block.pool == geometry_.state_pool()) {
      program_.read_state(block.id, payload);
    } else {
      program_.read_page(block.pool, block.id, payload);
    }
    store_.put(key, std::move(payload));
  }
  return !notes_.empty();
}

void DiskCache::flush() {
  while (pump()) store_.flush();
  store_.flush();
}

void DiskCache::clear() {
  notes_.clear();
  store_.clear();
}

// The end of a prefix that outgrows the cap would push out its own start, without which it is no use.
bool DiskCache::fits(const std::vector<Block>& checkpoint, int end) const {
  const auto bytes = [&](const std::vector<Block>& blocks) {
    uint64_t sum = 0;
    for (const Block& block : blocks) sum += kRecordHeaderBytes + geometry_.block_bytes(block.pool);
    return sum;
  };
  return pages_for(end) * bytes(geometry_.page_blocks(0)) + bytes(checkpoint) <= max_bytes_;
}

void DiskCache::note(const Digest& prefix, const Block& block) {
  notes_.push_back({{block_key(prefix, block.pool), block}, pools_[block.pool][block.id].generation});
}

}  // namespace sluice::engine
