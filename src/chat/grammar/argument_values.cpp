// The grammar of argument values. Those in JSON syntax are in json_values.cpp.
#include <algorithm>
#include <boost/json/serialize.hpp>

#include "chat/grammar/arguments.h"
#include "chat/grammar/patterns.h"
#include "chat/white_space.h"

namespace sluice::chat {
namespace {

constexpr std::string_view kAnyText = "(?s:.*)";

std::string_view format_pattern(std::string_view format) {
  if (format == "date") return "^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$";
  if (format == "uuid") return "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";
  if (format != "date-time") return {};
  return R"(^[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])T([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])$)";
}

std::string repeat_range(int64_t min_count, std::optional<int64_t> max_count) {
  return "{" + std::to_string(min_count) + "," + (max_count ? std::to_string(*max_count) : "") + "}";
}

bool constrains_text(const json::value& schema) {
  return count_member(schema, "minLength") || count_member(schema, "maxLength") ||
         member(schema, "pattern") != nullptr || !format_pattern(string_member(schema, "format")).empty();
}

std::string keywords(std::string_view type, bool python) {
  if (type == "null") return python ? R"(("None" | "null"))" : R"("null")";
  return python ? R"(("True" | "False" | "true" | "false"))" : R"(("true" | "false"))";
}

bool may_be_a_container(const json::value& kind) {
  const std::string_view type = string_member(kind, "type");
  return type.empty() || type == "object" || type == "array";
}

}  // namespace

std::string ArgumentGrammar::value(const json::value& schema) {
  if (format_.syntax == ArgumentSyntax::kJsonObject || format_.syntax == ArgumentSyntax::kNamedJson)
    return json_value(schema);
  const bool too_much = depth_ >= kMaxSchemaDepth || lark_.size() > kMaxGrammarBytes;
  if (too_much) relax();
  const json::value anything = json::object();
  const auto [entry, is_new] =
      rules_.try_emplace(json::serialize(too_much ? anything : schema), lark_.new_name());
  std::string name = entry->second;
  if (!is_new) return name;

  std::vector<json::value> kinds = kinds_of(too_much ? anything : schema);
  if (kinds.empty()) kinds.push_back(anything);
  std::vector<std::string> choices;
  choices.reserve(kinds.size());
  const int is_union = std::ranges::count_if(kinds, may_be_a_container) > 1 ? 1 : 0;
  unions_ += is_union;
  ++depth_;
  for (const json::value& kind : kinds)
    choices.push_back(format_.syntax == ArgumentSyntax::kTagged ? tagged_value(kind) : native_value(kind));
  --depth_;
  unions_ -= is_union;
  lark_.add(name, any_of(choices));
  return name;
}

// One lexeme: text that does not contain `forbidden`, then the closer. Intersecting that negation with a
// length bound is too costly for the lexer, so a bounded string avoids the closer with a lazy lexeme or a
// restricted alphabet instead.
std::string ArgumentGrammar::raw_text(const json::value& schema, const std::string& forbidden,
                                      const std::string& closer) {
  constexpr int64_t kShortMinimum = 16;
  constexpr int64_t kShortMaximum = 256;
  // One or two characters that cannot begin any format's closer.
  const char own = format_.tags.cdata ? '!' : format_.quote[1];
  const std::string safe = "([^<]|<[^<\\x2F|t" + (own == '|' ? "" : escape_regex({&own, 1})) + "])";
  const std::string any_text(kAnyText);
  const std::string free = " & ~/" + any_text + "(" + forbidden + ")" + any_text + "/";
  const int64_t min_count = count_member(schema, "minLength").value_or(0);
  const std::optional<int64_t> max_count = count_member(schema, "maxLength");
  std::string_view pattern = string_member(schema, "pattern");
  if (pattern.empty()) pattern = format_pattern(string_member(schema, "format"));

  std::string text;
  if (!max_count) {
    text = min_count <= kShortMinimum
               ? "/(?s:.)" + repeat_range(min_count, max_count) + "/" + free
               : "/" + safe + repeat_range(min_count, min_count) + any_text + "/" + free;
  } else if (*max_count > kShortMaximum && *max_count >= 2 * min_count && pattern.empty()) {
    const std::string start = "/" + safe + repeat_range(min_count, min_count) + "(?s:.)" +
                              repeat_range(0, *max_count - 2 * min_count) + "/ ";
    const std::string name = lark_.new_name();
    lark_.add(name + "[lazy]", start + closer);
    return name;
  } else {
    text = "/[^<]" + repeat_range(min_count, std::max(min_count, *max_count)) +
           (*max_count / 2 > min_count ? "|" + safe + repeat_range(min_count, *max_count / 2) : "") + "/";
  }
  if (!pattern.empty()) {
    const std::string main_part = text + " & " + anchored(pattern);
    std::string all_parts = main_part;
    if (const json::array* more = array_member(schema, kMorePatterns)) {
      for (const json::value& other : *more) {
        if (other.is_string()) all_parts += " & " + anchored(other.get_string());
      }
    }
    for (const std::string& parts : {all_parts, main_part}) {
      const std::string matching = std::string("(").append(parts).append(") ").append(closer);
      if (!check_ || check_("start: TEXT\nTEXT: " + matching)) return lark_.terminal(matching);
    }
  }
  return lark_.terminal("(" + text + ") " + closer);
}

// From the end of the key to the end of the value's closer.
std::string ArgumentGrammar::tagged_value(const json::value& choice) {
  const Tags& tags = format_.tags;
  const std::string_view type = string_member(choice, "type");
  const json::value* constant = member(choice, "const");
  const std::string as_text = literal(tags.key_close) + " ";
  const std::string as_json =
      literal(tags.json_key_close.empty() ? tags.key_close : tags.json_key_close) + " ";
  const std::string close = exactly(tags.value_close);
  if (constant != nullptr && constant->is_string()) {
    return as_text + literal(std::string(constant->get_string()).append(tags.value_close));
  }
  if (constant == nullptr && (type == "boolean" || type == "null"))
    return as_json + keywords(type, tags.python_literals) + close;
  if (type != "string" && !type.empty()) return as_json + json_value(choice) + close;

  const std::string tag(trim(tags.value_close));
  std::string forbidden = escape_regex(tag);
  std::string closer = literal(tags.value_close);
  if (tags.closer_may_be_data) {
    forbidden = "\\n" + forbidden + "|" + forbidden + "\\n|\\n" + escape_regex(tags.end) + "\\s*<";
    // A model that forgets the line feed before the closer must not be trapped in the value.
    if (!count_member(choice, "minLength") && member(choice, "pattern") == nullptr &&
        member(choice, "format") == nullptr)
      closer = any_of({closer, literal(tag + "\n")});
  }
  if (tags.cdata) forbidden += "|" + escape_regex(kCdataOpen);
  std::string text = as_text + raw_text(choice, forbidden, closer);
  if (tags.cdata && !constrains_text(choice)) {
    text += " | " + as_text + literal(kCdataOpen) + " " +
            raw_text(choice, escape_regex(kCdataClose),
                     literal(std::string(kCdataClose).append(tags.value_close)));
  }
  return type.empty() && !tags.json_key_close.empty() ? text + " | " + as_json + json_value(choice) + close
                                                      : text;
}

std::string ArgumentGrammar::native_value(const json::value& choice) {
  const bool python = format_.syntax == ArgumentSyntax::kPython;
  const std::string_view type = string_member(choice, "type");
  if (const json::value* constant = member(choice, "const")) return native_constant(*constant);
  if (type.empty())
    return value(json::object{{"type", {"string", "number", "boolean", "null", "array", "object"}}});
  if (type == "boolean" || type == "null") return keywords(type, python);
  if (type == "object") return object(choice, false);
  if (type == "array") return native_array(choice);
  if (type != "string") return json_value(choice);
  if (python)
    return json_value(choice) + (constrains_text(choice) ? "" : R"( | /'([^'\\\n]|\\[\\'"nrt])*'/)");
  return literal(format_.quote) + " " +
         raw_text(choice, escape_regex(format_.quote) + "|" + escape_regex("<tool_call|>"),
                  literal(format_.quote));
}

