// Finds where the last tokens of a sequence occurred before, in time that does not grow with the text.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "graph/inputs.h"

namespace sluice::engine {

struct SuffixMatch {
  int end = 0;                // the position of the token that followed
  int length = 0;             // 0 if there is no match
  bool is_ambiguous = false;  // another token followed an equally long match
};

// Hash chains over n-grams of a few lengths, as in an LZ77 compressor. It keeps no tokens: each call is given
// the same text, which may have grown.
class SuffixIndex {
 public:
  // It stays correct beyond `capacity` tokens, but misses more matches.
  explicit SuffixIndex(size_t capacity);

  size_t capacity() const { return latest_.size(); }
  // Indexes the tokens that are new. `find` sees them only when it is given the same `seed`, or by chance.
  void extend(std::span<const Token> text, uint64_t seed = 0);
  // The longest match, of up to `max_length`, for the end of `query`. Of equally long ones it prefers that
  // with the commonest next token, and then the latest. `may_use` can rule out a match by its end.
  SuffixMatch find(std::span<const Token> text, std::span<const Token> query, int max_length,
                   uint64_t seed = 0, const std::function<bool(int)>& may_use = {}) const;

 private:
  static constexpr std::array kOrders = {8, 3, 1};
  static constexpr int kEntriesPerToken = kOrders.size();

  size_t bucket(std::span<const Token> ngram, uint64_t seed) const;

  // Entry `end * kEntriesPerToken + i` stands for the kOrders[i] tokens before `end`.
  std::vector<int32_t> latest_;    // by bucket
  std::vector<int32_t> previous_;  // by entry: the one before it in its bucket
};

}  // namespace sluice::engine
