#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include <mutex>

#include "base/error_stream.h"

namespace sluice::log {
namespace {

class ErrorSink final : public spdlog::sinks::base_sink<std::mutex> {
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    write_error_line({line.data(), line.size()});
  }
  void flush_() override {}
};

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("sluice", std::make_shared<ErrorSink>());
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
