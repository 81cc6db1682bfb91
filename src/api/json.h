// JSON text, in and out.
#pragma once

#include <boost/json/array.hpp>
#include <boost/json/object.hpp>
#include <boost/json/value.hpp>
#include <string>
#include <string_view>

namespace sluice::api {

namespace json = boost::json;

// Throws RequestError, calling the text `what`. Half a surrogate pair, which JavaScript clients send when
// they cut a string, reads as U+FFFD.
json::value parse_json(std::string_view text, std::string_view what);
json::object parse_object(std::string_view text, std::string_view what);

// Compact, with numbers in their shortest form. Bytes that are not UTF-8 become U+FFFD.
void append_json(std::string& out, const json::value& value);
void append_quoted(std::string& out, std::string_view text);
std::string to_json(const json::value& value);

bool is_utf8(std::string_view text);

// The double with the fewest digits that reads back as this float: 0.7 rather than 0.699999988079071.
double shortest_double(float number);

// `text` as a JSON string for an error message, shortened if it is long.
std::string excerpt(std::string_view text);

}  // namespace sluice::api
