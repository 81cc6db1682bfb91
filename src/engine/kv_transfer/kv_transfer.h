// Moves prefixes between the cache and a KvConnector. Each block is one record, so conversations share the
// records of what they have in common, and a turn saves only what is new.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "base/worker_pool.h"
#include "engine/background_jobs.h"
#include "engine/kv_transfer/kv_connector.h"
#include "engine/kv_transfer/record_keys.h"

namespace sluice::engine {

// The longest stored prefix of a prompt. Nothing else may be read until `is_done`.
struct Search {
  std::atomic<bool> is_done = false;
  int position = 0;             // 0 if it is no longer than the one in memory
  std::vector<Record> records;  // all that resuming there takes, without ids; to be loaded from the back
};

// The records that a sequence needs before it can run.
struct Load {
  struct Read {
    Record record;
    std::atomic<bool> is_done = false;
    KvConnector::Status status = KvConnector::Status::kUnavailable;
    std::vector<std::byte> payload;
    std::shared_ptr<void> counted;  // among the bytes in flight
  };

  std::shared_ptr<KvConnector> connector;  // the request's own; may be null
  std::vector<Record> unread;
  std::deque<std::shared_ptr<Read>> reads;

  bool is_done() const { return unread.empty() && reads.empty(); }
};

// Used on the engine thread, since only that may touch the ModelRunner. It never waits for the connector.
// Where a method takes `own`, that is a request's own connector, or null for the engine's.
class KvTransfer {
 public:
  using Own = std::shared_ptr<KvConnector>;

  // All must outlive it, and whatever it returns.
  KvTransfer(KvConnector& connector, const LayoutId& layout, const KvCacheSpec& spec, const Pools& pools,
             ModelRunner& runner, BackgroundJobs& jobs);
  // Saves what is queued.
  ~KvTransfer();

  // Starts to look for a prefix of `tokens` that is longer than `beyond`. `path` is the trie's keys of the
  // root and of the whole blocks that are in memory, which need not be stored.
  std::shared_ptr<const Search> search(std::vector<Digest> path, TokenSpan tokens, int beyond,
                                       const Own& own);
  // Writes the records that have arrived to their blocks, and asks for more. False if one cannot be had.
  bool advance(Load& load);

  // Makes the snapshot after `tokens` the last to be evicted, if it is stored.
  void renew_snapshot(std::vector<Digest> path, TokenSpan tokens);
  // Both only queue the writes. A block that is evicted before `submit_writes` gets to it is skipped.
  void save_blocks(const Node& node, const Own& own);
  void save_snapshot(const Node& node, const Own& own);
  // Hands queued blocks to the connector as far as it keeps up. Returns whether some are left.
  bool submit_writes();
  void cancel_writes() { pending_.clear(); }
  // Discards this model's records.
  void clear();

 private:
  struct PendingWrite {
    Record record;
    uint64_t generation = 0;
    Own own;
  };

  KvConnector& connector(const Own& own) const { return own ? *own : connector_; }

  // These two run on the search threads.
  int stored_blocks(KvConnector& store, RecordKeys& keys, int first, int length) const;
  int latest_stored(KvConnector& store, RecordKeys& keys, int last, int beyond) const;

  void start_read(Load& load);
  bool fits(const std::vector<BlockRef>& snapshot, int end, const Own& own) const;
  void queue_write(const Node& holder, const BlockRef& ref, const Own& own);

  KvConnector& connector_;
  const LayoutId layout_;
  const KvCacheSpec& spec_;
  const Pools& pools_;
  ModelRunner& runner_;
  BackgroundJobs& jobs_;
  std::deque<PendingWrite> pending_;
  const std::shared_ptr<std::atomic<size_t>> bytes_in_flight_ = std::make_shared<std::atomic<size_t>>();
  // Several, so that one slow peer does not hold up every search. Last, so that the threads end first.
  WorkerPool searcher_{4};
};

}  // namespace sluice::engine
