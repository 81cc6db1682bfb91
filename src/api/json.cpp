#include "api/json.h"

#include <fmt/core.h>

#include <array>
#include <boost/json/parse.hpp>
#include <charconv>
#include <cmath>

#include "base/limits.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

// The UTF-16 unit of a \uXXXX escape at `at`, or 0.
unsigned escaped_unit(std::string_view text, size_t at) {
  if (at + 6 > text.size() || text[at] != '\\' || text[at + 1] != 'u') return 0;
  unsigned unit = 0;
  std::from_chars(text.data() + at + 2, text.data() + at + 6, unit, 16);
  return unit;
}

std::string without_lone_surrogates(std::string_view text) {
  std::string repaired(text);
  for (size_t at = repaired.find('\\'); at != std::string::npos; at = repaired.find('\\', at + 2)) {
    const unsigned unit = escaped_unit(repaired, at);
    if ((unit & 0xFC00) == 0xD800 && (escaped_unit(repaired, at + 6) & 0xFC00) == 0xDC00) {
      at += 6;
    } else if ((unit & 0xF800) == 0xD800) {
      repaired.replace(at + 2, 4, "fffd");
    }
  }
  return repaired;
}

// The length of the character of several bytes that starts `text`, or 0 if none does.
size_t character_length(std::string_view text) {
  const auto byte = [&](size_t at) { return static_cast<unsigned char>(text[at]); };
  const unsigned lead = byte(0);
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (text.size() < length) return 0;
  const unsigned lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const unsigned highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  if (byte(1) < lowest || byte(1) > highest) return 0;
  for (size_t at = 2; at < length; ++at) {
    if ((byte(at) & 0xC0) != 0x80) return 0;
  }
  return length;
}

void append_escape(std::string& out, unsigned char byte) {
  switch (byte) {
    case '"':
      out += "\\\"";
      break;
    case '\\':
      out += "\\\\";
      break;
    case '\n':
      out += "\\n";
      break;
    case '\r':
      out += "\\r";
      break;
    case '\t':
      out += "\\t";
      break;
    default:
      out += byte < 0x20 ? fmt::format("\\u{:04x}", byte) : "\xEF\xBF\xBD";
  }
}

void append_double(std::string& out, double number) {
  if (!std::isfinite(number)) {
    out += "null";
    return;
  }
  std::array<char, 32> digits{};
  const std::string_view text(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  out += text;
  if (text.find_first_of(".e") == std::string_view::npos) out += ".0";
}

}  // namespace

json::value parse_json(std::string_view text, std::string_view what) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  json::parse_options options;
  options.max_depth = limits::kJsonDepth;
  json::error_code error;
  json::value value = json::parse(text, error, {}, options);
  if (error) value = json::parse(without_lone_surrogates(text), error, {}, options);
  if (error == json::error::too_deep) {
    throw RequestError("", fmt::format("{} nests deeper than the limit of {}", what, limits::kJsonDepth));
  }
  if (error) throw RequestError("", fmt::format("{} is not valid JSON in UTF-8: {}", what, error.message()));
  return value;
}

json::object parse_object(std::string_view text, std::string_view what) {
  json::value value = parse_json(text, what);
  if (!value.is_object()) throw RequestError("", fmt::format("{} must be a JSON object", what));
  return std::move(value.get_object());
}

void append_quoted(std::string& out, std::string_view text) {
  out += '"';
  size_t copied = 0;
  for (size_t at = 0; at < text.size();) {
    const auto byte = static_cast<unsigned char>(text[at]);
    const size_t plain = byte >= 0x80 ? character_length(text.substr(at))
                                      : static_cast<size_t>(byte >= 0x20 && byte != '"' && byte != '\\');
    at += plain;
    if (plain > 0) continue;
    out += text.substr(copied, at - copied);
    append_escape(out, byte);
    copied = ++at;
  }
  out += text.substr(copied);
  out += '"';
}

void append_json(std::string& out, const json::value& value) {
  std::string_view comma;
  switch (value.kind()) {
    case json::kind::null:
      out += "null";
      break;
    case json::kind::bool_:
      out += value.get_bool() ? "true" : "false";
      break;
    case json::kind::int64:
      out += std::to_string(value.get_int64());
      break;
    case json::kind::uint64:
      out += std::to_string(value.get_uint64());
      break;
    case json::kind::double_:
      append_double(out, value.get_double());
      break;
    case json::kind::string:
      append_quoted(out, value.get_string());
      break;
    case json::kind::array:
      out += '[';
      for (const json::value& item : value.get_array()) {
        out += std::exchange(comma, ",");
        append_json(out, item);
      }
      out += ']';
      break;
    case json::kind::object:
      out += '{';
      for (const auto& member : value.get_object()) {
        out += std::exchange(comma, ",");
        append_quoted(out, member.key());
        out += ':';
        append_json(out, member.value());
      }
      out += '}';
      break;
  }
}

std::string to_json(const json::value& value) {
  std::string out;
  append_json(out, value);
  return out;
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const size_t length = static_cast<unsigned char>(text[0]) < 0x80 ? 1 : character_length(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

double shortest_double(float number) {
  std::array<char, 32> digits{};
  double result = number;
  std::from_chars(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr, result);
  return result;
}

std::string excerpt(std::string_view text) {
  constexpr size_t kShown = 100;
  std::string out;
  append_quoted(out, text.substr(0, kShown));
  return text.size() > kShown ? out + "..." : out;
}

}  // namespace sluice::api
