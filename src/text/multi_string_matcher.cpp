#include "text/multi_string_matcher.h"

#include <algorithm>

namespace sluice::text {

MultiStringMatcher::MultiStringMatcher(std::vector<std::string> patterns) {
  std::ranges::sort(patterns);
  for (std::string& pattern : patterns) {
    if (pattern.empty() || (!sorted_.empty() && pattern.starts_with(sorted_.back()))) continue;
    first_bytes_.set(static_cast<unsigned char>(pattern[0]));
    sorted_.push_back(std::move(pattern));
  }
}

size_t MultiStringMatcher::find(std::string_view text, size_t from) const {
  return search(text, from, false);
}

size_t MultiStringMatcher::find_full_or_partial(std::string_view text, size_t from) const {
  return search(text, from, true);
}

size_t MultiStringMatcher::search(std::string_view text, size_t from, bool allow_partial) const {
  for (size_t at = from; at < text.size(); ++at) {
    if (!first_bytes_[static_cast<unsigned char>(text[at])]) continue;
    const std::string_view rest = text.substr(at);
    const auto after = std::upper_bound(sorted_.begin(), sorted_.end(), rest);
    if (after != sorted_.begin() && rest.starts_with(*(after - 1))) return at;
    if (allow_partial && after != sorted_.end() && after->starts_with(rest)) return at;
  }
  return std::string_view::npos;
}

}  // namespace sluice::text
