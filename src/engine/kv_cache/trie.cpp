#include "engine/kv_cache/trie.h"

#include <cstring>

#include "base/current_error.h"
#include "base/log.h"

namespace sluice::engine {
namespace {

bool is_announced(const Node& node) { return node.is_observed && node.tokens.size() == kBlockTokens; }

uint64_t short_hash(const Node& node) {
  uint64_t hash = 0;
  std::memcpy(&hash, node.key.data(), sizeof(hash));
  return hash;
}

}  // namespace

Node* Node::child(TokenSpan exact) const {
  const auto found = children.find(exact);
  return found == children.end() ? nullptr : found->second.get();
}

Node* Node::nearest_child(TokenSpan wanted) const {
  if (children.empty()) return nullptr;
  const auto after = children.lower_bound(wanted);
  if (after == children.begin()) return after->second.get();
  const auto before = std::prev(after);
  const bool take_before =
      after == children.end() || common_length(before->first, wanted) > common_length(after->first, wanted);
  return (take_before ? before : after)->second.get();
}

// Leaf by leaf, since nested destructors would overflow the stack on a long prefix.
void Trie::delete_nodes() {
  const std::vector<const Node*> all = nodes();
  for (auto node = all.rbegin(); node != all.rend(); ++node) {
    if ((*node)->parent != nullptr) (*node)->parent->children.extract((*node)->tokens);
  }
  roots_.clear();
}

void Trie::observe(std::shared_ptr<CacheObserver> observer, const Digest& root) {
  observer_ = std::move(observer);
  observed_root_ = root;
}

Node* Trie::find_root(const Digest& key) const {
  const auto found = roots_.find(key);
  return found == roots_.end() ? nullptr : found->second.get();
}

Node& Trie::root(const Digest& key) {
  std::unique_ptr<Node>& node = roots_[key];
  if (!node)
    node = std::make_unique<Node>(Node{.key = key, .is_observed = observer_ && key == observed_root_});
  return *node;
}

Node& Trie::insert(Node& parent, TokenSpan tokens, std::vector<BlockRef> blocks) {
  auto owned = std::make_unique<Node>(Node{.parent = &parent,
                                           .tokens = {tokens.begin(), tokens.end()},
                                           .end = parent.end + static_cast<int>(tokens.size()),
                                           .key = extend(parent.key, tokens),
                                           .blocks = std::move(blocks),
                                           .is_observed = parent.is_observed,
                                           .used_at = ++clock_});
  Node& node = *owned;
  for (const BlockRef& ref : node.blocks) pools_[ref.pool].keep(ref.id);
  leaves_.erase({parent.used_at, &parent});
  leaves_.emplace(node.used_at, &node);
  const auto place = parent.children.emplace(node.tokens, std::move(owned)).first;
  if (is_announced(node)) {
    observer_->on_stored(short_hash(node), parent.end > 0 ? std::optional(short_hash(parent)) : std::nullopt,
                         tokens);
  }

  if (!spec_.needs_snapshots() && place != parent.children.begin()) {
    Node& before = *std::prev(place)->second;
    if (common_length(before.tokens, tokens) == std::ssize(before.tokens)) erase(before);
  }
  return node;
}

void Trie::set_snapshot(Node& node, std::vector<BlockRef> refs) {
  node.snapshot = std::move(refs);
  for (const BlockRef& ref : node.snapshot) pools_[ref.pool].keep(ref.id);
  touch(node);
}

void Trie::pin(Node& node) {
  leaves_.erase({node.used_at, &node});
  ++node.pins;
}

void Trie::unpin(Node& node) {
  --node.pins;
  node.used_at = ++clock_;
  prune(&node);
}

void Trie::touch(Node& node) {
  const bool is_queued = leaves_.erase({node.used_at, &node}) > 0;
  node.used_at = ++clock_;
  if (is_queued) leaves_.emplace(node.used_at, &node);
  if (node.snapshot.empty()) return;
  snapshots_.erase({node.snapshot_used_at, &node});
  node.snapshot_used_at = clock_;
  snapshots_.emplace(clock_, &node);
}

bool Trie::evict(int pool) {
  if (pool != spec_.state_pool() && spec_.window(pool) == 0) {
    if (leaves_.empty()) return false;
    prune(erase(*leaves_.begin()->second));
    return true;
  }
  const auto is_idle = [&](const BlockRef& ref) {
    return ref.pool == pool && pools_[pool][ref.id].uses == 0;
  };
  const auto found = std::ranges::find_if(
      snapshots_, [&](const auto& entry) { return std::ranges::any_of(entry.second->snapshot, is_idle); });
  if (found == snapshots_.end()) return false;
  Node* node = found->second;
  drop_snapshot(*node);
  prune(node);
  return true;
}

void Trie::clear() {
  while (!leaves_.empty()) prune(erase(*leaves_.begin()->second));
  while (!snapshots_.empty()) drop_snapshot(*snapshots_.begin()->second);
  // The blocks of running sequences stay, and the observer is then told only of those removed.
  if (observer_ && find_root(observed_root_) == nullptr) observer_->on_cleared();
}

void Trie::discard_all() {
  leaves_.clear();
  snapshots_.clear();
  delete_nodes();
  try {
    if (observer_) observer_->on_cleared();
  } catch (...) {
    // The observer may be the very thing that failed, and recovering must not fail again.
    log::error("cannot publish that the KV cache was cleared: " + current_error());
  }
}

// Parents come before their children.
std::vector<const Node*> Trie::nodes() const {
  std::vector<const Node*> all;
  all.reserve(roots_.size());
  for (const auto& [key, root] : roots_) all.push_back(root.get());
  for (size_t i = 0; i < all.size(); ++i) {
    for (const auto& [tokens, child] : all[i]->children) all.push_back(child.get());
  }
  return all;
}

// A whole block with no snapshot below it stays, because it shows where a later prompt diverges.
bool Trie::is_useless(const Node& node) const {
  if (!node.snapshot.empty()) return false;
  return node.blocks.empty() || (spec_.needs_snapshots() && node.tokens.size() < kBlockTokens);
}

// Queues or deletes a node that may have become a leaf without pins.
void Trie::prune(Node* node) {
  while (node != nullptr && node->pins == 0 && node->children.empty()) {
    if (!is_useless(*node)) {
      leaves_.emplace(node->used_at, node);
      return;
    }
    node = erase(*node);
  }
}

// Returns the parent.
Node* Trie::erase(Node& leaf) {
  if (is_announced(leaf)) observer_->on_removed(short_hash(leaf));
  drop_snapshot(leaf);
  for (const BlockRef& ref : leaf.blocks) pools_[ref.pool].unkeep(ref.id);
  leaves_.erase({leaf.used_at, &leaf});
  Node* parent = leaf.parent;
  if (parent == nullptr) {
    roots_.extract(leaf.key);
    return nullptr;
  }
  // Using a node uses its ancestors too. Passing the time up only here saves a walk on every use.
  parent->used_at = std::max(parent->used_at, leaf.used_at);
  parent->children.extract(leaf.tokens);
  return parent;
}

void Trie::drop_snapshot(Node& node) {
  for (const BlockRef& ref : node.snapshot) pools_[ref.pool].unkeep(ref.id);
  node.snapshot.clear();
  snapshots_.erase({node.snapshot_used_at, &node});
}

}  // namespace sluice::engine
