#include "chat/prompt/escaper.h"

#include <algorithm>

namespace sluice::chat {
namespace {

using text::kMark;

size_t end_of_character(std::string_view text, size_t start) {
  size_t end = start + 1;
  while (end < text.size() && (static_cast<unsigned char>(text[end]) & 0xC0) == 0x80) ++end;
  return end;
}

}  // namespace

Escaper::Escaper(const text::Tokenizer& tokenizer, const Dialect& dialect, std::string_view chat_template,
                 bool enabled) {
  std::vector<std::string> spellings = {std::string(kMark)};
  for (const text::AddedToken& token : tokenizer.added_tokens()) {
    // Other added tokens are ordinary words, such as runs of spaces or HTML tags.
    const bool is_tag = token.text.size() > 2 && (token.text[0] == '<' || token.text[0] == '[');
    const bool is_stop = std::ranges::count(dialect.stops, token.text) > 0;
    const bool is_control =
        token.special || (is_tag && (is_stop || dialect.uses(token.text) ||
                                     chat_template.find(token.text) != std::string_view::npos));
    if (enabled && is_control && end_of_character(token.text, 0) < token.text.size())
      spellings.push_back(token.text);
  }
  control_ = text::MultiStringMatcher(spellings);
  if (!dialect.is_harmony() && !dialect.reasoning.open.empty()) {
    reasoning_markers_ = {dialect.reasoning.open[0], dialect.reasoning.close[0]};
  }
  std::erase_if(spellings, [&](const std::string& spelling) { return dialect.uses(spelling); });
  all_but_dialect_ = text::MultiStringMatcher(spellings);
}

// The start of a spelling at the text's end is marked too: the template may put more text right after it.
std::string Escaper::mark(std::string_view text, const text::MultiStringMatcher& spellings) {
  std::string marked;
  size_t copied = 0;
  for (size_t at = spellings.find_whole_or_cut(text, 0); at != std::string_view::npos;
       at = spellings.find_whole_or_cut(text, copied)) {
    const size_t end = end_of_character(text, at);
    marked.append(text.substr(copied, end - copied)).append(kMark);
    copied = end;
  }
  return marked.append(text.substr(copied));
}

// The parts are marked one by one, since the template may join those around the reasoning.
std::string Escaper::answer(std::string_view text) const {
  const text::MultiStringMatcher markers(reasoning_markers_);
  std::string marked;
  for (size_t at = markers.find(text, 0); at != std::string_view::npos; at = markers.find(text, 0)) {
    const std::string& marker =
        reasoning_markers_[text.substr(at).starts_with(reasoning_markers_[0]) ? 0 : 1];
    marked.append(mark(text.substr(0, at), control_)).append(marker);
    text.remove_prefix(at + marker.size());
  }
  return marked + mark(text, control_);
}

json::value Escaper::strings(const json::value& value) const {
  if (value.is_string()) return json::string(text(value.get_string()));
  if (value.is_array()) {
    json::array items;
    for (const json::value& item : value.get_array()) items.push_back(strings(item));
    return items;
  }
  if (!value.is_object()) return value;
  json::object members;
  for (const auto& [key, item] : value.get_object()) members[text(key)] = strings(item);
  return members;
}

std::string without_marks(std::string_view marked) {
  std::string plain;
  plain.reserve(marked.size());
  for (size_t at = marked.find(kMark); at != std::string_view::npos; at = marked.find(kMark)) {
    const bool doubled = marked.substr(at + kMark.size()).starts_with(kMark);
    plain += marked.substr(0, at + (doubled ? kMark.size() : 0));
    marked.remove_prefix(at + kMark.size() * (doubled ? 2 : 1));
  }
  return plain.append(marked);
}

}  // namespace sluice::chat