std::string ArgumentGrammar::native_array(const json::value& schema) {
  const std::string comma = format_.syntax == ArgumentSyntax::kGemma ? R"( "," )" : R"( "," " "? )";
  const json::array* fixed = array_member(schema, "prefixItems");
  if (fixed == nullptr) fixed = array_member(schema, "items");
  if (fixed != nullptr && !fixed->empty()) {
    std::string items;
    for (const json::value& item : *fixed) items.append(items.empty() ? "" : comma).append(value(item));
    return "\"[\" " + items + " \"]\"";
  }
  const json::object* item_schema = object_member(schema, "items");
  const std::string item = value(item_schema != nullptr ? *item_schema : json::object());
  const int64_t min_count = count_member(schema, "minItems").value_or(0);
  const std::optional<int64_t> max_count = count_member(schema, "maxItems");
  if (max_count == 0) return R"("[" "]")";
  std::string items = item;
  if (max_count != 1) {
    items += " (" + comma + item + ")" +
             repeat_range(std::max<int64_t>(min_count, 1) - 1,
                          max_count ? std::optional(std::max(*max_count, min_count) - 1) : max_count);
  }
  return "\"[\" (" + items + (min_count == 0 ? ")?" : ")") + " \"]\"";
}

std::string ArgumentGrammar::native_constant(const json::value& constant) const {
  const bool python = format_.syntax == ArgumentSyntax::kPython;
  if (constant.is_structured()) {
    std::string items;
    if (constant.is_array()) {
      for (const json::value& item : constant.get_array())
        items.append(items.empty() ? "" : " \",\" ").append(native_constant(item));
      return "\"[\" " + items + " \"]\"";
    }
    for (const auto& [name, item] : constant.get_object()) {
      items.append(items.empty() ? "" : " \",\" ").append(key(name, false)).append(native_constant(item));
    }
    return "\"{\" " + items + " \"}\"";
  }
  if (!constant.is_string()) {
    const char* in_python = constant.is_null() ? "None" : constant == true ? "True" : "False";
    const std::string plain = literal(scalar_text(constant));
    return python && !constant.is_number() ? any_of({plain, literal(in_python)}) : plain;
  }
  const std::string text(constant.get_string());
  if (!python) return literal(format_.quote) + " " + literal(text + std::string(format_.quote));
  const bool is_plain = text.find_first_of("'\\\n") == std::string::npos;
  return is_plain ? any_of({literal(literal(text)), literal("'" + text + "'")}) : literal(literal(text));
}

}  // namespace sluice::chat
