#include "engine/spec_decode/suffix_lookup.h"

#include <algorithm>
#include <cstring>

namespace sluice::engine {
namespace {

constexpr Token kEndOfReply = -1;
constexpr int kSegments = 2;
// A shorter reply, such as each step of a beam search, has nothing worth drafting.
constexpr int kMinReplyTokens = 4;
// The end of the prompt is kept with a reply, so that the same question finds its answer's first tokens.
constexpr int kPromptTokens = 16;
// Among all replies, nearly any shorter match is chance.
constexpr int kMinCorpusMatch = 2;

uint64_t seed_of(const Digest& salt) {
  uint64_t seed = 0;
  std::memcpy(&seed, salt.data(), sizeof seed);
  return seed;
}

}  // namespace

const SuffixLookup::OpenRequest& SuffixLookup::indexed(RequestId id, std::string_view salt,
                                                       std::span<const Token> tokens) {
  auto found = requests_.find(id);
  if (found == requests_.end())
    found = requests_.emplace(id, OpenRequest{extend(Digest{}, salt), SuffixIndex(1)}).first;
  SuffixIndex& index = found->second.index;
  if (index.capacity() < tokens.size()) index = SuffixIndex(2 * tokens.size());
  index.extend(tokens);
  return found->second;
}

LookupDraft SuffixLookup::propose(RequestId id, std::string_view salt, std::span<const Token> tokens,
                                  int max_tokens) {
  const OpenRequest& request = indexed(id, salt, tokens);
  SuffixMatch best = request.index.find(tokens, tokens, options_.max_match);
  std::span<const Token> source = tokens;
  for (const Segment& segment : corpus_) {
    const auto has_same_salt = [&](int end) {
      return std::prev(std::ranges::upper_bound(segment.replies, end, {}, &Segment::Reply::start))->salt ==
             request.salt;
    };
    const SuffixMatch match =
        segment.index.find(segment.tokens, tokens, options_.max_match, seed_of(request.salt), has_same_salt);
    if (match.length <= best.length || match.length < std::min(kMinCorpusMatch, options_.max_match)) continue;
    best = match;
    source = segment.tokens;
  }
  if (best.length < std::max(1, options_.min_match)) return {};

  LookupDraft draft{.match_length = best.length,
                    .is_ambiguous = best.is_ambiguous,
                    .is_from_corpus = source.data() != tokens.data()};
  // A match near the sequence's own end continues into the draft itself, as a loop does.
  const std::span following = source.subspan(best.end);
  for (int i = 0; i < max_tokens && following[i % following.size()] >= 0; ++i)
    draft.tokens.push_back(following[i % following.size()]);
  return draft;
}

void SuffixLookup::add_reply(std::string_view salt, std::span<const Token> tokens, int prompt_length) {
  const auto max_tokens = static_cast<size_t>(options_.corpus_tokens / kSegments);
  const auto max_replies = static_cast<size_t>(options_.max_cached_requests / kSegments);
  if (std::ssize(tokens) - prompt_length < kMinReplyTokens || max_tokens <= kMinReplyTokens) return;
  if (options_.max_cached_requests == 0) return;
  tokens = tokens.subspan(std::max(0, prompt_length - kPromptTokens));
  tokens = tokens.last(std::min(tokens.size(), max_tokens - 1));

  if (corpus_.empty() || corpus_.front().tokens.size() + tokens.size() >= max_tokens ||
      corpus_.front().replies.size() >= max_replies) {
    if (std::ssize(corpus_) == std::min(kSegments, options_.max_cached_requests)) corpus_.pop_back();
    corpus_.push_front({SuffixIndex(max_tokens)});
  }
  Segment& segment = corpus_.front();
  segment.replies.push_back({static_cast<int>(segment.tokens.size()), extend(Digest{}, salt)});
  segment.tokens.insert(segment.tokens.end(), tokens.begin(), tokens.end());
  segment.tokens.push_back(kEndOfReply);
  segment.index.extend(segment.tokens, seed_of(segment.replies.back().salt));
}

size_t SuffixLookup::corpus_tokens() const {
  size_t tokens = 0;
  for (const Segment& segment : corpus_) tokens += segment.tokens.size();
  return tokens;
}

}  // namespace sluice::engine
