#include "chat/prompt/escaper.h"

#include <algorithm>

#include "text/segment_break.h"

namespace sluice::chat {
namespace {

using text::kEscapeMark;

size_t end_of_character(std::string_view text, size_t start) {
  size_t end = start + 1;
  while (end < text.size() && (static_cast<unsigned char>(text[end]) & 0xC0) == 0x80) ++end;
  return end;
}

std::string without_segment_breaks(std::string_view escaped) {
  std::string joined;
  for (size_t at = text::find_segment_break(escaped); at != std::string_view::npos;
       at = text::find_segment_break(escaped)) {
    joined += escaped.substr(0, at);
    escaped.remove_prefix(at + text::kSegmentBreak.size());
  }
  return joined.append(escaped);
}

}  // namespace

Escaper::Escaper(const text::Tokenizer& tokenizer, const Dialect& dialect, std::string_view chat_template,
                 bool enabled) {
  std::vector<std::string> control_tokens = {std::string(kEscapeMark), std::string(text::kSegmentBreak)};
  for (const text::AddedToken& token : tokenizer.added_tokens()) {
    // Other added tokens are ordinary words, such as runs of spaces or HTML tags.
    const bool is_tag = token.text.size() > 2 && (token.text[0] == '<' || token.text[0] == '[');
    const bool is_stop = std::ranges::count(dialect.stops, token.text) > 0;
    const bool is_control =
        token.special || (is_tag && (is_stop || dialect.uses(token.text) ||
                                     chat_template.find(token.text) != std::string_view::npos));
    if (enabled && is_control && end_of_character(token.text, 0) < token.text.size())
      control_tokens.push_back(token.text);
  }
  control_ = text::MultiStringMatcher(control_tokens);
  if (!dialect.is_harmony() && !dialect.reasoning.open.empty()) {
    reasoning_markers_ = {dialect.reasoning.open[0], dialect.reasoning.close[0]};
  }
  std::erase_if(control_tokens,
                [&](const std::string& control_token) { return dialect.uses(control_token); });
  all_but_dialect_ = text::MultiStringMatcher(control_tokens);
}

// A prefix of a control token at the end of the text is escaped too, because the template may append text
// that completes it.
std::string Escaper::escape(std::string_view text, const text::MultiStringMatcher& control_tokens) {
  std::string escaped;
  size_t copied = 0;
  for (size_t at = control_tokens.find_full_or_partial(text, 0); at != std::string_view::npos;
       at = control_tokens.find_full_or_partial(text, copied)) {
    const size_t end = end_of_character(text, at);
    escaped.append(text.substr(copied, end - copied)).append(kEscapeMark);
    copied = end;
  }
  return escaped.append(text.substr(copied));
}

// Each part is escaped separately, because the template may remove the reasoning and join the rest.
std::string Escaper::answer(std::string_view text) const {
  const text::MultiStringMatcher markers(reasoning_markers_);
  std::string escaped;
  for (size_t at = markers.find(text, 0); at != std::string_view::npos; at = markers.find(text, 0)) {
    const std::string& marker =
        reasoning_markers_[text.substr(at).starts_with(reasoning_markers_[0]) ? 0 : 1];
    escaped.append(escape(text.substr(0, at), control_)).append(marker);
    text.remove_prefix(at + marker.size());
  }
  return escaped + escape(text, control_);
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

std::string unescape(std::string_view escaped) {
  const std::string joined = without_segment_breaks(escaped);
  escaped = joined;
  std::string plain;
  plain.reserve(escaped.size());
  for (size_t at = escaped.find(kEscapeMark); at != std::string_view::npos; at = escaped.find(kEscapeMark)) {
    const bool doubled = escaped.substr(at + kEscapeMark.size()).starts_with(kEscapeMark);
    plain += escaped.substr(0, at + (doubled ? kEscapeMark.size() : 0));
    escaped.remove_prefix(at + kEscapeMark.size() * (doubled ? 2 : 1));
  }
  return plain.append(escaped);
}

}  // namespace sluice::chat
