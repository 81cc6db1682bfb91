// What is typed after a flag, as the value that it means.
#pragma once

#include <span>
#include <string>

#include "api/json.h"
#include "cli/flag.h"

namespace sluice::cli {

// Throws UsageError, naming the flag and the text.
api::json::value read_value(const Flag& flag, std::span<const std::string> texts);

// JSON where the text is that, and else a string.
api::json::value read_loose_json(const std::string& text);

std::string lower_case(std::string_view text);

}  // namespace sluice::cli
