#include "chat/dialects/dialect.h"

#include <algorithm>

#include "chat/white_space.h"

namespace sluice::chat {
namespace {

template <typename Test>
const Dialect* find_first(std::span<const Dialect> plugins, const Test& test) {
  for (const std::span<const Dialect> list : {plugins, dialects()}) {
    if (const auto found = std::ranges::find_if(list, test); found != list.end()) return &*found;
  }
  return nullptr;
}

}  // namespace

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
  if (!recipients.open.empty())
    all.insert(all.end(), {recipients.open, recipients.close, recipients.next_message});
  for (const ToolCallFormat& format : call_formats) {
    const Tags& tags = format.tags;
    all.insert(all.end(), {format.section_open, format.open, format.name_close, format.close,
                           format.section_close, tags.key_open, tags.key_close, tags.value_close, tags.end});
    if (format.quote != kGemmaQuote) all.push_back(format.quote);
  }
  return all;
}

bool Dialect::uses(std::string_view token) const {
  if (std::ranges::count(stops, token) > 0) return false;
  if (ids == CallIds::kNineLetters && token == "[CALL_ID]") return true;
  const auto has_cdata = [](const ToolCallFormat& format) { return format.tags.cdata; };
  if ((token == kCdataOpen || token == kCdataClose) && std::ranges::any_of(call_formats, has_cdata))
    return true;
  return std::ranges::any_of(
      markers(), [&](std::string_view marker) { return marker.find(token) != std::string_view::npos; });
}

const Dialect* find_dialect(std::string_view name, std::span<const Dialect> plugins) {
  return find_first(plugins, [&](const Dialect& dialect) {
    return dialect.name == name || std::ranges::count(dialect.aliases, name) > 0;
  });
}

const Dialect* find_reasoning_parser(std::string_view name, std::span<const Dialect> plugins) {
  return find_first(plugins, [&](const Dialect& dialect) {
    return std::ranges::count(dialect.reasoning_parsers, name) > 0;
  });
}

const Dialect* dialect_for_model_type(std::string_view model_type, std::span<const Dialect> plugins) {
  return find_first(plugins, [&](const Dialect& dialect) {
    return std::ranges::count(dialect.model_types, model_type) > 0;
  });
}

const Dialect& detect_dialect(std::string_view chat_template, std::span<const Dialect> plugins) {
  const auto present = [&](std::string_view marker) {
    return chat_template.find(marker) != std::string_view::npos;
  };
  const Dialect* found = find_first(plugins, [&](const Dialect& dialect) {
    return std::ranges::any_of(dialect.template_markers,
                               [&](const auto& markers) { return std::ranges::all_of(markers, present); });
  });
  return found != nullptr ? *found : dialects().back();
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
