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
  explicit MultiStringMatcher(std::vector<std::string> spellings);

  // The first offset from `from` at which one of them begins, or npos.
  size_t find(std::string_view text, size_t from) const;
  // Likewise, but one that the end of `text` cuts short counts too.
  size_t find_whole_or_cut(std::string_view text, size_t from) const;

 private:
  size_t search(std::string_view text, size_t from, bool cut_counts) const;

  std::vector<std::string> sorted_;  // none begins with another
  std::bitset<256> first_bytes_;
};

}  // namespace sluice::text
