#include "base/log.h"

#include <spdlog/fmt/chrono.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include <atomic>
#include <boost/locale/utf.hpp>
#include <mutex>

#include "base/error_stream.h"
#include "base/log_format.h"

namespace sluice::log {
namespace {

using Level = spdlog::level::level_enum;

std::atomic<bool> is_json = false;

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

// A request may put any bytes in a message, and JSON must be UTF-8.
std::string json_string(std::string_view text) {
  namespace utf = boost::locale::utf;
  std::string quoted = "\"";
  for (const char *at = text.data(), *const end = at + text.size(); at != end;) {
    const char* const first = at;
    const utf::code_point code = utf::utf_traits<char>::decode(at, end);
    if (code == utf::illegal || code == utf::incomplete) {
      quoted += "\\ufffd";
      at = first + 1;
    } else if (code < 0x20 || code == 0x7F) {
      quoted += code == '\n' ? "\\n" : fmt::format("\\u{:04x}", code);
    } else {
      if (code == '"' || code == '\\') quoted += '\\';
      quoted.append(first, at);
    }
  }
  return quoted + '"';
}

std::string value_text(const Field& field) {
  const auto* text = std::get_if<std::string>(&field.value);
  return text != nullptr ? json_string(*text) : std::to_string(std::get<int64_t>(field.value));
}

std::string json_line(Level level, std::string_view message, std::span<const Field> fields) {
  using namespace std::chrono;
  const int64_t now = duration_cast<milliseconds>(system_clock::now().time_since_epoch()).count();
  std::string line = fmt::format(R"({{"time":"{:%Y-%m-%dT%H:%M:%S}.{:03}Z","level":"{}","message":{})",
                                 fmt::gmtime(now / 1000), now % 1000,
                                 spdlog::level::to_string_view(level).data(), json_string(message));
  for (const Field& field : fields) line += fmt::format(R"(,"{}":{})", field.name, value_text(field));
  return line + "}\n";
}

void write(Level level, std::string_view message, std::span<const Field> fields = {}) {
  if (!logger().should_log(level)) return;
  if (is_json) return write_error_line(json_line(level, message, fields));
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
  for (const Field& field : fields) {
    if (!field.in_message) line += fmt::format(" {}={}", field.name, value_text(field));
  }
  if (handler()) return handler()(spdlog::level::to_string_view(level).data(), line);
  logger().log(level, spdlog::string_view_t(line));
}

}  // namespace

void set_level(std::string_view level) { logger().set_level(spdlog::level::from_str(std::string(level))); }

void set_handler(Handler replacement) { handler() = std::move(replacement); }

void use_json() {
  set_notice_format([](std::string_view notice) { return json_line(spdlog::level::warn, notice, {}); });
  is_json = true;
}

bool uses_json() { return is_json; }

void info(std::string_view message) { write(spdlog::level::info, message); }
void info(std::string_view message, std::span<const Field> fields) {
  write(spdlog::level::info, message, fields);
}
void warning(std::string_view message) { write(spdlog::level::warn, message); }
void error(std::string_view message) { write(spdlog::level::err, message); }

}  // namespace sluice::log
