#include "text/tokenizer.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "text/bridge_call.h"
#include "text/segment_break.h"
#include "text/utf8.h"

namespace sluice::text {
namespace {

std::vector<Token> to_tokens(const std::string& bytes) {
  std::vector<Token> tokens(bytes.size() / sizeof(Token));
  if (!tokens.empty()) std::memcpy(tokens.data(), bytes.data(), bytes.size());
  return tokens;
}

}  // namespace

size_t first_chunk_size(std::string_view text, size_t max_bytes) {
  constexpr size_t kNear = 2048;
  if (text.size() <= max_bytes) return text.size();
  const size_t near_end = max_bytes - std::min(kNear, max_bytes / 2);
  const std::string_view tail = text.substr(near_end, max_bytes - near_end);
  const size_t word = tail.find_last_of(" <[");
  return near_end + (word != std::string_view::npos ? word : character_start(tail, tail.size() - 1));
}

Tokenizer::Tokenizer(std::string_view json) {
  BridgeCall call;
  handle_.reset(call.check(sluice_tokenizer_new(bridge_bytes(json), call.output())), sluice_tokenizer_free);
  const std::string table = call.text(sluice_tokenizer_vocabulary(handle_.get(), call.output()));

  offsets_.push_back(0);
  for (size_t at = 0; at < table.size();) {
    uint32_t word = 0;
    std::memcpy(&word, table.data() + at, sizeof(word));
    const std::string_view token_bytes(table.data() + at + sizeof(word), word % kSluiceTokenIgnoresContext);
    const bool special = (word & kSluiceTokenSpecial) != 0;
    if ((word & kSluiceTokenAdded) != 0) {
      added_.push_back({size(), piece(size()), special, (word & kSluiceTokenIgnoresContext) != 0});
    }
    special_.push_back(special);
    bytes_ += token_bytes;
    offsets_.push_back(bytes_.size());
    at += sizeof(word) + token_bytes.size();
  }

  for (Token token = 0; token < size(); ++token) {
    if (bytes(token).size() < 2 || bytes(token)[0] != ' ' || bytes(token)[1] < 'a') continue;
    drops_first_space_ = !decode({&token, 1}, false).starts_with(' ');
    break;
  }
}

std::vector<Token> Tokenizer::encode_chunk(std::string_view text, bool add_special_tokens) const {
  BridgeCall call;
  return to_tokens(call.text(
      sluice_tokenizer_encode(handle_.get(), bridge_bytes(text), add_special_tokens, call.output())));
}

std::vector<std::pair<int, int>> Tokenizer::offsets(std::string_view text, bool add_special_tokens) const {
  BridgeCall call;
  const std::vector<int32_t> ends = to_tokens(call.text(
      sluice_tokenizer_offsets(handle_.get(), bridge_bytes(text), add_special_tokens, call.output())));
  std::vector<std::pair<int, int>> ranges;
  ranges.reserve(ends.size() / 2);
  for (size_t at = 0; at < ends.size(); at += 2) ranges.emplace_back(ends[at], ends[at + 1]);
  return ranges;
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (text.size() <= kMaxChunkBytes) return encode_chunk(text, add_special_tokens);
  auto [tokens, suffix] = add_special_tokens ? post_processor_tokens() : PostProcessorTokens();
  while (!text.empty()) {
    const size_t size = first_chunk_size(text, kMaxChunkBytes);
    std::ranges::copy(encode_chunk(text.substr(0, size), false), std::back_inserter(tokens));
    text.remove_prefix(size);
  }
  tokens.insert(tokens.end(), suffix.begin(), suffix.end());
  return std::move(tokens);
}

PostProcessorTokens Tokenizer::post_processor_tokens() const {
  const std::vector<Token> with_special = encode_chunk("a", true);
  const auto text = std::ranges::search(with_special, encode_chunk("a", false));
  return {{with_special.begin(), text.begin()}, {text.end(), with_special.end()}};
}

void Tokenizer::reject_if_far_too_long(std::string_view text, size_t max_tokens) const {
  // Agents trim their history by the excess in the error message, so a prompt that is only slightly too long
  // must be counted exactly, not estimated.
  constexpr size_t kExactBytesPerToken = 8;
  constexpr size_t kSampleBytes = size_t{64} << 10;
  constexpr size_t kMaxExtraTokensPerSplit = 64;
  if (text.size() <= kSampleBytes || text.size() / kExactBytesPerToken <= max_tokens) return;
  size_t tokens = 0;
  for (size_t read = 0, splits = 1; read < text.size(); ++splits) {
    const size_t size = first_chunk_size(text.substr(read), kSampleBytes);
    tokens += encode_escaped(text.substr(read, size)).size();
    read += size;
    if (tokens > max_tokens + splits * kMaxExtraTokensPerSplit)
      throw TooManyTokens(tokens * text.size() / read);
  }
}

std::vector<Token> Tokenizer::encode_escaped(std::string_view text) const {
  const auto encode_segment = [&](std::string_view segment) {
    if (segment.find(kEscapeMark) == std::string_view::npos) return encode(segment, false);
    BridgeCall call;
    return to_tokens(call.text(
        sluice_tokenizer_encode_marked(handle_.get(), bridge_bytes(segment), U'\uFDD0', call.output())));
  };
  std::vector<Token> tokens;
  for (;;) {
    const size_t end = find_segment_break(text);
    std::ranges::copy(encode_segment(text.substr(0, end)), std::back_inserter(tokens));
    if (end == std::string_view::npos) return tokens;
    text.remove_prefix(end + kSegmentBreak.size());
  }
}

std::vector<Token> Tokenizer::encode_continuation(std::string_view text) const {
  std::vector<Token> tokens = encode(text, false);
  std::string decoded;
  for (const Token token : tokens) decoded += bytes(token);
  if (decoded == text) return tokens;

  std::unordered_map<std::string_view, Token> by_bytes;
  size_t longest = 0;
  for (Token token = 0; token < size(); ++token) {
    by_bytes[bytes(token)] = token;
    longest = std::max(longest, bytes(token).size());
  }
  tokens.clear();
  while (!text.empty()) {
    size_t length = std::min(longest, text.size());
    while (length > 1 && !by_bytes.contains(text.substr(0, length))) --length;
    if (const auto found = by_bytes.find(text.substr(0, length)); found != by_bytes.end())
      tokens.push_back(found->second);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special_tokens) const {
  BridgeCall call;
  return call.text(sluice_tokenizer_decode(handle_.get(), tokens.data(), tokens.size(), skip_special_tokens,
                                           call.output()));
}

std::string_view Tokenizer::bytes(Token token) const {
  if (token < 0 || token >= size()) return {};
  return std::string_view(bytes_).substr(offsets_[token], offsets_[token + 1] - offsets_[token]);
}

std::string Tokenizer::piece(Token token) const {
  BridgeCall call;
  return call.text(sluice_tokenizer_piece(handle_.get(), token, call.output()));
}

std::optional<Token> Tokenizer::find(std::string_view piece) const {
  const Token token = sluice_tokenizer_find(handle_.get(), bridge_bytes(piece));
  return token < 0 ? std::nullopt : std::optional(token);
}

bool Tokenizer::is_special(Token token) const { return token >= 0 && token < size() && special_[token]; }

}  // namespace sluice::text
