// The grammar of argument values in JSON syntax. llguidance compiles each %json rule on its own, with all
// that it refers to. So the objects and arrays above a definition that is used twice are written out as
// rules, and every use of it comes to the same %json rule.
#include <algorithm>
#include <boost/json/serialize.hpp>

#include "chat/grammar/arguments.h"

namespace sluice::chat {
namespace {

constexpr ToolCallFormat kJsonFormat{.syntax = ArgumentSyntax::kNamedJson};

void remove_document_keywords(json::object& schema) {
  for (const std::string_view key : {"$defs", "definitions", "$id", "$schema"}) schema.erase(key);
}

// A %json rule for a subschema of `root`. It has its own copies of the definitions that it reaches.
std::string standalone_schema(const json::value& part, const json::value& root) {
  std::vector<const json::value*> targets;
  std::unordered_map<const json::value*, size_t> numbers;
  const auto relocated = [&](json::value schema) {
    if (schema.is_object()) remove_document_keywords(schema.get_object());
    for_each_subschema(schema, [&](json::value& inner) {
      const json::value* target = resolve_reference(root, string_member(inner, "$ref"));
      if (target == nullptr) return;
      const auto [entry, is_new] = numbers.try_emplace(target, targets.size());
      if (is_new) targets.push_back(target);
      inner.at("$ref") = "#/$defs/" + std::to_string(entry->second);
    });
    return schema;
  };
  json::value schema = relocated(part.is_object() ? part : json::object());
  json::object definitions;
  while (definitions.size() < targets.size()) {
    json::value definition = relocated(*targets[definitions.size()]);
    definitions[std::to_string(definitions.size())] = std::move(definition);
  }
  if (!definitions.empty()) schema.get_object()["$defs"] = std::move(definitions);
  schema.get_object()["x-guidance"] = json::object{{"lenient", true},
                                                   {"coerce_one_of", true},
                                                   {"whitespace_flexible", false},
                                                   {"json_allow_general_unicode_escapes", true},
                                                   {"item_separator", ", ?"},
                                                   {"key_separator", ": ?"}};
  return "%json " + json::serialize(schema);
}

bool has_only(const json::value& schema, std::initializer_list<std::string_view> keywords) {
  return std::ranges::all_of(schema.get_object(), [&](const auto& entry) {
    const std::string_view key = entry.key();
    return key == "$defs" || key == "$schema" || std::ranges::count(keywords, key) > 0;
  });
}

// The X of {"anyOf": [X, {"type": "null"}]}, or null.
const json::value* nullable_part(const json::value& schema) {
  const json::array* choices = array_member(schema, "anyOf");
  if (choices == nullptr || choices->size() != 2 || !has_only(schema, {"anyOf"})) return nullptr;
  const json::value null_type = json::object{{"type", "null"}};
  const json::value* other = choices->back() == null_type    ? &choices->front()
                             : choices->front() == null_type ? &choices->back()
                                                             : nullptr;
  return other != nullptr && other->is_object() ? other : nullptr;
}

}  // namespace

bool ArgumentGrammar::reaches_shared_definition(const json::value& schema) {
  if (!uses_) {
    uses_.emplace();
    for_each_subschema(root_, [&](const json::value& part) {
      if (const json::value* target = resolve_reference(root_, string_member(part, "$ref")))
        ++(*uses_)[target];
    });
  }
  bool found = false;
  std::vector<const json::value*> reached = {&schema};
  // With no shared definition, each is reached once, unless the root refers to itself.
  for (size_t next = 0; next < reached.size() && next <= uses_->size() && !found; ++next) {
    for_each_subschema(*reached[next], [&](const json::value& part) {
      const auto entry = uses_->find(resolve_reference(root_, string_member(part, "$ref")));
      if (entry == uses_->end()) return;
      found |= entry->second > 1;
      reached.push_back(entry->first);
    });
  }
  return found;
}

// Empty if only llguidance can enforce the schema's keywords.
std::string ArgumentGrammar::written_out(const json::value& schema) {
  const json::value* target = resolve_reference(root_, string_member(schema, "$ref"));
  if (target != nullptr && target->is_object() && has_only(schema, {"$ref"})) return json_value(*target);
  if (const json::value* part = nullable_part(schema)) return json_value(*part) + " | \"null\"";
  const std::string_view type = string_member(schema, "type");
  if (type == "object" && has_only(schema, {"type", "properties", "required", "additionalProperties"}))
    return object(schema, false);
  const bool is_list = type == "array" && object_member(schema, "items") != nullptr;
  return is_list && has_only(schema, {"type", "items", "minItems", "maxItems"}) ? native_array(schema) : "";
}

std::string ArgumentGrammar::json_value(const json::value& schema) {
  // The lexer does not backtrack, so between two objects a written-out key would shut out llguidance's own.
  if (unions_ > 0 || depth_ >= kMaxSchemaDepth || lark_.size() > kMaxGrammarBytes ||
      !reaches_shared_definition(schema))
    return json_rule(schema);
  if (format_.syntax != ArgumentSyntax::kJsonObject && format_.syntax != ArgumentSyntax::kNamedJson) {
    if (!json_) json_ = std::make_unique<ArgumentGrammar>(lark_, kJsonFormat, tool_, check_);
    return json_->json_value(schema);
  }
  const auto [entry, is_new] = rules_.try_emplace(json::serialize(schema), lark_.new_name());
  std::string name = entry->second;
  if (!is_new) return name;
  ++depth_;
  const std::string body = written_out(schema);
  --depth_;
  lark_.add(name, body.empty() ? json_rule(schema) : body);
  return name;
}

std::string ArgumentGrammar::json_rule(const json::value& schema) {
  if (lark_.size() > kMaxGrammarBytes) {
    relax();
    return lark_.rule(standalone_schema(json::object(), root_));
  }
  const auto compiles = [&](const json::value& tried) {
    return !check_ || check_("start: " + standalone_schema(tried, root_));
  };
  if (compiles(schema)) return lark_.rule(standalone_schema(schema, root_));
  json::value relaxed = schema;
  size_t no_bytes = 0;
  limit_patterns(relaxed, no_bytes);
  if (!compiles(relaxed)) {
    json::array types;
    for (const json::value& choice : alternatives(schema, root_))
      types.emplace_back(string_member(choice, "type"));
    relaxed = json::object{{"type", std::move(types)}};
    if (!compiles(relaxed)) relaxed = json::object();
  }
  return lark_.rule(standalone_schema(relaxed, root_));
}

}  // namespace sluice::chat
