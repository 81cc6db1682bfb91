// Ends a stream of text at the first of some strings, and shows no part of that string before.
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
  // Releases what is held, and matches afresh from here.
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
