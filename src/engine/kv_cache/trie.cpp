#include "engine/kv_cache/trie.h"

#include <cstring>
#include <utility>

#include "base/current_error.h"
#include "base/log.h"

namespace sluice::engine {
namespace {

constexpr double kSuperseded = -1;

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

std::vector<Digest> keys_of(std::span<Node* const> nodes) {
  std::vector<Digest> keys;
  keys.reserve(nodes.size());
  for (const Node* node : nodes) keys.push_back(node->key);
  return keys;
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
  for (const BlockRef& ref : node.blocks) pools_.keep(ref);
  leaves_.erase({parent.used_at, &parent});
  leaves_.emplace(node.used_at, &node);
  const auto place = parent.children.emplace(node.tokens, std::move(owned)).first;
  report(BlockEvent::kStored, node);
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
  for (const BlockRef& ref : node.snapshot) pools_.keep(ref);
  if (!node.snapshot.empty()) leaves_.erase({node.used_at, &node});
  touch(node);
}

void Trie::report(BlockEvent event, const Node& node) const {
  if (observer_ && node.tokens.size() == kBlockTokens) observer_->on_block(event, short_hash(node));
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
  if (!node.snapshot.empty()) set_priority(node, evicted_priority_ + node.worth);
}

void Trie::rate(Node& node, double worth, uint64_t turn) {
  by_turn_.erase({node.turn, &node});
  node.turn = turn;
  node.worth = worth;
  if (turn != 0) by_turn_.emplace(turn, &node);
  touch(node);
}

void Trie::renew(uint64_t turn) {
  for (Node* node : snapshots_of(turn)) touch(*node);
}

void Trie::supersede(uint64_t turn) {
  for (Node* node : snapshots_of(turn)) set_priority(*node, kSuperseded);
}

// From the start of the conversation.
std::vector<Node*> Trie::snapshots_of(uint64_t turn) const {
  std::vector<Node*> found;
  for (auto entry = by_turn_.lower_bound({turn, nullptr}); entry != by_turn_.end() && entry->first == turn;
       ++entry)
    found.push_back(entry->second);
  std::ranges::sort(found, {}, &Node::end);
  return found;
}

void Trie::set_priority(Node& node, double priority) {
  snapshots_.erase({node.priority, node.rated_at, &node});
  node.priority = priority;
  node.rated_at = ++clock_;
  snapshots_.emplace(node.priority, node.rated_at, &node);
}

// Whether evicting the node's snapshot, and then the node if it is a leaf, lets go of an idle block that
// takes room from `pool`.
bool Trie::frees_room(const Node& node, int pool) const {
  const auto is_idle = [&](const BlockRef& ref) {
    return (pools_.is_shared() || ref.pool == pool) && pools_[ref].uses == 0;
  };
  return std::ranges::any_of(node.snapshot, is_idle) ||
         (node.children.empty() && std::ranges::any_of(node.blocks, is_idle));
}

bool Trie::evict(int pool) {
  const bool takes_leaves = pools_.is_shared() || spec_.is_full_attention(pool);
  if (takes_leaves && !leaves_.empty()) {
    prune(erase(*leaves_.begin()->second));
    return true;
  }
  const auto found = std::ranges::find_if(
      snapshots_, [&](const auto& entry) { return frees_room(*std::get<Node*>(entry), pool); });
  if (found == snapshots_.end()) return false;
  Node* node = std::get<Node*>(*found);
  evicted_priority_ = std::max(evicted_priority_, node->priority);
  drop_snapshot(*node);
  prune(node);
  return true;
}

void Trie::clear() {
  while (!snapshots_.empty()) {
    Node* node = std::get<Node*>(*snapshots_.begin());
    drop_snapshot(*node);
    prune(node);
  }
  while (!leaves_.empty()) prune(erase(*leaves_.begin()->second));
  // The blocks of running sequences stay, and the observer is then told only of those removed.
  if (observer_ && find_root(observed_root_) == nullptr) observer_->on_cleared();
}

void Trie::discard_all() {
  leaves_.clear();
  snapshots_.clear();
  by_turn_.clear();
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
  return node.blocks.empty() || (spec_.needs_snapshots() && node.tokens.size() < kBlockTokens);
}

// Queues or deletes a node that may have become a leaf without pins.
void Trie::prune(Node* node) {
  while (node != nullptr && node->pins == 0 && node->children.empty() && node->snapshot.empty()) {
    if (!is_useless(*node)) {
      leaves_.emplace(node->used_at, node);
      return;
    }
    node = erase(*node);
  }
}

// Returns the parent.
Node* Trie::erase(Node& leaf) {
  report(BlockEvent::kEvicted, leaf);
  if (is_announced(leaf)) observer_->on_removed(short_hash(leaf));
  for (const BlockRef& ref : leaf.blocks) pools_.unkeep(ref);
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
  for (const BlockRef& ref : node.snapshot) pools_.unkeep(ref);
  node.snapshot.clear();
  node.is_shared = false;
  node.resumes = 0;
  snapshots_.erase({node.priority, node.rated_at, &node});
  by_turn_.erase({std::exchange(node.turn, 0), &node});
}

}  // namespace sluice::engine
