// The size of one step, as the benchmarks' command lines give it.
#pragma once

#include <stdexcept>
#include <string>

namespace sluice::bench {

// SEQUENCESxROWS[@DEPTH]: 1x512 is a prefill, and 16x1@128 a decode step of 16 clients.
struct Shape {
  explicit Shape(const std::string& text) : name(text) {
    const size_t times = text.find('x');
    const size_t at = text.find('@');
    if (times == std::string::npos)
      throw std::invalid_argument("'" + text + "' is not SEQUENCESxROWS[@DEPTH]");
    sequences = std::stoi(text);
    rows = std::stoi(text.substr(times + 1));
    if (at != std::string::npos) depth = std::stoi(text.substr(at + 1));
  }

  std::string name;
  int sequences = 0;
  int rows = 0;
  int depth = 0;
};

}  // namespace sluice::bench
