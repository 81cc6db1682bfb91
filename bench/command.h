// What the benchmark programs share: a clock, and a main that reports errors.
#pragma once

#include <chrono>
#include <cstdio>
#include <exception>
#include <string>
#include <vector>

namespace sluice::bench {

using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline int run_command(int count, char** arguments, void (*command)(const std::vector<std::string>&)) {
  try {
    command({arguments + 1, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", arguments[0], error.what());
    return 1;
  }
}

}  // namespace sluice::bench
