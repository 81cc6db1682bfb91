// SchemaCompiler's rewrites, which every schema gets before it is compiled.
#include <algorithm>
#include <boost/json/serialize.hpp>
#include <cmath>

#include "chat/grammar/lark.h"
#include "chat/grammar/patterns.h"
#include "chat/grammar/schema_compiler.h"

namespace sluice::chat {
namespace {

using text::GrammarKind;

// Each key of a record gets a copy of the values' schema, and records nest.
constexpr size_t kMaxCopiedBytes = size_t{256} << 10;

json::array& array_at(json::object& schema, std::string_view key) {
  json::value& slot = schema[key];
  return slot.is_array() ? slot.get_array() : slot.emplace_array();
}

json::object& object_at(json::object& schema, std::string_view key) {
  json::value& slot = schema[key];
  return slot.is_object() ? slot.get_object() : slot.emplace_object();
}

void rewrite_plain_keywords(json::object& schema) {
  // `erase` would reorder the keywords, and llguidance orders properties by where it meets them.
  json::object kept;
  for (auto& entry : schema) {
    const std::string_view key = entry.key();
    const bool is_text =
        entry.value().is_string() && (key == "description" || key == "title" || key == "$comment");
    if (!is_text && key != "default" && key != "examples") kept[key] = std::move(entry.value());
  }
  schema = std::move(kept);
  for (const std::string_view key :
       {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}) {
    json::value* count = schema.if_contains(key);
    if (count == nullptr || !count->is_double()) continue;
    const double number = count->get_double();
    if (number == std::floor(number) && std::abs(number) < 1e15) *count = static_cast<int64_t>(number);
  }
  const auto has = [&](std::string_view key) { return schema.contains(key); };
  const bool is_composed = has("$ref") || has("allOf") || has("anyOf") || has("oneOf");
  if (has("unevaluatedProperties") && !has("additionalProperties") && !is_composed) {
    json::value others = take(schema, "unevaluatedProperties");
    schema["additionalProperties"] = std::move(others);
  }
}

// A pattern for the keys that one alternative of `propertyNames` allows; empty if it allows any.
std::string key_pattern(const json::value& names) {
  if (const json::value* name = member(names, "const"))
    return "^" + escape_regex(name->is_string() ? std::string(name->get_string()) : scalar_text(*name)) + "$";
  if (const std::string_view pattern = string_member(names, "pattern"); !pattern.empty())
    return std::string(pattern);
  const int64_t min_count = count_member(names, "minLength").value_or(0);
  const std::optional<int64_t> max_count = count_member(names, "maxLength");
  if (min_count == 0 && !max_count) return {};
  return "^[\\s\\S]{" + std::to_string(min_count) + "," + (max_count ? std::to_string(*max_count) : "") +
         "}$";
}

// Whether `key_pattern` says all that the alternative does.
bool is_key_pattern_exact(const json::value& names) {
  const auto has = [&](std::string_view key) { return member(names, key) != nullptr; };
  return !has("not") && (has("pattern") ? !has("minLength") && !has("maxLength") : !has("format"));
}

}  // namespace

void SchemaCompiler::rewrite(json::value& schema) {
  // A record's `additionalProperties` moves, which would break a reference to it.
  const bool may_move = json::serialize(schema).find("/additionalProperties") == std::string::npos;
  for_each_subschema(schema, [&](json::value& part) {
    if (std::chrono::steady_clock::now() >= deadline_) throw text::GrammarTimeout();
    // zod 3 writes `undefined` and `never` so.
    if (const json::value* negated = member(part, "not"); negated != nullptr && *negated == json::object()) {
      part = false;
      return;
    }
    json::object& members = part.get_object();
    rewrite_plain_keywords(members);
    rewrite_pattern(members);
    if (may_move) rewrite_property_names(members, schema);
    rewrite_pattern_properties(part);
    for (const std::string_view key :
         {"not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired",
          "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"}) {
      if (members.contains(key) && (key != "uniqueItems" || members.at(key) == true)) relaxed_.emplace(key);
    }
  });
}

void SchemaCompiler::rewrite_pattern(json::object& schema) {
  const json::value* pattern = schema.if_contains("pattern");
  if (pattern == nullptr || !pattern->is_string()) return;
  const Patterns patterns = translate_pattern(pattern->get_string());
  if (patterns.is_relaxed) relaxed_.emplace("pattern");
  schema["pattern"] = patterns.all[0];
  for (size_t index = 1; index < patterns.all.size(); ++index)
    array_at(schema, "allOf").push_back(json::object{{"pattern", patterns.all[index]}});
}

// Keys from a list become properties, so that each comes once. Other keys become `patternProperties`.
void SchemaCompiler::rewrite_property_names(json::object& schema, const json::value& root) {
  if (!schema.contains("propertyNames")) return;
  const std::vector<json::value> choices = alternatives(schema.at("propertyNames"), root);
  const bool is_exact = std::ranges::all_of(choices, is_key_pattern_exact);
  const bool allows_any =
      std::ranges::any_of(choices, [](const json::value& names) { return key_pattern(names).empty(); });
  const json::value values =
      schema.contains("additionalProperties") ? schema.at("additionalProperties") : json::object();
  if (!allows_any && schema.contains("patternProperties")) return;
  schema.erase("propertyNames");
  if (!is_exact) relaxed_.emplace("propertyNames");
  if (allows_any || values == false) return;

  const size_t bytes = choices.size() * json::serialize(values).size();
  const bool may_copy = copied_bytes_ + bytes <= kMaxCopiedBytes;
  if (may_copy) copied_bytes_ += bytes;
  std::string patterns;
  for (const json::value& names : choices) {
    const json::value* name = member(names, "const");
    if (name != nullptr && may_copy) {
      object_at(schema, "properties")
          .emplace(name->is_string() ? std::string(name->get_string()) : scalar_text(*name), values);
    } else {
      patterns.append(patterns.empty() ? "" : "|").append(key_pattern(names));
    }
  }
  if (!patterns.empty()) object_at(schema, "patternProperties")[patterns] = values;
  schema["additionalProperties"] = false;
}

// Whether every key that `pattern` matches is among `names`. Those that it matches are put in `matched`.
bool SchemaCompiler::matches_only(std::string_view pattern, const std::vector<std::string>& names,
                                  std::vector<std::string>& matched) const {
  const std::string keys = "start: KEY\nKEY: \"[\" (" + anchored(pattern);
  std::optional<text::GrammarMatcher> others;
  try {
    const text::GrammarMatcher any_key =
        compiler_.compile(GrammarKind::kLark, keys + ") \"\\u0000\"", deadline_);
    std::string unnamed = keys;
    for (const std::string& name : names) {
      text::GrammarMatcher matcher = any_key;
      if (!matcher.accept("[" + name + '\0') || !matcher.is_accepting()) continue;
      matched.push_back(name);
      unnamed += " & ~" + literal(name);
    }
    if (matched.empty()) return false;
    // The second choice keeps the grammar valid where the first is empty.
    others.emplace(compiler_.compile(GrammarKind::kLark, unnamed + ") | \"]\"", deadline_));
  } catch (const text::GrammarTimeout&) {
    throw;
  } catch (const std::runtime_error&) {
    return false;  // compiling the schema will report the pattern, or relax it
  }
  return !others->accept("[");
}

// llguidance lets an object go on to a key that matches a pattern and is not a named one, even if there is no
// such key. So a pattern that matches only named keys is folded into them.
void SchemaCompiler::rewrite_pattern_properties(json::value& schema) {
  if (object_member(schema, "patternProperties") == nullptr) return;
  std::vector<std::string> names;
  const json::object* properties = object_member(schema, "properties");
  if (properties != nullptr) {
    for (const auto& property : *properties) names.emplace_back(property.key());
  }
  if (const json::array* required = array_member(schema, "required")) {
    for (const json::value& name : *required) {
      if (name.is_string() && (properties == nullptr || !properties->contains(name.get_string())))
        names.emplace_back(name.get_string());
    }
  }
  json::object& members = schema.get_object();
  const json::object keyed = std::move(members.at("patternProperties").get_object());
  json::object kept;
  for (const auto& [written, values] : keyed) {
    const Patterns patterns = translate_pattern(written);
    if (patterns.is_relaxed || patterns.all.size() > 1) relaxed_.emplace("patternProperties");
    std::vector<std::string> matched;
    const bool is_dead_end = !names.empty() && matches_only(patterns.all[0], names, matched);
    if (is_dead_end) copied_bytes_ += matched.size() * json::serialize(values).size();
    if (!is_dead_end || copied_bytes_ > kMaxCopiedBytes) {
      kept[patterns.all[0]] = values;
      continue;
    }
    for (const std::string& name : matched) {
      json::value& property = object_at(members, "properties")[name];
      property = property.is_null() ? values : json::object{{"allOf", json::array{property, values}}};
    }
  }
  if (kept.empty()) {
    members.erase("patternProperties");
  } else {
    members["patternProperties"] = std::move(kept);
  }
}

void forbid_additional_properties(json::value& schema) {
  for_each_subschema(schema, [](json::value& part) {
    if (object_member(part, "properties") != nullptr || object_member(part, "patternProperties") != nullptr)
      part.get_object().emplace("additionalProperties", false);
  });
}

}  // namespace sluice::chat
