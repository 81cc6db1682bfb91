#include "engine/cache/trie.h"

#include <cstring>

namespace sluice::engine {
namespace {

bool is_announced(const Node& node) { return node.is_observed && node.tokens.size() == kPageTokens; }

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
Trie::~Trie() {
  const std::vector<const Node*> all = nodes();
  for (auto node = all.rbegin(); node != all.rend(); ++node) {
    if ((*node)->parent != nullptr) (*node)->parent->children.extract((*node)->tokens);
  }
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

Node& Trie::insert(Node& parent, TokenSpan tokens, std::vector<Block> pages) {
  auto owned = std::make_unique<Node>(Node{.parent = &parent,
                                           .tokens = {tokens.begin(), tokens.end()},
                                           .end = parent.end + static_cast<int>(tokens.size()),
                                           .key = extend(parent.key, tokens),
                                           .pages = std::move(pages),
                                           .is_observed = parent.is_observed,
                                           .used_at = ++clock_});
  Node& node = *owned;
  for (const Block& block : node.pages) pools_[block.pool].keep(block.id);
  leaves_.erase({parent.used_at, &parent});
  leaves_.emplace(node.used_at, &node);
  const auto place = parent.children.emplace(node.tokens, std::move(owned)).first;
  if (is_announced(node)) {
    observer_->on_stored(short_hash(node), parent.end > 0 ? std::optional(short_hash(parent)) : std::nullopt,
                         tokens);
  }

  if (!geometry_.needs_checkpoints() && place != parent.children.begin()) {
    Node& before = *std::prev(place)->second;
    if (common_length(before.tokens, tokens) == std::ssize(before.tokens)) erase(before);
  }
  return node;
}

void Trie::set_checkpoint(Node& node, std::vector<Block> blocks) {
  node.checkpoint = std::move(blocks);
  for (const Block& block : node.checkpoint) pools_[block.pool].keep(block.id);
  touch(node);
}

void Trie::pin(Node& node) {
  leaves_.erase({node.used_at, &node});
  ++node.pins;
}

void Trie::unpin(Node& node) {
  --node.pins;
  node.used_at = ++clock_;
  settle(&node);
}

void Trie::touch(Node& node) {
  const bool is_queued = leaves_.erase({node.used_at, &node}) > 0;
  node.used_at = ++clock_;
  if (is_queued) leaves_.emplace(node.used_at, &node);
  if (node.checkpoint.empty()) return;
  checkpoints_.erase({node.checkpoint_used_at, &node});
  node.checkpoint_used_at = clock_;
  checkpoints_.emplace(clock_, &node);
}

bool Trie::evict(int pool) {
  if (pool != geometry_.state_pool() && geometry_.window(pool) == 0) {
    if (leaves_.empty()) return false;
    settle(erase(*leaves_.begin()->second));
    return true;
  }
  const auto is_idle = [&](const Block& block) {
    return block.pool == pool && pools_[pool][block.id].uses == 0;
  };
  const auto found = std::ranges::find_if(checkpoints_, [&](const auto& entry) {
    return std::ranges::any_of(entry.second->checkpoint, is_idle);
  });
  if (found == checkpoints_.end()) return false;
  Node* node = found->second;
  drop_checkpoint(*node);
  settle(node);
  return true;
}

void Trie::clear() {
  while (!leaves_.empty()) settle(erase(*leaves_.begin()->second));
  while (!checkpoints_.empty()) drop_checkpoint(*checkpoints_.begin()->second);
  // The pages of running sequences stay, and then the observer hears only of those that went.
  if (observer_ && find_root(observed_root_) == nullptr) observer_->on_cleared();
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

// A whole page with no checkpoint below it stays, because it shows where a later prompt diverges.
bool Trie::is_useless(const Node& node) const {
  if (!node.checkpoint.empty()) return false;
  return node.pages.empty() || (geometry_.needs_checkpoints() && node.tokens.size() < kPageTokens);
}

// Queues or deletes a node that may have become a leaf without pins.
void Trie::settle(Node* node) {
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
  drop_checkpoint(leaf);
  for (const Block& block : leaf.pages) pools_[block.pool].unkeep(block.id);
  leaves_.erase({leaf.used_at, &leaf});
  Node* parent = leaf.parent;
  if (parent == nullptr) {
    roots_.extract(leaf.key);
    return nullptr;
  }
  // Using a node uses all above it. They learn of that here, which spares a walk on every use.
  parent->used_at = std::max(parent->used_at, leaf.used_at);
  parent->children.extract(leaf.tokens);
  return parent;
}

void Trie::drop_checkpoint(Node& node) {
  for (const Block& block : node.checkpoint) pools_[block.pool].unkeep(block.id);
  node.checkpoint.clear();
  checkpoints_.erase({node.checkpoint_used_at, &node});
}

}  // namespace sluice::engine
