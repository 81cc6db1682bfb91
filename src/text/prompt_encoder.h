// Encodes prompts piece by piece and remembers the pieces, so that a conversation which is sent again costs
// only what is new in it. The result is that of encoding the whole text, unless 2 MiB of it have no safe cut.
// Any thread may use it.
#pragma once

#include <atomic>
#include <span>
#include <string_view>
#include <vector>

#include "text/multi_string_matcher.h"
#include "text/recent.h"
#include "text/tokenizer.h"

namespace sluice::text {

struct EncodedPrompt {
  std::vector<Token> tokens;
  // For each offset asked about: how many tokens any text with the same bytes before that offset shares.
  std::vector<int> shared_tokens;
};

class PromptEncoder {
 public:
  // The tokenizer must outlive this.
  explicit PromptEncoder(const Tokenizer& tokenizer);

  // `text` may have marks. `offsets` ascend, and lie between characters.
  EncodedPrompt encode(std::string_view text, std::span<const size_t> offsets = {}) const;

  // How much text has gone to the tokenizer so far.
  size_t bytes_encoded() const { return bytes_encoded_; }

 private:
  size_t end_of_piece(std::string_view text, size_t start) const;
  std::shared_ptr<const std::vector<Token>> encode_piece(std::string_view piece) const;

  const Tokenizer& tokenizer_;
  MultiStringMatcher cut_before_;
  bool cuts_at_lines_;
  mutable Recent<std::vector<Token>> pieces_;
  mutable std::atomic<size_t> bytes_encoded_ = 0;
};

}  // namespace sluice::text
