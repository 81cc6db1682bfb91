// The server's log, on standard error. A message is always one line: control characters are escaped.
#pragma once

#include <functional>
#include <string_view>

namespace sluice::log {

// "debug", "info", "warning", "error" or "critical".
void set_level(std::string_view level);

// Takes the lines in place of standard error, on any thread. Set it before anything is logged.
using Handler = std::function<void(std::string_view level, std::string_view line)>;
void set_handler(Handler handler);

void info(std::string_view message);
void warning(std::string_view message);
void error(std::string_view message);

}  // namespace sluice::log
