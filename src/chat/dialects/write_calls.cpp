#include "chat/dialects/write_calls.h"

namespace sluice::chat {
namespace {

std::string write_value(const json::value& value, ArgumentSyntax syntax, std::string_view quote = {}) {
  const bool is_gemma = syntax == ArgumentSyntax::kGemma;
  std::string items;
  const auto add = [&](const std::string& item) {
    items.append(items.empty() ? "" : is_gemma ? "," : ", ") += item;
  };
  if (value.is_array()) {
    for (const json::value& item : value.get_array()) add(write_value(item, syntax, quote));
    return "[" + items + "]";
  }
  if (value.is_object()) {
    for (const auto& [key, item] : value.get_object())
      add((is_gemma ? std::string(key) + ":" : scalar_text(json::string(key)) + ": ") +
          write_value(item, syntax, quote));
    return "{" + items + "}";
  }
  if (is_gemma && value.is_string()) return std::string(quote).append(value.get_string()).append(quote);
  if (syntax == ArgumentSyntax::kPython && value.is_null()) return "None";
  if (syntax == ArgumentSyntax::kPython && value.is_bool()) return value.get_bool() ? "True" : "False";
  return scalar_text(value);
}

std::string write_arguments(const ToolCallFormat& format, const std::string& text) {
  if (format.syntax == ArgumentSyntax::kJsonObject) return text + "}";
  if (format.syntax == ArgumentSyntax::kNamedJson) return text;
  const json::value arguments = parse_json(text).value_or(json::object());
  if (format.syntax == ArgumentSyntax::kGemma) return write_value(arguments, format.syntax, format.quote);
  const Tags& tags = format.tags;
  std::string pairs;
  for (const auto& [key, value] : arguments.as_object()) {
    if (format.syntax == ArgumentSyntax::kPython) {
      pairs.append(pairs.empty() ? "" : ", ")
          .append(key)
          .append("=")
          .append(write_value(value, format.syntax));
      continue;
    }
    pairs.append(tags.key_open).append(key);
    pairs += value.is_string() || tags.json_key_close.empty() ? tags.key_close : tags.json_key_close;
    const bool in_cdata =
        tags.cdata && value.is_string() && value.get_string().find_first_of("<&\n") != json::string::npos;
    if (in_cdata) pairs += kCdataOpen;
    pairs += value.is_string() ? std::string(value.get_string()) : spaced_json(value);
    if (in_cdata) pairs += kCdataClose;
    pairs += tags.value_close;
  }
  return format.syntax == ArgumentSyntax::kPython ? "(" + pairs + ")" : pairs.append(tags.end);
}

}  // namespace

std::string spaced_json(const json::value& value) { return write_value(value, ArgumentSyntax::kNamedJson); }

std::string write_calls(const Dialect& dialect, const ToolCallFormat& format,
                        std::span<const ToolCall> calls) {
  std::string text(format.section_open);
  for (const ToolCall& call : calls) {
    if (&call != calls.data()) text += format.separator;
    text.append(call_head(dialect, format, call.name)).append(write_arguments(format, call.arguments));
    text += format.close;
  }
  return text.append(format.section_close);
}

}  // namespace sluice::chat
