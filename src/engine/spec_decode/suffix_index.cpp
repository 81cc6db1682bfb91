#include "engine/spec_decode/suffix_index.h"

#include <algorithm>
#include <bit>

namespace sluice::engine {
namespace {

constexpr int32_t kNoEntry = -1;
// Of each chain, only the latest entries are compared.
constexpr int kMaxCandidates = 48;

int common_suffix(std::span<const Token> a, std::span<const Token> b, int max_length) {
  b = b.last(std::min<size_t>(b.size(), max_length));
  return static_cast<int>(std::mismatch(a.rbegin(), a.rend(), b.rbegin(), b.rend()).first - a.rbegin());
}

// `ends` are those of equally long matches, the latest first.
SuffixMatch vote(std::span<const Token> text, std::span<const int> ends, int length) {
  const auto votes = [&](int end) {
    return std::ranges::count_if(ends, [&](int other) { return text[other] == text[end]; });
  };
  const int end = *std::ranges::max_element(ends, {}, votes);
  return {end, length, votes(end) < std::ssize(ends)};
}

}  // namespace

SuffixIndex::SuffixIndex(size_t capacity) : latest_(std::bit_ceil(capacity), kNoEntry) {}

size_t SuffixIndex::bucket(std::span<const Token> ngram, uint64_t seed) const {
  uint64_t hash = seed + ngram.size();
  for (const Token token : ngram)
    hash = (std::rotl(hash, 23) ^ static_cast<uint32_t>(token)) * 0x9e3779b97f4a7c15;
  return hash >> 32 & (latest_.size() - 1);
}

void SuffixIndex::extend(std::span<const Token> text, uint64_t seed) {
  for (size_t end = previous_.size() / kEntriesPerToken; end < text.size(); ++end) {
    for (const size_t order : kOrders) {
      const auto entry = static_cast<int32_t>(previous_.size());
      previous_.push_back(kNoEntry);
      if (order > end) continue;
      int32_t& latest = latest_[bucket(text.subspan(end - order, order), seed)];
      previous_.back() = latest;
      latest = entry;
    }
  }
}

SuffixMatch SuffixIndex::find(std::span<const Token> text, std::span<const Token> query, int max_length,
                              uint64_t seed, const std::function<bool(int)>& may_use) const {
  std::vector<int> ends;
  for (const int order : kOrders) {
    if (order > std::min<int64_t>(max_length, std::ssize(query))) continue;
    int longest = order;
    int32_t entry = latest_[bucket(query.last(order), seed)];
    for (int seen = 0; entry != kNoEntry && seen < kMaxCandidates; entry = previous_[entry], ++seen) {
      const int end = entry / kEntriesPerToken;
      const int length = common_suffix(text.first(end), query, max_length);
      // A negative number stands for an input embedding, or for the end of a reply.
      if (length < longest || text[end] < 0 || (may_use && !may_use(end))) continue;
      if (length > longest) ends.clear();
      longest = length;
      ends.push_back(end);
    }
    if (!ends.empty()) return vote(text, ends, longest);
  }
  return {};
}

}  // namespace sluice::engine
