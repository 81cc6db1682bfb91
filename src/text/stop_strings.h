// Streaming stop string matching. Text that could be the start of a stop string is held back.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sluice::text {

class StopStrings {
 public:
  explicit StopStrings(const std::vector<std::string>& strings);

  // Appends to `out` what can no longer begin a stop string. Returns the stop string once one is complete;
  // `out` then has all that came before it, and `text` all that came after.
  const std::string* push(std::string_view& text, std::string& out);
  // Appends the held-back text to `out`, and resets the match state.
  void flush(std::string& out);

 private:
  struct Pattern {
    std::string text;
    std::vector<size_t> fallback;  // Knuth-Morris-Pratt: how much still matches after a mismatch
    size_t matched = 0;

    size_t next(size_t state, char byte) const;
  };

  std::vector<Pattern> patterns_;
  std::string held_;
};

}  // namespace sluice::text
