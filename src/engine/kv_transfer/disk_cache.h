// Prefixes on disk. Each block is one record, named by its pool and by all the tokens up to its end, so
// conversations share the records of what they have in common and a turn writes only what is new.
#pragma once

#include <deque>
#include <vector>

#include "engine/kv_cache/trie.h"
#include "engine/kv_transfer/record_store.h"

namespace sluice::engine {

struct Record {
  Digest key{};
  BlockRef ref;
};

// Used on the engine thread, since only that may touch the ModelRunner.
class DiskCache {
 public:
  DiskCache(const DiskCacheOptions& options, const KvCacheSpec& spec, const std::vector<Pool>& pools,
            ModelRunner& runner);
  ~DiskCache();

  // The longest prefix of `tokens` that can be resumed, if longer than `beyond`, or else 0. The first
  // `blocks_in_memory` full-attention blocks need not be on disk.
  int find(const Digest& root, TokenSpan tokens, int blocks_in_memory, int beyond) const;
  // What resuming after all of `tokens` takes, without ids. They are to be loaded from the back.
  std::vector<Record> records(const Digest& root, TokenSpan tokens, int blocks_in_memory) const;
  // Fills the record's block. False if the record is damaged.
  bool load(const Record& record);
  void discard(const Record& record) { store_.discard(record.key); }

  // Makes the snapshot after `tokens` the last to be deleted, if it is on disk.
  void renew_snapshot(const Digest& root, TokenSpan tokens);
  // Both only queue the writes. A block that is evicted before `submit_writes` gets to it is skipped.
  void save_blocks(const Node& node);
  void save_snapshot(const Node& node);
  // Hands queued blocks to the writer as far as it keeps up. Returns whether some are left.
  bool submit_writes();
  void cancel_writes() { pending_.clear(); }
  void flush();
  void clear();

 private:
  struct PendingWrite {
    Record record;
    uint32_t generation = 0;
  };

  bool fits(const std::vector<BlockRef>& snapshot, int end) const;
  void queue_write(const Digest& prefix, const BlockRef& ref);

  const KvCacheSpec& spec_;
  const std::vector<Pool>& pools_;
  ModelRunner& runner_;
  uint64_t max_bytes_;
  RecordStore store_;
  std::deque<PendingWrite> pending_;
  std::vector<std::byte> buffer_;
};

}  // namespace sluice::engine
