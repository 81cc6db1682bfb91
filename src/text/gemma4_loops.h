// Standard Jinja has no `break`, so the search loops in Gemma 4's chat template set a flag and keep
// iterating. They run once per message, which makes rendering quadratic in the length of the conversation.
#pragma once

#include <string>

namespace sluice::text {

// Inserts `{% break %}` into those loops, which changes neither the output nor the line numbers. They are
// matched by their exact text, so any other template is returned unchanged.
std::string add_gemma4_loop_breaks(std::string source);

}  // namespace sluice::text
