// Reading a JSON schema as a list of plain alternatives.
#pragma once

#include <boost/json/object.hpp>
#include <boost/json/value.hpp>
#include <optional>
#include <string_view>
#include <vector>

namespace sluice::chat {

namespace json = boost::json;

// Nothing for bad JSON, or JSON nested deeper than any real schema or call.
std::optional<json::value> parse_json(std::string_view text);

// The member if `value` is an object that has it with that type, else null or empty.
const json::value* member(const json::value& value, std::string_view key);
const json::object* object_member(const json::value& value, std::string_view key);
const json::array* array_member(const json::value& value, std::string_view key);
std::string_view string_member(const json::value& value, std::string_view key);
std::optional<int64_t> count_member(const json::value& value, std::string_view key);

// Objects with no $ref, allOf, anyOf, oneOf or enum at their top. Each has one "type", or none if it allows
// any value; a member of an enum is a "const". `root` is the schema that references start from.
// Nothing if there are too many, or references go too deep.
std::optional<std::vector<json::value>> exact_alternatives(const json::value& schema,
                                                           const json::value& root);
// In that case, one that allows any value.
std::vector<json::value> alternatives(const json::value& schema, const json::value& root);

// Removes bounds so large that they only slow a grammar down.
void drop_idle_bounds(json::value& schema);
// Keeps patterns while `bytes_left` lasts, and removes the others. Says whether it kept them all.
bool limit_patterns(json::value& schema, size_t& bytes_left);

// "string", "integer" and so on.
std::string_view type_name(const json::value& value);

}  // namespace sluice::chat
