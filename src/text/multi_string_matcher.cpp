#include "text/multi_string_matcher.h"

#include <algorithm>

namespace sluice::text {

MultiStringMatcher::MultiStringMatcher(std::vector<std::string> spellings) {
  std::ranges::sort(spellings);
  for (std::string& spelling : spellings) {
    if (spelling.empty() || (!sorted_.empty() && spelling.starts_with(sorted_.back()))) continue;
    first_bytes_.set(static_cast<unsigned char>(spelling[0]));
    sorted_.push_back(std::move(spelling));
  }
}

size_t MultiStringMatcher::find(std::string_view text, size_t from) const {
  return search(text, from, false);
}

size_t MultiStringMatcher::find_whole_or_cut(std::string_view text, size_t from) const {
  return search(text, from, true);
}

size_t MultiStringMatcher::search(std::string_view text, size_t from, bool cut_counts) const {
  for (size_t at = from; at < text.size(); ++at) {
    if (!first_bytes_[static_cast<unsigned char>(text[at])]) continue;
    const std::string_view rest = text.substr(at);
    const auto after = std::upper_bound(sorted_.begin(), sorted_.end(), rest);
    if (after != sorted_.begin() && rest.starts_with(*(after - 1))) return at;
    if (cut_counts && after != sorted_.end() && after->starts_with(rest)) return at;
  }
  return std::string_view::npos;
}

}  // namespace sluice::text
