// The KV cache manager for full attention, sliding windows and recurrent state, with automatic prefix
// caching. A snapshot is what resuming at a position needs beside the full-attention blocks: state and window
// blocks.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/kv_cache/trie.h"
#include "engine/kv_transfer/disk_cache.h"
#include "engine/options.h"

namespace sluice::engine {

// What one sequence holds, from Cache::open to Cache::close. Only the cache changes it.
struct SequenceBlocks {
  int position = 0;                          // tokens computed
  std::vector<std::vector<BlockId>> tables;  // kNoId for blocks that have left a sliding window
  StateSlot state = kNoId;
  StateSlot saved_state = kNoId;  // the state at `position`, while a draft is verified
  std::vector<Node*> path;        // the root, then a node for each whole block; the last is pinned
  std::vector<Record> unloaded;   // what must come from disk before the sequence can run

  // Its next `rows` positions as part of a step.
  StepSequence step_sequence(int first_row, int rows) const;
};

// The result of a prefix lookup. It is valid until the cache is next changed.
struct Match {
  Digest root{};
  std::vector<Node*> blocks;  // the whole blocks that agree with the prompt
  Node* source = nullptr;     // holds the snapshot, or the partly filled block, at `position`
  int position = 0;           // where computing can resume
  int shared = 0;             // the longest cached prefix, with or without a snapshot
};

// `tokens` is always the sequence from its start.
class Cache {
 public:
  Cache(ModelRunner& runner, bool prefix_caching, const DiskCacheOptions& disk,
        std::shared_ptr<CacheObserver> observer = nullptr);

  const KvCacheSpec& spec() const { return spec_; }
  bool prefix_caching() const { return prefix_caching_; }
  DiskCache* disk() { return disk_.get(); }  // may be null
  double usage() const;                      // the fraction of bytes that sequences hold

  // Both take the tokens that may be skipped, which are fewer than the sequence's.
  Match match(std::string_view salt, TokenSpan reusable) const;
  // Allocates blocks for `length` tokens, starting from the longest prefix in memory or on disk. Nothing if
  // that would leave a group with fewer than `spare` blocks.
  std::optional<SequenceBlocks> open(const Match& match, TokenSpan reusable, int length, int spare);
  // Loads one unloaded record. After false, the sequence can only be closed.
  bool load_next(SequenceBlocks& blocks, TokenSpan tokens);

  // Makes room to write up to `rows` more positions, and returns for how many there is room.
  int grow(SequenceBlocks& blocks, int rows);
  // Says that the tokens before `position` are computed, which adds their full blocks to the prefix cache.
  void commit(SequenceBlocks& blocks, TokenSpan tokens, int position);
  // Lets others resume at `position`, or refreshes the snapshot that is there. Does nothing if the sequence's
  // recurrent state or windows have moved past it.
  void snapshot(SequenceBlocks& blocks, TokenSpan tokens, int position);
  // Frees the blocks that have left the sliding windows.
  void slide(SequenceBlocks& blocks);

  // Lets a step be rolled back. False if there is no slot for a copy of the recurrent state.
  bool save_state(SequenceBlocks& blocks);
  // Ends what save_state began, and with `restore` goes back to the saved state.
  void end_saved_state(SequenceBlocks& blocks, bool restore);

  // With `cache_prefix`, others can resume where the sequence ends.
  void close(SequenceBlocks& blocks, TokenSpan tokens, bool cache_prefix);
  // Evicts all that no sequence holds.
  void reset();
  // Empties the cache in memory without trusting its counts. Open sequences become invalid, and are not
  // closed.
  void discard_all();

  // Throws std::logic_error unless every count agrees with the trie and `held`, which are all open ones.
  void audit(const std::vector<const SequenceBlocks*>& held) const;

 private:
  std::optional<int> allocate(int pool);
  int& slot(SequenceBlocks& blocks, const BlockRef& ref) const;
  std::vector<BlockRef> with_ids(SequenceBlocks& blocks, std::vector<BlockRef> refs) const;
  bool has_room(const std::vector<BlockRef>& sources, int position, int length, int spare) const;
  bool must_copy(const BlockRef& ref, int position) const;
  void fill(SequenceBlocks& blocks, const std::vector<BlockRef>& sources, int length);
  Node* add_snapshot(SequenceBlocks& blocks, TokenSpan tail, int position, bool closing);
  void cache_prefix_at(SequenceBlocks& blocks, TokenSpan tokens, int position, bool closing);

  ModelRunner& runner_;
  const KvCacheSpec spec_;
  const bool prefix_caching_;
  Digest model_key_{};
  std::vector<Pool> pools_;
  Trie trie_;
  std::unique_ptr<DiskCache> disk_;
};

}  // namespace sluice::engine
