#include "engine/kv_transfer/disk_cache.h"

#include "base/current_error.h"
#include "base/log.h"
#include "engine/kv_transfer/record_file.h"

namespace sluice::engine {
namespace {

// Negative, so that it cannot be mistaken for one more token.
Digest block_key(const Digest& prefix, int pool) { return extend(prefix, std::array{-1 - pool}); }

// The keys of a token sequence's prefixes, as the trie's nodes have them.
class PrefixKeys {
 public:
  PrefixKeys(const Digest& root, TokenSpan tokens) : tokens_(tokens), whole_{root} {}

  // Of a block in the prefix of `end` tokens.
  Digest of(const BlockRef& ref, int end) {
    return block_key(prefix(std::min(end, (ref.index + 1) * kBlockTokens)), ref.pool);
  }

 private:
  Digest prefix(int end) {
    const size_t blocks = end / kBlockTokens;
    while (whole_.size() <= blocks) {
      whole_.push_back(
          extend(whole_.back(), tokens_.subspan((whole_.size() - 1) * kBlockTokens, kBlockTokens)));
    }
    if (end % kBlockTokens == 0) return whole_[blocks];
    return extend(whole_[blocks], tokens_.subspan(blocks * kBlockTokens, end % kBlockTokens));
  }

  TokenSpan tokens_;
  std::vector<Digest> whole_;
};

}  // namespace

DiskCache::DiskCache(const DiskCacheOptions& options, const KvCacheSpec& spec, const std::vector<Pool>& pools,
                     ModelRunner& runner)
    : spec_(spec), pools_(pools), runner_(runner), max_bytes_(options.max_bytes), store_(options) {}

DiskCache::~DiskCache() {
  try {
    flush();
  } catch (...) {
    log::warning("some of the KV cache was not written to disk: " + current_error());
  }
}

int DiskCache::find(const Digest& root, TokenSpan tokens, int blocks_in_memory, int beyond) const {
  PrefixKeys keys(root, tokens);
  const auto are_stored = [&](const std::vector<BlockRef>& refs, int end) {
    // From the back: a window's last block is the likeliest to be absent.
    return std::all_of(refs.rbegin(), refs.rend(),
                       [&](const BlockRef& ref) { return store_.contains(keys.of(ref, end)); });
  };
  const int length = static_cast<int>(tokens.size());
  int blocks = blocks_in_memory;
  while (blocks < length / kBlockTokens && are_stored(spec_.full_attention_refs(blocks), length)) ++blocks;
  for (int end = std::min(length, (blocks + 1) * kBlockTokens - 1); end > beyond; --end) {
    if (end % kBlockTokens != 0 && !are_stored(spec_.full_attention_refs(end / kBlockTokens), end)) continue;
    if (are_stored(spec_.snapshot_refs(end), end)) return end;
  }
  return 0;
}

std::vector<Record> DiskCache::records(const Digest& root, TokenSpan tokens, int blocks_in_memory) const {
  PrefixKeys keys(root, tokens);
  const int end = static_cast<int>(tokens.size());
  std::vector<Record> wanted;
  for (const BlockRef& ref : spec_.snapshot_refs(end)) wanted.push_back({keys.of(ref, end), ref});
  for (int index = blocks_for(end) - 1; index >= blocks_in_memory; --index) {
    for (const BlockRef& ref : spec_.full_attention_refs(index)) wanted.push_back({keys.of(ref, end), ref});
  }
  return wanted;
}

bool DiskCache::load(const Record& record) {
  const BlockRef& ref = record.ref;
  buffer_.resize(spec_.block_bytes(ref.pool));
  if (!store_.get(record.key, buffer_)) return false;
  if (ref.pool == spec_.state_pool()) {
    runner_.write_state(ref.id, buffer_);
  } else {
    runner_.write_block(ref.pool, ref.id, buffer_);
  }
  return true;
}

void DiskCache::renew_snapshot(const Digest& root, TokenSpan tokens) {
  for (const Record& record : records(root, tokens, static_cast<int>(tokens.size()) / kBlockTokens))
    store_.touch(record.key);
}

void DiskCache::save_blocks(const Node& node) {
  if (!fits({}, node.end)) return;
  for (const BlockRef& ref : node.blocks) queue_write(node.key, ref);
}

void DiskCache::save_snapshot(const Node& node) {
  if (!fits(node.snapshot, node.end)) return;
  for (const BlockRef& ref : node.snapshot) {
    const Node* holder = &node;
    while (blocks_for(holder->end) - 1 > ref.index) holder = holder->parent;
    queue_write(holder->key, ref);
  }
}

bool DiskCache::submit_writes() {
  for (; !pending_.empty() && !store_.is_backed_up(); pending_.pop_front()) {
    const auto& [key, ref] = pending_.front().record;
    if (store_.touch(key) || pools_[ref.pool][ref.id].generation != pending_.front().generation) continue;
    std::vector<std::byte> payload(spec_.block_bytes(ref.pool));
    if (ref.pool == spec_.state_pool()) {
      runner_.read_state(ref.id, payload);
    } else {
      runner_.read_block(ref.pool, ref.id, payload);
    }
    store_.put(key, std::move(payload));
  }
  return !pending_.empty();
}

void DiskCache::flush() {
  while (submit_writes()) store_.flush();
  store_.flush();
}

void DiskCache::clear() {
  pending_.clear();
  store_.clear();
}

// A prefix larger than the cap would evict its own first blocks, without which the rest is useless.
bool DiskCache::fits(const std::vector<BlockRef>& snapshot, int end) const {
  const auto bytes = [&](const std::vector<BlockRef>& refs) {
    uint64_t sum = 0;
    for (const BlockRef& ref : refs) sum += kRecordHeaderBytes + spec_.block_bytes(ref.pool);
    return sum;
  };
  return blocks_for(end) * bytes(spec_.full_attention_refs(0)) + bytes(snapshot) <= max_bytes_;
}

void DiskCache::queue_write(const Digest& prefix, const BlockRef& ref) {
  pending_.push_back({{block_key(prefix, ref.pool), ref}, pools_[ref.pool][ref.id].generation});
}

}  // namespace sluice::engine
