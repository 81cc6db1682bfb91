// The KV cache manager for full attention, sliding windows and recurrent state, with automatic prefix
// caching. A snapshot is what resuming at a position needs beside the full-attention blocks: state and window
// blocks.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "engine/kv_cache/trie.h"
#include "engine/kv_transfer/kv_transfer.h"

namespace sluice::engine {

// Who is expected to resume at a snapshot. A later one in this list includes those before.
enum class SnapshotUse {
  kRetry,     // only a request that takes the place of this turn, which itself resumed there
  kNextTurn,  // the conversation's next turn
  kShared,    // other conversations too
};

// What one sequence holds, from Cache::open to Cache::close. Only the cache changes it.
struct SequenceBlocks {
  int position = 0;                      // tokens computed
  std::vector<std::vector<int>> tables;  // of ids; kNoId for blocks that have left a sliding window
  int state = kNoId;
  int saved_state = kNoId;    // the state at `position`, while a draft is verified
  std::vector<Node*> path;    // the root, then a node for each whole block; the last is pinned
  Load load;                  // what must come from the connector before the sequence can run
  bool is_cacheable = false;  // whether its blocks go into the trie

  uint64_t turn = 0;                           // names its snapshots in the trie
  bool is_first_turn = false;                  // it continues no conversation
  std::map<int, SnapshotUse> snapshot_points;  // the positions at which it has yet to take one
  std::set<int> snapshots;                     // those that it has taken or renewed, but for kRetry

  bool is_loaded() const { return load.is_done(); }
};

// A sequence that is to be opened.
struct CacheRequest {
  std::string_view salt;
  TokenSpan tokens;
  int reusable = 0;  // the tokens that may be skipped, which are fewer than all
  int prompt_length = 0;
  std::span<const int> snapshot_hints;
  std::shared_ptr<KvConnector> connector;  // in place of the cache's; may be null
  int min_reused = 0;                      // a shorter match counts as none
  bool is_cacheable = true;                // whether what it computes is kept for others
};

// A waiting sequence's search of the connector, which is made once.
struct Lookup {
  std::shared_ptr<const Search> search;
  int failed_loads = 0;

  bool is_pending() const { return search && !search->is_done; }
};

// The result of a prefix lookup. It is valid until the cache is next changed.
struct Match {
  Digest root{};
  std::vector<Node*> blocks;             // the whole blocks that agree with the prompt
  Node* source = nullptr;                // holds the snapshot, or the partly filled block, at `position`
  int position = 0;                      // where computing can resume
  int shared = 0;                        // the longest cached prefix, with or without a snapshot
  std::shared_ptr<const Search> stored;  // set if the prefix of `position` is to come from the connector
};

// Where prefixes are kept beside memory.
struct CacheStorage {
  KvConnector* connector = nullptr;  // may be null
  std::string_view fingerprint;      // of the model
  BackgroundJobs* jobs = nullptr;
};

// `tokens` is always the sequence from its start.
class Cache {
 public:
  Cache(ModelRunner& runner, bool prefix_caching, const CacheStorage& storage = {},
        std::shared_ptr<CacheObserver> observer = nullptr);

  const KvCacheSpec& spec() const { return spec_; }
  bool prefix_caching() const { return prefix_caching_; }
  bool has_connector() const { return transfer_ != nullptr; }
  double usage() const { return pools_.usage(); }

  // The longest prefix in memory.
  Match match(const CacheRequest& request) const;
  // Lengthens the match to the connector's prefix. False until the search for that has ended.
  bool match_stored(const CacheRequest& request, Lookup& lookup, Match& match);
  // Whether `open` would leave a block for each of `running` sequences, if those in `leaving` closed first.
  bool has_room(const CacheRequest& request, const Match& match, int running,
                std::span<const SequenceBlocks* const> leaving = {}) const;
  // Allocates blocks for the request's tokens, starting from the match. There must be room.
  SequenceBlocks open(const CacheRequest& request, const Match& match);
  // Takes in the records that have arrived. After false, the sequence can only be closed.
  bool load(SequenceBlocks& blocks, TokenSpan tokens, Lookup& lookup);

  // `rows`, or fewer if the chunk must end where a snapshot is wanted.
  int chunk_rows(const SequenceBlocks& blocks, int rows) const;
  // Makes room to write up to `rows` more positions, and returns for how many there is room.
  int grow(SequenceBlocks& blocks, int rows);
  // Its next `rows` positions as part of a step. It is valid until something is allocated.
  StepSequence step_sequence(const SequenceBlocks& blocks, int first_row, int rows) const;
  // Says that the tokens before `position` are computed. Their full blocks join the prefix cache, and the
  // snapshots that are due are taken.
  void commit(SequenceBlocks& blocks, TokenSpan tokens, int position);
  // Lets others resume at `position`, now or once the sequence gets there. Does nothing if its recurrent
  // state or windows have moved past it.
  void share_prefix(SequenceBlocks& blocks, TokenSpan tokens, int position);
  // Frees the blocks that have left the sliding windows.
  void slide(SequenceBlocks& blocks);

  // Lets a step be rolled back. False if there is no slot for a copy of the recurrent state.
  bool save_state(SequenceBlocks& blocks);
  // Ends what save_state began, and with `restore` goes back to the saved state.
  void end_saved_state(SequenceBlocks& blocks, bool restore);

  // With `cache_prefix`, others can resume where the sequence ends.
  void close(SequenceBlocks& blocks, TokenSpan tokens, bool cache_prefix);
  // Passes new blocks on to the connector. Returns whether some must wait for a later call.
  bool submit_writes() { return transfer_ && transfer_->submit_writes(); }
  // Evicts all that no sequence holds, and with `stored_too` discards the model's records.
  void reset(bool stored_too);
  // Empties the cache in memory without trusting its counts. Open sequences become invalid, and are not
  // closed.
  void discard_all();

  // Throws std::logic_error unless every count agrees with the trie and `held`, which are all open ones.
  void audit(const std::vector<const SequenceBlocks*>& held) const;

 private:
  std::optional<int> allocate(int pool);
  void copy(int pool, int from, int to);
  int& slot(SequenceBlocks& blocks, const BlockRef& ref) const;
  std::vector<BlockRef> with_ids(SequenceBlocks& blocks, std::vector<BlockRef> refs) const;
  std::vector<BlockRef> held_by(const SequenceBlocks& blocks) const;
  bool must_copy(const BlockRef& ref, int position) const;
  void fill(SequenceBlocks& blocks, const std::vector<BlockRef>& sources, int length);

  // These are in snapshots.cpp.
  void plan_snapshots(SequenceBlocks& blocks, const CacheRequest& request, const Match& match);
  void take_over(SequenceBlocks& blocks, TokenSpan tokens, Node* source);
  void rate(SequenceBlocks& blocks, Node& node, SnapshotUse use);
  Node* add_snapshot(SequenceBlocks& blocks, TokenSpan tail, int position, bool closing);
  void cache_prefix_at(SequenceBlocks& blocks, TokenSpan tokens, int position, SnapshotUse use,
                       bool closing = false);

  ModelRunner& runner_;
  const KvCacheSpec spec_;
  const bool prefix_caching_;
  Pools pools_;
  Trie trie_;
  uint64_t last_turn_ = 0;
  std::unique_ptr<KvTransfer> transfer_;  // may be null
};

}  // namespace sluice::engine
