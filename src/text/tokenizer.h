// A Hugging Face tokenizer. Immutable once built, so any thread may use it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

struct SluiceTokenizer;

namespace sluice::text {

using Token = int32_t;

// A Unicode noncharacter. Inside the spelling of an added token it keeps that spelling ordinary text, and is
// not itself encoded. Two in a row stand for the character.
inline constexpr std::string_view kMark = "\xEF\xB7\x90";

// A token that is matched in the text before the rest is split.
struct AddedToken {
  Token id = 0;
  std::string text;
  bool special = false;
  bool ignores_context = false;  // a text may be cut before it and encoded in two parts
};

// The tokenizer takes a hundred bytes of memory for each byte of a text, so a longer one goes in pieces.
inline constexpr size_t kLongestPiece = size_t{2} << 20;

// The length of the first piece of `text`, which is at most `most_bytes`. It ends before a word or a marker
// if one is near, and else between characters.
size_t first_piece(std::string_view text, size_t most_bytes);

class TooManyTokens : public std::length_error {
 public:
  explicit TooManyTokens(size_t estimate) : std::length_error("the text is too long"), estimate(estimate) {}

  size_t estimate;
};

// What a tokenizer puts around a whole text, such as a first <bos>.
struct Frame {
  std::vector<Token> opening;
  std::vector<Token> closing;
};

class Tokenizer {
 public:
  // Takes the text of a tokenizer.json. Throws std::runtime_error with the cause.
  explicit Tokenizer(std::string_view json);

  // `add_special_tokens` adds the frame.
  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;
  Frame frame() const;
  // Throws TooManyTokens if `text` has many times `most_tokens`, having encoded only enough of it to know.
  void refuse_far_beyond(std::string_view text, size_t most_tokens) const;
  // For a text with marks in it. Adds nothing around it.
  std::vector<Token> encode_marked(std::string_view text) const;
  // Tokens whose bytes are exactly `text`, where `encode` might put a space first or normalise.
  std::vector<Token> encode_continuation(std::string_view text) const;
  // Ids outside the vocabulary decode to nothing, and broken UTF-8 to U+FFFD.
  std::string decode(std::span<const Token> tokens, bool skip_special_tokens) const;

  // One more than the highest id. A model's own vocabulary may be padded beyond it.
  int size() const { return static_cast<int>(offsets_.size()) - 1; }
  // What the token adds to a text, which may be part of a character. Empty outside the vocabulary.
  std::string_view bytes(Token token) const;
  // The token as the vocabulary spells it, such as "Ġthe".
  std::string piece(Token token) const;
  std::optional<Token> find(std::string_view piece) const;
  bool is_special(Token token) const;
  std::span<const AddedToken> added_tokens() const { return added_; }
  // Whether decoding drops the space that begins a text, as SentencePiece does.
  bool drops_first_space() const { return drops_first_space_; }

 private:
  friend class Grammars;

  std::vector<Token> encode_piece(std::string_view text, bool add_special_tokens) const;

  std::shared_ptr<SluiceTokenizer> handle_;
  std::string bytes_;
  std::vector<uint32_t> offsets_;  // into bytes_, for each token and one more
  std::vector<bool> special_;
  std::vector<AddedToken> added_;
  bool drops_first_space_ = false;
};

}  // namespace sluice::text
