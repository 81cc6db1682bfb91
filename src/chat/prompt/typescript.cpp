#include "chat/prompt/typescript.h"

#include <algorithm>
#include <boost/json/serialize.hpp>
#include <charconv>
#include <cmath>
#include <set>

namespace sluice::chat {
namespace {

using Text = std::optional<std::string>;

Text text_member(const json::value& schema, std::string_view key) {
  const json::value* found = member(schema, key);
  return found != nullptr && found->is_string() ? Text(found->get_string()) : std::nullopt;
}

std::string joined(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) text.append(i > 0 ? separator : "").append(parts[i]);
  return text;
}

std::string float_text(double number) {
  const bool is_plain = number == 0 || (std::abs(number) >= 1e-5 && std::abs(number) < 1e16);
  char digits[64];
  std::string text(digits, std::to_chars(digits, digits + sizeof(digits), number,
                                         is_plain ? std::chars_format::fixed : std::chars_format::scientific)
                               .ptr);
  if (is_plain) return text.find('.') == std::string::npos ? text + ".0" : text;
  const size_t exponent = text.find('e') + 1;
  return text.substr(0, exponent) + std::to_string(std::stoi(text.substr(exponent)));
}

std::string compact(const json::value& value) {
  if (value.is_double()) return float_text(value.get_double());
  std::vector<std::string> items;
  if (value.is_array()) {
    std::ranges::transform(value.get_array(), std::back_inserter(items), compact);
    return "[" + joined(items, ",") + "]";
  }
  if (!value.is_object()) return json::serialize(value);
  for (const auto& [key, item] : value.get_object())
    items.push_back(json::serialize(key) + ":" + compact(item));
  return "{" + joined(items, ",") + "}";
}

// An enum's default has no quotes, except in a oneOf that is not itself a property.
Text default_note(const json::value& schema, bool of_property = true) {
  const json::value* value = member(schema, "default");
  if (value == nullptr) return std::nullopt;
  const json::array* choices = array_member(schema, "enum");
  const bool is_enum = choices != nullptr && !choices->empty();
  if (!value->is_string() || (is_enum && !of_property)) return "default: " + compact(*value);
  const std::string quote = is_enum ? "" : "\"";
  return "default: " + quote + std::string(value->get_string()) + quote;
}

std::string type_of(const json::value& schema, const std::string& indent);

std::string nullable_type(const json::value& schema, const std::string& indent) {
  const std::string type = type_of(schema, indent);
  const json::value* nullable = member(schema, "nullable");
  return nullable != nullptr && *nullable == true && type.find("null") == std::string::npos ? type + " | null"
                                                                                            : type;
}

std::string variant_line(const json::value& variant, const std::string& indent, const Text& description,
                         bool of_property) {
  std::vector<std::string> notes;
  for (const Text& note : {description, default_note(variant, of_property)}) {
    if (note) notes.push_back(*note);
  }
  return indent + " | " + nullable_type(variant, indent + "   ") +
         (notes.empty() ? "" : " // " + joined(notes, " "));
}

std::string property_lines(const std::string& label, const json::value& schema, const std::string& indent) {
  std::string lines;
  const auto comment = [&](const Text& text) {
    if (text) lines.append(indent).append("// ").append(*text).append("\n");
  };
  if (const Text title = text_member(schema, "title")) comment(*title + "\n" + indent + "//");
  const Text description = text_member(schema, "description");
  const bool has_one_of = member(schema, "oneOf") != nullptr;
  if (!has_one_of) comment(description);
  if (const json::array* examples = array_member(schema, "examples");
      examples != nullptr && !examples->empty()) {
    comment("Examples:");
    for (const json::value& example : *examples) {
      if (example.is_string()) comment("- \"" + std::string(example.get_string()) + "\"");
    }
  }

  const json::array* variants = array_member(schema, "oneOf");
  if (variants == nullptr) {
    const Text note = has_one_of ? std::nullopt : default_note(schema);
    return lines + indent + label + " " + nullable_type(schema, indent + "    ") + "," +
           (note ? " // " + *note : "") + "\n";
  }
  const bool described_above =
      description && (variants->empty() || description != text_member(variants->front(), "description"));
  if (described_above) comment(description);
  comment(default_note(schema));
  lines += indent + label + "\n";
  for (const json::value& variant : *variants) {
    const Text own = text_member(variant, "description");
    const bool is_said = own == description || (described_above && &variant == &variants->front());
    lines += variant_line(variant, indent, is_said ? std::nullopt : own, true) + "\n";
  }
  return lines + indent + ",\n";
}

std::string object_type(const json::value& schema, const std::string& indent) {
  const Text description = text_member(schema, "description");
  std::string type = description ? indent + "// " + *description + "\n{\n" : "{\n";
  if (const json::object* properties = object_member(schema, "properties")) {
    std::set<std::string_view> required;
    if (const json::array* names = array_member(schema, "required")) {
      for (const json::value& name : *names) {
        if (name.is_string()) required.insert(name.get_string());
      }
    }
    for (const auto& [name, property] : *properties) {
      const bool is_required = required.contains(name);
      type += property_lines(std::string(name) + (is_required ? ":" : "?:"), property, indent);
    }
  }
  return type + indent + "}";
}

std::string type_of(const json::value& schema, const std::string& indent) {
  if (const json::array* variants = array_member(schema, "oneOf")) {
    std::string lines;
    for (const json::value& variant : *variants)
      lines += "\n" + variant_line(variant, indent, text_member(variant, "description"), false);
    return lines;
  }
  const std::string_view type = string_member(schema, "type");
  std::vector<std::string> choices;
  if (const json::array* list = array_member(schema, type == "string" ? "enum" : "type")) {
    for (const json::value& item : *list) {
      if (!item.is_string()) continue;
      const std::string text(item.get_string());
      choices.push_back(type == "string" ? "\"" + text + "\"" : text == "integer" ? "number" : text);
    }
  }
  if (!choices.empty()) return joined(choices, " | ");
  if (type == "object") return object_type(schema, indent);
  if (type == "array") {
    const json::value* items = member(schema, "items");
    return items != nullptr ? type_of(*items, indent) + "[]" : "Array<any>";
  }
  if (type == "integer" || type == "number") return "number";
  return type == "string" || type == "boolean" ? std::string(type) : "any";
}

std::string lines_after(std::string_view prefix, std::string_view rest) {
  std::string text;
  while (!rest.empty()) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    const bool has_line_feed = line.size() < rest.size();
    rest.remove_prefix(line.size() + (has_line_feed ? 1 : 0));
    if (has_line_feed && line.ends_with('\r')) line.remove_suffix(1);
    text.append(prefix).append(line).append("\n");
  }
  return text;
}

}  // namespace

std::string typescript_namespace(std::string_view name, std::string_view description,
                                 const json::array& tools) {
  std::string text =
      "## " + std::string(name) + "\n\n" + lines_after(tools.empty() ? "" : "// ", description);
  if (tools.empty()) return text.substr(0, text.size() - 1);
  text.append("namespace ").append(name).append(" {\n\n");
  for (const json::value& tool : tools) {
    text += lines_after("// ", string_member(tool, "description"));
    const json::value* parameters = member(tool, "parameters");
    text.append("type ").append(string_member(tool, "name")).append(" = (");
    text.append(parameters != nullptr ? "_: " + type_of(*parameters, "") : "").append(") => any;\n\n");
  }
  return text.append("} // namespace ").append(name);
}

}  // namespace sluice::chat
