// Tokenizes prompts in chunks and caches each chunk's tokens, so a multi-turn conversation only pays for its
// new text. The result equals tokenizing the whole text, unless 2 MiB of it contain no safe split point.
// Thread-safe.
#pragma once

#include <atomic>
#include <span>
#include <string_view>
#include <vector>

#include "text/lru_cache.h"
#include "text/multi_string_matcher.h"
#include "text/tokenizer.h"

namespace sluice::text {

struct EncodedPrompt {
  std::vector<Token> tokens;
  // For each requested offset: the number of leading tokens shared by every text that has the same bytes up
  // to that offset.
  std::vector<int> shared_tokens;
};

class PromptEncoder {
 public:
  // The tokenizer must outlive this.
  explicit PromptEncoder(const Tokenizer& tokenizer);

  // `text` may contain kEscapeMark. `offsets` are ascending and on character boundaries.
  EncodedPrompt encode(std::string_view text, std::span<const size_t> offsets = {}) const;

  // Bytes passed to the tokenizer so far, that is, the cache misses.
  size_t bytes_encoded() const { return bytes_encoded_; }

 private:
  size_t end_of_chunk(std::string_view text, size_t start) const;
  std::shared_ptr<const std::vector<Token>> encode_chunk(std::string_view chunk) const;

  const Tokenizer& tokenizer_;
  MultiStringMatcher split_before_;
  bool splits_at_lines_;
  mutable LruCache<std::vector<Token>> chunk_cache_;
  mutable std::atomic<size_t> bytes_encoded_ = 0;
};

}  // namespace sluice::text
