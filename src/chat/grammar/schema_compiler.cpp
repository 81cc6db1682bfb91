// SchemaCompiler's compiling, and the relaxing that only a failure calls for. Its rewrites are in
// schema_rewrites.cpp.
#include "chat/grammar/schema_compiler.h"

#include <algorithm>
#include <boost/json/serialize.hpp>

#include "chat/grammar/lark.h"
#include "chat/white_space.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

using text::GrammarKind;

bool mentions(std::string_view message, std::string_view words) {
  return message.find(words) != std::string_view::npos;
}

bool is_only_a_pattern(const json::value& schema) {
  return member(schema, "pattern") != nullptr && schema.get_object().size() == 1;
}

// The keywords that llguidance turns into one regular expression, which may be too costly for it. The least
// telling come first.
constexpr std::string_view kScalarKeywords[] = {"allOf",   "format",          "maxLength", "minLength",
                                                "pattern", "multipleOf",      "maximum",   "exclusiveMaximum",
                                                "minimum", "exclusiveMinimum"};

}  // namespace

std::string cause_of(const std::exception& error) {
  const std::string_view message = error.what();
  return text::to_valid_utf8(trim(message.substr(0, std::min<size_t>(message.find("\n  "), 300))));
}

text::GrammarMatcher SchemaCompiler::compile(json::value& schema, bool allows_whitespace) {
  if (schema == true) schema = json::object();
  if (!schema.is_object()) throw std::runtime_error("a schema must be a JSON object that allows some value");
  json::object options{
      {"lenient", true}, {"coerce_one_of", true}, {"whitespace_flexible", allows_whitespace}};
  // Without a bound on white space, a model can pad the reply with it until `max_tokens`.
  if (allows_whitespace) options["whitespace_pattern"] = "[ \\n\\t]{1,40}";
  const auto attempt = [&] {
    json::object with_options = schema.get_object();
    with_options["x-guidance"] = options;
    return compiler_.compile(GrammarKind::kJsonSchema, json::serialize(with_options), deadline_);
  };
  bool is_circular = false;
  try {
    return attempt();
  } catch (const text::GrammarTimeout&) {
    throw;
  } catch (const std::runtime_error& error) {
    is_circular = mentions(error.what(), "circular references");
  }
  schema.get_object().erase("$schema");
  for_each_subschema(schema, [&](json::value& part) {
    if (is_circular && &part != &schema && part.get_object().size() > 1 && member(part, "$ref") != nullptr) {
      part = json::object{{"$ref", part.at("$ref")}};
      relaxed_.emplace("the keywords beside a recursive $ref");
    }
    if (const std::string_view target = string_member(part, "$ref"); !target.empty() && target[0] != '#') {
      part.get_object().erase("$ref");
      relaxed_.emplace("a $ref to another document");
    }
    relax_scalar(part.get_object());
    relax_pattern_properties(part.get_object());
  });
  return attempt();
}

// Nothing if it compiles, or if it fails only because no value fits: that is for the whole schema to report.
std::optional<std::string> SchemaCompiler::failure(const json::object& schema) const {
  json::object lenient = schema;
  lenient["x-guidance"] = json::object{{"lenient", true}};
  try {
    compiler_.compile(GrammarKind::kJsonSchema, json::serialize(lenient), deadline_);
    return std::nullopt;
  } catch (const text::GrammarTimeout&) {
    throw;
  } catch (const std::runtime_error& error) {
    if (mentions(error.what(), "Unsatisfiable") || mentions(error.what(), "Expected ")) return std::nullopt;
    return error.what();
  }
}

void SchemaCompiler::relax_scalar(json::object& schema) {
  json::object scalar;
  for (const std::string_view key : kScalarKeywords) {
    const json::value* value = schema.if_contains(key);
    if (value == nullptr) continue;
    if (key != "allOf" || (value->is_array() && std::ranges::all_of(value->get_array(), is_only_a_pattern)))
      scalar[key] = *value;
  }
  if (scalar.empty()) return;
  if (const json::value* type = schema.if_contains("type")) {
    if (failure({{"type", *type}})) return;
    scalar["type"] = *type;
  }
  if (!failure(scalar)) return;
  const auto drop = [&](std::string_view key) {
    scalar.erase(key);
    schema.erase(key);
    relaxed_.emplace(key == "allOf" ? "pattern" : key);
  };
  // First those that fail alone, and then as many as it takes.
  for (const std::string_view key : kScalarKeywords) {
    if (!scalar.contains(key)) continue;
    const std::optional<std::string> cause = failure({{key, scalar.at(key)}});
    if (cause && key == "pattern" && mentions(*cause, "regex parse error")) {
      const size_t words = std::min(cause->rfind("error: "), cause->size());
      throw std::runtime_error("the pattern " +
                               literal(std::string_view(scalar.at(key).as_string()).substr(0, 100)) +
                               " is not a regular expression (" + cause->substr(words, 100) + ")");
    }
    if (cause) drop(key);
  }
  for (const std::string_view key : kScalarKeywords) {
    if (scalar.contains(key) && failure(scalar)) drop(key);
  }
}

// llguidance needs the patterns to be disjoint. Where they are not, a key that matches any of them may have
// the value of any.
void SchemaCompiler::relax_pattern_properties(json::object& schema) {
  json::value* keyed = schema.if_contains("patternProperties");
  if (keyed == nullptr || !keyed->is_object()) return;
  json::object patterns;
  std::string any_pattern;
  json::array choices;
  for (const auto& [pattern, values] : keyed->get_object()) {
    patterns[pattern] = true;
    any_pattern.append(choices.empty() ? "" : "|").append(pattern);
    choices.push_back(values);
  }
  if (!failure({{"patternProperties", patterns}})) return;
  relaxed_.emplace("patternProperties");
  if (!failure({{"patternProperties", json::object{{any_pattern, true}}}})) {
    *keyed = json::object{{any_pattern, json::object{{"anyOf", std::move(choices)}}}};
    return;
  }
  schema.erase("patternProperties");
  if (const json::value* others = schema.if_contains("additionalProperties")) choices.push_back(*others);
  schema["additionalProperties"] = json::object{{"anyOf", std::move(choices)}};
}

}  // namespace sluice::chat
