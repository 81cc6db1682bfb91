// JSON accessors, and flattening of a JSON schema into simple alternatives.
#pragma once

#include <boost/json/object.hpp>
#include <boost/json/value.hpp>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::chat {

namespace json = boost::json;

// Returns nullopt for invalid JSON, or JSON nested deeper than any real schema or tool call.
std::optional<json::value> parse_json(std::string_view text);

// The member if `value` is an object that has it with that type, else null or empty.
const json::value* member(const json::value& value, std::string_view key);
const json::object* object_member(const json::value& value, std::string_view key);
const json::array* array_member(const json::value& value, std::string_view key);
std::string_view string_member(const json::value& value, std::string_view key);
std::optional<int64_t> count_member(const json::value& value, std::string_view key);

// Removes the member, and returns it or null.
json::value take(json::object& members, std::string_view key);
// A string, number, boolean or null as JSON. Boost.JSON would write 1.5 as 1.5E0.
std::string scalar_text(const json::value& scalar);

// What a `$ref` within `root` points to, or null.
const json::value* resolve_reference(const json::value& root, std::string_view reference);
// Visits `schema` and then each schema inside it, where those are objects. References are not followed.
void for_each_subschema(json::value& schema, const std::function<void(json::value&)>& visit);
void for_each_subschema(const json::value& schema, const std::function<void(const json::value&)>& visit);

// In an alternative: the patterns that a string must match beside its `pattern`.
inline constexpr std::string_view kMorePatterns = "x-patterns";

// Expands `schema` into alternatives with no top-level $ref, allOf, anyOf, oneOf or enum. Each has one
// "type", or none if it allows any value; each enum member becomes a "const". References resolve against
// `root`. Returns nullopt if there are too many alternatives, or references go too deep.
std::optional<std::vector<json::value>> exact_alternatives(const json::value& schema,
                                                           const json::value& root);
// Like `exact_alternatives`, but falls back to a single alternative that allows any value.
std::vector<json::value> alternatives(const json::value& schema, const json::value& root);

// Removes `maxLength` and `maxItems` bounds so large that they only slow the grammar down.
void drop_large_bounds(json::value& schema);
// Keeps patterns until `bytes_left` is used up, and removes the rest. Returns true if it kept them all.
bool limit_patterns(json::value& schema, size_t& bytes_left);

// "string", "integer" and so on.
std::string_view type_name(const json::value& value);

}  // namespace sluice::chat
