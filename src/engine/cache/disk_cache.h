// Prefixes on disk. Each block is one record, named by its pool and by all the tokens up to its end, so
// conversations share the records of what they have in common and a turn writes only what is new.
#pragma once

#include <deque>
#include <vector>

#include "engine/cache/record_store.h"
#include "engine/cache/trie.h"

namespace sluice::engine {

struct Record {
  Digest key{};
  Block block;
};

// Used on the engine thread, since only that may touch the Program.
class DiskCache {
 public:
  DiskCache(const DiskCacheOptions& options, const Geometry& geometry, const std::vector<Pool>& pools,
            Program& program);
  ~DiskCache();

  // The longest prefix of `tokens` that can be resumed, if longer than `beyond`, or else 0. The first
  // `pages_in_memory` full-attention pages need not be on disk.
  int find(const Digest& root, TokenSpan tokens, int pages_in_memory, int beyond) const;
  // What resuming after all of `tokens` takes, without ids. They are to be loaded from the back.
  std::vector<Record> records(const Digest& root, TokenSpan tokens, int pages_in_memory) const;
  // Fills the record's block. False if the record is damaged.
  bool load(const Record& record);
  void discard(const Record& record) { store_.discard(record.key); }

  // Makes the checkpoint after `tokens` the last to be deleted, if it is on disk.
  void renew_checkpoint(const Digest& root, TokenSpan tokens);
  // Both only take note. A block that is evicted before `pump` gets to it is skipped.
  void save_pages(const Node& node);
  void save_checkpoint(const Node& node);
  // Hands noted blocks to the writer as far as it keeps up. Returns whether some are left.
  bool pump();
  void flush();
  void clear();

 private:
  struct Note {
    Record record;
    uint32_t generation = 0;
  };

  bool fits(const std::vector<Block>& checkpoint, int end) const;
  void note(const Digest& prefix, const Block& block);

  const Geometry& geometry_;
  const std::vector<Pool>& pools_;
  Program& program_;
  uint64_t max_bytes_;
  RecordStore store_;
  std::deque<Note> notes_;
  std::vector<std::byte> buffer_;
};

}  // namespace sluice::engine
