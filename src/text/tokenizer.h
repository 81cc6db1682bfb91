// A Hugging Face tokenizer. Immutable once built, and so thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

struct SluiceTokenizer;

namespace sluice::text {

using Token = int32_t;

// A Unicode noncharacter that escapes added tokens: placed inside a token's text, it makes that text tokenize
// as ordinary characters. The mark itself produces no token. Two in a row encode one literal U+FDD0.
inline constexpr std::string_view kEscapeMark = "\xEF\xB7\x90";

// A token that is matched in the text before the rest is split.
struct AddedToken {
  Token id = 0;
  std::string text;
  bool special = false;
  bool ignores_context = false;  // matched whatever precedes it, so text can be split before it
};

// The tokenizer needs about 100 bytes of memory per input byte, so longer texts are encoded in chunks.
inline constexpr size_t kMaxChunkBytes = size_t{2} << 20;

// The length of the first chunk of `text`, at most `max_bytes`. The chunk ends before a word or a tag if one
// is near, and otherwise on a character boundary.
size_t first_chunk_size(std::string_view text, size_t max_bytes);

class TooManyTokens : public std::length_error {
 public:
  explicit TooManyTokens(size_t estimate) : std::length_error("the text is too long"), estimate(estimate) {}

  size_t estimate;
};

// The special tokens that the tokenizer's post-processor adds around a text, such as BOS and EOS.
struct PostProcessorTokens {
  std::vector<Token> prefix;
  std::vector<Token> suffix;
};

class Tokenizer {
 public:
  // Takes the text of a tokenizer.json. Throws std::runtime_error with the cause.
  explicit Tokenizer(std::string_view json);

  // `add_special_tokens` adds the `post_processor_tokens`.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;
  // For each token of `encode`, the characters of `text` that it starts and ends at. A token that the
  // post-processor adds has an empty range. For a text of at most kMaxChunkBytes.
  std::vector<std::pair<int, int>> offsets(std::string_view text, bool add_special_tokens) const;
  PostProcessorTokens post_processor_tokens() const;
  // Throws TooManyTokens if `text` is many times longer than `max_tokens`. Tokenizes only as much as is
  // needed to tell.
  void reject_if_far_too_long(std::string_view text, size_t max_tokens) const;
  // Encodes a text that may contain kEscapeMark. Adds no special tokens.
  std::vector<Token> encode_escaped(std::string_view text) const;
  // Tokens whose bytes are exactly `text`, whereas `encode` may add a prefix space or normalise.
  std::vector<Token> encode_continuation(std::string_view text) const;
  // Ids outside the vocabulary decode to nothing, and broken UTF-8 to U+FFFD.
  std::string decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // One more than the highest id. A model's own vocabulary may be padded beyond it.
  int size() const { return static_cast<int>(offsets_.size()) - 1; }
  // The token's detokenized bytes, which may be an incomplete UTF-8 character. Empty outside the vocabulary.
  std::string_view bytes(Token token) const;
  // The token's vocabulary entry, such as "Ġthe" (`convert_ids_to_tokens` in transformers).
  std::string piece(Token token) const;
  std::optional<Token> find(std::string_view piece) const;
  bool is_special(Token token) const;
  std::span<const AddedToken> added_tokens() const { return added_; }
  // Whether decoding drops the space that begins a text, as SentencePiece does.
  bool drops_first_space() const { return drops_first_space_; }

 private:
  friend class GrammarCompiler;

  std::vector<Token> encode_chunk(std::string_view text, bool add_special_tokens) const;

  std::shared_ptr<SluiceTokenizer> handle_;
  std::string bytes_;
  std::vector<uint32_t> offsets_;  // into bytes_, for each token and one more
  std::vector<bool> special_;
  std::vector<AddedToken> added_;
  bool drops_first_space_ = false;
};

}  // namespace sluice::text
