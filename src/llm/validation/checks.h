// Checks of single fields. They throw RequestError in the words of the HTTP APIs: "FIELD must be NEED, but is
// VALUE".
#pragma once

#include <climits>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sluice::llm {

// In quotes and on one line, and shortened if it is long.
std::string quote(std::string_view text);

[[noreturn]] void refuse(const std::string& field, std::string_view need, std::string_view value);

// An unset value passes.
void check_integer(const std::string& field, std::optional<int64_t> value, int64_t min,
                   int64_t max = INT64_MAX);
void check_float(const std::string& field, std::optional<float> value, double min, double max);
void check_items(const std::string& field, size_t count, size_t limit);
void check_utf8(const std::string& field, std::string_view text);
// Empty text passes.
void check_json_object(const std::string& field, std::string_view text);

}  // namespace sluice::llm
