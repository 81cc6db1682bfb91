// One cache for all layer kinds: lends pages and state to sequences, and remembers what they computed.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/cache/disk_cache.h"
#include "engine/cache/trie.h"
#include "engine/options.h"

namespace sluice::engine {

// What one sequence holds, from Cache::open to Cache::close. Only the cache changes it.
struct Lease {
  int position = 0;                         // tokens computed
  std::vector<std::vector<PageId>> tables;  // kNoId where a window has moved on
  StateSlot state = kNoId;
  StateSlot saved_state = kNoId;  // the state at `position`, while a draft is tried
  std::vector<Node*> path;        // the root, then a node for each whole page; the last is pinned
  std::vector<Record> unloaded;   // what must come from disk before the sequence can run

  // Its next `rows` positions as part of a batch. The tables are viewed, not copied.
  BatchSequence batch_sequence(int first_row, int rows) const;
};

// Where a prompt meets the cache. It lasts until the cache is next changed.
struct Match {
  Digest root{};
  std::vector<Node*> pages;  // the whole pages that agree with the prompt
  Node* source = nullptr;    // holds the checkpoint, or the partly filled page, at `position`
  int position = 0;          // where computing can resume
  int shared = 0;            // where the prompt leaves all that is cached
};

// `tokens` is always the sequence from its start.
class Cache {
 public:
  Cache(Program& program, bool prefix_caching, const DiskCacheOptions& disk,
        std::shared_ptr<CacheObserver> observer = nullptr);

  const Geometry& geometry() const { return geometry_; }
  bool prefix_caching() const { return prefix_caching_; }
  DiskCache* disk() { return disk_.get(); }  // may be null
  double usage() const;                      // the share of bytes that leases hold

  // Both take the tokens that may be skipped, which are fewer than the sequence's.
  Match match(std::string_view salt, TokenSpan reusable) const;
  // Room for `length` tokens, starting from the deepest prefix in memory or on disk. Nothing if that would
  // leave a group with fewer than `spare` pages.
  std::optional<Lease> open(const Match& match, TokenSpan reusable, int length, int spare);
  // Loads one unloaded record. After false, the lease can only be closed.
  bool load_next(Lease& lease, TokenSpan tokens);

  // Makes room to write up to `rows` more positions, and returns for how many there is room.
  int grow(Lease& lease, int rows);
  // Says that the tokens before `position` are computed, which offers their whole pages to others.
  void commit(Lease& lease, TokenSpan tokens, int position);
  // Lets others resume at `position`, if the lease still holds what that takes: recurrent state is had only
  // at the lease's own position. Renews what is there already.
  void checkpoint(Lease& lease, TokenSpan tokens, int position);
  // Gives up the pages that the windows have left behind.
  void slide(Lease& lease);

  // Lets a run be undone. False if there is no slot for a copy of the recurrent state.
  bool save_state(Lease& lease);
  // Ends what save_state began, and with `restore` goes back to the saved state.
  void end_saved_state(Lease& lease, bool restore);

  // With `remember`, others can resume where the lease ends.
  void close(Lease& lease, TokenSpan tokens, bool remember);
  // Forgets all that no lease holds.
  void reset();

  // Throws std::logic_error unless every count agrees with the trie and `leases`, which are all open ones.
  void audit(const std::vector<const Lease*>& leases) const;

 private:
  std::optional<int> allocate(int pool);
  int& slot(Lease& lease, const Block& block) const;
  std::vector<Block> with_ids(Lease& lease, std::vector<Block> blocks) const;
  bool has_room(const std::vector<Block>& sources, int position, int length, int spare) const;
  bool must_copy(const Block& block, int position) const;
  void fill(Lease& lease, const std::vector<Block>& sources, int length);
  Node* add_checkpoint(Lease& lease, TokenSpan tail, int position, bool closing);
  void remember_at(Lease& lease, TokenSpan tokens, int position, bool closing);

  Program& program_;
  const Geometry geometry_;
  const bool prefix_caching_;
  Digest model_key_{};
  std::vector<Pool> pools_;
  Trie trie_;
  std::unique_ptr<DiskCache> disk_;
};

}  // namespace sluice::engine
