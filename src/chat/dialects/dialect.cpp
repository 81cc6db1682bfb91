#include "chat/dialects/dialect.h"

#include <algorithm>

#include "chat/white_space.h"

namespace sluice::chat {

std::string_view first_part(std::string_view marker) {
  marker = trim(marker);
  const size_t end = marker.find_first_of(marker.starts_with('[')   ? "]"
                                          : marker.starts_with('<') ? ">"
                                                                    : "\n");
  return trim(marker.substr(0, end == std::string_view::npos ? end : end + 1));
}

bool is_control_marker(std::string_view marker) {
  return marker.starts_with("<|") || marker.starts_with("<｜") || marker.starts_with("</｜") ||
         marker.ends_with("|>");
}

std::string_view ToolCallFormat::trigger() const {
  if (!section_open.empty()) return first_part(section_open);
  return open.empty() && syntax == ArgumentSyntax::kJsonObject ? "{" : first_part(open);
}

std::vector<std::string_view> Dialect::markers() const {
  std::vector<std::string_view> all(reasoning.open.begin(), reasoning.open.end());
  all.insert(all.end(), reasoning.close.begin(), reasoning.close.end());
  for (const auto* list : {&stops, &ignored_tokens, &answer_open, &answer_close})
    all.insert(all.end(), list->begin(), list->end());
  for (const ToolCallFormat& format : call_formats) {
    const Tags& tags = format.tags;
    all.insert(all.end(), {format.section_open, format.open, format.name_close, format.close,
                           format.section_close, tags.key_open, tags.key_close, tags.value_close, tags.end});
  }
  return all;
}

bool Dialect::uses(std::string_view token) const {
  if (std::ranges::count(stops, token) > 0) return false;
  if (ids == CallIds::kNineLetters && token == "[CALL_ID]") return true;
  return std::ranges::any_of(
      markers(), [&](std::string_view marker) { return marker.find(token) != std::string_view::npos; });
}

const Dialect* find_dialect(std::string_view name) {
  for (const Dialect& dialect : dialects()) {
    if (dialect.name == name || std::ranges::count(dialect.aliases, name) > 0) return &dialect;
  }
  return nullptr;
}

const Dialect& detect_dialect(std::string_view chat_template) {
  const auto present = [&](std::string_view marker) {
    return chat_template.find(marker) != std::string_view::npos;
  };
  for (const Dialect& dialect : dialects()) {
    for (const auto& template_markers : dialect.template_markers) {
      if (std::ranges::all_of(template_markers, present)) return dialect;
    }
  }
  return dialects().back();
}

std::string call_head(const Dialect& dialect, const ToolCallFormat& format, std::string_view name) {
  std::string head(format.open);
  if (format.syntax == ArgumentSyntax::kJsonObject) {
    return head.append("{\"name\": \"")
        .append(name)
        .append("\", \"")
        .append(format.arguments_key)
        .append("\": ");
  }
  const bool numbered = dialect.ids == CallIds::kInName;
  return head.append(numbered ? "functions." : "")
      .append(name)
      .append(numbered ? ":0" : "")
      .append(format.name_close);
}

}  // namespace sluice::chat
