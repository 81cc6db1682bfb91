#include "text/stop_strings.h"

#include <algorithm>

namespace sluice::text {

size_t StopStrings::Pattern::next(size_t state, char byte) const {
  while (state > 0 && text[state] != byte) state = fallback[state - 1];
  return text[state] == byte ? state + 1 : 0;
}

StopStrings::StopStrings(const std::vector<std::string>& strings) {
  for (const std::string& text : strings) {
    if (text.empty()) continue;
    Pattern pattern{text, {0}};
    for (size_t i = 1; i < text.size(); ++i)
      pattern.fallback.push_back(pattern.next(pattern.fallback.back(), text[i]));
    patterns_.push_back(std::move(pattern));
  }
}

const std::string* StopStrings::push(std::string_view& text, std::string& out) {
  while (!text.empty()) {
    const char byte = text.front();
    text.remove_prefix(1);
    held_ += byte;
    const std::string* found = nullptr;
    for (Pattern& pattern : patterns_) {
      pattern.matched = pattern.next(pattern.matched, byte);
      const bool complete = pattern.matched == pattern.text.size();
      if (complete && (found == nullptr || pattern.text.size() > found->size())) found = &pattern.text;
    }
    if (found != nullptr) {
      held_.resize(held_.size() - found->size());
      flush(out);
      return found;
    }
  }
  size_t undecided = 0;
  for (const Pattern& pattern : patterns_) undecided = std::max(undecided, pattern.matched);
  out.append(held_, 0, held_.size() - undecided);
  held_.erase(0, held_.size() - undecided);
  return nullptr;
}

void StopStrings::flush(std::string& out) {
  out += held_;
  held_.clear();
  for (Pattern& pattern : patterns_) pattern.matched = 0;
}

}  // namespace sluice::text
