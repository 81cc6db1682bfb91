// A schema's `pattern`, written for JavaScript or Python, in the syntax of llguidance's regular expressions,
// which have no look-around and no back-references.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sluice::chat {

struct Patterns {
  std::vector<std::string> all;  // a string must match each; the first is the pattern's main part
  bool is_relaxed = false;       // they allow strings that the pattern does not
};

// A look-ahead at the start becomes a pattern of its own, a negative one only if its complement is simple.
// Other assertions are left out. Bad syntax is passed on, for the compiler to report.
Patterns translate_pattern(std::string_view pattern);

// A lexeme for the whole of any text that `pattern` matches a part of.
std::string anchored(std::string_view pattern);

}  // namespace sluice::chat
