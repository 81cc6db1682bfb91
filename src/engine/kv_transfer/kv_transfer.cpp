#include "engine/kv_transfer/kv_transfer.h"

#include <algorithm>
#include <future>
#include <utility>

#include "base/current_error.h"
#include "base/log.h"

namespace sluice::engine {
namespace {

// Of records that are being read, or wait for the engine's next step. Each sequence may always have one.
constexpr size_t kMaxBytesInFlight = size_t{128} << 20;
// A snapshot may be at any position. This many are asked about at once, so a remote store takes few round
// trips.
constexpr int kPositionsPerMatch = 1024;

// What resuming at `end` takes beside whole full-attention blocks. The first is unique to that position.
std::vector<BlockRef> refs_at(const KvCacheSpec& spec, int end) {
  std::vector<BlockRef> refs = spec.snapshot_refs(end);
  if (!spec.has_state()) std::ranges::reverse(refs);
  if (end % kBlockTokens == 0) return refs;
  for (const BlockRef& ref : spec.full_attention_refs(end / kBlockTokens)) refs.push_back(ref);
  return refs;
}

std::vector<Record> records_for(const KvCacheSpec& spec, RecordKeys& keys, int end) {
  std::vector<Record> records;
  if (end == 0) return records;
  for (const BlockRef& ref : refs_at(spec, end)) records.push_back({keys.of(ref, end), ref});
  for (int index = end / kBlockTokens - 1; index >= 0; --index) {
    for (const BlockRef& ref : spec.full_attention_refs(index)) records.push_back({keys.of(ref, end), ref});
  }
  return records;
}

std::vector<bool> are_stored(KvConnector& store, std::vector<Digest> keys) {
  if (keys.empty()) return {};
  const auto answer = std::make_shared<std::promise<std::vector<bool>>>();
  std::future<std::vector<bool>> found = answer->get_future();
  store.match(std::move(keys), [answer](std::vector<bool> stored) { answer->set_value(std::move(stored)); });
  return found.get();
}

}  // namespace

KvTransfer::KvTransfer(KvConnector& connector, const LayoutId& layout, const KvCacheSpec& spec,
                       const Pools& pools, ModelRunner& runner, BackgroundJobs& jobs)
    : connector_(connector), layout_(layout), spec_(spec), pools_(pools), runner_(runner), jobs_(jobs) {}

KvTransfer::~KvTransfer() {
  try {
    while (submit_writes()) connector_.flush();
    connector_.flush();
  } catch (...) {
    log::warning("some of the KV cache was not saved: " + current_error());
  }
}

std::shared_ptr<const Search> KvTransfer::search(std::vector<Digest> path, TokenSpan tokens, int beyond,
                                                 const Own& own) {
  auto search = std::make_shared<Search>();
  searcher_.post([this, wanted = std::weak_ptr(search), path = std::move(path), beyond, own,
                  tokens = std::vector(tokens.begin(), tokens.end()), job = jobs_.start()] {
    const std::shared_ptr<Search> result = wanted.lock();
    if (!result) return;
    try {
      RecordKeys keys(layout_, path, tokens);
      const auto length = static_cast<int>(tokens.size());
      const int blocks = stored_blocks(connector(own), keys, static_cast<int>(path.size()) - 1, length);
      const int position =
          latest_stored(connector(own), keys, std::min(length, (blocks + 1) * kBlockTokens - 1), beyond);
      result->records = records_for(spec_, keys, position);
      result->position = position;
    } catch (...) {
      log::warning("the stored KV cache could not be searched: " + current_error());
    }
    result->is_done = true;
  });
  return search;
}

// How many whole blocks, from the start, are in memory (those before `first`) or stored.
int KvTransfer::stored_blocks(KvConnector& store, RecordKeys& keys, int first, int length) const {
  std::vector<Digest> asked;
  for (int index = first; index < length / kBlockTokens; ++index) {
    for (const BlockRef& ref : spec_.full_attention_refs(index)) asked.push_back(keys.of(ref, length));
  }
  if (asked.empty()) return length / kBlockTokens;
  const std::vector<bool> stored = are_stored(store, std::move(asked));
  const auto groups = std::ssize(spec_.full_attention_refs(0));
  return first + static_cast<int>((std::find(stored.begin(), stored.end(), false) - stored.begin()) / groups);
}

// The latest position in (beyond, last] at which a sequence can resume, or 0.
int KvTransfer::latest_stored(KvConnector& store, RecordKeys& keys, int last, int beyond) const {
  for (; last > beyond; last -= kPositionsPerMatch) {
    std::vector<Digest> asked;
    int end = last;
    bool needs_nothing = false;
    for (; end > std::max(beyond, last - kPositionsPerMatch); --end) {
      const std::vector<BlockRef> refs = refs_at(spec_, end);
      needs_nothing = refs.empty();
      if (needs_nothing) break;
      asked.push_back(keys.of(refs.front(), end));
    }
    for (int candidate = last + 1; const bool is_likely : are_stored(store, std::move(asked))) {
      --candidate;
      if (!is_likely) continue;
      std::vector<Digest> all;
      for (const BlockRef& ref : refs_at(spec_, candidate)) all.push_back(keys.of(ref, candidate));
      const std::vector<bool> stored = are_stored(store, std::move(all));
      if (std::find(stored.begin(), stored.end(), false) == stored.end()) return candidate;
    }
    if (needs_nothing) return end;
  }
  return 0;
}

bool KvTransfer::advance(Load& load) {
  for (; !load.reads.empty() && load.reads.front()->is_done; load.reads.pop_front()) {
    const Load::Read& read = *load.reads.front();
    if (read.status == KvConnector::Status::kDamaged) {
      // Damage seldom stops at one record. The others are about to be recomputed, and will be saved again.
      for (const auto& other : load.reads) connector(load.connector).discard(other->record.key);
      for (const Record& other : load.unread) connector(load.connector).discard(other.key);
    }
    if (read.status != KvConnector::Status::kLoaded) return false;
    const BlockRef& ref = read.record.ref;
    write_block(runner_, ref.pool, pools_.address(ref.pool, ref.id), read.payload);
  }
  while (!load.unread.empty() && (load.reads.empty() || *bytes_in_flight_ < kMaxBytesInFlight))
    start_read(load);
  return true;
}

void KvTransfer::start_read(Load& load) {
  const auto read = load.reads.emplace_back(std::make_shared<Load::Read>());
  read->record = load.unread.back();
  load.unread.pop_back();
  const size_t bytes = spec_.block_bytes(read->record.ref.pool);
  *bytes_in_flight_ += bytes;
  read->counted = {nullptr, [total = bytes_in_flight_, bytes](void* /*null*/) { *total -= bytes; }};
  connector(load.connector)
      .load(read->record.key, bytes,
            [read, job = jobs_.start()](KvConnector::Status status, std::vector<std::byte> payload) mutable {
              read->status = status;
              read->payload = std::move(payload);
              read->is_done = true;
              job.reset();
            });
}

void KvTransfer::renew_snapshot(std::vector<Digest> path, TokenSpan tokens) {
  RecordKeys keys(layout_, std::move(path), tokens);
  const auto end = static_cast<int>(tokens.size());
  for (const BlockRef& ref : refs_at(spec_, end)) connector_.renew(keys.of(ref, end));
}

void KvTransfer::save_blocks(const Node& node, const Own& own) {
  if (!fits({}, node.end, own)) return;
  for (const BlockRef& ref : node.blocks) queue_write(node, ref, own);
}

void KvTransfer::save_snapshot(const Node& node, const Own& own) {
  if (!fits(node.snapshot, node.end, own)) return;
  for (const BlockRef& ref : node.snapshot) {
    const Node* holder = &node;
    while (blocks_for(holder->end) - 1 > ref.index) holder = holder->parent;
    queue_write(*holder, ref, own);
  }
}

bool KvTransfer::submit_writes() {
  for (; !pending_.empty() && !connector_.is_backed_up(); pending_.pop_front()) {
    const auto& [key, ref] = pending_.front().record;
    KvConnector& store = connector(pending_.front().own);
    if (store.renew(key) || pools_[ref].generation != pending_.front().generation) continue;
    std::vector<std::byte> payload(spec_.block_bytes(ref.pool));
    read_block(runner_, ref.pool, pools_.address(ref.pool, ref.id), payload);
    store.save(key, std::move(payload));
  }
  return !pending_.empty();
}

void KvTransfer::clear() {
  pending_.clear();
  connector_.clear(layout_.of_short_prefixes);
}

// A prefix larger than the store would evict its own first blocks, without which the rest is useless.
bool KvTransfer::fits(const std::vector<BlockRef>& snapshot, int end, const Own& own) const {
  size_t records = snapshot.size();
  uint64_t bytes = 0;
  for (const BlockRef& ref : snapshot) bytes += spec_.block_bytes(ref.pool);
  for (const BlockRef& ref : spec_.full_attention_refs(0)) {
    records += blocks_for(end);
    bytes += blocks_for(end) * spec_.block_bytes(ref.pool);
  }
  return connector(own).can_hold(records, bytes);
}

void KvTransfer::queue_write(const Node& holder, const BlockRef& ref, const Own& own) {
  pending_.push_back(
      {{record_key(layout_, holder.key, holder.end, ref.pool), ref}, pools_[ref].generation, own});
}

}  // namespace sluice::engine
