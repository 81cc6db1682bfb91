#include "text/prompt_encoder.h"

#include <algorithm>

namespace sluice::text {
namespace {

// Pieces below this size would cost more to look up than to keep together.
constexpr size_t kShortestPiece = 256;
// Longer than this, a piece ends at a line if it can.
constexpr size_t kLongPiece = 2048;
constexpr size_t kCacheBytes = size_t{24} << 20;
constexpr size_t kEntryBytes = 128;

bool begins_word_or_tag(char byte) {
  return byte == '<' || (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z');
}

// Whether the line feed at `at` stands alone between a visible character and a word or tag.
bool is_plain_line_end(std::string_view text, size_t at) {
  if (at == 0 || at + 1 >= text.size() || text[at - 1] <= ' ' || text[at - 1] > '~') return false;
  return begins_word_or_tag(text[at + 1]);
}

// Whether no token reaches across a plain line end, and a text's start is encoded like a line's.
bool can_cut_at_lines(const Tokenizer& tokenizer) {
  for (Token token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.bytes(token);
    for (size_t i = 1; i < bytes.size(); ++i) {
      if (bytes[i - 1] == '\n' && begins_word_or_tag(bytes[i])) return false;
    }
  }
  for (const std::string before : {"one\n", "two.\n", "3\n", "<a>\n"}) {
    for (const std::string after : {"word", "Word", "<b>"}) {
      std::vector<Token> parts = tokenizer.encode(before, false);
      std::ranges::copy(tokenizer.encode(after, false), std::back_inserter(parts));
      if (parts != tokenizer.encode(before + after, false)) return false;
    }
  }
  return true;
}

// Special tokens that the tokenizer is sure to match wherever they are spelled.
MultiStringMatcher safe_cuts(const Tokenizer& tokenizer) {
  std::vector<std::string> spellings;
  for (const AddedToken& token : tokenizer.added_tokens()) {
    const bool bracketed = token.text.starts_with('<') || token.text.starts_with('[');
    if (token.special && token.ignores_context && bracketed) spellings.push_back(token.text);
  }
  const MultiStringMatcher candidates(spellings);
  const auto holds_one = [&](const AddedToken& token) {
    return candidates.find(token.text, 1) != std::string::npos;
  };
  return std::ranges::any_of(tokenizer.added_tokens(), holds_one) ? MultiStringMatcher() : candidates;
}

}  // namespace

PromptEncoder::PromptEncoder(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer),
      cut_before_(safe_cuts(tokenizer)),
      cuts_at_lines_(can_cut_at_lines(tokenizer)),
      pieces_(kCacheBytes, kEntryBytes) {}

// Depends only on the text up to the cut, so that a longer conversation is cut at the same places.
size_t PromptEncoder::end_of_piece(std::string_view text, size_t start) const {
  size_t line_end = cuts_at_lines_ ? start + kLongPiece : text.size();
  // Looks for both kinds of cut in growing windows: a search for one alone could cross the whole text.
  for (size_t window = 2 * kLongPiece;; window *= 2) {
    const std::string_view near = text.substr(0, start + window);
    while (line_end < near.size() && !(near[line_end] == '\n' && is_plain_line_end(text, line_end)))
      ++line_end;
    const size_t cut = std::min(cut_before_.find(near, start + kShortestPiece), line_end + 1);
    if (cut <= near.size() || near.size() == text.size()) return std::min(cut, text.size());
    if (window >= kLongestPiece) return start + first_piece(text.substr(start), kLongestPiece);
  }
}

std::shared_ptr<const std::vector<Token>> PromptEncoder::encode_piece(std::string_view piece) const {
  return pieces_.get(piece, [&] {
    bytes_encoded_ += piece.size();
    return tokenizer_.encode_marked(piece);
  });
}

EncodedPrompt PromptEncoder::encode(std::string_view text, std::span<const size_t> offsets) const {
  EncodedPrompt out;
  for (size_t start = 0; start < text.size();) {
    const size_t end = end_of_piece(text, start);
    const auto tokens = encode_piece(text.substr(start, end - start));
    for (; !offsets.empty() && offsets.front() <= end; offsets = offsets.subspan(1)) {
      const auto head = encode_piece(text.substr(start, offsets.front() - start));
      auto shared = std::ranges::mismatch(*head, *tokens).in1 - head->begin();
      // The last token could merge with whatever another text has next.
      if (shared > 0 && !tokenizer_.is_special((*head)[shared - 1])) --shared;
      out.shared_tokens.push_back(static_cast<int>(out.tokens.size() + shared));
    }
    out.tokens.insert(out.tokens.end(), tokens->begin(), tokens->end());
    start = end;
  }
  return out;
}

}  // namespace sluice::text
