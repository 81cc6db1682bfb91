// Jinja has no `break` of its own, so a template that searches sets a flag and idles through the rest of its
// loop. Gemma 4's does that for each message, which takes time in the square of their number.
#pragma once

#include <string>
#include <string_view>

namespace sluice::text {

// The same template, with a `break` in each loop that can do nothing more once a flag is set. Lines keep
// their numbers.
std::string with_early_exits(std::string_view source);

}  // namespace sluice::text
