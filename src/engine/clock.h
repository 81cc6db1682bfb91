// The engine's clock.
#pragma once

#include <chrono>

namespace sluice::engine {

inline double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace sluice::engine
