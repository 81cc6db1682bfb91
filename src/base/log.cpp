#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace sluice::log {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("sluice", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("%m-%d %H:%M:%S %l: %v");
    return made;
  }();
  return instance;
}

Handler& handler() {
  static Handler instance;
  return instance;
}

void write(spdlog::level::level_enum level, std::string_view message) {
  if (!logger().should_log(level)) return;
  std::string line;
  for (const char character : message) {
    if (character == '\n') {
      line += "\\n";
    } else if (static_cast<unsigned char>(character) < 0x20 || character == 0x7F) {
      line += fmt::format("\\x{:02x}", static_cast<int>(character));
    } else {
      line += character;
    }
  }
  if (handler()) return handler()(spdlog::level::to_string_view(level).data(), line);
  logger().log(level, spdlog::string_view_t(line));
}

}  // namespace

void set_level(std::string_view level) { logger().set_level(spdlog::level::from_str(std::string(level))); }

void set_handler(Handler replacement) { handler() = std::move(replacement); }

void info(std::string_view message) { write(spdlog::level::info, message); }
void warning(std::string_view message) { write(spdlog::level::warn, message); }
void error(std::string_view message) { write(spdlog::level::err, message); }

}  // namespace sluice::log
