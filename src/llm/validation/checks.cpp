#include "llm/validation/checks.h"

#include <fmt/core.h>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>

#include "base/limits.h"
#include "sluice/error.h"
#include "text/utf8.h"

namespace sluice::llm {

std::string quote(std::string_view text) {
  constexpr size_t kMaxBytes = 100;
  const std::string shown = text::to_valid_utf8(text.substr(0, kMaxBytes));
  return boost::json::serialize(boost::json::string(shown)) + (text.size() > kMaxBytes ? "..." : "");
}

void refuse(const std::string& field, std::string_view need, std::string_view value) {
  throw RequestError(field, fmt::format("{} must be {}, but is {}", field, need, value));
}

void check_integer(const std::string& field, std::optional<int64_t> value, int64_t min, int64_t max) {
  if (!value) return;
  if (*value < min) refuse(field, fmt::format("at least {}", min), std::to_string(*value));
  if (*value > max) refuse(field, fmt::format("at most {}", max), std::to_string(*value));
}

// The bounds are rounded as the value was, so that a value on a bound passes.
void check_float(const std::string& field, std::optional<float> value, double min, double max) {
  if (!value || (*value >= static_cast<float>(min) && *value <= static_cast<float>(max))) return;
  refuse(field, fmt::format("a number from {} to {}", min, max), fmt::format("{}", *value));
}

void check_items(const std::string& field, size_t count, size_t limit) {
  if (count <= limit) return;
  refuse(field, fmt::format("within the limit of {} items", limit),
         fmt::format("an array of {} items", count));
}

void check_utf8(const std::string& field, std::string_view text) {
  if (text::to_valid_utf8(text) != text) refuse(field, "valid UTF-8", quote(text));
}

void check_json_object(const std::string& field, std::string_view text) {
  if (text.empty()) return;
  boost::json::parse_options options;
  options.max_depth = limits::kJsonDepth;
  boost::json::error_code error;
  if (!boost::json::parse(text, error, {}, options).is_object()) refuse(field, "a JSON object", quote(text));
}

}  // namespace sluice::llm
