// The server's log, on standard error. A message is always one line: control characters are escaped.
#pragma once

#include <string_view>

namespace sluice::log {

// "debug", "info", "warning", "error" or "critical".
void set_level(std::string_view level);

void info(std::string_view message);
void warning(std::string_view message);
void error(std::string_view message);

}  // namespace sluice::log
