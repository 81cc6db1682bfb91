// The names of records in a KvConnector.
#pragma once

#include <vector>

#include "engine/kv_cache/trie.h"

namespace sluice::engine {

// Attention is split at this many positions, so longer prefixes depend on more arithmetic than shorter ones.
inline constexpr int kShortPrefix = 1024;

// Stands for a model's content, the layout of its blocks and the arithmetic that fills them. The second part
// is apart so that a server with a short context, which cannot measure it, shares the rest.
struct LayoutId {
  Digest of_short_prefixes{};
  Digest of_long_prefixes{};
};

struct Record {
  Digest key{};
  BlockRef ref;
};

// Of the block or state of `pool` after `end` tokens, whose key in the trie is `prefix`.
Digest record_key(const LayoutId& layout, const Digest& prefix, int end, int pool);

// The records of one token sequence's prefixes.
class RecordKeys {
 public:
  // `whole` has the trie's key of the root, and then those of any number of the first whole blocks.
  RecordKeys(const LayoutId& layout, std::vector<Digest> whole, TokenSpan tokens)
      : layout_(layout), tokens_(tokens), whole_(std::move(whole)) {}

  // Of a block in the prefix of `end` tokens.
  Digest of(const BlockRef& ref, int end);

 private:
  Digest prefix(int end);

  LayoutId layout_;
  TokenSpan tokens_;
  std::vector<Digest> whole_;
};

}  // namespace sluice::engine
