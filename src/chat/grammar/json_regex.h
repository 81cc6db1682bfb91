// Rewrites a regex so that it matches texts as they are spelled inside a JSON string.
#pragma once

#include <string>
#include <string_view>

namespace sluice::chat {

// Quotes, backslashes, tabs and line breaks become their escapes, and other control characters cannot be
// written. Throws std::runtime_error for the `x` flag.
std::string json_escaped_regex(std::string_view pattern);

}  // namespace sluice::chat
