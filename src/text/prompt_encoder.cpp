#include "text/prompt_encoder.h"

#include <algorithm>

namespace sluice::text {
namespace {

// For a smaller chunk, the cache lookup would cost more than it saves.
constexpr size_t kMinChunkBytes = 256;
// Past this size a chunk also ends at a line break, if the tokenizer allows it.
constexpr size_t kLongChunkBytes = 2048;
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

// True if no token spans a plain line end, and the start of a text is tokenized like the start of a line.
bool can_split_at_lines(const Tokenizer& tokenizer) {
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

// Special tokens that the tokenizer matches in every context, so that text can be split before them.
MultiStringMatcher safe_split_tokens(const Tokenizer& tokenizer) {
  std::vector<std::string> token_texts;
  for (const AddedToken& token : tokenizer.added_tokens()) {
    const bool bracketed = token.text.starts_with('<') || token.text.starts_with('[');
    if (token.special && token.ignores_context && bracketed) token_texts.push_back(token.text);
  }
  const MultiStringMatcher candidates(token_texts);
  const auto contains_candidate = [&](const AddedToken& token) {
    return candidates.find(token.text, 1) != std::string::npos;
  };
  return std::ranges::any_of(tokenizer.added_tokens(), contains_candidate) ? MultiStringMatcher()
                                                                           : candidates;
}

}  // namespace

PromptEncoder::PromptEncoder(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer),
      split_before_(safe_split_tokens(tokenizer)),
      splits_at_lines_(can_split_at_lines(tokenizer)),
      chunk_cache_(kCacheBytes, kEntryBytes) {}

// Depends only on the text before the split, so a conversation that grows keeps its chunk boundaries.
size_t PromptEncoder::end_of_chunk(std::string_view text, size_t start) const {
  size_t line_end = splits_at_lines_ ? start + kLongChunkBytes : text.size();
  // Searches for both kinds of split in growing windows: searching for just one could scan the whole text.
  for (size_t window = 2 * kLongChunkBytes;; window *= 2) {
    const std::string_view near = text.substr(0, start + window);
    while (line_end < near.size() && !(near[line_end] == '\n' && is_plain_line_end(text, line_end)))
      ++line_end;
    const size_t split = std::min(split_before_.find(near, start + kMinChunkBytes), line_end + 1);
    if (split <= near.size() || near.size() == text.size()) return std::min(split, text.size());
    if (window >= kMaxChunkBytes) return start + first_chunk_size(text.substr(start), kMaxChunkBytes);
  }
}

std::shared_ptr<const std::vector<Token>> PromptEncoder::encode_chunk(std::string_view chunk) const {
  return chunk_cache_.get(chunk, [&] {
    bytes_encoded_ += chunk.size();
    return tokenizer_.encode_escaped(chunk);
  });
}

EncodedPrompt PromptEncoder::encode(std::string_view text, std::span<const size_t> offsets) const {
  EncodedPrompt out;
  for (size_t start = 0; start < text.size();) {
    const size_t end = end_of_chunk(text, start);
    const auto tokens = encode_chunk(text.substr(start, end - start));
    for (; !offsets.empty() && offsets.front() <= end; offsets = offsets.subspan(1)) {
      const auto head = encode_chunk(text.substr(start, offsets.front() - start));
      auto shared = std::ranges::mismatch(*head, *tokens).in1 - head->begin();
      // The last token could merge with different text after the offset.
      if (shared > 0 && !tokenizer_.is_special((*head)[shared - 1])) --shared;
      out.shared_tokens.push_back(static_cast<int>(out.tokens.size() + shared));
    }
    out.tokens.insert(out.tokens.end(), tokens->begin(), tokens->end());
    start = end;
  }
  return out;
}

}  // namespace sluice::text
