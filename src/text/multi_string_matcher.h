// Finds any of many strings in a text, in one pass.
#pragma once

#include <bitset>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::text {

class MultiStringMatcher {
 public:
  MultiStringMatcher() = default;
  explicit MultiStringMatcher(std::vector<std::string> patterns);

  // The first offset at or after `from` where a pattern begins, or npos.
  size_t find(std::string_view text, size_t from) const;
  // Like `find`, but also matches a prefix of a pattern at the end of `text`.
  size_t find_full_or_partial(std::string_view text, size_t from) const;

 private:
  size_t search(std::string_view text, size_t from, bool allow_partial) const;

  std::vector<std::string> sorted_;  // no pattern is a prefix of another
  std::bitset<256> first_bytes_;
};

}  // namespace sluice::text
