// The prefixes held in memory: a trie of token blocks, and the snapshots at its nodes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "engine/kv_cache/digest.h"
#include "engine/kv_cache/observer.h"
#include "engine/kv_cache/pools.h"
#include "engine/kv_cache/spec.h"

namespace sluice::engine {

using TokenSpan = std::span<const Token>;

inline int common_length(TokenSpan a, TokenSpan b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

// One block of tokens. A node with fewer is a leaf, and its blocks may belong to a sequence that is still
// writing the positions after it. A root has no tokens, and stands for one cache salt.
struct Node {
  struct TokenOrder {
    bool operator()(TokenSpan a, TokenSpan b) const { return std::ranges::lexicographical_compare(a, b); }
  };

  Node* parent = nullptr;
  std::vector<Token> tokens;
  int end = 0;                     // tokens from the root to here
  Digest key{};                    // of the root's key and those tokens
  std::vector<BlockRef> blocks;    // one of each full-attention group
  std::vector<BlockRef> snapshot;  // all else that resuming at `end` takes; may be empty
  std::map<TokenSpan, std::unique_ptr<Node>, TokenOrder> children;  // a key views its child's tokens
  bool is_observed = false;                                         // as its root is
  int pins = 0;
  uint64_t used_at = 0;

  // Of the snapshot.
  double worth = 0;     // from 0 to 1
  double priority = 0;  // the lowest is evicted first
  uint64_t rated_at = 0;
  uint64_t turn = 0;  // the sequence that last had a use for it; 0 if shared
  bool is_shared = false;
  int resumes = 0;

  Node* child(TokenSpan exact) const;
  // A child that starts with as many of `wanted` as any does, or null if there is no child.
  Node* nearest_child(TokenSpan wanted) const;
};

std::vector<Digest> keys_of(std::span<Node* const> nodes);

// Snapshots are evicted by GreedyDual: a snapshot's priority is its worth, plus the priority of the last one
// to be evicted before it was used. One of little worth thus goes soon, and any other once it has long been
// idle. Leaves without a snapshot go first, the least recently used before the others.
//
// Any call that is not const may delete nodes that are neither pinned nor above a pinned one.
class Trie {
 public:
  Trie(const KvCacheSpec& spec, Pools& pools) : spec_(spec), pools_(pools) {}
  Trie(const Trie&) = delete;
  Trie& operator=(const Trie&) = delete;
  ~Trie() { delete_nodes(); }

  // Before any node is made. The observer is told of the blocks below that root.
  void observe(std::shared_ptr<CacheObserver> observer, const Digest& root);

  Node* find_root(const Digest& key) const;
  Node& root(const Digest& key);
  // Adds a child that does not exist yet, and keeps `blocks` for it.
  Node& insert(Node& parent, TokenSpan tokens, std::vector<BlockRef> blocks);
  void set_snapshot(Node& node, std::vector<BlockRef> refs);

  // Tells the observer, if the node is a full block.
  void report(BlockEvent event, const Node& node) const;

  void pin(Node& node);
  void unpin(Node& node);
  // Counts as a use of the node and its snapshot.
  void touch(Node& node);
  // Touches a node that has a snapshot, and sets that snapshot's worth and turn.
  void rate(Node& node, double worth, uint64_t turn);
  // Touches the turn's snapshots.
  void renew(uint64_t turn);
  // Makes the turn's snapshots the first to be evicted, until they are touched.
  void supersede(uint64_t turn);

  // Evicts a leaf or a snapshot that could make room in `pool`. False if there is none.
  bool evict(int pool);
  void clear();
  // Deletes every node, pinned or not, and leaves the pools alone.
  void discard_all();

  std::vector<const Node*> nodes() const;

 private:
  using Queue = std::set<std::pair<uint64_t, Node*>>;

  void delete_nodes();
  std::vector<Node*> snapshots_of(uint64_t turn) const;
  void set_priority(Node& node, double priority);
  bool frees_room(const Node& node, int pool) const;
  bool is_useless(const Node& node) const;
  void prune(Node* node);
  Node* erase(Node& leaf);
  void drop_snapshot(Node& node);

  const KvCacheSpec& spec_;
  Pools& pools_;
  std::map<Digest, std::unique_ptr<Node>> roots_;
  Queue leaves_;                                             // those without pins or a snapshot, oldest first
  std::set<std::tuple<double, uint64_t, Node*>> snapshots_;  // by priority and age
  Queue by_turn_;                                            // snapshots
  double evicted_priority_ = 0;
  uint64_t clock_ = 0;
  std::shared_ptr<CacheObserver> observer_;
  Digest observed_root_{};
};

}  // namespace sluice::engine
